//! `routing/topk`: bound by the scoring function and the selection.
//!
//! Nothing is sorted. A cheap lower bound on the k-th best value leaves a few more than k candidates, and each
//! one's place is the number that beat it, counted a vector at a time. Ties go to the lower index.

use dsconform_tensor::{Call, DType};
use rayon::prelude::*;

use super::simd::{Element, Isa, MAX_LANES, vectorized};
use super::{Kernel, items_per_task, runs};
use crate::KernelError;
use crate::contract::{Method, RoutingTopK, Scoring};

/// Room for a whole vector to be read from any expert on.
const CAPACITY: usize = RoutingTopK::MAX_EXPERTS + MAX_LANES;
/// Keeps the normalisation finite when every chosen score is 0.
const SUM_FLOOR: f32 = 1e-20;
/// The ranking value of padding and of a rejected expert. Every other is at least `f32::MIN`.
const REJECTED: f32 = f32::NEG_INFINITY;

impl Kernel for RoutingTopK {
    fn prepare(call: &Call) -> Result<(Self, DType), KernelError> {
        Ok(Self::check(call).map(|op| (op, op.dtype))?)
    }

    fn compute<S: Isa, T: Element>(&self, isa: S, call: &mut Call) -> Result<(), KernelError> {
        let logits: &[T] = call.inputs.require("logits")?.elements();
        let mut bias = [0.0; CAPACITY];
        if self.has_bias {
            bias[..self.experts].copy_from_slice(&call.inputs.require("bias")?.elements()[..self.experts]);
        }
        let table: Option<(&[i32], &[i64])> = match self.is_hashed {
            true => {
                Some((call.inputs.require("table")?.elements(), call.inputs.require("token_ids")?.elements()))
            }
            false => None,
        };
        let [ids, weights] = call.outputs.require_mut(["ids", "weights"])?;
        runs(ids, self.tokens, self.top_k)
            .zip(runs(weights, self.tokens, self.top_k))
            .enumerate()
            .with_min_len(items_per_task(8 * self.experts))
            .for_each_init(
                || Router::new(*self),
                |router, (token, (ids, weights))| {
                    let logits = &logits[token * self.logits_stride..][..self.experts];
                    vectorized!(isa, router.score(isa, logits, &bias));
                    match table {
                        Some((table, tokens)) => {
                            ids.copy_from_slice(&table[tokens[token] as usize * self.top_k..][..self.top_k])
                        }
                        None => router.choose(isa, ids),
                    }
                    router.weigh(ids, weights);
                },
            );
        Ok(())
    }
}

/// One token's working values.
#[repr(C, align(64))]
struct Router {
    scores: [f32; CAPACITY],
    ranking: [f32; CAPACITY],
    /// The values and the experts of the shortlist.
    candidates: [f32; CAPACITY],
    candidate_ids: [usize; CAPACITY],
    op: RoutingTopK,
}

impl Router {
    fn new(op: RoutingTopK) -> Self {
        let blank = [REJECTED; CAPACITY];
        Self { scores: blank, ranking: blank, candidates: blank, candidate_ids: [0; CAPACITY], op }
    }

    /// Fills `scores` and `ranking`.
    #[inline(always)]
    fn score<S: Isa, T: Element>(&mut self, isa: S, logits: &[T], bias: &[f32; CAPACITY]) {
        let experts = logits.len();
        match self.op.scoring {
            Scoring::Softmax => softmax(isa, logits, &mut self.scores),
            Scoring::Sigmoid => {
                for at in isa.steps(experts) {
                    isa.load(&logits[at..]).sigmoid().store(&mut self.scores[at..]);
                }
            }
            Scoring::SqrtSoftplus => {
                for at in isa.steps(experts) {
                    isa.load(&logits[at..]).sqrt_softplus().store(&mut self.scores[at..]);
                }
            }
        }
        // NaN ranks last among the experts, so that the ids are distinct even for a row of NaN.
        let lowest = isa.splat(f32::MIN);
        for at in isa.steps(experts) {
            let value = isa.load(&self.scores[at..]) + isa.load(&bias[at..]);
            lowest
                .below(value)
                .select(value, lowest)
                .first(experts - at, REJECTED)
                .store(&mut self.ranking[at..]);
        }
    }

    fn choose<S: Isa>(&mut self, isa: S, ids: &mut [i32]) {
        vectorized!(isa, {
            if self.op.kept_groups < self.op.groups {
                self.reject_groups(isa);
            }
            let count = self.shortlist(isa);
            for (index, &expert) in self.candidate_ids[..count].iter().enumerate() {
                let place = place(isa, &self.candidates, count, index);
                if place < ids.len() {
                    ids[place] = expert as i32;
                }
            }
        });
    }

    fn weigh(&self, ids: &[i32], weights: &mut [f32]) {
        weights.iter_mut().zip(ids).for_each(|(weight, &expert)| *weight = self.scores[expert as usize]);
        // In float32, the roundings of many equal scores would all lean one way.
        let sum = || weights.iter().copied().map(f64::from).sum::<f64>() as f32;
        let divisor = if self.op.normalize { sum() + SUM_FLOOR } else { 1.0 };
        weights.iter_mut().for_each(|weight| *weight = *weight / divisor * self.op.scale);
    }

