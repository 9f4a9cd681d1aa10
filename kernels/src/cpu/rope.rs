//! `rope/append`: bound by memory.
//!
//! A token's cosines and sines are computed once, for all of its heads. In both layouts a channel becomes
//! `own · cos + partner · sin`, where the first channel of a pair takes the angle negated.

use std::f64::consts::{FRAC_2_PI, FRAC_PI_2};

use dsconform_tensor::{Call, DType};
use rayon::prelude::*;

use super::bf16::Bf16Unit;
use super::parallel::{for_each_init, items_per_task, par_rows};
use super::simd::{Element, Isa, MAX_LANES, Scratch, for_vectors, vectorized};
use super::{Kernel, norm_factor};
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

    fn compute<S: Isa, T: Element>(
        &self,
        isa: S,
        _: Option<&dyn Bf16Unit>,
        call: &mut Call,
    ) -> Result<(), KernelError> {
        let q: &[T] = call.inputs.require("q")?.elements();
        let kv: &[T] = call.inputs.require("kv")?.elements();
        let weight: &[T] = &call.inputs.require("norm_weight")?.elements()[..self.kv_lora_rank];
        let positions: &[i64] = call.inputs.require("positions")?.elements();
        let slots: &[i64] = &call.inputs.require("slots")?.elements()[..self.tokens];
        let [q_out, cache] = call.outputs.require_mut(["q_out", "cache"])?;
        let head_dim = self.kv_lora_rank + self.rope_dim;
        let inv_freq = channel_frequencies(self);
        let entries = split_entries(cache.elements_mut::<T>(), head_dim, self.first_slot, slots);
        let tokens = par_rows::<T>(q_out, self.tokens, self.heads * self.q_out_stride).zip(entries);
        let min_tokens = items_per_task(self.heads * self.rope_dim + 2 * head_dim);
        for_each_init(
            tokens,
            min_tokens,
            &|| CosSin::new(self, &inv_freq),
            &|rotation, token, (q_out, entry)| {
                let q = &q[token * self.heads * self.q_stride..];
                let (latent, key) = kv[token * self.kv_stride..].split_at(self.kv_lora_rank);
                entry.iter().for_each(|entry| isa.prefetch(&entry[..head_dim / 2]));
                vectorized!(isa, rotation.set_position(isa, positions[token]));
                rotation.apply(isa, (q, self.q_stride), (q_out, self.q_out_stride));
                if let Some(entry) = entry {
                    let (normed, rotated) = entry.split_at_mut(self.kv_lora_rank);
                    vectorized!(isa, normalize(isa, latent, weight, self.epsilon, normed));
                    rotation.apply(isa, (key, self.rope_dim), (rotated, self.rope_dim));
                }
            },
        );
        Ok(())
    }
}

/// Each token's own KV entry, if it has a slot. Slots are distinct and in range.
fn split_entries<'a, T>(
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

/// Each channel's frequency in quarter turns per position, padded with zeros to whole vectors.
fn channel_frequencies(op: &RopeAppend) -> Vec<f64> {
    let pairs = op.rope.inv_freq.len();
    let mut inv_freq = vec![0.0; op.rope_dim.next_multiple_of(MAX_LANES)];
    for (pair, &frequency) in op.rope.inv_freq.iter().enumerate() {
        let (first, second) = match op.layout {
            RopeLayout::Interleaved => (2 * pair, 2 * pair + 1),
            RopeLayout::HalfSplit => (pair, pair + pairs),
        };
        inv_freq[second] = f64::from(frequency) * FRAC_2_PI;
        inv_freq[first] = -inv_freq[second];
    }
    inv_freq
}

/// RoPE's cosines and sines at one position.
struct CosSin<'a> {
    op: &'a RopeAppend,
    inv_freq: &'a [f64],
    /// By channel, times YaRN's `mscale`.
    cos: Scratch,
    sin: Scratch,
}

impl<'a> CosSin<'a> {
    fn new(op: &'a RopeAppend, inv_freq: &'a [f64]) -> Self {
        Self { op, inv_freq, cos: Scratch::new(inv_freq.len()), sin: Scratch::new(inv_freq.len()) }
    }

    #[inline(always)]
    fn set_position<S: Isa>(&mut self, isa: S, position: i64) {
        for (index, inv_freq) in self.inv_freq.chunks_exact(S::LANES).enumerate() {
            // The angle is reduced in float64, so a late position loses no more accuracy than an early one.
            let mut angles = [0.0; MAX_LANES];
            let mut quadrants = [0.0; MAX_LANES];
            for lane in 0..S::LANES {
                let quarters = position as f64 * inv_freq[lane];
                let whole = quarters.round_ties_even();
                angles[lane] = ((quarters - whole) * FRAC_PI_2) as f32;
                quadrants[lane] = (whole - 4.0 * (whole * 0.25).round_ties_even()) as f32;
            }
            let angle = isa.load(&angles);
            let quadrant = isa.load(&quadrants);
            let cos = (angle * angle).polynomial(COS_SERIES) * self.op.rope.mscale;
            let sin = (angle * angle).polynomial(SIN_SERIES) * angle * self.op.rope.mscale;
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
        match (self.op.rope_dim, self.op.layout) {
            (64, RopeLayout::Interleaved) => {
                vectorized!(isa, self.rotate(isa, 64, RopeLayout::Interleaved, heads))
            }
            (64, RopeLayout::HalfSplit) => {
                vectorized!(isa, self.rotate(isa, 64, RopeLayout::HalfSplit, heads))
            }
            (width, layout) => vectorized!(isa, self.rotate(isa, width, layout, heads)),
        }
    }

    #[inline(always)]
    fn rotate<'h, S: Isa, T: Element>(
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

/// Prefetches what a stream that is now at `data` will soon reach. The CPU's own prefetcher stops at each page.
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
