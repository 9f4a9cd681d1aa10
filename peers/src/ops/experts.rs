//! `moe/matmul`. Neither library multiplies block-scaled FP8 on a CPU, so both operands are dequantised beforehand.

use anyhow::Result;
use dsconform_tensor::Call;

use super::plan::Plan;
use super::tensors::{counts, floats, write};
use crate::Form;
use crate::array::{Array, Function};

const BLOCK: usize = 128;

pub(super) fn matmul<A: Array>(call: &Call, form: Form) -> Result<Plan<A>> {
    let x = floats(call.inputs.require("x")?);
    let x_scales = floats(call.inputs.require("x_scales")?);
    let w = floats(call.inputs.require("w")?);
    let w_scales = floats(call.inputs.require("w_scales")?);
    let [_, rows, k] = call.inputs.dims("w")?;
    let k_blocks = k.div_ceil(BLOCK);
    let dequantized = |codes: &[f32], scales: &[f32], rows: usize, block_rows: usize| {
        let value =
            |(at, code): (usize, &f32)| code * scales[at / k / block_rows * k_blocks + at % k / BLOCK];
        A::new(&Vec::from_iter(codes[..rows * k].iter().enumerate().map(value)), &[rows, k], form.dtype)
    };
    let mut groups = Vec::new();
    for (group, ends) in counts(call, "offsets")?.windows(2).enumerate().filter(|(_, ends)| ends[0] < ends[1])
    {
        let x = dequantized(&x[ends[0] * k..], &x_scales[ends[0] * k_blocks..], ends[1] - ends[0], 1)?;
        let w_scales = &w_scales[group * rows.div_ceil(BLOCK) * k_blocks..];
        groups.push((x, dequantized(&w[group * rows * k..], w_scales, rows, BLOCK)?));
    }
    let is_gated = call.settings.flag("swiglu").unwrap_or(false);
    let limit = call.settings.number("limit").ok();
    let gemm = move |(x, w): &(A, A)| {
        let y = if form.is_alternative {
            w.matmul(&x.transposed()?)?.transposed()?
        } else {
            x.matmul(&w.transposed()?)?
        };
        if !is_gated {
            return Ok(y);
        }
        let mut gate = y.narrowed(0, rows / 2)?;
        let mut up = y.narrowed(rows / 2, rows / 2)?;
        if let Some(limit) = limit {
            (gate, up) = (gate.clamped(f64::NEG_INFINITY, limit)?, up.clamped(-limit, limit)?);
        }
        gate.apply(Function::Silu)?.times(&up)
    };
    let compute = move || groups.iter().map(gemm).collect();
    Plan::new(compute, |results, call| write(call, "out", 0.., &results.concat()))
}
