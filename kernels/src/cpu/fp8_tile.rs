//! The product of a few rows of e4m3 codes with a panel of float32 columns, 128 channels deep.

use super::simd::{E4M3_FACTOR, Isa, Vector};
use crate::contract::GROUP;

/// The most rows in a tile.
pub(super) const MAX_ROWS: usize = 8;

/// Rows of codes, widened but still [`E4M3_FACTOR`] too small.
#[repr(C, align(64))]
pub(super) struct Tile([[f32; GROUP]; MAX_ROWS]);

impl Tile {
    pub const EMPTY: Self = Self([[0.0; GROUP]; MAX_ROWS]);

    /// Takes `depth` codes from the start of each row, and zeros after them.
    #[inline(always)]
    pub fn fill<S: Isa>(&mut self, isa: S, codes: &[u8], stride: usize, depth: usize) {
        for (index, row) in self.0.iter_mut().enumerate() {
            let (row, rest) = row.split_at_mut(depth);
            for (codes, target) in
                codes[index * stride..][..depth].chunks_exact(S::LANES).zip(row.chunks_exact_mut(S::LANES))
            {
                isa.load_e4m3(codes).store(target);
            }
            if !rest.is_empty() {
                rest.fill(0.0);
            }
        }
    }

    /// The products of `ROWS` rows from `first` on with `panel`, which is `[channel, VECTORS vectors of columns]`.
    #[inline(always)]
    pub fn multiply<S: Isa, const ROWS: usize, const VECTORS: usize>(
        &self,
        isa: S,
        first: usize,
        panel: &[f32],
    ) -> [[Vector<S>; VECTORS]; ROWS] {
        let rows = &self.0[first..first + ROWS];
        let panel = &panel[..GROUP * VECTORS * S::LANES];
        let mut sums = [[isa.splat(0.0); VECTORS]; ROWS];
        // Four channels to a turn keep the loop's own instructions out of the way of the multiply-adds.
        for turn in 0..GROUP / 4 {
            for channel in 4 * turn..4 * turn + 4 {
                let columns = isa.load_several::<VECTORS>(&panel[channel * VECTORS * S::LANES..]);
                for row in 0..ROWS {
                    let code = isa.splat(rows[row][channel]);
                    for vector in 0..VECTORS {
                        sums[row][vector] = columns[vector].mul_add(code, sums[row][vector]);
                    }
                }
            }
        }
        sums
    }
}

/// Writes `scale` times up to 128 codes into one column of a panel that is `columns` wide.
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
