//! `routing/topk`: bound by the scoring function and the selection.
//!
//! Nothing is sorted. A cheap lower bound on the k-th best biased score leaves a few more than k experts. Each one's
//! rank is the number that beat it, counted a vector at a time. Ties go to the lower index.

use dsconform_tensor::{Call, DType};
use rayon::prelude::*;

use super::Kernel;
use super::bf16::Bf16Unit;
use super::parallel::{for_each_init, items_per_task, par_rows};
use super::simd::{Element, Isa, MAX_LANES, vectorized};
use crate::KernelError;
use crate::contract::{Method, RoutingTopK, Scoring};

/// Room for a whole vector to be read from any expert on.
const CAPACITY: usize = RoutingTopK::MAX_EXPERTS + MAX_LANES;
/// Keeps the normalisation finite when every chosen score is 0.
const SUM_FLOOR: f32 = 1e-20;
/// The biased score of padding and of an expert in a masked group. Every other is at least `f32::MIN`.
const MASKED: f32 = f32::NEG_INFINITY;

impl Kernel for RoutingTopK {
    fn prepare(call: &Call) -> Result<(Self, DType), KernelError> {
        Ok(Self::check(call).map(|op| (op, op.dtype))?)
    }

    fn compute<S: Isa, T: Element>(
        &self,
        isa: S,
        _: Option<&dyn Bf16Unit>,
        call: &mut Call,
    ) -> Result<(), KernelError> {
        let logits: &[T] = call.inputs.require("logits")?.elements();
        let mut bias = [0.0; CAPACITY];
        if let Some(given) = call.inputs.get("bias") {
            bias[..self.experts].copy_from_slice(&given.elements()[..self.experts]);
        }
        let hashed = call.inputs.get("table").zip(call.inputs.get("token_ids"));
        let table: Option<(&[i32], &[i64])> =
            hashed.map(|(table, tokens)| (table.elements(), tokens.elements()));
        let [ids, weights] = call.outputs.require_mut(["ids", "weights"])?;
        let rows = par_rows(ids, self.tokens, self.top_k).zip(par_rows(weights, self.tokens, self.top_k));
        for_each_init(
            rows,
            items_per_task(8 * self.experts),
            &|| Router::new(*self),
            &|router, token, (ids, weights)| {
                let logits = &logits[token * self.logits_stride..][..self.experts];
                vectorized!(isa, router.score(isa, logits, &bias));
                match table {
                    Some((table, tokens)) => {
                        ids.copy_from_slice(&table[tokens[token] as usize * self.top_k..][..self.top_k])
                    }
                    None => router.select_experts(isa, ids),
                }
                router.set_weights(ids, weights);
            },
        );
        Ok(())
    }
}

/// One token's working values.
#[repr(C, align(64))]
struct Router {
    scores: [f32; CAPACITY],
    biased: [f32; CAPACITY],
    /// The biased scores and the indices of the shortlisted experts.
    short_scores: [f32; CAPACITY],
    short_ids: [usize; CAPACITY],
    op: RoutingTopK,
}

impl Router {
    fn new(op: RoutingTopK) -> Self {
        let blank = [MASKED; CAPACITY];
        Self { scores: blank, biased: blank, short_scores: blank, short_ids: [0; CAPACITY], op }
    }

