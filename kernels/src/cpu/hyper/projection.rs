//! The GEMM of a block of tokens with the projection, and each token's sum of squares.
//!
//! Both operands are K-major, so a register tile holds partial dot products and neither is transposed. The streams are
//! converted to float32 one panel at a time, which stays in L1 while the projection's rows pass over it. The projection
//! may not fit in L2, so each of its K blocks serves all tokens before the next is read. A token's results do not
//! depend on which others share its block.

use std::ops::Range;

use bytemuck::{Pod, cast_slice};

use super::{BLOCK, PerToken};
use crate::cpu::simd::{Element, Isa, Lookahead, Scratch, vectorized};

const BLOCK_K: usize = 512;
const PANEL_TOKENS: usize = 8;
/// Tokens in a register tile.
const TILE_TOKENS: usize = 4;

type PanelRow = [f32; BLOCK_K];

/// Projects blocks of tokens on `MIXES` rows.
pub(super) struct Projector<'a, const MIXES: usize> {
    /// `[MIXES, width]`.
    projection: &'a [f32],
    /// A multiple of 32, and so of every vector.
    width: usize,
    panel: Scratch,
    /// For each token, a vector for each row and then one for the squares. Their lanes are summed at the end.
    acc: Scratch,
}

impl<'a, const MIXES: usize> Projector<'a, MIXES> {
    /// A projector for blocks of up to `tokens` tokens.
    pub fn new<S: Isa>(projection: &'a [f32], width: usize, tokens: usize) -> Self {
        let panel = Scratch::new(tokens.min(PANEL_TOKENS) * BLOCK_K);
        Self { projection, width, panel, acc: Scratch::new(tokens * Self::acc_per_token::<S>()) }
    }

    const fn acc_per_token<S: Isa>() -> usize {
        (MIXES + 1) * S::LANES
    }

    /// Returns the projections and the sums of squares of one block.
    pub fn project<S: Isa, T: Element>(&mut self, isa: S, streams: &[T]) -> ([PerToken; MIXES], PerToken) {
        let width = self.width;
        let tokens = streams.len() / self.width;
        self.acc.fill(0.0);
        for start in (0..width).step_by(BLOCK_K) {
            let channels = start..width.min(start + BLOCK_K);
            for first in (0..tokens).step_by(PANEL_TOKENS) {
                let panel_tokens = first..tokens.min(first + PANEL_TOKENS);
                vectorized!(isa, self.fill_panel(isa, streams, panel_tokens.clone(), channels.clone()));
                // The next panel has the next tokens, or else the first tokens' next K block.
                let next =
                    if panel_tokens.end < tokens { panel_tokens.end * width + start } else { channels.end };
                let tokens_ahead = streams[next..].chunks(width).take(PANEL_TOKENS);
                // Each panel also prefetches its share of the rows of the projection's next K block.
                let share = MIXES.div_ceil(tokens.div_ceil(PANEL_TOKENS));
                let rows_ahead = self.projection[channels.end..]
                    .chunks(width)
                    .skip(first / PANEL_TOKENS * share)
                    .take(share);
                let mut upcoming = [
                    &mut tokens_ahead.map(block_bytes) as &mut dyn Iterator<Item = _>,
                    &mut rows_ahead.map(block_bytes),
                ];
                let mut next_pieces =
                    || upcoming.each_mut().map(|pieces| pieces.next().unwrap_or(cast_slice(&streams[..1])));
                let add_panel =
                    if S::MANY_REGISTERS { Self::add_panel::<S, 6> } else { Self::add_panel::<S, 3> };
                add_panel(self, isa, panel_tokens, channels.clone(), &mut next_pieces);
            }
        }
        let mut products = [[0.0; BLOCK]; MIXES];
        let mut squares = [0.0; BLOCK];
        vectorized!(isa, {
            for (token, acc) in self.acc.chunks_exact(Self::acc_per_token::<S>()).take(tokens).enumerate() {
                for (row, sum) in products.iter_mut().chain([&mut squares]).zip(acc.chunks_exact(S::LANES)) {
                    row[token] = isa.load(sum).sum();
                }
            }
        });
        (products, squares)
    }

