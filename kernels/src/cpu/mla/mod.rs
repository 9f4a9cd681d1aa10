//! `mla/decode`: bound by multiply-adds, 1088 for each key and head against 1152 bytes for each key.
//!
//! A sequence's keys are cut into parts, which threads attend to apart and which are merged in order. Within a
//! part, a tile of keys is widened to float32 once and serves every row (a row is one head of one query):
//! logits, an online softmax, then values. The next tile is prefetched meanwhile. Only a sequence's own keys are
//! ever read, so nothing in an unused slot can reach an output.

mod part;
mod products;

use dsconform_tensor::{Call, DType};
use rayon::prelude::*;

use super::simd::{E4M3_FACTOR, Element, Isa, MAX_LANES, Scratch, for_vectors, vectorized};
use super::{Kernel, items_per_task, runs};
use crate::KernelError;
use crate::contract::MlaDecode;
use part::Part;

/// The widest cache entry. As a constant stride, it lets the inner loops address a dozen keys from one register.
const WIDTH: usize = 576;
/// A multiple of the height of every register tile.
const KEY_GROUP: usize = 12;
/// Keys widened at a time.
const TILE_KEYS: usize = 8 * KEY_GROUP;
/// The most keys in a part when the call leaves the choice open. It must not depend on the thread count.
const PART_KEYS: usize = 11 * TILE_KEYS;

impl Kernel for MlaDecode {
    fn prepare(call: &Call) -> Result<(Self, DType), KernelError> {
        let op = Self::check(call)?;
        if op.entry_width > WIDTH {
            return Err(KernelError::Unsupported(format!("cache entries wider than {WIDTH}")));
        }
        if op.cache_scale.is_some() && !op.entry_width.is_multiple_of(MAX_LANES) {
            return Err(KernelError::Unsupported(format!(
                "FP8 entries that are no multiple of {MAX_LANES} wide"
            )));
        }
        Ok((op, op.dtype))
    }

    fn compute<S: Isa, T: Element>(&self, isa: S, call: &mut Call) -> Result<(), KernelError> {
        let q: &[T] = call.inputs.require("q")?.elements();
        let cache = call.inputs.require("cache")?;
        let cache = &cache.storage()[cache.byte_offset()..];
        let page_table: &[i32] = call.inputs.require("page_table")?.elements();
        let lengths: &[i32] = &call.inputs.require("lengths")?.elements()[..self.batch];
        let [out, lse] = call.outputs.require_mut(["out", "lse"])?;
        let rows = self.queries * self.heads;
        let longest = lengths.iter().max().map_or(0, |&length| length as usize);
        // A key and a vector of rows cost about as much as streaming an entry, and so do a query's packing and output.
        let cost = |keys: usize| (keys * rows.div_ceil(S::LANES) + 2 * rows) * self.entry_width;
        runs(out, self.batch, rows * self.out_stride)
            .zip(runs(lse, self.batch, rows))
            .enumerate()
            .with_min_len(items_per_task(cost(longest)))
            .for_each(|(index, (out, lse))| {
                let length = lengths[index] as usize;
                let queries = pack_queries(isa, self, &q[index * rows * self.q_stride..]);
                let pages = &page_table[index * self.max_pages..];
                let sequence = Sequence { op: self, queries, cache, pages, length };
                let splits = if self.splits == 0 { length.div_ceil(PART_KEYS) } else { self.splits };
                let part_keys = length.div_ceil(splits.max(1)).max(1).next_multiple_of(KEY_GROUP);
                let parts: Vec<_> = (0..length.div_ceil(part_keys))
                    .into_par_iter()
                    .with_min_len(items_per_task(cost(part_keys)))
                    .map(|part| {
                        Part::attend::<S, T>(
                            isa,
                            &sequence,
                            part * part_keys..length.min((part + 1) * part_keys),
                        )
                    })
                    .collect();
                let merged = out.par_chunks_mut(self.out_stride).zip(lse).enumerate();
                merged.with_min_len(items_per_task(parts.len() * WIDTH)).for_each(|(row, (out, lse))| {
                    *lse = vectorized!(isa, merge::<S, T>(isa, &parts, row, &mut out[..self.latent_width]));
                });
            });
        Ok(())
    }
}

/// One sequence of the batch.
struct Sequence<'a> {
    op: &'a MlaDecode,
    /// See [`pack_queries`].
    queries: Scratch,
    cache: &'a [u8],
    pages: &'a [i32],
    length: usize,
}

