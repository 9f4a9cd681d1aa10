//! `hc/pre`, `hc/head` and `hc/post`.

use anyhow::Result;
use dsconform_tensor::{Call, DType};

use super::norms::norm_factor;
use super::plan::Plan;
use super::tensors::{floats, input, optional_input};
use crate::Form;
use crate::array::{Array, Function};

fn sinkhorn<A: Array>(logits: &A, iterations: usize, epsilon: f64) -> Result<A> {
    let mut comb = logits.apply(Function::Softmax)?.linear(1.0, epsilon)?;
    // Columns and rows in turn, starting and ending with columns.
    for step in 1..2 * iterations {
        comb = comb.divided_by(&comb.sum_over(2 - step % 2)?.linear(1.0, epsilon)?)?;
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
    let given = optional_input::<A>(call, "norm_factor", DType::F32)?;
    let norm_epsilon = call.settings.number("norm_epsilon")?;
    let epsilon = call.settings.number("hc_epsilon")?;
    let iterations = call.settings.count("iterations").unwrap_or(0);
    Plan::of_outputs(&["out", "post", "comb"], move || {
        let flat = streams.reshaped(&[tokens, n * hidden])?;
        let factor = given
            .as_ref()
            .map_or_else(|| norm_factor(&flat, norm_epsilon), |given| given.reshaped(&[tokens, 1]))?;
        let projected = match form.is_alternative {
            true => projection.matmul(&flat.transposed()?)?.transposed()?,
            false => flat.matmul(&projection.transposed()?)?,
        };
        let logits = base.plus_product(&projected.cast(DType::F32)?.times(&factor)?, &alpha)?;
        let pre = logits.narrowed(0, n)?.apply(Function::Sigmoid)?.linear(1.0, epsilon)?.cast(form.dtype)?;
        let mut results = vec![pre.reshaped(&[tokens, 1, n])?.matmul(&streams)?];
        if rows > n {
            results.push(logits.narrowed(n, n)?.apply(Function::Sigmoid)?.linear(2.0, 0.0)?);
            let comb = logits.narrowed(2 * n, n * n)?.reshaped(&[tokens, n, n])?;
            results.push(sinkhorn(&comb, iterations, epsilon)?);
        }
        Ok(results)
    })
}

/// The second form concatenates the update to the streams beforehand, so that one matmul does everything.
pub(super) fn post<A: Array>(call: &Call, form: Form) -> Result<Plan<A>> {
    let [tokens, n, hidden] = call.inputs.dims("streams")?;
    let stored = call.inputs.require("streams")?.dtype();
    let mut streams = input::<A>(call, "streams", form.dtype)?;
    let update = input::<A>(call, "update", form.dtype)?;
    let post = input::<A>(call, "post", form.dtype)?.reshaped(&[tokens, n, 1])?;
    let mut comb = input::<A>(call, "comb", form.dtype)?.transposed()?;
    if form.is_alternative {
        let joined = streams.reshaped(&[tokens, n * hidden])?.concatenated(&update)?;
        streams = joined.reshaped(&[tokens, n + 1, hidden])?;
        comb = comb.concatenated(&post)?;
    }
    let update = update.reshaped(&[tokens, 1, hidden])?;
    let epsilon = call.settings.number("norm_epsilon")?;
    Plan::of_outputs(&["out", "norm_factor"], move || {
        let mut out = comb.matmul(&streams)?;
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
