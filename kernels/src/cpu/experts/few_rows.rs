//! A few rows against a band, as in decode: a lane is a channel, and weights are widened in registers.

use super::{BAND, BandSums, Codes};
use crate::cpu::simd::{E4M3_FACTOR, Isa, Scratch, vectorized};

/// The weight rows of a register tile.
const TILE_WEIGHTS: usize = 4;

/// The rows, widened and scaled.
pub(super) struct FewRows {
    /// `[rows, depth]`.
    values: Scratch,
    rows: usize,
}

impl FewRows {
    pub fn new<S: Isa>(isa: S, x: Codes) -> Self {
        let mut values = Scratch::new(x.rows * x.depth);
        let slabs = x.slabs().count();
        vectorized!(isa, {
            for row in 0..x.rows {
                for (slab, channels) in x.slabs() {
                    for at in channels.step_by(S::LANES) {
                        let value = isa.load_e4m3(&x.codes[row * x.stride + at..])
                            * (x.scales[row * slabs + slab] * E4M3_FACTOR);
                        value.store(&mut values[row * x.depth + at..]);
                    }
                }
            }
        });
        Self { values, rows: x.rows }
    }

    pub fn multiply<S: Isa>(&self, isa: S, band: Codes) -> Vec<BandSums> {
        let mut sums = vec![[0.0; BAND]; self.rows];
        let most = if S::MANY_REGISTERS { 4 } else { 2 };
        for first in (0..band.rows).step_by(TILE_WEIGHTS) {
            for (values, sums) in self.values.chunks(most * band.depth).zip(sums.chunks_mut(most)) {
                let tile = [tile::<S, 1>, tile::<S, 2>, tile::<S, 3>, tile::<S, 4>][sums.len() - 1];
                tile(isa, values, band, first, sums);
            }
        }
        sums
    }
}

/// The products of `ROWS` rows with the weight rows from `first` on. The next weight rows are prefetched meanwhile.
fn tile<S: Isa, const ROWS: usize>(isa: S, values: &[f32], band: Codes, first: usize, sums: &mut [BandSums]) {
    vectorized!(isa, {
        let (codes, next) = band.codes[first * band.depth..].split_at(TILE_WEIGHTS * band.depth);
        let mut totals = [[isa.splat(0.0); TILE_WEIGHTS]; ROWS];
        for (slab, channels) in band.slabs() {
            isa.prefetch(
                next.get(TILE_WEIGHTS * channels.start..TILE_WEIGHTS * channels.end).unwrap_or_default(),
            );
            // Equal lengths let the compiler drop the loop's bounds checks.
            let start = channels.start;
            let depth = channels.len();
            let (mut weights, mut rows): ([&[u8]; TILE_WEIGHTS], [&[f32]; ROWS]) =
                ([&[]; TILE_WEIGHTS], [&[]; ROWS]);
            for (index, weight) in weights.iter_mut().enumerate() {
                *weight = &codes[index * band.depth + start..][..depth];
            }
            for (index, row) in rows.iter_mut().enumerate() {
                *row = &values[index * band.depth + start..][..depth];
            }
            let scale = band.scales[slab] * E4M3_FACTOR;
            for step in 0..depth / S::LANES {
                let lanes = step * S::LANES..(step + 1) * S::LANES;
                let mut scaled = [isa.splat(0.0); ROWS];
                for row in 0..ROWS {
                    scaled[row] = isa.load(&rows[row][lanes.clone()]) * scale;
                }
                for weight in 0..TILE_WEIGHTS {
                    let widened = isa.load_e4m3(&weights[weight][lanes.clone()]);
                    for row in 0..ROWS {
                        totals[row][weight] = widened.mul_add(scaled[row], totals[row][weight]);
                    }
                }
            }
        }
        for row in 0..ROWS {
            for weight in 0..TILE_WEIGHTS {
                sums[row][first + weight] = totals[row][weight].sum();
            }
        }
    });
}
