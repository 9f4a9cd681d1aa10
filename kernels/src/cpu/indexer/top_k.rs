//! `indexer/topk`: bound by one sweep of the row, and a selection among few more than `top_k` scores.
//!
//! A sample of the row suggests a bound that a few more than `top_k` scores reach, and only those are ranked. If too
//! few reach it, all are ranked, so the result is exact. Ties go to the lower index.

use dsconform_tensor::{Call, DType};
use rayon::prelude::*;

use crate::KernelError;
use crate::contract::IndexerTopK;
use crate::cpu::simd::{Element, Isa, MAX_LANES, vectorized};
use crate::cpu::{Kernel, items_per_task, runs};

/// The sample is one vector in this many.
const SAMPLE_STEP: usize = 16;
/// The scores that are compared before any is looked at.
const STRETCH: usize = u64::BITS as usize;

impl Kernel for IndexerTopK {
    fn prepare(call: &Call) -> Result<(Self, DType), KernelError> {
        Ok(Self::check(call).map(|op| (op, op.dtype))?)
    }

    fn compute<S: Isa, T: Element>(&self, isa: S, call: &mut Call) -> Result<(), KernelError> {
        let scores: &[T] = call.inputs.require("scores")?.elements();
        let lengths: &[i32] = call.inputs.require("lengths")?.elements();
        let [ids] = call.outputs.require_mut(["ids"])?;
        let rows = runs::<i32>(ids, self.rows, self.top_k).enumerate();
        rows.with_min_len(items_per_task(2 * self.width)).for_each_init(Vec::new, |keys, (row, ids)| {
            let scores = &scores[row * self.scores_stride..][..lengths[row] as usize];
            vectorized!(isa, {
                let bound = likely_bound(isa, scores, ids.len(), keys);
                gather(isa, scores, 1, bound, keys);
                if keys.len() < ids.len() && bound > f32::MIN {
                    gather(isa, scores, 1, f32::MIN, keys);
                }
            });
            if keys.len() > ids.len() {
                keys.select_nth_unstable(ids.len());
            }
            ids.fill(-1);
            ids.iter_mut().zip(&*keys).for_each(|(id, &key)| *id = key as i32);
        });
        Ok(())
    }
}

/// Keys rise as scores fall, and then with the index, which is their low half.
#[inline(always)]
fn key(score: f32, index: usize) -> u64 {
    u64::from(flipped(score.to_bits())) << 32 | index as u64
}

/// Its own inverse.
#[inline(always)]
fn flipped(bits: u32) -> u32 {
    if bits >> 31 == 0 { bits ^ 0x7fff_ffff } else { bits }
}

/// A score that is three deviations below where the sample puts the `top_k`-th.
#[inline(always)]
fn likely_bound<S: Isa, T: Element>(isa: S, scores: &[T], top_k: usize, keys: &mut Vec<u64>) -> f32 {
    gather(isa, scores, SAMPLE_STEP, f32::MIN, keys);
    let expected = top_k / SAMPLE_STEP + 1;
    let rank = expected + 3 * expected.isqrt();
    if rank >= keys.len() {
        return f32::MIN;
    }
    f32::from_bits(flipped((*keys.select_nth_unstable(rank).1 >> 32) as u32))
}

/// The keys of the scores that reach `bound`: of all, or with a `step` of the first of every so many runs of 16.
#[inline(always)]
fn gather<S: Isa, T: Element>(isa: S, scores: &[T], step: usize, bound: f32, keys: &mut Vec<u64>) {
    let bound = isa.splat(bound);
    let run = if step == 1 { STRETCH } else { MAX_LANES };
    keys.clear();
    for first in (0..scores.len()).step_by(run * step) {
        let scores = &scores[first..scores.len().min(first + run)];
        let mut widened = [0.0; STRETCH];
        let mut reaching = 0;
        for at in isa.steps(scores.len()) {
            let vector = isa.load(&scores[at..]).first(scores.len() - at, f32::NEG_INFINITY);
            vector.store(&mut widened[at..]);
            reaching |= u64::from(bound.at_most(vector).bits()) << at;
        }
        while reaching != 0 {
            let at = reaching.trailing_zeros() as usize;
            keys.push(key(widened[at], first + at));
            reaching &= reaching - 1;
        }
    }
}
