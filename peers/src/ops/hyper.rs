//! `hc/pre`, `hc/head` and `hc/post`.

use anyhow::Result;
use dsconform_tensor::{Call, DType};

use super::norms::norm_factor;
use super::{Plan, floats, input};
use crate::Form;
use crate::array::{Array, Function};

fn sinkhorn<A: Array>(logits: &A, iterations: usize, epsilon: f64) -> Result<A> {
    let mut comb = logits.apply(Function::Softmax)?.linear(1.0, epsilon)?;
    // Columns and rows in turn, starting and ending with columns.
    for step in 1..2 * iterations {
        comb = comb.over(&comb.total(2 - step % 2)?.linear(1.0, epsilon)?)?;
    }
    Ok(comb)
}

/// `hc/pre`, or without the rows for post and comb, `hc/head`.
pub(super) fn read<A: Array>(call: &Call, form: Form) -> Result<Plan<A>> {
    let [tokens, n, hidden] = call.inputs.dims("streams")?;
    let [rows] = call.inputs.dims("base")?;
    let streams = input::<A>(call, "streams", form.dtype)?;
    let projection = input::<A>(call, "projection", form.dtype)?;
    let alphas = floats(call.inputs.require("alpha")?);
    let base = input::<A>(call, "base", DType::F32)?;
    let alpha = A::new(&Vec::from_iter((0..rows).map(|row| alphas[(row / n).min(2)])), &[rows], DType::F32)?;
    let handed = call
        .inputs
        .contains_key("norm_factor")
        .then(|| input::<A>(call, "norm_factor", DType::F32))
        .transpose()?;
    let norm_epsilon = call.settings.number("norm_epsilon")?;
    let epsilon = call.settings.number("hc_epsilon")?;
    let iterations = call.settings.count("iterations").unwrap_or(0);
    Plan::of_outputs(&["out", "post", "comb"], move || {
        let flat = streams.reshaped(&[tokens, n * hidden])?;
        let factor = handed
            .as_ref()
            .map_or_else(|| norm_factor(&flat, norm_epsilon), |handed| handed.reshaped(&[tokens, 1]))?;
        let projected = match form.is_alternative {
            true => projection.product(&flat.transposed()?)?.transposed()?,
            false => flat.product(&projection.transposed()?)?,
        };
        let logits = base.plus_product(&projected.cast(DType::F32)?.times(&factor)?, &alpha)?;
        let pre = logits.part(0, n)?.apply(Function::Sigmoid)?.linear(1.0, epsilon)?.cast(form.dtype)?;
        let mut results = vec![pre.reshaped(&[tokens, 1, n])?.product(&streams)?];
        if rows > n {
            results.push(logits.part(n, n)?.apply(Function::Sigmoid)?.linear(2.0, 0.0)?);
            results.push(sinkhorn(
                &logits.part(2 * n, n * n)?.reshaped(&[tokens, n, n])?,
                iterations,
                epsilon,
            )?);
        }
        Ok(results)
    })
}

/// In its second form the update lies after the streams beforehand, so that one product does all.
pub(super) fn post<A: Array>(call: &Call, form: Form) -> Result<Plan<A>> {
    let [tokens, n, hidden] = call.inputs.dims("streams")?;
    let stored = call.inputs.require("streams")?.dtype();
    let [streams, update, post, comb] =
        ["streams", "update", "post", "comb"].map(|name| input::<A>(call, name, form.dtype));
    let mut streams = streams?;
    let update = update?;
    let post = post?.reshaped(&[tokens, n, 1])?;
    let mut comb = comb?.transposed()?;
    if form.is_alternative {
        streams =
            streams.reshaped(&[tokens, n * hidden])?.joined(&update)?.reshaped(&[tokens, n + 1, hidden])?;
        comb = comb.joined(&post)?;
    }
    let update = update.reshaped(&[tokens, 1, hidden])?;
    let epsilon = call.settings.number("norm_epsilon")?;
    Plan::of_outputs(&["out", "norm_factor"], move || {
        let mut out = comb.product(&streams)?;
        if !form.is_alternative {
            out = out.plus_product(&post, &update)?;
        }
        if form.rounds {
            out = out.cast(stored)?.cast(form.dtype)?;
        }
        let factor = norm_factor(&out.reshaped(&[tokens, n * hidden])?, epsilon)?;
        Ok(vec![out, factor])
    })
}
