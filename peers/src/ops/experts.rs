//! `moe/matmul`. Neither library multiplies block-scaled FP8 on a CPU, so both operands are dequantised beforehand.

use anyhow::Result;
use dsconform_tensor::Call;

use super::{Plan, counts, floats, write};
use crate::Form;
use crate::array::{Array, Function};

const BLOCK: usize = 128;

pub(super) fn matmul<A: Array>(call: &Call, form: Form) -> Result<Plan<A>> {
    let [x, x_scales, w, w_scales] =
        ["x", "x_scales", "w", "w_scales"].map(|name| call.inputs.require(name).map(floats));
    let (x, x_scales, w, w_scales, [_, rows, depth]) = (x?, x_scales?, w?, w_scales?, call.inputs.dims("w")?);
    let slabs = depth.div_ceil(BLOCK);
    let dequantized = |codes: &[f32], scales: &[f32], rows: usize, block_rows: usize| {
        let value =
            |(at, code): (usize, &f32)| code * scales[at / depth / block_rows * slabs + at % depth / BLOCK];
        A::new(
            &Vec::from_iter(codes[..rows * depth].iter().enumerate().map(value)),
            &[rows, depth],
            form.dtype,
        )
    };
    let mut groups = Vec::new();
    for (group, ends) in counts(call, "offsets")?.windows(2).enumerate().filter(|(_, ends)| ends[0] < ends[1])
    {
        groups.push((
            dequantized(&x[ends[0] * depth..], &x_scales[ends[0] * slabs..], ends[1] - ends[0], 1)?,
            dequantized(
                &w[group * rows * depth..],
                &w_scales[group * rows.div_ceil(BLOCK) * slabs..],
                rows,
                BLOCK,
            )?,
        ));
    }
    let is_gated = call.settings.flag("swiglu").unwrap_or(false);
    let limit = call.settings.number("limit").ok();
    let product = move |(x, w): &(A, A)| {
        let y = if form.is_alternative {
            w.product(&x.transposed()?)?.transposed()?
        } else {
            x.product(&w.transposed()?)?
        };
        if !is_gated {
            return Ok(y);
        }
        let mut gate = y.part(0, rows / 2)?;
        let mut up = y.part(rows / 2, rows / 2)?;
        if let Some(limit) = limit {
            (gate, up) = (gate.clamped(f64::NEG_INFINITY, limit)?, up.clamped(-limit, limit)?);
        }
        gate.apply(Function::Silu)?.times(&up)
    };
    Plan::new(
        move || groups.iter().map(product).collect(),
        |results, call| write(call, "out", 0.., &results.concat()),
    )
}
