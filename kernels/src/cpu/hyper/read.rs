//! `hc/pre`, which is bound by the projection's FMAs, and `hc/head`, which is bound by memory.
//!
//! A block of tokens is projected, and then collapsed while its streams are still in a cache.

use dsconform_tensor::{Call, DType, Tensors};
use rayon::prelude::*;

use super::mixing::{gate, sinkhorn, to_logits};
use super::projection::Projector;
use super::{BLOCK, PerToken, few_rows, split_streams};
use crate::KernelError;
use crate::contract::{HcHead, HcPre, MIXES, STREAMS};
use crate::cpu::bf16::Bf16Unit;
use crate::cpu::parallel::{for_each, for_each_init, items_per_task};
use crate::cpu::simd::{Element, Isa, Lookahead, for_vectors, vectorized};
use crate::cpu::{Kernel, norm_factor};

impl Kernel for HcHead {
    fn prepare(call: &Call) -> Result<(Self, DType), KernelError> {
        Ok(Self::check(call).map(|op| (op, op.dtype))?)
    }

    fn compute<S: Isa, T: Element>(
        &self,
        isa: S,
        _: Option<&dyn Bf16Unit>,
        call: &mut Call,
    ) -> Result<(), KernelError> {
        let reader = Reader::<T, STREAMS>::new(*self, &call.inputs)?;
        let [out] = call.outputs.require_mut(["out"])?;
        let blocks =
            out.elements_mut()[..self.tokens * self.hidden].par_chunks_mut(reader.block * self.hidden);
        for_each(blocks, reader.blocks_per_task(), &|block, out| {
            // Half of the next block is prefetched beside the projection, and half beside the collapse.
            let next = reader.block_at(block + 1).unwrap_or(&reader.streams[..1]);
            let (early, late) = next.split_at(next.len() / 2);
            let project =
                if S::MANY_REGISTERS { few_rows::project::<S, T, 4> } else { few_rows::project::<S, T, 2> };
            let width = STREAMS * self.hidden;
            let projected = |streams: &[T]| project(isa, reader.projection, streams, width, early);
            reader.read(isa, block, out, projected, late);
        });
        Ok(())
    }
}

impl Kernel for HcPre {
    fn prepare(call: &Call) -> Result<(Self, DType), KernelError> {
        Ok(Self::check(call).map(|op| (op, op.read.dtype))?)
    }

    fn compute<S: Isa, T: Element>(
        &self,
        isa: S,
        _: Option<&dyn Bf16Unit>,
        call: &mut Call,
    ) -> Result<(), KernelError> {
        let HcHead { tokens, hidden, hc_epsilon, .. } = self.read;
        let reader = Reader::<T, MIXES>::new(self.read, &call.inputs)?;
        let [out, post, comb] = call.outputs.require_mut(["out", "post", "comb"])?;
        let outputs = (
            out.elements_mut()[..tokens * hidden].par_chunks_mut(reader.block * hidden),
            post.elements_mut().as_chunks_mut::<STREAMS>().0[..tokens].par_chunks_mut(reader.block),
            comb.elements_mut().as_chunks_mut::<{ STREAMS * STREAMS }>().0[..tokens]
                .par_chunks_mut(reader.block),
        );
        let init = || Projector::new::<S>(reader.projection, STREAMS * hidden, reader.block);
        for_each_init(
            outputs.into_par_iter(),
            reader.blocks_per_task(),
            &init,
            &|projector, block, (out, post, comb)| {
                // A block outgrows the L2 cache, so each token's collapse prefetches the next one's streams.
                let later =
                    reader.block_at(block).map_or(&reader.streams[..1], |own| &own[STREAMS * hidden - 1..]);
                let mut logits =
                    reader.read(isa, block, out, |streams| projector.project(isa, streams), later);
                let (post_logits, comb_logits) = logits[STREAMS..].split_at_mut(STREAMS);
                gate(isa, post_logits, 2.0, 0.0);
                sinkhorn(isa, comb_logits, comb.len(), self.iterations, hc_epsilon);
                for (token, (post, comb)) in post.iter_mut().zip(comb).enumerate() {
                    (*post, *comb) = (of_token(post_logits, token), of_token(comb_logits, token));
                }
            },
        );
        Ok(())
    }
}

