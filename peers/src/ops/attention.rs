//! `mla/decode`. Neighbouring sequences of one length form a batch, whose KV entries are gathered beforehand.

use anyhow::Result;
use dsconform_tensor::Call;

use super::plan::Plan;
use super::tensors::{counts, floats, paged_slots, write};
use crate::Form;
use crate::array::{Array, Function};

struct Batch<A> {
    /// `[sequences, rows, width]`.
    q: A,
    /// `[sequences, keys, width]`.
    entries: A,
    /// `[rows, keys]`, if some row does not see every key.
    mask: Option<A>,
}

impl<A: Array> Batch<A> {
    fn attend(&self, kv_lora_rank: usize, scale: f64, is_fused: bool) -> Result<[A; 2]> {
        if is_fused
            && let Some([out, lse]) = self.q.fused_attention(&self.entries, self.mask.as_ref(), scale)?
        {
            return Ok([out.narrowed(0, kv_lora_rank)?, lse]);
        }
        let mut logits = self.q.matmul(&self.entries.transposed()?)?.linear(scale, 0.0)?;
        if let Some(mask) = &self.mask {
            logits = logits.plus(mask)?;
        }
        let weights = logits.apply(Function::Softmax)?;
        // The largest weight is `exp(amax logit - lse)`, so no second exponential is needed.
        let lse = logits.amax()?.plus(&weights.amax()?.apply(Function::Log)?.linear(-1.0, 0.0)?)?;
        Ok([weights.matmul(&self.entries.narrowed(0, kv_lora_rank)?)?, lse])
    }
}

pub(super) fn decode<A: Array>(call: &Call, form: Form) -> Result<Plan<A>> {
    let [_, queries, heads, width] = call.inputs.dims("q")?;
    let [_, page_size, _] = call.inputs.dims("cache")?;
    let q = floats(call.inputs.require("q")?);
    let cache = call.inputs.require("cache")?;
    let cache_scale =
        call.settings.number("k_scale").ok().filter(|_| cache.dtype().size() == 1).unwrap_or(1.0) as f32;
    let cache = floats(cache);
    let lengths = counts(call, "lengths")?;
    let rows = queries * heads;
    let kv_lora_rank = call.outputs.require("out")?.row_len();
    let scale = call.settings.number("softmax_scale")?;
    let seen = move |length: usize, row: usize| (length + row / heads + 1).saturating_sub(queries);

    let mut batches = Vec::new();
    let mut first = 0;
    for run in paged_slots(call, &lengths, page_size)?.chunk_by(|a, b| a.len() == b.len()) {
        let sequences = run.len();
        let keys = run[0].len();
        let own = &q[first * rows * width..];
        first += sequences;
        if keys == 0 {
            continue;
        }
        let stored = run.iter().flatten().flat_map(|slot| &cache[slot * width..][..width]);
        let entries = stored.map(|value| value * cache_scale);
        let bias = |at: usize| if at % keys < seen(keys, at / keys) { 0.0 } else { f32::NEG_INFINITY };
        let mask = || A::new(&Vec::from_iter((0..rows * keys).map(bias)), &[rows, keys], form.dtype);
        batches.push(Batch {
            q: A::new(&own[..sequences * rows * width], &[sequences, rows, width], form.dtype)?,
            entries: A::new(&Vec::from_iter(entries), &[sequences, keys, width], form.dtype)?,
            mask: (queries > 1).then(mask).transpose()?,
        });
    }
    let compute = move || {
        let results = batches.iter().map(|batch| batch.attend(kv_lora_rank, scale, form.is_alternative));
        Ok(results.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
    };
    Plan::new(compute, move |results, call| {
        // A row that sees no key is padding, of which the libraries know nothing.
        let outputs = [("out", kv_lora_rank, 0.0), ("lse", 1, f32::NEG_INFINITY)];
        for (index, (name, width, padding)) in outputs.into_iter().enumerate() {
            let mut computed = results.iter().skip(index).step_by(2).flat_map(|values| values.chunks(width));
            let all_rows = lengths.iter().flat_map(|&length| (0..rows).map(move |row| (length, row)));
            let values = all_rows.flat_map(|(length, row)| {
                let own = if length > 0 { computed.next() } else { None };
                own.filter(|_| seen(length, row) > 0).map_or(vec![padding; width], <[f32]>::to_vec)
            });
            write(call, name, 0.., &Vec::from_iter(values))?;
        }
        Ok(())
    })
}
