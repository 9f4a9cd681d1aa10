//! The GEMM of a few rows, as in decode. It vectorises along K, and converts the weights in registers.

use super::operand::{Accumulators, BLOCK_N, Fp8Rows};
use crate::cpu::simd::{E4M3_FACTOR, Isa, Scratch, vectorized};

/// The weight rows of a register tile.
const TILE_WEIGHTS: usize = 4;

/// The activations, dequantised to float32.
pub(super) struct FewRows {
    /// `[rows, k]`.
    values: Scratch,
    rows: usize,
}

impl FewRows {
    pub fn new<S: Isa>(isa: S, x: Fp8Rows) -> Self {
        let mut values = Scratch::new(x.rows * x.k);
        let k_blocks = x.k_blocks().count();
        vectorized!(isa, {
            for row in 0..x.rows {
                for (k_block, channels) in x.k_blocks() {
                    for at in channels.step_by(S::LANES) {
                        let value = isa.load_e4m3(&x.codes[row * x.stride + at..])
                            * (x.scales[row * k_blocks + k_block] * E4M3_FACTOR);
                        value.store(&mut values[row * x.k + at..]);
                    }
                }
            }
        });
        Self { values, rows: x.rows }
    }

    pub fn multiply<S: Isa>(&self, isa: S, w_block: Fp8Rows) -> Vec<Accumulators> {
        let mut acc = vec![[0.0; BLOCK_N]; self.rows];
        let most = if S::MANY_REGISTERS { 4 } else { 2 };
        for first in (0..w_block.rows).step_by(TILE_WEIGHTS) {
            for (values, acc) in self.values.chunks(most * w_block.k).zip(acc.chunks_mut(most)) {
                let tile = [tile::<S, 1>, tile::<S, 2>, tile::<S, 3>, tile::<S, 4>][acc.len() - 1];
                tile(isa, values, w_block, first, acc);
            }
        }
        acc
    }
}

/// Multiplies `ROWS` rows by the weight rows from `first` on, and prefetches the next weight rows meanwhile.
fn tile<S: Isa, const ROWS: usize>(
    isa: S,
    values: &[f32],
    w_block: Fp8Rows,
    first: usize,
    acc: &mut [Accumulators],
) {
    vectorized!(isa, {
        let (codes, next) = w_block.codes[first * w_block.k..].split_at(TILE_WEIGHTS * w_block.k);
        let mut partial = [[isa.splat(0.0); TILE_WEIGHTS]; ROWS];
        for (k_block, channels) in w_block.k_blocks() {
            isa.prefetch(
                next.get(TILE_WEIGHTS * channels.start..TILE_WEIGHTS * channels.end).unwrap_or_default(),
            );
            // Equal lengths let the compiler drop the loop's bounds checks.
            let start = channels.start;
            let k = channels.len();
            let mut weights: [&[u8]; TILE_WEIGHTS] = [&[]; TILE_WEIGHTS];
            let mut rows: [&[f32]; ROWS] = [&[]; ROWS];
            for (index, weight) in weights.iter_mut().enumerate() {
                *weight = &codes[index * w_block.k + start..][..k];
            }
            for (index, row) in rows.iter_mut().enumerate() {
                *row = &values[index * w_block.k + start..][..k];
            }
            let scale = w_block.scales[k_block] * E4M3_FACTOR;
            for step in 0..k / S::LANES {
                let lanes = step * S::LANES..(step + 1) * S::LANES;
                let mut scaled = [isa.splat(0.0); ROWS];
                for row in 0..ROWS {
                    scaled[row] = isa.load(&rows[row][lanes.clone()]) * scale;
                }
                for weight in 0..TILE_WEIGHTS {
                    let widened = isa.load_e4m3(&weights[weight][lanes.clone()]);
                    for row in 0..ROWS {
                        partial[row][weight] = widened.mul_add(scaled[row], partial[row][weight]);
                    }
                }
            }
        }
        for row in 0..ROWS {
            for weight in 0..TILE_WEIGHTS {
                acc[row][first + weight] = partial[row][weight].sum();
            }
        }
    });
}
