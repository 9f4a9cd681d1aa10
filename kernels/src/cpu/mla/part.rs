//! Attention over one part of a sequence's keys, with an online softmax.

use std::ops::Range;

use super::gemm::{PANEL, PairedRow, PanelRow, ROW_GROUP, add_logits, add_values};
use super::sequence::{Panel, Sequence, TILE_KEYS, WIDTH};
use crate::contract::MlaDecode;
use crate::cpu::simd::{Element, Isa, MAX_LANES, Scratch, Vector, vectorized};

/// The K block of Q K^T. A panel's queries for it stay in L1, and short sums have less rounding error than one long
/// one.
const BLOCK_K: usize = 144;

/// The unnormalised result of some keys, for each row.
pub(super) struct Part {
    /// The largest logit. It is finite even for a row that saw no key, so that differences are never NaN.
    pub row_max: Scratch,
    /// `Σ exp(logit − max)`.
    pub row_sum: Scratch,
    /// `Σ exp(logit − max) · value`, as `[row, WIDTH]`.
    pub values: Scratch,
}

/// The current tile of keys.
struct Tile<'a> {
    /// Their positions in the sequence.
    keys: Range<usize>,
    /// Their KV entries in float32. The rows after them are stale: their logits are computed, and never read.
    entries: &'a [[f32; WIDTH]],
}

impl Part {
    /// The result of no keys.
    pub fn new(op: &MlaDecode) -> Self {
        let rows = (op.queries * op.heads).next_multiple_of(MAX_LANES);
        let mut row_max = Scratch::new(rows);
        row_max.fill(f32::MIN);
        Self { row_max, row_sum: Scratch::new(rows), values: Scratch::new(rows * WIDTH) }
    }

    pub fn attend<S: Isa, T: Element>(isa: S, sequence: &Sequence, keys: Range<usize>) -> Self {
        let op = sequence.op;
        let even_width = sequence.op.head_dim.next_multiple_of(2);
        let mut part = Self::new(op);
        let mut entries = Scratch::new(TILE_KEYS * WIDTH);
        let mut weights = Scratch::new(TILE_KEYS * PANEL);
        let entries = entries.as_chunks_mut().0;
        let weights = weights.as_chunks_mut().0;

        let mut halves = Scratch::new(TILE_KEYS * 2 * PANEL);
        let halves = halves.as_chunks_mut().0;

        for start in keys.clone().step_by(TILE_KEYS) {
            let end = keys.end.min(start + TILE_KEYS);
            vectorized!(isa, {
                for (key, entry) in (start..end).zip(&mut *entries) {
                    sequence.widen_entry::<S, T>(isa, key, entry);
                }
            });
            // Each register tile prefetches one KV entry. Once all are requested, it repeats the last.
            let mut upcoming = end..keys.end.min(end + TILE_KEYS);
            let last = upcoming.end - 1;
            let mut next_entry = || sequence.entry::<T>(upcoming.next().unwrap_or(last));
            let tile = Tile { keys: start..end, entries };
            for panel in Panel::all(op, S::LANES) {
                let queries = &sequence.queries[panel.first_row * even_width..][..panel.rows * even_width];
                tile.logits(isa, panel, queries, (halves, weights), &mut next_entry);
                let rescales =
                    part.softmax(isa, sequence, start, panel, op.softmax_scale, &mut weights[..end - start]);
                part.accumulate(isa, op, &tile, panel, (weights, &rescales), &mut next_entry);
            }
        }
        part
    }