impl Sequence<'_> {
    /// The bytes of a key's entry, in a call whose activations are `T`.
    #[inline(always)]
    fn entry<T>(&self, key: usize) -> &[u8] {
        let MlaDecode { page_size, first_page, entry_width, cache_scale, .. } = *self.op;
        let bytes = if cache_scale.is_some() { entry_width } else { entry_width * size_of::<T>() };
        let page = self.pages[key >> page_size.trailing_zeros()] as usize - first_page;
        &self.cache[(page * page_size + (key & (page_size - 1))) * bytes..][..bytes]
    }

    #[inline(always)]
    fn widen_entry<S: Isa, T: Element>(&self, isa: S, key: usize, target: &mut [f32; WIDTH]) {
        let entry = self.entry::<T>(key);
        let Some(scale) = self.op.cache_scale else {
            return widen::<S, T>(isa, bytemuck::cast_slice(entry), target);
        };
        for (codes, target) in entry.chunks_exact(S::LANES).zip(target.chunks_exact_mut(S::LANES)) {
            (isa.load_e4m3(codes) * (scale * E4M3_FACTOR)).store(target);
        }
    }
}

/// Rows are taken a panel at a time: two vectors of them, or one if no more are left.
#[derive(Clone, Copy)]
struct Panel {
    first_row: usize,
    /// Padding included.
    rows: usize,
}

fn panels<S: Isa>(op: &MlaDecode) -> impl Iterator<Item = Panel> + use<S> {
    let padded = (op.queries * op.heads).next_multiple_of(S::LANES);
    let panel = move |first_row| Panel { first_row, rows: (padded - first_row).min(2 * S::LANES) };
    (0..padded).step_by(2 * S::LANES).map(panel)
}

/// The queries in float32, transposed within each panel to `[pair of channels, row, 2]`.
fn pack_queries<S: Isa, T: Element>(isa: S, op: &MlaDecode, q: &[T]) -> Scratch {
    let rows = op.queries * op.heads;
    let width = op.entry_width;
    let even_width = width.next_multiple_of(2);
    let mut packed = Scratch::new(rows.next_multiple_of(S::LANES) * even_width);
    let mut widened = [[0.0; WIDTH]; 4];
    for panel in panels::<S>(op) {
        let target = &mut packed[panel.first_row * even_width..][..panel.rows * even_width];
        // Four rows at a time make each scattered store 16 bytes.
        for lane in (0..panel.rows).step_by(widened.len()) {
            for (row, widened) in (panel.first_row + lane..).zip(&mut widened) {
                if row < rows {
                    vectorized!(isa, widen(isa, &q[row * op.q_stride..][..width], widened));
                } else {
                    widened.fill(0.0);
                }
            }
            for (pair, lanes) in (0..WIDTH / 2).zip(target.chunks_exact_mut(2 * panel.rows)) {
                let pairs = widened.each_ref().map(|row| [row[2 * pair], row[2 * pair + 1]]);
                lanes[2 * lane..][..8].copy_from_slice(pairs.as_flattened());
            }
        }
    }
    packed
}

#[inline(always)]
fn widen<S: Isa, T: Element>(isa: S, source: &[T], target: &mut [f32; WIDTH]) {
    let target = &mut target[..source.len()];
    for_vectors!(lanes in source.len(), { isa.load(&source[lanes()]).store(&mut target[lanes()]) });
}

/// Brings a row's parts to one peak, sums them and normalises. Gives the log-sum-exp.
#[inline(always)]
fn merge<S: Isa, T: Element>(isa: S, parts: &[Part], row: usize, out: &mut [T]) -> f32 {
    let peak = f64::from(parts.iter().fold(f32::MIN, |peak, part| peak.max(part.peaks[row])));
    let share = |part: &Part| (f64::from(part.peaks[row]) - peak).exp();
    let total = parts.iter().fold(0.0, |total, part| total + share(part) * f64::from(part.totals[row]));
    let mut sums = [0.0; WIDTH];
    for part in parts.iter().filter(|_| total != 0.0) {
        let weight = isa.splat((share(part) / total) as f32);
        let values = &part.values[row * WIDTH..][..WIDTH];
        for_vectors!(lanes in WIDTH, {
            isa.load(&values[lanes()]).mul_add(weight, isa.load(&sums[lanes()])).store(&mut sums[lanes()]);
        });
    }
    for_vectors!(lanes in out.len(), { isa.load(&sums[lanes()]).store(&mut out[lanes()]) });
    (peak + total.ln()) as f32
}
