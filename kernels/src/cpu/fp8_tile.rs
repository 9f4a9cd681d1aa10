//! A GEMM microkernel: a few rows of e4m3 values times a panel of float32 columns, with K = 128.

use super::simd::{E4M3_FACTOR, Isa, Vector};
use crate::contract::GROUP;

/// The most rows in a tile.
pub(super) const MAX_ROWS: usize = 8;

/// Rows of e4m3 values in float32, still too small by [`E4M3_FACTOR`].
#[repr(C, align(64))]
pub(super) struct Tile([[f32; GROUP]; MAX_ROWS]);

impl Tile {
    pub const EMPTY: Self = Self([[0.0; GROUP]; MAX_ROWS]);

    /// Converts the first `k` values of each row, and pads with zeros.
    #[inline(always)]
    pub fn fill<S: Isa>(&mut self, isa: S, codes: &[u8], stride: usize, k: usize) {
        for (index, row) in self.0.iter_mut().enumerate() {
            let (row, rest) = row.split_at_mut(k);
            for (codes, target) in
                codes[index * stride..][..k].chunks_exact(S::LANES).zip(row.chunks_exact_mut(S::LANES))
            {
                isa.load_e4m3(codes).store(target);
            }
            if !rest.is_empty() {
                rest.fill(0.0);
            }
        }
    }

    /// Multiplies `ROWS` rows from `first` on by `panel`, which is `[channel, VECTORS vectors of columns]`.
    #[inline(always)]
    pub fn multiply<S: Isa, const ROWS: usize, const VECTORS: usize>(
        &self,
        isa: S,
        first: usize,
        panel: &[f32],
    ) -> [[Vector<S>; VECTORS]; ROWS] {
        let rows = &self.0[first..first + ROWS];
        let panel = &panel[..GROUP * VECTORS * S::LANES];
        let mut acc = [[isa.splat(0.0); VECTORS]; ROWS];
        // Unrolling by four keeps the loop's overhead from competing with the FMAs.
        for step in 0..GROUP / 4 {
            for channel in 4 * step..4 * step + 4 {
                let columns = isa.load_several::<VECTORS>(&panel[channel * VECTORS * S::LANES..]);
                for row in 0..ROWS {
                    let code = isa.splat(rows[row][channel]);
                    for vector in 0..VECTORS {
                        acc[row][vector] = columns[vector].mul_add(code, acc[row][vector]);
                    }
                }
            }
        }
        acc
    }
}

/// Writes `scale` times up to 128 e4m3 values into one column of a panel that is `columns` wide.
#[inline(always)]
pub(super) fn pack_column<S: Isa>(isa: S, codes: &[u8], scale: f32, column: &mut [f32], columns: usize) {
    let mut widened = [0.0; GROUP];
    for (codes, target) in codes.chunks_exact(S::LANES).zip(widened.chunks_exact_mut(S::LANES)) {
        (isa.load_e4m3(codes) * (scale * E4M3_FACTOR)).store(target);
    }
    for (channel, value) in widened.into_iter().enumerate() {
        column[channel * columns] = value;
    }
}
