//! `mla/decode`, as two GEMMs around a softmax, or in the second form as `flash_attn_ext`.
//!
//! llama.cpp gives the heads an axis of their own, which makes ggml read the KV cache once for each. Here they are rows
//! of one matrix, so that ggml's tiled kernels apply.

use anyhow::Result;
use dsconform_tensor::Call;

use super::Plan;
use crate::ggml::{Program, Type};
use crate::ops::operands::Attention;
use crate::{Form, Storage};

/// Neither formulation yields the log-sum-exp. A timed form leaves it out, and a checked one takes it from ggml's logits.
pub(super) fn decode(call: &Call, form: Form) -> Result<Plan> {
    let attention = Attention::of(call)?;
    let Attention { rows, width, kv_lora_rank, .. } = attention;
    let scale = attention.scale as f32;
    let stored = Type::of(form);
    let batches = attention.batches(call)?;
    let program = Program::new(|graph| {
        let (mut outs, mut all_logits) = (Vec::new(), Vec::new());
        for batch in &batches {
            let (sequences, keys) = (batch.sequences, batch.keys);
            let q = graph.input(&batch.q, &[sequences, 1, rows, width], Type::F32)?;
            let k = graph.input(&batch.entries, &[sequences, 1, keys, width], stored)?;
            let mask =
                batch.mask.as_ref().map(|mask| graph.input(mask, &[rows, keys], Type::F16)).transpose()?;
            let v = k.narrowed(0, kv_lora_rank)?;
            let logits = k.mul_mat(q)?;
            outs.push(if form.is_alternative {
                q.flash_attention(k, v, mask, scale)?
            } else {
                let columns = if form.storage == Storage::TransposedValues {
                    let values = transposed_values(&batch.entries, keys, width, kv_lora_rank);
                    graph.input(&values, &[sequences, 1, kv_lora_rank, keys], stored)?
                } else {
                    v.transposed_copy()?
                };
                columns.mul_mat(logits.softmax(mask, scale)?)?
            });
            all_logits.extend(form.rounds.then_some(logits));
        }
        Ok([outs, all_logits].concat())
    })?;

    let masks = Vec::from_iter(
        batches.into_iter().map(|batch| (batch.keys, batch.mask.unwrap_or(vec![0.0; batch.keys]))),
    );
    let store = move |results: Vec<Vec<f32>>, call: &mut Call| {
        let (outs, all_logits) = results.split_at(masks.len());
        attention.store_out(outs.iter(), call)?;
        if !form.rounds {
            return Ok(());
        }
        let of_batch = |(logits, &(keys, ref mask)): (&Vec<f32>, &(usize, Vec<f32>))| {
            let masked_rows = logits.chunks(keys).zip(mask.chunks(keys).cycle());
            masked_rows.map(|(logits, mask)| log_sum_exp(logits, mask, scale)).collect()
        };
        attention.store_lse(Vec::from_iter(all_logits.iter().zip(&masks).map(of_batch)).iter(), call)
    };
    Ok(Plan { program, store: Box::new(store) })
}

/// `[sequences, kv_lora_rank, keys]`, from KV entries of `[sequences, keys, width]`.
fn transposed_values(entries: &[f32], keys: usize, width: usize, kv_lora_rank: usize) -> Vec<f32> {
    let sequences = entries.chunks(keys * width);
    sequences
        .flat_map(|own| (0..kv_lora_rank).flat_map(move |at| own[at..].iter().step_by(width)))
        .copied()
        .collect()
}

fn log_sum_exp(logits: &[f32], mask: &[f32], scale: f32) -> f32 {
    let scaled = logits.iter().zip(mask).map(|(logit, bias)| f64::from(logit * scale + bias));
    let largest = scaled.clone().fold(f64::NEG_INFINITY, f64::max);
    (largest + scaled.map(|logit| (logit - largest).exp()).sum::<f64>().ln()) as f32
}
