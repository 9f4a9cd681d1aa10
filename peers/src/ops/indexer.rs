//! `indexer/scores` and `indexer/topk`. What lies past a length is set to `-∞` outside the timed part.

use anyhow::Result;
use dsconform_tensor::{Call, DType};

use super::plan::Plan;
use super::tensors::{counts, decoded, floats, paged_slots, write};
use crate::Form;
use crate::array::{Array, Function};

const PAGE_KEYS: usize = 64;

/// Keys are gathered and dequantised beforehand. The second form takes one query at a time, so that its logits stay in
/// the CPU's cache.
pub(super) fn scores<A: Array>(call: &Call, form: Form) -> Result<Plan<A>> {
    let [_, queries, heads, width] = call.inputs.dims("q")?;
    let cache = call.inputs.require("cache")?;
    let bytes = cache.to_bytes();
    let q = floats(call.inputs.require("q")?);
    let lengths = counts(call, "lengths")?;
    let mut weights = floats(call.inputs.require("weights")?);
    let scale = call.settings.number("scale").unwrap_or(1.0) as f32;
    let q_scales = call.inputs.get("q_scales").map_or(vec![1.0; weights.len()], floats);
    weights.iter_mut().zip(q_scales).for_each(|(weight, own)| *weight *= own * scale);
    let key = |&slot: &usize| {
        let page = &bytes[slot / PAGE_KEYS * cache.row_len()..];
        let offset = slot % PAGE_KEYS;
        let scale = DType::F32.decode(&page[PAGE_KEYS * width + 4 * offset..][..4]) as f32;
        decoded(DType::F8E4M3, &page[offset * width..][..width]).map(move |code| code * scale)
    };

    let longest = Vec::from_iter(lengths.chunks(queries).map(|own| own.iter().copied().max().unwrap_or(0)));
    let together = if form.is_alternative { 1 } else { queries };
    let mut gemms = Vec::new();
    let rows = together * heads;
    let sequences = paged_slots(call, &longest, PAGE_KEYS)?;
    for (sequence, slots) in sequences.iter().enumerate().filter(|(_, slots)| !slots.is_empty()) {
        let keys = A::new(&Vec::from_iter(slots.iter().flat_map(key)), &[slots.len(), width], form.dtype)?;
        for first in (sequence * queries * heads..(sequence + 1) * queries * heads).step_by(rows) {
            let q = A::new(&q[first * width..][..rows * width], &[rows, width], form.dtype)?;
            let weights = A::new(&weights[first..][..rows], &[together, 1, heads], form.dtype)?;
            gemms.push((q, keys.transposed()?, weights, [together, heads, slots.len()]));
        }
    }
    let score = |(q, keys, weights, shape): &(A, A, A, [usize; 3])| {
        weights.matmul(&q.matmul(keys)?.apply(Function::Relu)?.reshaped(shape)?)
    };
    let compute = move || gemms.iter().map(score).collect();
    Plan::new(compute, move |results, call| {
        let mut computed = results.into_iter().flatten();
        let width = call.outputs.require("scores")?.row_len();
        lengths.iter().enumerate().try_for_each(|(query, &length)| {
            let mut row = Vec::from_iter(computed.by_ref().take(longest[query / queries]));
            row.truncate(length);
            row.resize(width, f32::NEG_INFINITY);
            write(call, "scores", [query], &row)
        })
    })
}

pub(super) fn top_k<A: Array>(call: &Call, form: Form) -> Result<Plan<A>> {
    let shape @ [_, width] = call.inputs.dims("scores")?;
    let [_, top_k] = call.outputs.dims("ids")?;
    let lengths = counts(call, "lengths")?;
    let mut values = floats(call.inputs.require("scores")?);
    if call.inputs.contains_key("row_starts") {
        values
            .chunks_mut(width)
            .zip(counts(call, "row_starts")?)
            .for_each(|(row, start)| row.rotate_left(start));
    }
    values.chunks_mut(width).zip(lengths).for_each(|(row, length)| row[length..].fill(f32::NEG_INFINITY));
    let scores = A::new(&values, &shape, form.dtype)?;
    let taken = top_k.min(width);
    let compute = move || Ok(vec![scores.topk_indices(taken)?]);
    Plan::new(compute, move |results, call| {
        for (row, (ids, scores)) in results[0].chunks(taken).zip(values.chunks(width)).enumerate() {
            let mut ids = ids.to_vec();
            ids.retain(|&id| scores[id as usize] > f32::NEG_INFINITY);
            ids.resize(top_k, -1.0);
            write(call, "ids", [row], &ids)?;
        }
        Ok(())
    })
}
