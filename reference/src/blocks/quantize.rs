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
    let mut rounded = values(&x)?;
    rounded.chunks_mut(x.dim(D::Minus1)?.max(1)).for_each(|row| quantizer.round_row(row));
    at.visit(leaf, Origin::Quantized(&x), tensor(rounded, x.shape())?)
}

/// `Had · x` along the last axis, whose width is a power of two. It is orthonormal, so it matters only through `Q`.
pub fn hadamard(at: &Probe, leaf: &str, x: &Tensor) -> Result<Tensor> {
    let width = x.dim(D::Minus1)?;
    let sylvester =
        matrix(width, width, |i, j| (-1f64).powi((i & j).count_ones() as i32) / (width as f64).sqrt())?;
    at.product(leaf, &x.reshape(((), width))?, &sylvester)?.reshape(x.shape())
}
