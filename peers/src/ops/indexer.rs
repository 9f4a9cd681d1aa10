//! `indexer/scores` and `indexer/topk`. What lies past a length is set to `-∞` outside the timed part.

use anyhow::Result;
use dsconform_tensor::Call;

use super::operands::Indexer;
use super::plan::Plan;
use super::tensors::{counts, floats, write};
use crate::Form;
use crate::array::{Array, Function};

/// The second form takes one query at a time, so that its logits stay in the CPU's cache.
pub(super) fn scores<A: Array>(call: &Call, form: Form) -> Result<Plan<A>> {
    let indexer = Indexer::of(call)?;
    let Indexer { queries, heads, width, .. } = indexer;
    let together = if form.is_alternative { 1 } else { queries };
    let mut gemms = Vec::new();
    let rows = together * heads;
    for sequence in indexer.sequences(call)? {
        let keys = A::new(&sequence.keys, &[sequence.length, width], form.dtype)?;
        for (q, weights) in sequence.q.chunks(rows * width).zip(sequence.weights.chunks(rows)) {
            let q = A::new(q, &[rows, width], form.dtype)?;
            let weights = A::new(weights, &[together, 1, heads], form.dtype)?;
            gemms.push((q, keys.transposed()?, weights, [together, heads, sequence.length]));
        }
    }
    let score = |(q, keys, weights, shape): &(A, A, A, [usize; 3])| {
        weights.matmul(&q.matmul(keys)?.apply(Function::Relu)?.reshaped(shape)?)
    };
    let compute = move || gemms.iter().map(score).collect();
    Plan::new(compute, move |results, call| indexer.store(results, call))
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
