//! `routing/topk`.

use anyhow::Result;
use dsconform_tensor::Call;

use super::{Plan, counts, floats, input};
use crate::Form;
use crate::array::{Array, Function};

/// The experts that a table names for each token, if the call has one.
fn listed<A: Array>(call: &Call, shape @ [_, top_k]: [usize; 2]) -> Result<Option<A>> {
    let Some(table) = call.inputs.get("table").map(|table| table.to_i64()) else { return Ok(None) };
    let ids = Vec::from_iter(
        counts(call, "token_ids")?.into_iter().flat_map(|id| table[id * top_k..][..top_k].to_vec()),
    );
    A::indices(&ids, &shape).map(Some)
}

pub(super) fn top_k<A: Array>(call: &Call, form: Form) -> Result<Plan<A>> {
    let settings = &call.settings;
    let [tokens, experts] = call.inputs.dims("logits")?;
    let [_, top_k] = call.outputs.dims("ids")?;
    // Padding may choose any experts, and a sort need not cope with NaN.
    let logits = Vec::from_iter(
        floats(call.inputs.require("logits")?).into_iter().map(|z| if z.is_nan() { 0.0 } else { z }),
    );
    let logits = A::new(&logits, &[tokens, experts], form.dtype)?;
    let listed = listed::<A>(call, [tokens, top_k])?;
    let bias = call.inputs.contains_key("bias").then(|| input::<A>(call, "bias", form.dtype)).transpose()?;
    let scoring = settings.text("scoring")?.to_owned();
    let method = settings.text("method")?.to_owned();
    let (groups, kept) =
        if method == "greedy" { (1, 1) } else { (settings.count("groups")?, settings.count("kept_groups")?) };
    let rejections = A::new(&vec![f32::NEG_INFINITY; tokens * groups], &[tokens, groups], form.dtype)?;
    let normalize = settings.flag("normalize")?;
    let scale = settings.number("scale")?;

    let choose = move |ranking: A| {
        if kept == groups {
            return ranking.top(top_k);
        }
        let grouped = ranking.reshaped(&[tokens, groups, experts / groups])?;
        let worth = if method == "noaux_tc" {
            grouped.gathered(&grouped.top(2)?)?.total(2)?
        } else {
            grouped.largest()?
        };
        let mask = rejections.zeroed_at(&worth.reshaped(&[tokens, groups])?.top(kept)?)?;
        grouped.plus(&mask.reshaped(&[tokens, groups, 1])?)?.reshaped(&[tokens, experts])?.top(top_k)
    };
    Plan::of_outputs(&["ids", "weights"], move || {
        let scores = match scoring.as_str() {
            "softmax" => logits.apply(Function::Softmax)?,
            "sigmoid" => logits.apply(Function::Sigmoid)?,
            _ => logits.apply(Function::Softplus)?.apply(Function::Sqrt)?,
        };
        let ids = match (&listed, &bias) {
            (Some(listed), _) => listed.part(0, top_k)?,
            (None, Some(bias)) => choose(scores.plus(bias)?)?,
            (None, None) => choose(scores.part(0, experts)?)?,
        };
        let mut weights = scores.gathered(&ids)?;
        if normalize {
            weights = weights.over(&weights.total(1)?.linear(1.0, 1e-20)?)?;
        }
        Ok(vec![ids, weights.linear(scale, 0.0)?])
    })
}
