//! `routing/topk`.

use anyhow::Result;
use dsconform_tensor::Call;

use super::plan::Plan;
use super::tensors::{counts, floats, optional_input};
use crate::Form;
use crate::array::{Array, Function};

/// The experts that a table names for each token, if the call has one.
fn hashed<A: Array>(call: &Call, shape @ [_, top_k]: [usize; 2]) -> Result<Option<A>> {
    let Some(table) = call.inputs.get("table").map(|table| table.to_i64()) else { return Ok(None) };
    let ids = counts(call, "token_ids")?.into_iter().flat_map(|id| &table[id * top_k..][..top_k]);
    A::indices(&Vec::from_iter(ids.copied()), &shape).map(Some)
}

pub(super) fn top_k<A: Array>(call: &Call, form: Form) -> Result<Plan<A>> {
    let settings = &call.settings;
    let [tokens, experts] = call.inputs.dims("logits")?;
    let [_, top_k] = call.outputs.dims("ids")?;
    // A padding token may select any experts, and a sort need not cope with NaN.
    let logits = floats(call.inputs.require("logits")?);
    let logits = Vec::from_iter(logits.into_iter().map(|z| if z.is_nan() { 0.0 } else { z }));
    let logits = A::new(&logits, &[tokens, experts], form.dtype)?;
    let hashed = hashed::<A>(call, [tokens, top_k])?;
    let bias = optional_input::<A>(call, "bias", form.dtype)?;
    let scoring = settings.text("scoring")?.to_owned();
    let method = settings.text("method")?.to_owned();
    let (groups, kept) =
        if method == "greedy" { (1, 1) } else { (settings.count("groups")?, settings.count("kept_groups")?) };
    let masked = A::new(&vec![f32::NEG_INFINITY; tokens * groups], &[tokens, groups], form.dtype)?;
    let normalize = settings.flag("normalize")?;
    let scale = settings.number("scale")?;

    let select = move |biased: A| {
        if kept == groups {
            return biased.topk_indices(top_k);
        }
        let grouped = biased.reshaped(&[tokens, groups, experts / groups])?;
        let group_scores = if method == "noaux_tc" {
            grouped.gathered(&grouped.topk_indices(2)?)?.sum_over(2)?
        } else {
            grouped.amax()?
        };
        let mask = masked.zeroed_at(&group_scores.reshaped(&[tokens, groups])?.topk_indices(kept)?)?;
        grouped.plus(&mask.reshaped(&[tokens, groups, 1])?)?.reshaped(&[tokens, experts])?.topk_indices(top_k)
    };
    Plan::of_outputs(&["ids", "weights"], move || {
        let scores = match scoring.as_str() {
            "softmax" => logits.apply(Function::Softmax)?,
            "sigmoid" => logits.apply(Function::Sigmoid)?,
            _ => logits.apply(Function::Softplus)?.apply(Function::Sqrt)?,
        };
        let ids = match (&hashed, &bias) {
            (Some(hashed), _) => hashed.narrowed(0, top_k)?,
            (None, Some(bias)) => select(scores.plus(bias)?)?,
            (None, None) => select(scores.narrowed(0, experts)?)?,
        };
        let mut weights = scores.gathered(&ids)?;
        if normalize {
            weights = weights.divided_by(&weights.sum_over(1)?.linear(1.0, 1e-20)?)?;
        }
        Ok(vec![ids, weights.linear(scale, 0.0)?])
    })
}