    /// Fills `scores` and `biased`.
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
            let biased = lowest.below(value).select(value, lowest);
            biased.first(experts - at, MASKED).store(&mut self.biased[at..]);
        }
    }

    fn select_experts<S: Isa>(&mut self, isa: S, ids: &mut [i32]) {
        vectorized!(isa, {
            if self.op.kept_groups < self.op.groups {
                self.mask_groups(isa);
            }
            let count = self.shortlist(isa);
            for (index, &expert) in self.short_ids[..count].iter().enumerate() {
                let rank = rank(isa, &self.short_scores, count, index);
                if rank < ids.len() {
                    ids[rank] = expert as i32;
                }
            }
        });
    }

    fn set_weights(&self, ids: &[i32], weights: &mut [f32]) {
        weights.iter_mut().zip(ids).for_each(|(weight, &expert)| *weight = self.scores[expert as usize]);
        // In float32, the roundings of many equal scores would all lean one way.
        let sum = || weights.iter().copied().map(f64::from).sum::<f64>() as f32;
        let divisor = if self.op.normalize { sum() + SUM_FLOOR } else { 1.0 };
        weights.iter_mut().for_each(|weight| *weight = *weight / divisor * self.op.scale);
    }

    #[inline(always)]
    fn mask_groups<S: Isa>(&mut self, isa: S) {
        let groups = self.op.groups;
        let size = self.op.experts / self.op.groups;
        let mut group_score = [MASKED; RoutingTopK::MAX_GROUPS];
        for (group, group_score) in group_score[..groups].iter_mut().enumerate() {
            let (best, second) = best_two(isa, &self.biased[group * size..], size);
            *group_score = if self.op.method == Method::NoAuxTc { best + second } else { best };
        }
        for (group, biased) in self.biased.chunks_exact_mut(size).take(groups).enumerate() {
            if rank(isa, &group_score, groups, group) >= self.op.kept_groups {
                biased.fill(MASKED);
            }
        }
    }

    /// Gathers, in order, every expert that can be among the best `top_k`, and returns their number.
    #[inline(always)]
    fn shortlist<S: Isa>(&mut self, isa: S) -> usize {
        let RoutingTopK { experts, top_k, .. } = self.op;
        // Lay the experts out in columns. At least k experts reach the k-th largest of the columns' maxima.
        let columns = if 2 * top_k <= MAX_LANES { MAX_LANES } else { RoutingTopK::MAX_TOP_K };
        let mut column_best = [MASKED; RoutingTopK::MAX_TOP_K];
        for column in isa.steps(columns) {
            let mut best = isa.splat(MASKED);
            for at in (column..experts).step_by(columns) {
                best = best.max(isa.load(&self.biased[at..]));
            }
            best.store(&mut column_best[column..]);
        }
        let bound = isa.splat(kth_largest(isa, &column_best[..columns], top_k).max(f32::MIN));

        let mut count = 0;
        for first in (0..experts).step_by(u64::BITS as usize) {
            let mut reaching = 0;
            for at in isa.steps((experts - first).min(u64::BITS as usize)) {
                reaching |= u64::from(bound.at_most(isa.load(&self.biased[first + at..])).bits()) << at;
            }
            while reaching != 0 {
                let expert = first + reaching.trailing_zeros() as usize;
                (self.short_ids[count], self.short_scores[count]) = (expert, self.biased[expert]);
                count += 1;
                reaching &= reaching - 1;
            }
        }
        isa.splat(MASKED).store(&mut self.short_scores[count..]);
        count
    }
}

#[inline(always)]
fn softmax<S: Isa, T: Element>(isa: S, logits: &[T], scores: &mut [f32; CAPACITY]) {
    let experts = logits.len();
    let mut max = isa.splat(f32::MIN);
    for chunk in logits.chunks(S::LANES) {
        max = max.max(isa.load(chunk).first(chunk.len(), f32::MIN));
    }
    let max = max.largest();
    let mut total = isa.splat(0.0);
    for at in isa.steps(experts) {
        let weight = (isa.load(&logits[at..]) - max).exp().first(experts - at, 0.0);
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
    let mut firsts = isa.splat(MASKED);
    let mut seconds = isa.splat(MASKED);
    for at in isa.steps(count) {
        let value = isa.load(&values[at..]).first(count - at, MASKED);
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
    let mut found = isa.splat(MASKED);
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

/// The rank of `values[index]` among the first `count` values. The padding after them must be [`MASKED`].
#[inline(always)]
fn rank<S: Isa>(isa: S, values: &[f32], count: usize, index: usize) -> usize {
    let own = isa.splat(values[index]);
    let mut ahead = 0;
    for at in isa.steps(count) {
        let others = isa.load(&values[at..]);
        let earlier = (1 << index.saturating_sub(at).min(S::LANES)) - 1;
        ahead += (own.below(others).bits() | own.at_most(others).bits() & earlier).count_ones();
    }
    ahead as usize
}
