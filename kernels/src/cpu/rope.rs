//! `rope/append`: bound by memory.
//!
//! A token's cosines and sines are computed once, for all of its heads. In both layouts a channel becomes
//! `own · cos + partner · sin`, where the first channel of a pair takes the angle negated.

use std::f64::consts::{FRAC_2_PI, FRAC_PI_2};

use dsconform_tensor::{Call, DType};
use rayon::prelude::*;

use super::simd::{Element, Isa, MAX_LANES, Scratch, vectorized};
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
                    vectorized!(isa, {
                        rotation.turn_to(isa, positions[token]);
                        for (head, rotated) in
                            q.chunks(self.q_stride).zip(q_out.chunks_mut(self.q_out_stride))
                        {
                            rotation.apply(isa, head, rotated);
                        }
                        if let Some(entry) = entry {
                            let (normed, rotated) = entry.split_at_mut(self.latent_width);
                            normalize(isa, latent, weight, self.epsilon, normed);
                            rotation.apply(isa, key, rotated);
                        }
                    });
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
    let (mut entries, mut next_slot) = (cache.chunks_exact_mut(width), first_slot);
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
            let (mut angles, mut quadrants) = ([0.0; MAX_LANES], [0.0; MAX_LANES]);
            for lane in 0..S::LANES {
                let quarters = position as f64 * speeds[lane];
                let whole = quarters.round_ties_even();
                angles[lane] = ((quarters - whole) * FRAC_PI_2) as f32;
                quadrants[lane] = (whole - 4.0 * (whole * 0.25).round_ties_even()) as f32;
            }
            let (angle, quadrant) = (isa.load(&angles), isa.load(&quadrants));
            let cos = (angle * angle).polynomial(COS_SERIES) * self.op.rotation.amplitude;
            let sin = (angle * angle).polynomial(SIN_SERIES) * angle * self.op.rotation.amplitude;
            // The exact cosine and sine of -2 to 2 quarter turns.
            let quadrant_cos = -quadrant.abs() + 1.0;
            let quadrant_sin = quadrant * (quadrant_cos + 1.0);
            (cos * quadrant_cos - sin * quadrant_sin).store(&mut self.cos[index * S::LANES..]);
            (sin * quadrant_cos + cos * quadrant_sin).store(&mut self.sin[index * S::LANES..]);
        }
    }

    /// Rotates the start of `source` into the start of `target`.
    #[inline(always)]
    fn apply<S: Isa, T: Element>(&self, isa: S, source: &[T], target: &mut [T]) {
        // A head is only a few vectors, so the published width gets an unrolled copy of the loop.
        match self.op.rotary_width {
            64 => self.apply_at_width(isa, 64, source, target),
            width => self.apply_at_width(isa, width, source, target),
        }
    }

    #[inline(always)]
    fn apply_at_width<S: Isa, T: Element>(&self, isa: S, width: usize, source: &[T], target: &mut [T]) {
        let (source, target) = (&source[..width], &mut target[..width]);
        let (cos, sin) = (&self.cos[..width], &self.sin[..width]);
        match self.op.layout {
            RopeLayout::Interleaved => {
                for at in isa.steps(width) {
                    let own = isa.load(&source[at..]);
                    let crossed = own.swap_pairs() * isa.load(&sin[at..]);
                    own.mul_add(isa.load(&cos[at..]), crossed).store(&mut target[at..]);
                }
            }
            RopeLayout::HalfSplit => {
                let pairs = width / 2;
                for at in isa.steps(pairs) {
                    let (first, second) = (isa.load(&source[at..pairs]), isa.load(&source[pairs + at..]));
                    let (cos, sin) = (isa.load(&cos[at..pairs]), isa.load(&sin[at..pairs]));
                    first.mul_add(cos, second * sin).store(&mut target[at..pairs]);
                    second.mul_add(cos, first * -sin).store(&mut target[pairs + at..]);
                }
            }
        }
    }
}

#[inline(always)]
fn normalize<S: Isa, T: Element>(isa: S, source: &[T], weight: &[T], epsilon: f32, target: &mut [T]) {
    let mut squares = isa.splat(0.0);
    for chunk in source.chunks(S::LANES) {
        let value = isa.load(chunk);
        squares = value.mul_add(value, squares);
    }
    let factor = norm_factor(squares.sum(), source.len(), epsilon);
    for at in isa.steps(source.len()) {
        (isa.load(&source[at..]) * factor * isa.load(&weight[at..])).store(&mut target[at..]);
    }
}
