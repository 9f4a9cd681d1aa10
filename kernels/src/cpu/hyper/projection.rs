//! The product of a block of tokens with the projection, and each token's sum of squares.
//!
//! Both operands are contiguous along the sum, so a register tile holds dot products in the making and neither is
//! transposed. The streams are widened a slab at a time, which stays in the first-level cache while the
//! projection's rows pass over it. The projection may outgrow the second-level cache, so each stretch of it
//! serves the whole block before the next is read. A token's sums do not depend on which others share its block.

use std::ops::Range;

use bytemuck::{Pod, cast_slice};

use super::{BLOCK, PerToken};
use crate::cpu::simd::{Element, Isa, Lookahead, Scratch, vectorized};

const SLAB_CHANNELS: usize = 384;
const SLAB_TOKENS: usize = 16;
/// Tokens in a register tile.
const TILE_TOKENS: usize = 4;

type SlabRow = [f32; SLAB_CHANNELS];

/// Projects blocks of tokens on `MIXES` rows.
pub(super) struct Projector<'a, const MIXES: usize> {
    /// `[MIXES, width]`.
    projection: &'a [f32],
    /// A multiple of 32, and so of every vector.
    width: usize,
    slab: Scratch,
    /// For each token, a vector for each row and then one for the squares. Their lanes are summed at the end.
    sums: Scratch,
}

impl<'a, const MIXES: usize> Projector<'a, MIXES> {
    /// A projector for blocks of up to `tokens` tokens.
    pub fn new<S: Isa>(projection: &'a [f32], width: usize, tokens: usize) -> Self {
        let slab = Scratch::new(tokens.min(SLAB_TOKENS) * SLAB_CHANNELS);
        Self { projection, width, slab, sums: Scratch::new(tokens * Self::sums_per_token::<S>()) }
    }

    const fn sums_per_token<S: Isa>() -> usize {
        (MIXES + 1) * S::LANES
    }

    /// The products and the sums of squares of one block.
    pub fn project<S: Isa, T: Element>(&mut self, isa: S, streams: &[T]) -> ([PerToken; MIXES], PerToken) {
        let width = self.width;
        let tokens = streams.len() / self.width;
        self.sums.fill(0.0);
        for start in (0..width).step_by(SLAB_CHANNELS) {
            let channels = start..width.min(start + SLAB_CHANNELS);
            for first in (0..tokens).step_by(SLAB_TOKENS) {
                let slab_tokens = first..tokens.min(first + SLAB_TOKENS);
                vectorized!(isa, self.fill_slab(isa, streams, slab_tokens.clone(), channels.clone()));
                // The next slab has the next tokens, or else the first ones' next channels.
                let next =
                    if slab_tokens.end < tokens { slab_tokens.end * width + start } else { channels.end };
                let tokens_ahead = streams[next..].chunks(width).take(SLAB_TOKENS);
                // Each slab also takes its share of the rows of the projection's next stretch.
                let share = MIXES.div_ceil(tokens.div_ceil(SLAB_TOKENS));
                let rows_ahead = self.projection[channels.end..]
                    .chunks(width)
                    .skip(first / SLAB_TOKENS * share)
                    .take(share);
                let mut upcoming = [
                    &mut tokens_ahead.map(slab_bytes) as &mut dyn Iterator<Item = _>,
                    &mut rows_ahead.map(slab_bytes),
                ];
                let mut next_pieces =
                    || upcoming.each_mut().map(|pieces| pieces.next().unwrap_or(cast_slice(&streams[..1])));
                let add_slab =
                    if S::MANY_REGISTERS { Self::add_slab::<S, 6> } else { Self::add_slab::<S, 3> };
                add_slab(self, isa, slab_tokens, channels.clone(), &mut next_pieces);
            }
        }
        let mut products = [[0.0; BLOCK]; MIXES];
        let mut squares = [0.0; BLOCK];
        vectorized!(isa, {
            for (token, sums) in self.sums.chunks_exact(Self::sums_per_token::<S>()).take(tokens).enumerate()
            {
                for (row, sum) in products.iter_mut().chain([&mut squares]).zip(sums.chunks_exact(S::LANES)) {
                    row[token] = isa.load(sum).sum();
                }
            }
        });
        (products, squares)
    }

