//! The quantisation that a model applies to its activations, and the Hadamard transform that precedes it.
//!
//! ```text
//! Q(x) = s · value(round(x / s))          one scale s for each group of channels
//! Had[i, j] = (−1)^popcount(i AND j) / sqrt(width)
//! ```

use candle_core::{D, Result, Tensor};
use dsconform_tensor::Quantizer;

use crate::math::{matrix, tensor, values};
use crate::{Origin, Probe};

/// `Q(x)` along the last axis, or `x` itself with no quantiser.
pub fn quantized(at: &Probe, leaf: &str, x: Tensor, quantizer: Option<Quantizer>) -> Result<Tensor> {
    let Some(quantizer) = quantizer else { return Ok(x) };
    at.visit(leaf, Origin::Quantized(&x), by_rows(&x, |row| quantizer.round_row(row))?)
}

/// The same for V4.1's roundings, whose results are stages of a trace.
pub fn rounded(at: &Probe, leaf: &str, x: Tensor, quantizer: Option<Quantizer>) -> Result<Tensor> {
    let Some(quantizer) = quantizer else { return at.given(leaf, x) };
    let reach = by_rows(&x, |row| quantizer.reach_of_row(row))?;
    at.visit(leaf, Origin::Rounded { input: &x, reach: &reach }, by_rows(&x, |row| quantizer.round_row(row))?)
}

fn by_rows(x: &Tensor, edit: impl Fn(&mut [f64])) -> Result<Tensor> {
    let mut elements = values(x)?;
    elements.chunks_mut(x.dim(D::Minus1)?.max(1)).for_each(edit);
    tensor(elements, x.shape())
}

/// `Had · x` along the last axis, whose width is a power of two. It is orthonormal, so it matters only through `Q`.
pub fn hadamard(at: &Probe, leaf: &str, x: &Tensor) -> Result<Tensor> {
    let width = x.dim(D::Minus1)?;
    let sylvester =
        matrix(width, width, |i, j| (-1f64).powi((i & j).count_ones() as i32) / (width as f64).sqrt())?;
    at.product(leaf, &x.reshape(((), width))?, &sylvester)?.reshape(x.shape())
}