    /// Converts a panel to float32, and adds up its squares.
    #[inline(always)]
    fn fill_panel<S: Isa, T: Element>(
        &mut self,
        isa: S,
        streams: &[T],
        tokens: Range<usize>,
        channels: Range<usize>,
    ) {
        for (token, row) in tokens.zip(self.panel.as_chunks_mut::<BLOCK_K>().0) {
            let source = &streams[token * self.width..][channels.clone()];
            // Two sums, since one chain of multiply-adds would set the pace.
            let mut sums = [isa.splat(0.0); 2];
            for (source, target) in source.chunks_exact(2 * S::LANES).zip(row.chunks_exact_mut(2 * S::LANES))
            {
                for (index, sum) in sums.iter_mut().enumerate() {
                    let value = isa.load(&source[index * S::LANES..]);
                    value.store(&mut target[index * S::LANES..]);
                    *sum = value.mul_add(value, *sum);
                }
            }
            let squares = sums[0] + sums[1];
            squares.add_to(&mut self.acc[token * Self::acc_per_token::<S>() + MIXES * S::LANES..]);
        }
    }

    /// Multiplies the panel by `ROWS` rows at a time, and each tile prefetches two pieces of what comes next.
    fn add_panel<'p, S: Isa, const ROWS: usize>(
        &mut self,
        isa: S,
        tokens: Range<usize>,
        channels: Range<usize>,
        next_pieces: &mut dyn FnMut() -> [&'p [u8]; 2],
    ) {
        let panel = &self.panel.as_chunks().0[..tokens.len()];
        for first_row in (0..MIXES).step_by(ROWS) {
            let rows = std::array::from_fn(|row| {
                &self.projection[(first_row + row) * self.width..][channels.clone()]
            });
            let mut done = 0;
            while done < panel.len() {
                let acc = &mut self.acc
                    [(tokens.start + done) * Self::acc_per_token::<S>() + first_row * S::LANES..];
                done += if panel.len() - done >= TILE_TOKENS {
                    Self::add_tile::<S, ROWS, TILE_TOKENS>(isa, &rows, &panel[done..], acc, next_pieces())
                } else {
                    Self::add_tile::<S, ROWS, 1>(isa, &rows, &panel[done..], acc, next_pieces())
                };
            }
        }
    }

    /// Adds the lanewise products of `rows` and the panel's first `TOKENS` tokens to `acc`, and returns `TOKENS`.
    fn add_tile<S: Isa, const ROWS: usize, const TOKENS: usize>(
        isa: S,
        rows: &[&[f32]; ROWS],
        panel: &[PanelRow],
        acc: &mut [f32],
        upcoming: [&[u8]; 2],
    ) -> usize {
        vectorized!(isa, {
            // Equal, bounded lengths let the compiler drop the loop's bounds checks.
            let panel = &panel[..TOKENS];
            let k = rows[0].len().min(BLOCK_K);
            let mut rows = *rows;
            for row in &mut rows {
                *row = &row[..k];
            }
            let mut tile = [[isa.splat(0.0); ROWS]; TOKENS];
            let mut lookaheads = upcoming.map(|piece| Lookahead::new(piece, BLOCK_K / S::LANES));
            for step in 0..k / S::LANES {
                lookaheads[0].advance(isa);
                lookaheads[1].advance(isa);
                let lanes = step * S::LANES..(step + 1) * S::LANES;
                let mut weights = [isa.splat(0.0); ROWS];
                for (weight, row) in weights.iter_mut().zip(rows) {
                    *weight = isa.load(&row[lanes.clone()]);
                }
                for token in 0..TOKENS {
                    let value = isa.load(&panel[token][lanes.clone()]);
                    for row in 0..ROWS {
                        tile[token][row] = value.mul_add(weights[row], tile[token][row]);
                    }
                }
            }
            for (token, products) in tile.iter().enumerate() {
                let acc = &mut acc[token * Self::acc_per_token::<S>()..][..ROWS * S::LANES];
                for (product, sum) in products.iter().zip(acc.chunks_exact_mut(S::LANES)) {
                    product.add_to(sum);
                }
            }
        });
        TOKENS
    }
}

fn block_bytes<T: Pod>(row: &[T]) -> &[u8] {
    cast_slice(&row[..row.len().min(BLOCK_K)])
}
