//! `indexer/scores`: bound by multiply-adds, 128 for each key and head against 132 bytes for each key.
//!
//! Each lane is a head. Eight keys are converted at a time and multiplied by every head, so the ReLU and the heads'
//! weights apply in registers, and a key costs one horizontal sum.

use dsconform_tensor::{Call, DType};
use rayon::prelude::*;

use super::bf16_query::Bf16Query;
use crate::KernelError;
use crate::contract::IndexerScores;
use crate::cpu::Kernel;
use crate::cpu::bf16::Bf16Unit;
use crate::cpu::fp8_tile::{MAX_ROWS, Tile, pack_column};
use crate::cpu::parallel::{for_each, for_each_init, par_rows};
use crate::cpu::simd::{E4M3_FACTOR, Element, Isa, Scratch, vectorized};

const WIDTH: usize = IndexerScores::WIDTH;
const PAGE_KEYS: usize = IndexerScores::PAGE_KEYS;
const PAGE_BYTES: usize = IndexerScores::PAGE_BYTES;
/// The pages that a thread takes at a time.
const TASK_PAGES: usize = 8;

impl Kernel for IndexerScores {
    fn prepare(call: &Call) -> Result<(Self, DType), KernelError> {
        Ok(Self::check(call).map(|op| (op, op.dtype))?)
    }

    fn compute<S: Isa, T: Element>(
        &self,
        isa: S,
        unit: Option<&dyn Bf16Unit>,
        call: &mut Call,
    ) -> Result<(), KernelError> {
        let q: &[u8] = call.inputs.require("q")?.elements();
        let q_scales: Option<&[f32]> = call.inputs.get("q_scales").map(|scales| scales.elements());
        let weights: &[T] = call.inputs.require("weights")?.elements();
        let cache: &[u8] = call.inputs.require("cache")?.elements();
        let page_table: &[i32] = call.inputs.require("page_table")?.elements();
        let lengths: &[i32] = call.inputs.require("lengths")?.elements();
        let [scores] = call.outputs.require_mut(["scores"])?;
        let heads = self.heads;
        if self.max_pages == 0 {
            return Ok(());
        }
        for_each(
            par_rows(scores, self.batch * self.queries, self.max_pages * PAGE_KEYS),
            1,
            &|index, scores| {
                let own = index * heads..(index + 1) * heads;
                let scales = q_scales.map(|scales| &scales[own.clone()]);
                let codes = &q[own.start * WIDTH..own.end * WIDTH];
                let weights = vectorized!(isa, head_weights(isa, &weights[own], scales, self.scale));
                let length = lengths[index] as usize;
                let table = &page_table[index / self.queries * self.max_pages..];
                let pages = length.div_ceil(PAGE_KEYS);
                let page = |index: usize| {
                    &cache[(table[index.min(pages - 1)] as usize - self.first_page) * PAGE_BYTES..]
                        [..PAGE_BYTES]
                };
                let rows = scores.as_chunks_mut().0[..pages].par_iter_mut();
                let with_next = |index| [page(index), page(index + 1)];
                if let Some(unit) = unit {
                    let query = Bf16Query::new(unit, codes, &weights);
                    for_each_init(rows, TASK_PAGES, &|| query.workspace(), &|workspace, index, scores| {
                        query.score(isa, workspace, with_next(index), scores)
                    });
                } else {
                    let query = vectorized!(isa, Query::new(isa, codes, weights));
                    for_each_init(rows, TASK_PAGES, &|| Tile::EMPTY, &|tile, index, scores| {
                        let pages = with_next(index);
                        match S::MANY_REGISTERS {
                            true => vectorized!(isa, query.score::<S, 8>(isa, tile, pages, scores)),
                            false => vectorized!(isa, query.score::<S, 4>(isa, tile, pages, scores)),
                        }
                    });
                }
                scores[length..].fill(f32::NEG_INFINITY);
            },
        );
        Ok(())
    }
}

/// What each head's ReLU is multiplied by, padded with zeros. The queries' scales are positive, so they are part of it.
#[inline(always)]
fn head_weights<S: Isa, T: Element>(isa: S, weights: &[T], scales: Option<&[f32]>, scale: f32) -> Scratch {
    let mut scaled = Scratch::new(weights.len().next_multiple_of(2 * S::LANES));
    for at in isa.steps(weights.len()) {
        let scales = match scales {
            Some(scales) => isa.load(&scales[at..]),
            None => isa.splat(1.0),
        };
        (isa.load(&weights[at..]) * scales * scale).store(&mut scaled[at..]);
    }
    scaled
}

/// One query's heads, padded with zeros to panels of two vectors.
struct Query {
    /// `[panel, channel, head]`.
    panels: Scratch,
    weights: Scratch,
}

impl Query {
    #[inline(always)]
    fn new<S: Isa>(isa: S, codes: &[u8], weights: Scratch) -> Self {
        let panel = 2 * S::LANES;
        let mut panels = Scratch::new((codes.len() / WIDTH).next_multiple_of(panel) * WIDTH);
        for (head, codes) in codes.chunks_exact(WIDTH).enumerate() {
            let column = &mut panels[head / panel * panel * WIDTH + head % panel..];
            pack_column(isa, codes, E4M3_FACTOR, column, panel);
        }
        Self { panels, weights }
    }

    /// Scores the keys of the first page, and prefetches the second.
    #[inline(always)]
    fn score<S: Isa, const KEYS: usize>(
        &self,
        isa: S,
        tile: &mut Tile,
        [page, next]: [&[u8]; 2],
        scores: &mut [f32; PAGE_KEYS],
    ) {
        const TILE_BYTES: usize = PAGE_BYTES / (PAGE_KEYS / MAX_ROWS);
        let key_scales = bytemuck::cast_slice::<_, f32>(&page[PAGE_KEYS * WIDTH..]);
        let zero = isa.splat(0.0);
        for first in (0..PAGE_KEYS).step_by(KEYS) {
            if first % MAX_ROWS == 0 {
                tile.fill(isa, &page[first * WIDTH..], WIDTH, WIDTH);
                isa.prefetch(&next[first / MAX_ROWS * TILE_BYTES..][..TILE_BYTES]);
            }
            let mut sums = [zero; KEYS];
            for (panel, weights) in
                self.panels.chunks_exact(2 * S::LANES * WIDTH).zip(self.weights.chunks(2 * S::LANES))
            {
                let dots = tile.multiply::<S, KEYS, 2>(isa, first % MAX_ROWS, panel);
                let weights = isa.load_several::<2>(weights);
                for key in 0..KEYS {
                    for vector in 0..2 {
                        sums[key] = dots[key][vector].max(zero).mul_add(weights[vector], sums[key]);
                    }
                }
            }
            for key in 0..KEYS {
                scores[first + key] = sums[key].sum() * key_scales[first + key];
            }
        }
    }
}