/// What both operations do, with a projection of `ROWS` rows.
struct Reader<'a, T, const ROWS: usize> {
    op: HcHead,
    streams: &'a [T],
    projection: &'a [f32],
    base: &'a [f32],
    /// One for pre's rows, and in `hc/pre` one each for post's and comb's.
    alpha: &'a [f32],
    norm_factors: Option<&'a [f32]>,
    /// Tokens in a block: at most [`BLOCK`], and fewer if threads would otherwise be idle.
    block: usize,
}

impl<'a, T: Element, const ROWS: usize> Reader<'a, T, ROWS> {
    fn new(op: HcHead, inputs: &'a Tensors) -> Result<Self, KernelError> {
        let alpha = inputs.require("alpha")?;
        // The head's small projection stays in the cache, where a few tokens can stay beside it.
        let largest_block = if ROWS == MIXES { BLOCK } else { 4 };
        let norm_factors =
            inputs.get("norm_factor").filter(|_| ROWS == MIXES).map(|factors| factors.elements());
        let block = op.tokens.div_ceil(rayon::current_num_threads()).next_multiple_of(4);
        Ok(Self {
            op,
            streams: inputs.require("streams")?.elements(),
            projection: inputs.require("projection")?.elements(),
            base: inputs.require("base")?.elements(),
            alpha: &alpha.elements()[..alpha.element_count()],
            norm_factors,
            block: block.clamp(4, largest_block),
        })
    }

    /// The streams of a block's tokens, if it has any.
    fn block_at(&self, block: usize) -> Option<&'a [T]> {
        let width = STREAMS * self.op.hidden;
        self.streams[..self.op.tokens * width].chunks(self.block * width).nth(block)
    }

    fn blocks_per_task(&self) -> usize {
        items_per_task(self.block * (STREAMS + ROWS / 2) * self.op.hidden)
    }

    /// Writes a block's `out`, and prefetches `upcoming` meanwhile. The returned rows after those of pre hold logits.
    fn read<S: Isa>(
        &self,
        isa: S,
        block: usize,
        out: &mut [T],
        project: impl FnOnce(&[T]) -> ([PerToken; ROWS], PerToken),
        upcoming: &[T],
    ) -> [PerToken; ROWS] {
        let HcHead { hidden, norm_epsilon, hc_epsilon, .. } = self.op;
        let first = block * self.block;
        let tokens = out.len() / hidden;
        let width = STREAMS * hidden;
        let streams = &self.streams[first * width..][..tokens * width];
        let (mut mixes, squares) = project(streams);
        let mut factors = [0.0; BLOCK];
        for token in 0..tokens {
            factors[token] = match self.norm_factors {
                Some(handed_over) => handed_over[first + token],
                None => norm_factor(squares[token], width, norm_epsilon),
            };
        }
        for (rows, &alpha) in
            [0..STREAMS, STREAMS..2 * STREAMS, 2 * STREAMS..MIXES].into_iter().zip(self.alpha)
        {
            to_logits(&mut mixes[rows.clone()], &factors, alpha, &self.base[rows]);
        }
        gate(isa, &mut mixes[..STREAMS], 1.0, hc_epsilon);
        let mut shares = upcoming.chunks(upcoming.len().div_ceil(tokens).next_multiple_of(width / 2));
        for (token, out) in out.chunks_exact_mut(hidden).enumerate() {
            let share = shares.next().unwrap_or(&streams[..1]);
            vectorized!(isa, collapse(isa, &streams[token * width..], of_token(&mixes, token), out, share));
        }
        mixes
    }
}

/// One token's entries of the first `N` rows.
fn of_token<const N: usize>(rows: &[PerToken], token: usize) -> [f32; N] {
    std::array::from_fn(|row| rows[row][token])
}

#[inline(always)]
fn collapse<S: Isa, T: Element>(isa: S, streams: &[T], pre: [f32; STREAMS], out: &mut [T], upcoming: &[T]) {
    let streams = split_streams(streams, out.len());
    let mut lookahead = Lookahead::new(upcoming, 2 * out.len() / S::LANES);
    for_vectors!(lanes in out.len(), {
        let mut sum = isa.splat(0.0);
        for stream in 0..STREAMS {
            sum = isa.load(&streams[stream][lanes()]).mul_add(isa.splat(pre[stream]), sum);
        }
        sum.store(&mut out[lanes()]);
        lookahead.advance(isa);
        lookahead.advance(isa);
    });
}