    /// Widens a slab, and adds up its squares.
    #[inline(always)]
    fn fill_slab<S: Isa, T: Element>(
        &mut self,
        isa: S,
        streams: &[T],
        tokens: Range<usize>,
        channels: Range<usize>,
    ) {
        for (token, row) in tokens.zip(self.slab.as_chunks_mut::<SLAB_CHANNELS>().0) {
            let source = &streams[token * self.width..][channels.clone()];
            let mut squares = isa.splat(0.0);
            for (source, target) in source.chunks_exact(S::LANES).zip(row.chunks_exact_mut(S::LANES)) {
                let value = isa.load(source);
                value.store(target);
                squares = value.mul_add(value, squares);
            }
            squares.add_to(&mut self.sums[token * Self::sums_per_token::<S>() + MIXES * S::LANES..]);
        }
    }

    /// Multiplies the slab by `ROWS` rows at a time, and each tile prefetches two pieces of what comes next.
    fn add_slab<'p, S: Isa, const ROWS: usize>(
        &mut self,
        isa: S,
        tokens: Range<usize>,
        channels: Range<usize>,
        next_pieces: &mut dyn FnMut() -> [&'p [u8]; 2],
    ) {
        let slab = &self.slab.as_chunks().0[..tokens.len()];
        for first_row in (0..MIXES).step_by(ROWS) {
            let rows = std::array::from_fn(|row| {
                &self.projection[(first_row + row) * self.width..][channels.clone()]
            });
            let mut done = 0;
            while done < slab.len() {
                let sums = &mut self.sums
                    [(tokens.start + done) * Self::sums_per_token::<S>() + first_row * S::LANES..];
                done += if slab.len() - done >= TILE_TOKENS {
                    Self::add_tile::<S, ROWS, TILE_TOKENS>(isa, &rows, &slab[done..], sums, next_pieces())
                } else {
                    Self::add_tile::<S, ROWS, 1>(isa, &rows, &slab[done..], sums, next_pieces())
                };
            }
        }
    }

    /// Adds the lanewise products of `rows` and the slab's first `TOKENS` tokens to `sums`, and gives `TOKENS`.
    fn add_tile<S: Isa, const ROWS: usize, const TOKENS: usize>(
        isa: S,
        rows: &[&[f32]; ROWS],
        slab: &[SlabRow],
        sums: &mut [f32],
        upcoming: [&[u8]; 2],
    ) -> usize {
        vectorized!(isa, {
            // Equal, bounded lengths let the compiler drop the loop's bounds checks.
            let slab = &slab[..TOKENS];
            let depth = rows[0].len().min(SLAB_CHANNELS);
            let mut rows = *rows;
            for row in &mut rows {
                *row = &row[..depth];
            }
            let mut tile = [[isa.splat(0.0); ROWS]; TOKENS];
            let mut lookaheads = upcoming.map(|piece| Lookahead::new(piece, SLAB_CHANNELS / S::LANES));
            for step in 0..depth / S::LANES {
                lookaheads[0].advance(isa);
                lookaheads[1].advance(isa);
                let lanes = step * S::LANES..(step + 1) * S::LANES;
                let mut weights = [isa.splat(0.0); ROWS];
                for (weight, row) in weights.iter_mut().zip(rows) {
                    *weight = isa.load(&row[lanes.clone()]);
                }
                for token in 0..TOKENS {
                    let value = isa.load(&slab[token][lanes.clone()]);
                    for row in 0..ROWS {
                        tile[token][row] = value.mul_add(weights[row], tile[token][row]);
                    }
                }
            }
            for (token, products) in tile.iter().enumerate() {
                let sums = &mut sums[token * Self::sums_per_token::<S>()..][..ROWS * S::LANES];
                for (product, sum) in products.iter().zip(sums.chunks_exact_mut(S::LANES)) {
                    product.add_to(sum);
                }
            }
        });
        TOKENS
    }
}

fn slab_bytes<T: Pod>(row: &[T]) -> &[u8] {
    cast_slice(&row[..row.len().min(SLAB_CHANNELS)])
}