    #[inline(always)]
    fn reject_groups<S: Isa>(&mut self, isa: S) {
        let groups = self.op.groups;
        let size = self.op.experts / self.op.groups;
        let mut worth = [REJECTED; RoutingTopK::MAX_GROUPS];
        for (group, worth) in worth[..groups].iter_mut().enumerate() {
            let (best, second) = best_two(isa, &self.ranking[group * size..], size);
            *worth = if self.op.method == Method::NoAuxTc { best + second } else { best };
        }
        for (group, ranking) in self.ranking.chunks_exact_mut(size).take(groups).enumerate() {
            if place(isa, &worth, groups, group) >= self.op.kept_groups {
                ranking.fill(REJECTED);
            }
        }
    }

    /// Gathers, in order, every expert that can be among the best `top_k`, and gives their number.
    #[inline(always)]
    fn shortlist<S: Isa>(&mut self, isa: S) -> usize {
        let RoutingTopK { experts, top_k, .. } = self.op;
        // Deal the experts into columns. The k-th best column's best is matched by k experts at least.
        let columns = if 2 * top_k <= MAX_LANES { MAX_LANES } else { RoutingTopK::MAX_TOP_K };
        let mut column_best = [REJECTED; RoutingTopK::MAX_TOP_K];
        for column in isa.steps(columns) {
            let mut best = isa.splat(REJECTED);
            for at in (column..experts).step_by(columns) {
                best = best.max(isa.load(&self.ranking[at..]));
            }
            best.store(&mut column_best[column..]);
        }
        let bound = isa.splat(kth_largest(isa, &column_best[..columns], top_k).max(f32::MIN));

        let mut count = 0;
        for first in (0..experts).step_by(u64::BITS as usize) {
            let mut reaching = 0;
            for at in isa.steps((experts - first).min(u64::BITS as usize)) {
                reaching |= u64::from(bound.at_most(isa.load(&self.ranking[first + at..])).bits()) << at;
            }
            while reaching != 0 {
                let expert = first + reaching.trailing_zeros() as usize;
                (self.candidate_ids[count], self.candidates[count]) = (expert, self.ranking[expert]);
                count += 1;
                reaching &= reaching - 1;
            }
        }
        isa.splat(REJECTED).store(&mut self.candidates[count..]);
        count
    }
}

#[inline(always)]
fn softmax<S: Isa, T: Element>(isa: S, logits: &[T], scores: &mut [f32; CAPACITY]) {
    let experts = logits.len();
    let mut peak = isa.splat(f32::MIN);
    for chunk in logits.chunks(S::LANES) {
        peak = peak.max(isa.load(chunk).first(chunk.len(), f32::MIN));
    }
    let peak = peak.largest();
    let mut total = isa.splat(0.0);
    for at in isa.steps(experts) {
        let weight = (isa.load(&logits[at..]) - peak).exp().first(experts - at, 0.0);
        weight.store(&mut scores[at..]);
        total = total + weight;
    }
    let total = total.sum();
    for at in isa.steps(experts) {
        (isa.load(&scores[at..]) / total).store(&mut scores[at..]);
    }
}

/// The largest two of the first `count` values.
#[inline(always)]
fn best_two<S: Isa>(isa: S, values: &[f32], count: usize) -> (f32, f32) {
    let mut firsts = isa.splat(REJECTED);
    let mut seconds = isa.splat(REJECTED);
    for at in isa.steps(count) {
        let value = isa.load(&values[at..]).first(count - at, REJECTED);
        seconds = seconds.max(firsts.min(value));
        firsts = firsts.max(value);
    }
    let best = firsts.largest();
    let holders = isa.splat(best).at_most(firsts);
    (best, if holders.bits().count_ones() > 1 { best } else { holders.select(seconds, firsts).largest() })
}

/// The k-th largest of a whole number of vectors: the largest value that `k` values reach.
#[inline(always)]
fn kth_largest<S: Isa>(isa: S, values: &[f32], k: usize) -> f32 {
    let mut found = isa.splat(REJECTED);
    for chunk in values.chunks_exact(S::LANES) {
        let own = isa.load(chunk);
        let mut reaching = isa.splat(0.0);
        for &other in values {
            reaching = own.at_most(isa.splat(other)).select(reaching + 1.0, reaching);
        }
        found = isa.splat(k as f32).at_most(reaching).select(found.max(own), found);
    }
    found.largest()
}

/// How many of the first `count` values come before `values[index]`. Padding after them is [`REJECTED`].
#[inline(always)]
fn place<S: Isa>(isa: S, values: &[f32], count: usize, index: usize) -> usize {
    let own = isa.splat(values[index]);
    let mut ahead = 0;
    for at in isa.steps(count) {
        let others = isa.load(&values[at..]);
        let earlier = (1 << index.saturating_sub(at).min(S::LANES)) - 1;
        ahead += (own.below(others).bits() | own.at_most(others).bits() & earlier).count_ones();
    }
    ahead as usize
}
