//! Attention over one part of a sequence's keys on a bf16 unit. The probabilities are rounded to bf16, as on a GPU.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use half::bf16;

use super::gemm::{PANEL, PanelRow};
use super::part::Part;
use super::sequence::{Panel, Sequence, TILE_KEYS, WIDTH};
use crate::contract::MlaDecode;
use crate::cpu::bf16::{Bf16Unit, Matrix, Pair, Product, TILE, Upcoming, pack_column};
use crate::cpu::simd::{Isa, Scratch, vectorized};

/// The pairs of channels in the widest KV entry.
const PAIRS: usize = WIDTH / 2;
/// The pairs of keys in a tile.
const KEY_PAIRS: usize = TILE_KEYS / 2;

/// The queries, transposed within each panel to `[pair of channels, row]`.
pub(super) fn pack_queries(op: &MlaDecode, q: &[bf16]) -> Scratch {
    let rows = op.queries * op.heads;
    let mut packed = Scratch::new(rows.next_multiple_of(TILE) * PAIRS);
    let mut padded = [[bf16::ZERO; 2]; PAIRS];
    for panel in Panel::all(op, TILE) {
        for row in panel.first_row..rows.min(panel.first_row + panel.rows) {
            padded.as_flattened_mut()[..op.head_dim].copy_from_slice(&q[row * op.q_stride..][..op.head_dim]);
            let column = &mut packed.pairs_mut()[panel.first_row * PAIRS + row - panel.first_row..];
            pack_column(&padded, column, panel.rows);
        }
    }
    packed
}

/// The current tile of keys, padded with zeros to whole tiles of pairs of keys.
struct Tile {
    /// `[key, pair of channels]`, for Q K^T.
    keys: Scratch,
    /// `[pair of keys, channel]`, for P V.
    values: Scratch,
}

impl Tile {
    /// Returns the number of keys, padding included.
    fn fill<S: Isa>(
        &mut self,
        isa: S,
        unit: &dyn Bf16Unit,
        sequence: &Sequence,
        keys: Range<usize>,
    ) -> usize {
        let op = sequence.op;
        let padded = keys.len().next_multiple_of(2 * TILE);
        let entries = &mut self.keys.pairs_mut().as_chunks_mut::<PAIRS>().0[..padded];
        entries[keys.len()..].fill([[bf16::ZERO; 2]; PAIRS]);
        for (key, target) in keys.zip(&mut *entries) {
            let entry = sequence.entry::<bf16>(key);
            if op.cache_scale.is_some() {
                let codes = Matrix { values: entry, stride: 0 };
                unit.widen_e4m3([1, entry.len()], codes, Matrix { values: target, stride: 0 });
            } else {
                cast_slice_mut(target)[..entry.len()].copy_from_slice(entry);
            }
        }
        let channels = op.kv_lora_rank.next_multiple_of(TILE);
        let targets = cast_slice_mut::<f32, u32>(&mut self.values).as_chunks_mut::<WIDTH>().0;
        let entries = cast_slice::<Pair, u16>(entries.as_flattened()).as_chunks::<WIDTH>().0;
        vectorized!(isa, {
            for ([even, odd], target) in entries.as_chunks().0.iter().zip(targets) {
                for ((pair, &even), &odd) in target[..channels].iter_mut().zip(even).zip(odd) {
                    *pair = u32::from(even) | u32::from(odd) << 16;
                }
            }
        });
        padded
    }
}

pub(super) fn attend<S: Isa>(isa: S, unit: &dyn Bf16Unit, sequence: &Sequence, keys: Range<usize>) -> Part {
    let op = sequence.op;
    // An FP8 cache's codes are multiplied as they are, so its scale applies to the logits and to the result.
    let cache_scale = op.cache_scale.unwrap_or(1.0);
    let mut part = Part::new(op);
    let mut tile = Tile { keys: Scratch::new(TILE_KEYS * PAIRS), values: Scratch::new(KEY_PAIRS * WIDTH) };
    let mut weights = Scratch::new(TILE_KEYS * PANEL);
    let mut probabilities = Scratch::new(PANEL * KEY_PAIRS);

    for start in keys.clone().step_by(TILE_KEYS) {
        let own = start..keys.end.min(start + TILE_KEYS);
        let padded = tile.fill(isa, unit, sequence, own.clone());
        let next: Vec<_> =
            (own.end..keys.end).take(TILE_KEYS).map(|key| sequence.entry::<bf16>(key)).collect();
        let upcoming = &mut Upcoming::new(&next);
        for panel in Panel::all(op, TILE) {
            let logits = Product {
                rows: padded,
                columns: panel.rows,
                pairs: op.head_dim.div_ceil(2).next_multiple_of(TILE),
                a: Matrix { values: tile.keys.pairs(), stride: PAIRS },
                b: Matrix {
                    values: &sequence.queries.pairs()[panel.first_row * PAIRS..],
                    stride: panel.rows,
                },
                c: Matrix { values: &mut weights, stride: PANEL },
                adds: false,
            };
            unit.multiply(logits, upcoming);
            let weights = &mut weights.as_chunks_mut().0[..own.len()];
            let rescales = part.softmax(isa, sequence, start, panel, op.softmax_scale * cache_scale, weights);
            let values = &mut part.values[panel.first_row * WIDTH..][..panel.rows * WIDTH];
            scale_rows(isa, values, rescales);
            transpose(isa, weights, panel.rows, probabilities.pairs_mut());
            let mix = Product {
                rows: panel.rows,
                columns: op.kv_lora_rank.next_multiple_of(TILE),
                pairs: padded / 2,
                a: Matrix { values: probabilities.pairs(), stride: KEY_PAIRS },
                b: Matrix { values: tile.values.pairs(), stride: WIDTH },
                c: Matrix { values, stride: WIDTH },
                adds: true,
            };
            unit.multiply(mix, upcoming);
        }
    }
    scale_rows(isa, &mut part.values, std::iter::repeat(cache_scale));
    part
}

fn scale_rows<S: Isa>(isa: S, values: &mut [f32], factors: impl IntoIterator<Item = f32>) {
    vectorized!(isa, {
        for (row, factor) in values.chunks_exact_mut(WIDTH).zip(factors) {
            if factor != 1.0 {
                for lanes in row.chunks_exact_mut(S::LANES) {
                    (isa.load(lanes) * factor).store(lanes);
                }
            }
        }
    });
}

/// Rounds `weights`, which is `[key, row]`, into `[row, pair of keys]`. The keys past them get zeros.
fn transpose<S: Isa>(isa: S, weights: &[PanelRow], rows: usize, probabilities: &mut [Pair]) {
    let mut rounded = [[bf16::ZERO; PANEL]; TILE_KEYS];
    vectorized!(isa, {
        for (weights, rounded) in weights.iter().zip(&mut rounded) {
            for row in isa.steps(rows) {
                isa.load(&weights[row..]).store(&mut rounded[row..]);
            }
        }
        for (index, [even, odd]) in rounded.as_chunks::<2>().0.iter().enumerate() {
            let pairs: [Pair; PANEL] = std::array::from_fn(|row| [even[row], odd[row]]);
            for (target, &pair) in probabilities.as_chunks_mut::<KEY_PAIRS>().0.iter_mut().zip(&pairs[..rows])
            {
                target[index] = pair;
            }
        }
    });
}
