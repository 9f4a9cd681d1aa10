//! `moe/dispatch` and `moe/combine`.

use super::*;

/// A valid `moe/dispatch` call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Dispatch {
    pub tokens: usize,
    pub top_k: usize,
    pub first_expert: usize,
    pub experts: usize,
    pub row_bytes: usize,
    pub x_stride_bytes: usize,
    /// The scales of each row, or 0 if there are none.
    pub scales: usize,
}

impl Dispatch {
    pub const MAX_EXPERTS: usize = 1024;

    pub fn check(call: &Call) -> Result<Self, CallError> {
        let inputs = &call.inputs;
        let outputs = &call.outputs;
        let [tokens, hidden] = inputs.dims("x")?;
        let [_, top_k] = inputs.dims("ids")?;
        let [ends] = outputs.dims("offsets")?;
        let dtype = inputs.require("x")?.dtype();
        let experts = ends.saturating_sub(1);
        check_count("`top_k`", top_k, RoutingTopK::MAX_TOP_K)?;
        check_count("the number of experts", experts, Self::MAX_EXPERTS)?;
        let row_bytes = hidden * dtype.size();
        ensure!(
            row_bytes > 0 && row_bytes.is_multiple_of(ALIGNMENT),
            "a row of `x` has {row_bytes} bytes, not a multiple of {ALIGNMENT}"
        );
        integers::<i32>(call, "ids", &[tokens, top_k])?;
        contiguous(outputs, "offsets", DType::I32, &[ends])?;
        contiguous(outputs, "places", DType::I32, &[tokens, top_k])?;
        contiguous(outputs, "out", dtype, &[tokens * top_k, hidden])?;
        let scales = inputs.get("x_scales").map_or(0, Tensor::row_len);
        if optional(inputs, "x_scales", DType::F32, &[tokens, scales])? {
            contiguous(outputs, "out_scales", DType::F32, &[tokens * top_k, scales])?;
        }
        Ok(Self {
            tokens,
            top_k,
            first_expert: call.settings.count("first_expert").unwrap_or(0),
            experts,
            row_bytes,
            x_stride_bytes: strided(inputs, "x", dtype, &[tokens, hidden])? * dtype.size(),
            scales,
        })
    }
}

/// A valid `moe/combine` call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Combine {
    pub dtype: DType,
    pub tokens: usize,
    pub top_k: usize,
    pub hidden: usize,
    pub shared_scale: f32,
}

impl Combine {
    pub fn check(call: &Call) -> Result<Self, CallError> {
        let inputs = &call.inputs;
        let dtype = activation(call, "rows")?;
        let [rows, hidden] = inputs.dims("rows")?;
        let [tokens, top_k] = inputs.dims("places")?;
        check_hidden(hidden, 16384)?;
        check_count("`top_k`", top_k, RoutingTopK::MAX_TOP_K)?;
        contiguous(inputs, "rows", dtype, &[rows, hidden])?;
        contiguous(inputs, "weights", DType::F32, &[tokens, top_k])?;
        optional(inputs, "shared", dtype, &[tokens, hidden])?;
        contiguous(&call.outputs, "out", dtype, &[tokens, hidden])?;
        for &row in integers::<i32>(call, "places", &[tokens, top_k])? {
            ensure!(
                row == -1 || is_within(row, &(0..rows)),
                "`places` names row {row}, but there are {rows}"
            );
        }
        Ok(Self { dtype, tokens, top_k, hidden, shared_scale: finite_or(call, "shared_scale", 1.0)? })
    }
}
