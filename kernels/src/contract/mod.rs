//! The contracts of `docs/ops.md`, checked once for every kernel.
//!
//! Each `check` validates a call's types, shapes, strides, settings and indices, and gives its dimensions and
//! settings. Strides are in elements. What passes here can be indexed without further checks.

mod add_norm;
mod hyper;
mod mla;
mod rope;
mod routing;

use dsconform_tensor::{Call, CallError, DType, Tensor, Tensors};

pub(crate) use add_norm::AddNorm;
pub(crate) use hyper::{HcHead, HcPost, HcPre, MIXES, STREAMS};
pub(crate) use mla::MlaDecode;
pub(crate) use rope::{RopeAppend, RopeLayout};
pub(crate) use routing::{Method, RoutingTopK, Scoring};

/// Tensors start, and rows are padded, on multiples of this many bytes.
const ALIGNMENT: usize = 16;

/// Returns a [`CallError`] with the message unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err(dsconform_tensor::CallError(format!($($message)+)));
        }
    };
}
use ensure;

/// The call's `T`: the type of the input called `name`.
fn activation(call: &Call, name: &str) -> Result<DType, CallError> {
    let dtype = call.inputs.require(name)?.dtype();
    let is_activation = matches!(dtype, DType::BF16 | DType::F16 | DType::F32);
    ensure!(is_activation, "`{name}` is {dtype}, but must be BF16, F16 or F32");
    Ok(dtype)
}

/// Checks a tensor whose rows may be padded, and gives the step from one row to the next.
fn strided(tensors: &Tensors, name: &str, dtype: DType, shape: &[usize]) -> Result<usize, CallError> {
    let tensor = tensors.require(name)?;
    let matches = tensor.dtype() == dtype && tensor.shape() == shape;
    ensure!(matches, "`{name}` is {tensor:?}, but must be {dtype}{shape:?}");
    ensure!(
        tensor.byte_offset().is_multiple_of(ALIGNMENT),
        "`{name}` must start on a {ALIGNMENT}-byte boundary"
    );
    let stride = shape.len().checked_sub(2).map_or(tensor.row_len(), |axis| tensor.strides()[axis]);
    let gap = (stride - tensor.row_len()) * dtype.size();
    ensure!(
        gap.is_multiple_of(ALIGNMENT),
        "`{name}` has {gap} bytes between rows, not a multiple of {ALIGNMENT}"
    );
    Ok(stride)
}

/// Checks a tensor that must have no gaps.
fn contiguous<'a>(
    tensors: &'a Tensors,
    name: &str,
    dtype: DType,
    shape: &[usize],
) -> Result<&'a Tensor, CallError> {
    strided(tensors, name, dtype, shape)?;
    let tensor = tensors.require(name)?;
    ensure!(tensor.is_contiguous(), "`{name}` must be contiguous");
    Ok(tensor)
}

/// Checks an F32 input that may be left out, and says whether it is there.
fn optional(call: &Call, name: &str, shape: &[usize]) -> Result<bool, CallError> {
    let present = call.inputs.contains_key(name);
    if present {
        contiguous(&call.inputs, name, DType::F32, shape)?;
    }
    Ok(present)
}

/// The number of the first page that the call's cache holds; 0 unless it is set.
fn first_page(call: &Call) -> Result<usize, CallError> {
    let first = call.settings.count("first_page").unwrap_or(0);
    ensure!(i32::try_from(first).is_ok(), "`first_page` is {first}, but must be below 2^31");
    Ok(first)
}

/// A number that is finite in float32.
fn finite(call: &Call, name: &str) -> Result<f32, CallError> {
    let value = call.settings.number(name)?;
    ensure!((value as f32).is_finite(), "`{name}` is {value}, but must be finite in float32");
    Ok(value as f32)
}

/// A finite number that is not negative.
fn epsilon(call: &Call, name: &str) -> Result<f32, CallError> {
    let value = finite(call, name)?;
    ensure!(value >= 0.0, "`{name}` is {value}, but must not be negative");
    Ok(value)
}

/// The meaning of a text setting.
fn choice<T: Copy>(call: &Call, name: &str, options: &[(&str, T)]) -> Result<T, CallError> {
    let text = call.settings.text(name)?;
    options.iter().find(|(spelling, _)| *spelling == text).map(|&(_, meaning)| meaning).ok_or_else(|| {
        let spellings: Vec<_> = options.iter().map(|&(spelling, _)| spelling).collect();
        CallError(format!("`{name}` is `{text}`, but must be one of {}", spellings.join(", ")))
    })
}

/// Checks a hidden size, which is a whole number of 16-byte loads.
fn check_hidden(hidden: usize, largest: usize) -> Result<(), CallError> {
    let fits = (8..=largest).contains(&hidden) && hidden.is_multiple_of(8);
    ensure!(fits, "the hidden size is {hidden}, but must be a multiple of 8 from 8 to {largest}");
    Ok(())
}
