//! `mla/decode`: bound by multiply-adds, 1088 for each key and head against 1152 bytes for each key.
//!
//! This is split-KV attention: threads attend to parts of a sequence's keys, and the parts are merged in order. Within
//! a part, a tile of keys is converted once and serves every row, which is one head of one query: Q K^T, an
//! online softmax, and then P V. The next tile is prefetched meanwhile. Only a sequence's own keys are ever read, so
//! nothing in an unused slot can reach an output.

mod bf16_part;
mod gemm;
mod part;
mod sequence;

use dsconform_tensor::{Call, DType};
use rayon::prelude::*;

use super::Kernel;
use super::bf16::Bf16Unit;
use super::parallel::{for_each, items_per_task, map, par_rows};
use super::simd::{Element, Isa, MAX_LANES, for_vectors, vectorized};
use crate::KernelError;
use crate::contract::MlaDecode;
use part::Part;
use sequence::{KEY_GROUP, Sequence, TILE_KEYS, WIDTH, pack_queries};

/// The most keys in a part when the call leaves the choice open. It must not depend on the thread count.
const PART_KEYS: usize = 11 * TILE_KEYS;

impl Kernel for MlaDecode {
    fn prepare(call: &Call) -> Result<(Self, DType), KernelError> {
        let op = Self::check(call)?;
        if op.head_dim > WIDTH {
            return Err(KernelError::Unsupported(format!("KV entries wider than {WIDTH}")));
        }
        if op.cache_scale.is_some() && !op.head_dim.is_multiple_of(MAX_LANES) {
            let reason = format!("FP8 KV entries whose width is not a multiple of {MAX_LANES}");
            return Err(KernelError::Unsupported(reason));
        }
        Ok((op, op.dtype))
    }

    fn compute<S: Isa, T: Element>(
        &self,
        isa: S,
        unit: Option<&dyn Bf16Unit>,
        call: &mut Call,
    ) -> Result<(), KernelError> {
        let q: &[T] = call.inputs.require("q")?.elements();
        let cache = call.inputs.require("cache")?;
        let cache = &cache.storage()[cache.byte_offset()..];
        let page_table: &[i32] = call.inputs.require("page_table")?.elements();
        let lengths: &[i32] = &call.inputs.require("lengths")?.elements()[..self.batch];
        let [out, lse] = call.outputs.require_mut(["out", "lse"])?;
        let rows = self.queries * self.heads;
        let unit = unit.filter(|_| self.dtype == DType::BF16);
        let longest = lengths.iter().max().map_or(0, |&length| length as usize);
        // A key and a vector of rows cost about as much as streaming an entry, and so do a query's packing and output.
        let cost = |keys: usize| (keys * rows.div_ceil(S::LANES) + 2 * rows) * self.head_dim;
        let sequences =
            par_rows(out, self.batch, rows * self.out_stride).zip(par_rows(lse, self.batch, rows));
        for_each(sequences, items_per_task(cost(longest)), &|index, (out, lse)| {
            let length = lengths[index] as usize;
            let q = &q[index * rows * self.q_stride..];
            let queries = match unit {
                Some(_) => bf16_part::pack_queries(self, bytemuck::cast_slice(q)),
                None => pack_queries(isa, self, q),
            };
            let pages = &page_table[index * self.max_pages..];
            let sequence = Sequence { op: self, queries, cache, pages, length };
            let splits = if self.splits == 0 { length.div_ceil(PART_KEYS) } else { self.splits };
            let step = if unit.is_some() { TILE_KEYS } else { KEY_GROUP };
            let part_keys = length.div_ceil(splits.max(1)).max(1).next_multiple_of(step);
            let parts = map(length.div_ceil(part_keys), items_per_task(cost(part_keys)), &|part| {
                let keys = part * part_keys..length.min((part + 1) * part_keys);
                match unit {
                    Some(unit) => bf16_part::attend(isa, unit, &sequence, keys),
                    None => Part::attend::<S, T>(isa, &sequence, keys),
                }
            });
            let merged = out.par_chunks_mut(self.out_stride).zip(lse);
            for_each(merged, items_per_task(parts.len() * WIDTH), &|row, (out, lse)| {
                *lse = vectorized!(isa, merge::<S, T>(isa, &parts, row, &mut out[..self.kv_lora_rank]));
            });
        });
        Ok(())
    }
}

/// Rescales a row's parts to their common maximum, sums them and normalises. Returns the log-sum-exp.
#[inline(always)]
fn merge<S: Isa, T: Element>(isa: S, parts: &[Part], row: usize, out: &mut [T]) -> f32 {
    let max = f64::from(parts.iter().fold(f32::MIN, |max, part| max.max(part.row_max[row])));
    let share = |part: &Part| (f64::from(part.row_max[row]) - max).exp();
    let total = parts.iter().fold(0.0, |total, part| total + share(part) * f64::from(part.row_sum[row]));
    let mut sums = [0.0; WIDTH];
    for part in parts.iter().filter(|_| total != 0.0) {
        let weight = isa.splat((share(part) / total) as f32);
        let values = &part.values[row * WIDTH..][..WIDTH];
        for_vectors!(lanes in WIDTH, {
            isa.load(&values[lanes()]).mul_add(weight, isa.load(&sums[lanes()])).store(&mut sums[lanes()]);
        });
    }
    for_vectors!(lanes in out.len(), { isa.load(&sums[lanes()]).store(&mut out[lanes()]) });
    (max + total.ln()) as f32
}
