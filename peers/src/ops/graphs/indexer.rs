//! `indexer/scores`, as two GEMMs around a ReLU, or in the second form as `lightning_indexer`.

use anyhow::Result;
use dsconform_tensor::Call;

use super::Plan;
use crate::Form;
use crate::ggml::{Program, Type};
use crate::ops::operands::Indexer;

pub(super) fn scores(call: &Call, form: Form) -> Result<Plan> {
    let indexer = Indexer::of(call)?;
    let Indexer { queries, heads, width, .. } = indexer;
    let stored = Type::of(form);
    let program = Program::new(|graph| {
        let mut scores = Vec::new();
        for sequence in indexer.sequences(call)? {
            let length = sequence.length;
            if form.is_alternative {
                let q = graph.input(&sequence.q, &[queries, heads, width], Type::F32)?;
                let keys = graph.input(&sequence.keys, &[length, 1, width], stored)?;
                let weights = graph.input(&sequence.weights, &[queries, heads], Type::F32)?;
                let mask = graph.input(&vec![0.0; queries * length], &[queries, length], Type::F16)?;
                scores.push(q.lightning_indexer(keys, weights, mask)?);
                continue;
            }
            // One query at a time keeps the logits in the CPU's cache. With the heads as their last axis, they need
            // none of the copies that llama.cpp makes before it sums over the heads.
            let keys = graph.input(&sequence.keys, &[length, width], stored)?;
            for (q, weights) in sequence.q.chunks(heads * width).zip(sequence.weights.chunks(heads)) {
                let logits = graph.input(q, &[heads, width], stored)?.mul_mat(keys)?;
                scores.push(logits.relu()?.mul_mat(graph.input(weights, &[heads], Type::F32)?)?);
            }
        }
        Ok(scores)
    })?;
    Ok(Plan { program, store: Box::new(move |results, call| indexer.store(results, call)) })
}
