//! The product of a block of tokens with the projection, and each token's sum of squares.
//!
//! Both operands are contiguous along the sum, so a register tile holds dot products in the making and neither is
//! transposed. The streams are widened a slab at a time, which stays in the first-level cache while the
//! projection's rows pass over it. A token's sums do not depend on which others share its block.

use super::{BLOCK, PerToken};
use crate::cpu::simd::{Element, Isa, Scratch, vectorized};

/// Channels in a slab.
const SLAB: usize = 384;
/// Tokens in a register tile.
const TILE_TOKENS: usize = 4;

/// Projects blocks of tokens on `MIXES` rows.
pub(super) struct Projector<'a, const MIXES: usize> {
    /// `[MIXES, width]`.
    projection: &'a [f32],
    /// A multiple of 32, and so of every vector.
    width: usize,
    /// `[BLOCK, SLAB]`.
    slab: Scratch,
    /// `[MIXES, BLOCK]` vectors, whose lanes are still to be summed.
    sums: Scratch,
}

impl<'a, const MIXES: usize> Projector<'a, MIXES> {
    pub fn new<S: Isa>(projection: &'a [f32], width: usize) -> Self {
        Self {
            projection,
            width,
            slab: Scratch::new(BLOCK * SLAB),
            sums: Scratch::new(MIXES * BLOCK * S::LANES),
        }
    }

    /// The products and the sums of squares of up to [`BLOCK`] tokens.
    pub fn project<S: Isa, T: Element>(&mut self, isa: S, streams: &[T]) -> ([PerToken; MIXES], PerToken) {
        let (width, tokens) = (self.width, streams.len() / self.width);
        let mut squares = [isa.splat(0.0); BLOCK];
        self.sums.fill(0.0);
        for start in (0..width).step_by(SLAB) {
            let end = width.min(start + SLAB);
            let slab = self.slab.as_chunks_mut::<SLAB>().0;
            vectorized!(isa, {
                for ((token, widened), squares) in streams.chunks_exact(width).zip(slab).zip(&mut squares) {
                    let mut sum = isa.splat(0.0);
                    for (source, target) in
                        token[start..end].chunks_exact(S::LANES).zip(widened.chunks_exact_mut(S::LANES))
                    {
                        let value = isa.load(source);
                        value.store(target);
                        sum = value.mul_add(value, sum);
                    }
                    *squares = *squares + sum;
                    isa.prefetch(&token[end..width.min(end + SLAB)]);
                }
            });
            match (MIXES.is_multiple_of(6), S::MANY_REGISTERS) {
                (true, true) => self.add_slab::<S, 6>(isa, tokens, start, end),
                (true, false) => self.add_slab::<S, 3>(isa, tokens, start, end),
                (false, true) => self.add_slab::<S, 4>(isa, tokens, start, end),
                (false, false) => self.add_slab::<S, 2>(isa, tokens, start, end),
            }
        }
        let (mut products, mut totals) = ([[0.0; BLOCK]; MIXES], [0.0; BLOCK]);
        vectorized!(isa, {
            for token in 0..tokens {
                totals[token] = squares[token].sum();
                for (mix, products) in products.iter_mut().enumerate() {
                    products[token] = isa.load(&self.sums[(mix * BLOCK + token) * S::LANES..]).sum();
                }
            }
        });
        (products, totals)
    }

    fn add_slab<S: Isa, const ROWS: usize>(&mut self, isa: S, tokens: usize, start: usize, end: usize) {
        let slab = self.slab.as_chunks().0;
        let tiled = tokens - tokens % TILE_TOKENS;
        for (group, sums) in self.sums.chunks_exact_mut(ROWS * BLOCK * S::LANES).enumerate() {
            let rows =
                std::array::from_fn(|row| &self.projection[(group * ROWS + row) * self.width..][start..end]);
            for token in (0..tiled).step_by(TILE_TOKENS) {
                add_tile::<S, ROWS, TILE_TOKENS>(isa, &rows, &slab[token..], &mut sums[token * S::LANES..]);
            }
            for token in tiled..tokens {
                add_tile::<S, ROWS, 1>(isa, &rows, &slab[token..], &mut sums[token * S::LANES..]);
            }
        }
    }
}

/// Adds the lanewise products of `rows` and the slab's first `TOKENS` tokens to `sums`, `[ROWS, BLOCK]` vectors.
fn add_tile<S: Isa, const ROWS: usize, const TOKENS: usize>(
    isa: S,
    rows: &[&[f32]; ROWS],
    slab: &[[f32; SLAB]],
    sums: &mut [f32],
) {
    vectorized!(isa, {
        let (slab, depth) = (&slab[..TOKENS], rows[0].len().min(SLAB));
        let rows = rows.map(|row| &row[..depth]);
        let mut tile = [[isa.splat(0.0); TOKENS]; ROWS];
        for step in 0..depth / S::LANES {
            let lanes = step * S::LANES..(step + 1) * S::LANES;
            let mut weights = [isa.splat(0.0); ROWS];
            for row in 0..ROWS {
                weights[row] = isa.load(&rows[row][lanes.clone()]);
            }
            for token in 0..TOKENS {
                let value = isa.load(&slab[token][lanes.clone()]);
                for row in 0..ROWS {
                    tile[row][token] = value.mul_add(weights[row], tile[row][token]);
                }
            }
        }
        let sums = &mut sums[..((ROWS - 1) * BLOCK + TOKENS) * S::LANES];
        for (row, tile) in tile.iter().enumerate() {
            for (token, &sum) in tile.iter().enumerate() {
                let target = &mut sums[(row * BLOCK + token) * S::LANES..];
                (isa.load(target) + sum).store(target);
            }
        }
    });
}
