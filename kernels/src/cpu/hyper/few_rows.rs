//! The projection of `hc/head`, which has so few rows that all their accumulators fit in registers.

use super::{BLOCK, PerToken};
use crate::contract::STREAMS;
use crate::cpu::simd::{Element, Isa, Lookahead, vectorized};

/// The K block. Short sums have less rounding error than one long one.
const BLOCK_K: usize = 1536;

/// Returns the projections and the sums of squares of a block's tokens, taken `TOKENS` at a time. It prefetches
/// `upcoming`.
pub(super) fn project<S: Isa, T: Element, const TOKENS: usize>(
    isa: S,
    projection: &[f32],
    streams: &[T],
    width: usize,
    upcoming: &[T],
) -> ([PerToken; STREAMS], PerToken) {
    let tokens = streams.len() / width;
    let mut results = [[0.0; BLOCK]; STREAMS + 1];
    let mut lookahead = Lookahead::new(upcoming, tokens.div_ceil(TOKENS) * width / S::LANES);
    for first in (0..tokens).step_by(TOKENS) {
        // For each token, a vector for each row and then one for the squares.
        let mut sums = [[isa.splat(0.0); STREAMS + 1]; TOKENS];
        for start in (0..width).step_by(BLOCK_K) {
            let rows: [_; STREAMS] = std::array::from_fn(|row| &projection[row * width + start..]);
            // A partial tile repeats its last token.
            let values: [_; TOKENS] =
                std::array::from_fn(|token| &streams[(first + token).min(tokens - 1) * width + start..]);
            vectorized!(isa, {
                let mut rows = rows;
                let mut values = values;
                let mut ahead = lookahead;
                let k = BLOCK_K.min(width - start);
                // Equal lengths let the compiler drop the loop's bounds checks.
                for row in &mut rows {
                    *row = &row[..k];
                }
                for values in &mut values {
                    *values = &values[..k];
                }
                let mut tile = [[isa.splat(0.0); STREAMS + 1]; TOKENS];
                for step in 0..k / S::LANES {
                    let lanes = step * S::LANES..(step + 1) * S::LANES;
                    ahead.advance(isa);
                    for token in 0..TOKENS {
                        let value = isa.load(&values[token][lanes.clone()]);
                        for row in 0..STREAMS {
                            tile[token][row] =
                                value.mul_add(isa.load(&rows[row][lanes.clone()]), tile[token][row]);
                        }
                        tile[token][STREAMS] = value.mul_add(value, tile[token][STREAMS]);
                    }
                }
                for (sum, &own) in sums.as_flattened_mut().iter_mut().zip(tile.as_flattened()) {
                    *sum = *sum + own;
                }
                lookahead = ahead;
            });
        }
        vectorized!(isa, {
            for (token, sums) in (first..tokens).zip(sums) {
                for (result, sum) in results.iter_mut().zip(sums) {
                    result[token] = sum.sum();
                }
            }
        });
    }
    let [products @ .., squares] = results;
    (products, squares)
}
