//! `indexer/topk`: bound by one sweep of the row, and a selection among few more than `top_k` scores.
//!
//! A sample of the row suggests a threshold that a few more than `top_k` scores reach, and only those are ranked. If
//! too few reach it, all are ranked, so the result is exact. Ties go to the lower index.

use dsconform_tensor::{Call, DType};

use crate::KernelError;
use crate::contract::IndexerTopK;
use crate::cpu::Kernel;
use crate::cpu::bf16::Bf16Unit;
use crate::cpu::parallel::{for_each_init, items_per_task, par_rows};
use crate::cpu::simd::{Element, Isa, MAX_LANES, vectorized};

/// The sample is one vector in this many.
const SAMPLE_STEP: usize = 16;
/// The scores whose comparisons fill one bit mask.
const MASK_SCORES: usize = u64::BITS as usize;

impl Kernel for IndexerTopK {
    fn prepare(call: &Call) -> Result<(Self, DType), KernelError> {
        Ok(Self::check(call).map(|op| (op, op.dtype))?)
    }

    fn compute<S: Isa, T: Element>(
        &self,
        isa: S,
        _: Option<&dyn Bf16Unit>,
        call: &mut Call,
    ) -> Result<(), KernelError> {
        let scores: &[T] = call.inputs.require("scores")?.elements();
        let lengths: &[i32] = call.inputs.require("lengths")?.elements();
        let starts = call.inputs.get("row_starts").map(|starts| starts.elements::<i32>());
        let [ids] = call.outputs.require_mut(["ids"])?;
        let rows = par_rows::<i32>(ids, self.rows, self.top_k);
        for_each_init(rows, items_per_task(2 * self.width), &Vec::new, &|keys, row, ids| {
            let start = starts.map_or(0, |starts| starts[row] as usize);
            let scores = &scores[row * self.scores_stride + start..][..lengths[row] as usize];
            vectorized!(isa, {
                let bound = estimate_threshold(isa, scores, ids.len(), keys);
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

/// A sort key: it rises as the score falls, and then with the index, which is its low half.
#[inline(always)]
fn key(score: f32, index: usize) -> u64 {
    u64::from(flipped(score.to_bits())) << 32 | index as u64
}

/// Maps a float's bits to an integer that falls as the float rises. It is its own inverse.
#[inline(always)]
fn flipped(bits: u32) -> u32 {
    if bits >> 31 == 0 { bits ^ 0x7fff_ffff } else { bits }
}

/// A threshold three standard deviations below the sample's estimate of the `top_k`-th score.
#[inline(always)]
fn estimate_threshold<S: Isa, T: Element>(isa: S, scores: &[T], top_k: usize, keys: &mut Vec<u64>) -> f32 {
    gather(isa, scores, SAMPLE_STEP, f32::MIN, keys);
    let expected = top_k / SAMPLE_STEP + 1;
    let rank = expected + 3 * expected.isqrt();
    if rank >= keys.len() {
        return f32::MIN;
    }
    f32::from_bits(flipped((*keys.select_nth_unstable(rank).1 >> 32) as u32))
}

/// Collects the keys of the scores that reach `bound`. A `step` above 1 samples one block of 16 in every `step`.
#[inline(always)]
fn gather<S: Isa, T: Element>(isa: S, scores: &[T], step: usize, bound: f32, keys: &mut Vec<u64>) {
    let bound = isa.splat(bound);
    let run = if step == 1 { MASK_SCORES } else { MAX_LANES };
    keys.clear();
    for first in (0..scores.len()).step_by(run * step) {
        let scores = &scores[first..scores.len().min(first + run)];
        let mut widened = [0.0; MASK_SCORES];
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
