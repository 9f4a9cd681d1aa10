//! `rope/append`: bound by memory.
//!
//! A token's cosines and sines are computed once, for all of its heads. In both layouts a channel becomes
//! `own · cos + partner · sin`, where the first channel of a pair takes the angle negated.

use std::f64::consts::{FRAC_2_PI, FRAC_PI_2};

use dsconform_tensor::{Call, DType};
use rayon::prelude::*;

use super::simd::{Element, Isa, MAX_LANES, Scratch, for_vectors, vectorized};
use super::{Kernel, items_per_task, norm_factor, runs};
use crate::KernelError;
use crate::contract::{RopeAppend, RopeLayout};

/// Taylor series of cos(r) and sin(r) / r in r². The first terms left out are below 2^-28 for |r| ≤ π/4.
const COS_SERIES: [f32; 6] = [1., -1. / 2., 1. / 24., -1. / 720., 1. / 40_320., -1. / 3_628_800.];
const SIN_SERIES: [f32; 5] = [1., -1. / 6., 1. / 120., -1. / 5040., 1. / 362_880.];

impl Kernel for RopeAppend {
    fn prepare(call: &Call) -> Result<(Self, DType), KernelError> {
        let op = Self::check(call)?;
        let dtype = op.dtype;
        Ok((op, dtype))
    }

    fn compute<S: Isa, T: Element>(&self, isa: S, call: &mut Call) -> Result<(), KernelError> {
        let q: &[T] = call.inputs.require("q")?.elements();
        let kv: &[T] = call.inputs.require("kv")?.elements();
        let weight: &[T] = &call.inputs.require("norm_weight")?.elements()[..self.latent_width];
        let positions: &[i64] = call.inputs.require("positions")?.elements();
        let slots: &[i64] = &call.inputs.require("slots")?.elements()[..self.tokens];
        let [q_out, cache] = call.outputs.require_mut(["q_out", "cache"])?;
        let entry_width = self.latent_width + self.rotary_width;
        let speeds = channel_speeds(self);
        runs::<T>(q_out, self.tokens, self.heads * self.q_out_stride)
            .zip(claim_entries(cache.elements_mut::<T>(), entry_width, self.first_slot, slots))
            .enumerate()
            .with_min_len(items_per_task(self.heads * self.rotary_width + 2 * entry_width))
            .for_each_init(
                || Rotation::new(self, &speeds),
                |rotation, (token, (q_out, entry))| {
                    let q = &q[token * self.heads * self.q_stride..];
                    let (latent, key) = kv[token * self.kv_stride..].split_at(self.latent_width);
                    entry.iter().for_each(|entry| isa.prefetch(&entry[..entry_width / 2]));
                    vectorized!(isa, rotation.turn_to(isa, positions[token]));
                    rotation.apply(isa, (q, self.q_stride), (q_out, self.q_out_stride));
                    if let Some(entry) = entry {
                        let (normed, rotated) = entry.split_at_mut(self.latent_width);
                        vectorized!(isa, normalize(isa, latent, weight, self.epsilon, normed));
                        rotation.apply(isa, (key, self.rotary_width), (rotated, self.rotary_width));
                    }
                },
            );
        Ok(())
    }
}

/// Each token's own cache entry, if it has a slot. Slots are distinct and in range.
fn claim_entries<'a, T>(
    cache: &'a mut [T],
    width: usize,
    first_slot: usize,
    slots: &[i64],
) -> Vec<Option<&'a mut [T]>> {
    let named =
        slots.iter().enumerate().filter_map(|(token, &slot)| Some((usize::try_from(slot).ok()?, token)));
    let mut by_slot: Vec<_> = named.collect();
    by_slot.sort_unstable();
    let mut claimed: Vec<_> = slots.iter().map(|_| None).collect();
    let mut entries = cache.chunks_exact_mut(width);
    let mut next_slot = first_slot;
    for (slot, token) in by_slot {
        claimed[token] = entries.nth(slot - next_slot);
        next_slot = slot + 1;
    }
    claimed
}

/// Quarter turns per position for each channel, padded with zeros to whole vectors.
fn channel_speeds(op: &RopeAppend) -> Vec<f64> {
    let pairs = op.rotation.frequencies.len();
    let mut speeds = vec![0.0; op.rotary_width.next_multiple_of(MAX_LANES)];
    for (pair, &frequency) in op.rotation.frequencies.iter().enumerate() {
        let (first, second) = match op.layout {
            RopeLayout::Interleaved => (2 * pair, 2 * pair + 1),
            RopeLayout::HalfSplit => (pair, pair + pairs),
        };
        speeds[second] = f64::from(frequency) * FRAC_2_PI;
        speeds[first] = -speeds[second];
    }
    speeds
}

/// The rotation at one position.
struct Rotation<'a> {
    op: &'a RopeAppend,
    speeds: &'a [f64],
    /// By channel, times the amplitude.
    cos: Scratch,
    sin: Scratch,
}

