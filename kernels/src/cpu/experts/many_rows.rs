//! Many rows against a band, as in prefill: a lane is a row, and each widened weight serves them all.

use super::{BAND, BandSums, Codes};
use crate::contract::GROUP;
use crate::cpu::fp8_tile::{MAX_ROWS, Tile, pack_column};
use crate::cpu::simd::{E4M3_FACTOR, Isa, Scratch, vectorized};

/// The rows, widened, scaled and padded with zeros to whole vectors.
pub(super) struct ManyRows {
    /// For each slab, panels `[channel, row]` of two vectors of rows, and a last one of one if no more are left.
    panels: Scratch,
    rows: usize,
    padded: usize,
}

impl ManyRows {
    pub fn new<S: Isa>(isa: S, x: Codes) -> Self {
        let padded = x.rows.next_multiple_of(S::LANES);
        let slabs = x.slabs().count();
        let mut panels = Scratch::new(slabs * GROUP * padded);
        vectorized!(isa, {
            for (slab, channels) in x.slabs() {
                for row in 0..x.rows {
                    let codes = &x.codes[row * x.stride..][channels.clone()];
                    let first = row - row % (2 * S::LANES);
                    let column = &mut panels[(slab * padded + first) * GROUP + row - first..];
                    pack_column(
                        isa,
                        codes,
                        x.scales[row * slabs + slab],
                        column,
                        (padded - first).min(2 * S::LANES),
                    );
                }
            }
        });
        Self { panels, rows: x.rows, padded }
    }

    pub fn multiply<S: Isa>(&self, isa: S, band: Codes) -> Vec<BandSums> {
        let mut totals = Scratch::new(BAND * self.padded);
        let mut tile = Tile::EMPTY;
        vectorized!(isa, {
            for (slab, channels) in band.slabs() {
                let panels = &self.panels[slab * GROUP * self.padded..][..GROUP * self.padded];
                let scale = band.scales[slab] * E4M3_FACTOR;
                for first in (0..band.rows).step_by(MAX_ROWS) {
                    let codes = &band.codes[first * band.stride + channels.start..];
                    tile.fill(isa, codes, band.stride, channels.len());
                    for row in 0..MAX_ROWS {
                        isa.prefetch(
                            codes
                                .get(row * band.stride + GROUP..row * band.stride + 2 * GROUP)
                                .unwrap_or_default(),
                        );
                    }
                    for (index, panel) in panels.chunks(2 * S::LANES * GROUP).enumerate() {
                        let totals = &mut totals[first * self.padded + index * 2 * S::LANES..];
                        match (panel.len() == S::LANES * GROUP, S::MANY_REGISTERS) {
                            (true, _) => self.add::<S, 8, 1>(isa, &tile, panel, scale, totals),
                            (false, true) => self.add::<S, 8, 2>(isa, &tile, panel, scale, totals),
                            (false, false) => self.add::<S, 4, 2>(isa, &tile, panel, scale, totals),
                        }
                    }
                }
            }
        });
        (0..self.rows).map(|row| std::array::from_fn(|weight| totals[weight * self.padded + row])).collect()
    }

    /// `totals[weight, row] += scale · tile · panel`.
    #[inline(always)]
    fn add<S: Isa, const WEIGHTS: usize, const VECTORS: usize>(
        &self,
        isa: S,
        tile: &Tile,
        panel: &[f32],
        scale: f32,
        totals: &mut [f32],
    ) {
        for first in (0..MAX_ROWS).step_by(WEIGHTS) {
            let products = tile.multiply::<S, WEIGHTS, VECTORS>(isa, first, panel);
            for (weight, products) in products.iter().enumerate() {
                let totals = &mut totals[(first + weight) * self.padded..][..VECTORS * S::LANES];
                for (product, total) in products.iter().zip(totals.chunks_exact_mut(S::LANES)) {
                    product.mul_add(isa.splat(scale), isa.load(total)).store(total);
                }
            }
        }
    }
}
