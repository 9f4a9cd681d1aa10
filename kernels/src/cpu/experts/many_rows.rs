//! The GEMM of many rows, as in prefill. It vectorises along M, so each converted weight serves all rows.

use super::operand::{Accumulators, BLOCK_N, Fp8Rows};
use crate::contract::GROUP;
use crate::cpu::fp8_tile::{MAX_ROWS, Tile, pack_column};
use crate::cpu::simd::{E4M3_FACTOR, Isa, Scratch, vectorized};

/// The activations, dequantised to float32 and padded with zero rows to whole vectors.
pub(super) struct ManyRows {
    /// For each K block, panels `[channel, row]` of two vectors of rows. The last panel may have only one.
    panels: Scratch,
    rows: usize,
    padded: usize,
}

impl ManyRows {
    pub fn new<S: Isa>(isa: S, x: Fp8Rows) -> Self {
        let padded = x.rows.next_multiple_of(S::LANES);
        let k_blocks = x.k_blocks().count();
        let mut panels = Scratch::new(k_blocks * GROUP * padded);
        vectorized!(isa, {
            for (k_block, channels) in x.k_blocks() {
                for row in 0..x.rows {
                    let codes = &x.codes[row * x.stride..][channels.clone()];
                    let first = row - row % (2 * S::LANES);
                    let column = &mut panels[(k_block * padded + first) * GROUP + row - first..];
                    let columns = (padded - first).min(2 * S::LANES);
                    pack_column(isa, codes, x.scales[row * k_blocks + k_block], column, columns);
                }
            }
        });
        Self { panels, rows: x.rows, padded }
    }

    pub fn multiply<S: Isa>(&self, isa: S, w_block: Fp8Rows) -> Vec<Accumulators> {
        let mut acc = Scratch::new(BLOCK_N * self.padded);
        let mut tile = Tile::EMPTY;
        vectorized!(isa, {
            for (k_block, channels) in w_block.k_blocks() {
                let panels = &self.panels[k_block * GROUP * self.padded..][..GROUP * self.padded];
                let scale = w_block.scales[k_block] * E4M3_FACTOR;
                for first in (0..w_block.rows).step_by(MAX_ROWS) {
                    let codes = &w_block.codes[first * w_block.stride + channels.start..];
                    tile.fill(isa, codes, w_block.stride, channels.len());
                    for row in 0..MAX_ROWS {
                        let next = row * w_block.stride + GROUP;
                        isa.prefetch(codes.get(next..next + GROUP).unwrap_or_default());
                    }
                    for (index, panel) in panels.chunks(2 * S::LANES * GROUP).enumerate() {
                        let acc = &mut acc[first * self.padded + index * 2 * S::LANES..];
                        match (panel.len() == S::LANES * GROUP, S::MANY_REGISTERS) {
                            (true, _) => self.add::<S, 8, 1>(isa, &tile, panel, scale, acc),
                            (false, true) => self.add::<S, 8, 2>(isa, &tile, panel, scale, acc),
                            (false, false) => self.add::<S, 4, 2>(isa, &tile, panel, scale, acc),
                        }
                    }
                }
            }
        });
        (0..self.rows).map(|row| std::array::from_fn(|weight| acc[weight * self.padded + row])).collect()
    }

    /// `acc[weight, row] += scale · tile · panel`.
    #[inline(always)]
    fn add<S: Isa, const WEIGHTS: usize, const VECTORS: usize>(
        &self,
        isa: S,
        tile: &Tile,
        panel: &[f32],
        scale: f32,
        acc: &mut [f32],
    ) {
        for first in (0..MAX_ROWS).step_by(WEIGHTS) {
            let partial = tile.multiply::<S, WEIGHTS, VECTORS>(isa, first, panel);
            for (weight, partial) in partial.iter().enumerate() {
                let acc = &mut acc[(first + weight) * self.padded..][..VECTORS * S::LANES];
                for (product, total) in partial.iter().zip(acc.chunks_exact_mut(S::LANES)) {
                    product.mul_add(isa.splat(scale), isa.load(total)).store(total);
                }
            }
        }
    }
}