impl<'a> Rotation<'a> {
    fn new(op: &'a RopeAppend, speeds: &'a [f64]) -> Self {
        Self { op, speeds, cos: Scratch::new(speeds.len()), sin: Scratch::new(speeds.len()) }
    }

    #[inline(always)]
    fn turn_to<S: Isa>(&mut self, isa: S, position: i64) {
        for (index, speeds) in self.speeds.chunks_exact(S::LANES).enumerate() {
            // Whole quarter turns come off in float64, so a late position loses nothing more.
            let mut angles = [0.0; MAX_LANES];
            let mut quadrants = [0.0; MAX_LANES];
            for lane in 0..S::LANES {
                let quarters = position as f64 * speeds[lane];
                let whole = quarters.round_ties_even();
                angles[lane] = ((quarters - whole) * FRAC_PI_2) as f32;
                quadrants[lane] = (whole - 4.0 * (whole * 0.25).round_ties_even()) as f32;
            }
            let angle = isa.load(&angles);
            let quadrant = isa.load(&quadrants);
            let cos = (angle * angle).polynomial(COS_SERIES) * self.op.rotation.amplitude;
            let sin = (angle * angle).polynomial(SIN_SERIES) * angle * self.op.rotation.amplitude;
            // The exact cosine and sine of -2 to 2 quarter turns.
            let quadrant_cos = -quadrant.abs() + 1.0;
            let quadrant_sin = quadrant * (quadrant_cos + 1.0);
            (cos * quadrant_cos - sin * quadrant_sin).store(&mut self.cos[index * S::LANES..]);
            (sin * quadrant_cos + cos * quadrant_sin).store(&mut self.sin[index * S::LANES..]);
        }
    }

    /// Rotates a head of `source` into each head of `target`. Each comes with its stride.
    fn apply<S: Isa, T: Element>(&self, isa: S, source: (&[T], usize), target: (&mut [T], usize)) {
        let heads = source.0.chunks(source.1).zip(target.0.chunks_mut(target.1));
        // A head is only a few vectors, so the published width gets unrolled copies of the loop.
        match (self.op.rotary_width, self.op.layout) {
            (64, RopeLayout::Interleaved) => {
                vectorized!(isa, self.turn(isa, 64, RopeLayout::Interleaved, heads))
            }
            (64, RopeLayout::HalfSplit) => vectorized!(isa, self.turn(isa, 64, RopeLayout::HalfSplit, heads)),
            (width, layout) => vectorized!(isa, self.turn(isa, width, layout, heads)),
        }
    }

    #[inline(always)]
    fn turn<'h, S: Isa, T: Element>(
        &self,
        isa: S,
        width: usize,
        layout: RopeLayout,
        heads: impl Iterator<Item = (&'h [T], &'h mut [T])>,
    ) {
        let cos = &self.cos[..width];
        let sin = &self.sin[..width];
        let pairs = width / 2;
        for (source, target) in heads {
            let source = &source[..width];
            let target = &mut target[..width];
            prefetch_beyond(isa, source);
            prefetch_beyond(isa, target);
            if layout == RopeLayout::Interleaved {
                for_vectors!(lanes in width, {
                    let own = isa.load(&source[lanes()]);
                    let crossed = own.swap_pairs() * isa.load(&sin[lanes()]);
                    own.mul_add(isa.load(&cos[lanes()]), crossed).store(&mut target[lanes()]);
                });
            } else {
                for_vectors!(lanes in pairs, {
                    let first = isa.load(&source[lanes()]);
                    let second = isa.load(&source[pairs..][lanes()]);
                    let cos = isa.load(&cos[lanes()]);
                    let sin = isa.load(&sin[lanes()]);
                    first.mul_add(cos, second * sin).store(&mut target[lanes()]);
                    second.mul_add(cos, first * -sin).store(&mut target[pairs..][lanes()]);
                });
            }
        }
    }
}

/// Prefetches what a stream that is now at `data` will soon reach. The processor's own prefetcher stops at each page.
#[inline(always)]
fn prefetch_beyond<S: Isa, T>(isa: S, data: &[T]) {
    const DISTANCE_BYTES: usize = 2048;
    for line in data.chunks(64 / size_of::<T>()) {
        isa.prefetch_line(line.as_ptr().cast::<u8>().wrapping_add(DISTANCE_BYTES));
    }
}

#[inline(always)]
fn normalize<S: Isa, T: Element>(isa: S, source: &[T], weight: &[T], epsilon: f32, target: &mut [T]) {
    let weight = &weight[..source.len()];
    let target = &mut target[..source.len()];
    let mut squares = isa.splat(0.0);
    for_vectors!(lanes in source.len(), {
        let value = isa.load(&source[lanes()]);
        squares = value.mul_add(value, squares);
        prefetch_beyond(isa, &source[lanes()]);
    });
    let factor = norm_factor(squares.sum(), source.len(), epsilon);
    for_vectors!(lanes in source.len(), {
        (isa.load(&source[lanes()]) * factor * isa.load(&weight[lanes()])).store(&mut target[lanes()]);
    });
}