    /// Turns the logits into probabilities, and returns the factors that rescale the rows' accumulators.
    pub fn softmax<S: Isa>(
        &mut self,
        isa: S,
        &Sequence { op, length, .. }: &Sequence,
        first_key: usize,
        panel: Panel,
        scale: f32,
        weights: &mut [PanelRow],
    ) -> PanelRow {
        let mut rescales = [0.0; PANEL];
        vectorized!(isa, {
            for lane in isa.steps(panel.rows) {
                let row = panel.first_row + lane;
                let earlier_max = isa.load(&self.row_max[row..]);
                let mut max = earlier_max;
                for (key, weights) in (first_key..).zip(&mut *weights) {
                    // The causal mask: the last keys are the queries' own, and each is masked for the queries before
                    // it.
                    let masked_rows = (key + op.queries).saturating_sub(length) * op.heads;
                    let logit = isa.load(&weights[lane..]) * scale;
                    let logit = logit.without_first(masked_rows.saturating_sub(row), f32::NEG_INFINITY);
                    logit.store(&mut weights[lane..]);
                    max = max.max(logit);
                }
                let mut total = isa.splat(0.0);
                for weights in &mut *weights {
                    let weight = (isa.load(&weights[lane..]) - max).softmax_weight();
                    weight.store(&mut weights[lane..]);
                    total = total + weight;
                }
                let rescale = (earlier_max - max).softmax_weight();
                isa.load(&self.row_sum[row..]).mul_add(rescale, total).store(&mut self.row_sum[row..]);
                max.store(&mut self.row_max[row..]);
                rescale.store(&mut rescales[lane..]);
            }
        });
        rescales
    }

    /// Rescales the panel's values, and adds the tile's.
    fn accumulate<'a, S: Isa>(
        &mut self,
        isa: S,
        op: &MlaDecode,
        tile: &Tile,
        panel: Panel,
        (weights, rescales): (&[PanelRow], &PanelRow),
        next_entry: &mut dyn FnMut() -> &'a [u8],
    ) {
        let entries = &tile.entries[..tile.keys.len()];
        let rows = panel.rows.min(op.queries * op.heads - panel.first_row).next_multiple_of(ROW_GROUP);
        let sums = self.values.as_chunks_mut().0[panel.first_row..][..rows].as_chunks_mut().0;
        let (add, vectors): (fn(_, _, _, _, _, &mut _, _), _) =
            if S::MANY_REGISTERS { (add_values::<S, 4>, 4) } else { (add_values::<S, 3>, 3) };
        for channel in (0..op.kv_lora_rank).step_by(vectors * S::LANES) {
            for (group, sums) in sums.iter_mut().enumerate() {
                add(isa, entries, weights, rescales, (group, channel), sums, next_entry());
            }
        }
    }
}

impl Tile<'_> {
    /// Fills `logits`, which is `[key, row]`, with the unscaled Q K^T.
    fn logits<'a, S: Isa>(
        &self,
        isa: S,
        panel: Panel,
        queries: &[f32],
        (halves, logits): (&mut [PairedRow], &mut [PanelRow]),
        next_entry: &mut dyn FnMut() -> &'a [u8],
    ) {
        let (add, height): (fn(_, _, _, _, &mut _, _), _) = match (panel.rows / S::LANES, S::MANY_REGISTERS) {
            (1, true) => (add_logits::<S, 12, 2>, 12),
            (1, false) => (add_logits::<S, 6, 2>, 6),
            (_, true) => (add_logits::<S, 6, 4>, 6),
            (_, false) => (add_logits::<S, 3, 4>, 3),
        };
        // A panel of one vector takes shorter K blocks, so that there are enough register tiles to prefetch every
        // entry.
        let k = if panel.rows == S::LANES { BLOCK_K / 2 } else { BLOCK_K };
        for (block, queries) in queries.chunks(k * panel.rows).enumerate() {
            for key in (0..self.keys.len()).step_by(height) {
                add(isa, &self.entries[key..], block * k, queries, &mut halves[key..], next_entry());
            }
        }
        vectorized!(isa, {
            for (logits, halves) in logits.iter_mut().zip(halves) {
                for lane in isa.steps(panel.rows) {
                    let pairs = isa.load_several::<2>(&halves[2 * lane..]);
                    Vector::sums_of_pairs(pairs).store(&mut logits[lane..][..S::LANES]);
                }
            }
        });
    }
}
