//! The two matrix products, a register tile at a time.

use super::WIDTH;
use crate::cpu::simd::{Isa, Lookahead, MAX_LANES, vectorized};

/// The most rows in a panel.
pub(super) const PANEL: usize = 2 * MAX_LANES;
/// The rows that [`add_values`] takes together.
pub(super) const ROW_GROUP: usize = 4;

/// A number for each row of a panel.
pub(super) type PanelRow = [f32; PANEL];

/// `logits[key, row] += Σ entries[key, first_channel + c] · queries[c, row]`, for `KEYS` keys and two vectors.
///
/// With `IS_PAIRED` a row has two lanes, for its even and its odd channels. One vector of rows then fills two, and
/// needs no more broadcasts for each multiply-add.
pub(super) fn add_logits<S: Isa, const KEYS: usize, const IS_PAIRED: bool>(
    isa: S,
    entries: &[[f32; WIDTH]],
    first_channel: usize,
    queries: &[f32],
    logits: &mut [PanelRow],
    upcoming: &[u8],
) {
    vectorized!(isa, {
        let steps = if IS_PAIRED { 1 } else { 2 };
        let columns = entries[..KEYS].as_flattened()[first_channel..].windows((KEYS - 1) * WIDTH + 2);
        let turns = queries.chunks_exact(steps * 2 * S::LANES);
        let (mut sums, mut lookahead) = ([[isa.splat(0.0); 2]; KEYS], Lookahead::new(upcoming, turns.len()));
        for (columns, rows) in columns.step_by(2).zip(turns) {
            lookahead.advance(isa);
            for step in 0..steps {
                let rows = isa.load_several::<2>(&rows[step * 2 * S::LANES..]);
                for key in 0..KEYS {
                    let pair = columns[key * WIDTH..].as_chunks::<2>().0[0];
                    let entry =
                        if IS_PAIRED { isa.splat_pair(pair) } else { isa.splat(columns[key * WIDTH + step]) };
                    for vector in 0..2 {
                        sums[key][vector] = rows[vector].mul_add(entry, sums[key][vector]);
                    }
                }
            }
        }
        for (sums, logits) in sums.iter().zip(&mut logits[..KEYS]) {
            for (&sum, logits) in sums.iter().zip(logits.chunks_exact_mut(S::LANES)) {
                sum.add_to(logits);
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
        let mut sums = [[isa.splat(0.0); VECTORS]; ROW_GROUP];
        let mut lookahead = Lookahead::new(upcoming, entries.len());
        for (entry, weights) in entries.iter().zip(weights) {
            lookahead.advance(isa);
            let entry = isa.load_several::<VECTORS>(&entry[channels.clone()]);
            let weights = &weights.as_chunks::<ROW_GROUP>().0[group];
            for row in 0..ROW_GROUP {
                let weight = isa.splat(weights[row]);
                for vector in 0..VECTORS {
                    sums[row][vector] = entry[vector].mul_add(weight, sums[row][vector]);
                }
            }
        }
        for (row, values) in values.iter_mut().enumerate() {
            let rescale = isa.splat(rescales[group * ROW_GROUP + row]);
            for (&sum, values) in sums[row].iter().zip(values[channels.clone()].chunks_exact_mut(S::LANES)) {
                isa.load(values).mul_add(rescale, sum).store(values);
            }
        }
    });
}
