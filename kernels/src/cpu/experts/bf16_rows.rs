//! The GEMM of many rows on a bf16 unit. The codes are multiplied as they are, and each K block's sums then scaled.

use super::operand::{Accumulators, BLOCK_N, Fp8Rows};
use crate::contract::GROUP;
use crate::cpu::bf16::{Bf16Unit, Matrix, Product, TILE, Upcoming, pack_column};
use crate::cpu::simd::{Isa, Scratch, vectorized};

/// The pairs of a K block.
const PAIRS: usize = GROUP / 2;

/// The activations in bf16, padded with zero rows to whole tiles.
pub(super) struct Bf16Rows<'a> {
    unit: &'a dyn Bf16Unit,
    /// `[k_block, pair, row]`.
    panels: Scratch,
    /// `[k_block, row]`.
    scales: Scratch,
    rows: usize,
    padded: usize,
}

impl<'a> Bf16Rows<'a> {
    pub fn new(unit: &'a dyn Bf16Unit, x: Fp8Rows) -> Self {
        let padded = x.rows.next_multiple_of(TILE);
        let k_blocks = x.k_blocks().count();
        let mut panels = Scratch::new(k_blocks * PAIRS * padded);
        let mut scales = Scratch::new(k_blocks * padded);
        let mut widened = Scratch::new(x.rows * PAIRS);
        for (k_block, channels) in x.k_blocks() {
            let codes = Matrix { values: &x.codes[channels.start..], stride: x.stride };
            unit.widen_e4m3(
                [x.rows, channels.len()],
                codes,
                Matrix { values: widened.pairs_mut(), stride: PAIRS },
            );
            for (row, pairs) in widened.pairs().chunks_exact(PAIRS).enumerate() {
                let column = &mut panels.pairs_mut()[k_block * PAIRS * padded + row..];
                pack_column(&pairs[..channels.len() / 2], column, padded);
                scales[k_block * padded + row] = x.scales[row * k_blocks + k_block];
            }
        }
        Self { unit, panels, scales, rows: x.rows, padded }
    }

    pub fn multiply<S: Isa>(&self, isa: S, w_block: Fp8Rows) -> Vec<Accumulators> {
        let padded = self.padded;
        // These three have a row for each weight row.
        let mut widened = Scratch::new(BLOCK_N * PAIRS);
        let mut partial = Scratch::new(BLOCK_N * padded);
        let mut acc = Scratch::new(BLOCK_N * padded);
        for (k_block, channels) in w_block.k_blocks() {
            let codes = Matrix { values: &w_block.codes[channels.start..], stride: w_block.stride };
            let target = Matrix { values: widened.pairs_mut(), stride: PAIRS };
            self.unit.widen_e4m3([w_block.rows, channels.len()], codes, target);
            let next: [&[u8]; BLOCK_N] = std::array::from_fn(|row| {
                let start = row * w_block.stride + channels.end;
                w_block.codes.get(start..start + GROUP).unwrap_or_default()
            });
            let product = Product {
                rows: w_block.rows.next_multiple_of(TILE),
                columns: padded,
                pairs: (channels.len() / 2).next_multiple_of(TILE),
                a: Matrix { values: widened.pairs(), stride: PAIRS },
                b: Matrix { values: &self.panels.pairs()[k_block * PAIRS * padded..], stride: padded },
                c: Matrix { values: &mut partial, stride: padded },
                adds: false,
            };
            self.unit.multiply(product, &mut Upcoming::new(&next));
            vectorized!(isa, {
                for row in isa.steps(padded) {
                    let scales = isa.load(&self.scales[k_block * padded + row..]) * w_block.scales[k_block];
                    for (partial, total) in partial.chunks_exact(padded).zip(acc.chunks_exact_mut(padded)) {
                        let total = &mut total[row..][..S::LANES];
                        isa.load(&partial[row..][..S::LANES]).mul_add(scales, isa.load(total)).store(total);
                    }
                }
            });
        }
        (0..self.rows).map(|row| std::array::from_fn(|weight| acc[weight * padded + row])).collect()
    }
}
