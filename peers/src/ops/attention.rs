//! `mla/decode`.

use anyhow::Result;
use dsconform_tensor::Call;

use super::operands::Attention;
use super::plan::Plan;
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
    let attention = Attention::of(call)?;
    let Attention { rows, width, kv_lora_rank, scale, .. } = attention;
    let mut batches = Vec::new();
    for batch in attention.batches(call)? {
        batches.push(Batch {
            q: A::new(&batch.q, &[batch.sequences, rows, width], form.dtype)?,
            entries: A::new(&batch.entries, &[batch.sequences, batch.keys, width], form.dtype)?,
            mask: batch.mask.map(|mask| A::new(&mask, &[rows, batch.keys], form.dtype)).transpose()?,
        });
    }
    let compute = move || {
        let results = batches.iter().map(|batch| batch.attend(kv_lora_rank, scale, form.is_alternative));
        Ok(results.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
    };
    Plan::new(compute, move |results, call| {
        attention.store_out(results.iter().step_by(2), call)?;
        attention.store_lse(results.iter().skip(1).step_by(2), call)
    })
}
