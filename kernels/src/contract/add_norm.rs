//! `fp16/add_norm`.

use dsconform_tensor::{Call, CallError, DType};

use super::{activation, check_hidden, contiguous, epsilon, finite, strided};

const MAX_HIDDEN: usize = 16384;

/// A valid `fp16/add_norm` call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct AddNorm {
    pub dtype: DType,
    pub tokens: usize,
    pub hidden: usize,
    pub x_stride: usize,
    pub residual_stride: usize,
    pub out_stride: usize,
    pub residual_out_stride: usize,
    pub x_scale: f32,
    pub residual_scale: f32,
    pub epsilon: f32,
}

impl AddNorm {
    pub fn check(call: &Call) -> Result<Self, CallError> {
        let dtype = activation(call, "x")?;
        let shape @ [tokens, hidden] = call.inputs.dims("x")?;
        check_hidden(hidden, MAX_HIDDEN)?;
        contiguous(&call.inputs, "weight", dtype, &[hidden])?;
        Ok(Self {
            dtype,
            tokens,
            hidden,
            x_stride: strided(&call.inputs, "x", dtype, &shape)?,
            residual_stride: strided(&call.inputs, "residual", dtype, &shape)?,
            out_stride: strided(&call.outputs, "out", dtype, &shape)?,
            residual_out_stride: strided(&call.outputs, "residual_out", dtype, &shape)?,
            x_scale: finite(call, "x_scale")?,
            residual_scale: finite(call, "residual_scale")?,
            epsilon: epsilon(call, "epsilon")?,
        })
    }
}
