//! Attention's two GEMMs, Q K^T and P V, one register tile at a time.

use super::sequence::WIDTH;
use crate::cpu::simd::{Isa, Lookahead, MAX_LANES, vectorized};

/// The most rows in a panel.
pub(super) const PANEL: usize = 2 * MAX_LANES;
/// The rows that [`add_values`] takes together.
pub(super) const ROW_GROUP: usize = 4;

/// A number for each row of a panel.
pub(super) type PanelRow = [f32; PANEL];

/// A number for the even and for the odd channels of each row of a panel.
pub(super) type PairedRow = [f32; 2 * PANEL];

/// `logits[key, row, c % 2] += Σ entries[key, first_channel + c] · queries[c, row]`, for `KEYS` keys. Channel 0
/// overwrites the logits.
///
/// A row has two lanes, so the rows fill `VECTORS` vectors with half as many broadcasts for each multiply-add.
pub(super) fn add_logits<S: Isa, const KEYS: usize, const VECTORS: usize>(
    isa: S,
    entries: &[[f32; WIDTH]],
    first_channel: usize,
    queries: &[f32],
    logits: &mut [PairedRow],
    upcoming: &[u8],
) {
    vectorized!(isa, {
        let pairs = entries[..KEYS].as_flattened()[first_channel..].as_chunks::<2>().0;
        let steps = queries.chunks_exact(VECTORS * S::LANES);
        let mut acc = [[isa.splat(0.0); VECTORS]; KEYS];
        let mut lookahead = Lookahead::new(upcoming, steps.len());
        for (column, rows) in pairs.windows((KEYS - 1) * WIDTH / 2 + 1).zip(steps) {
            lookahead.advance(isa);
            let rows = isa.load_several::<VECTORS>(rows);
            for key in 0..KEYS {
                let entry = isa.splat_pair(column[key * WIDTH / 2]);
                for vector in 0..VECTORS {
                    acc[key][vector] = rows[vector].mul_add(entry, acc[key][vector]);
                }
            }
        }
        for (acc, logits) in acc.iter().zip(&mut logits[..KEYS]) {
            for (&sum, logits) in acc.iter().zip(logits.chunks_exact_mut(S::LANES)) {
                if first_channel == 0 { sum.store(logits) } else { sum.add_to(logits) }
            }
        }
    });
}

/// `values[row, c] = values[row, c] · rescales[row] + Σ weights[key, row] · entries[key, c]`, for one group of a
/// panel's rows and `VECTORS` vectors of channels.
pub(super) fn add_values<S: Isa, const VECTORS: usize>(
    isa: S,
    entries: &[[f32; WIDTH]],
    weights: &[PanelRow],
    rescales: &PanelRow,
    (group, first_channel): (usize, usize),
    values: &mut [[f32; WIDTH]; ROW_GROUP],
    upcoming: &[u8],
) {
    const { assert!(WIDTH.is_multiple_of(VECTORS * S::LANES)) };
    vectorized!(isa, {
        let channels = first_channel..first_channel + VECTORS * S::LANES;
        let mut acc = [[isa.splat(0.0); VECTORS]; ROW_GROUP];
        let mut lookahead = Lookahead::new(upcoming, entries.len());
        for (entry, weights) in entries.iter().zip(weights) {
            lookahead.advance(isa);
            let entry = isa.load_several::<VECTORS>(&entry[channels.clone()]);
            let weights = &weights.as_chunks::<ROW_GROUP>().0[group];
            for row in 0..ROW_GROUP {
                let weight = isa.splat(weights[row]);
                for vector in 0..VECTORS {
                    acc[row][vector] = entry[vector].mul_add(weight, acc[row][vector]);
                }
            }
        }
        for (row, values) in values.iter_mut().enumerate() {
            let rescale = isa.splat(rescales[group * ROW_GROUP + row]);
            for (&sum, values) in acc[row].iter().zip(values[channels.clone()].chunks_exact_mut(S::LANES)) {
                isa.load(values).mul_add(rescale, sum).store(values);
            }
        }
    });
}
