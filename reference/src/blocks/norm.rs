//! Norms over the last axis.
//!
//! ```text
//! N(x; w)     = w ⊙ x / sqrt(mean(x²) + ε)
//! LN(x; w, b) = N(x − mean(x); w) + b
//! ```

use candle_core::{D, Result, Tensor};

use crate::math::{tensor, values};
use crate::{Probe, Scope};

/// `ν = 1 / sqrt(mean(x²) + ε)`, with a last axis of extent 1.
pub fn norm_factor(at: &Probe, x: &Tensor, epsilon: f64) -> Result<Tensor> {
    let at = at.wide();
    let width = x.dim(D::Minus1)? as f64;
    let epsilon = values(&at.given("epsilon", tensor(vec![epsilon], 1)?)?)?[0];
    at.function("norm_factor", &at.total("squares", &x.sqr()?)?, |squares| {
        1.0 / (squares / width + epsilon).sqrt()
    })
}

/// `N(x; w)`, or `N(x)` with no weight.
pub fn rms_norm(at: &Probe, x: &Tensor, weight: Option<&Tensor>, epsilon: f64) -> Result<Tensor> {
    let unit = at.value("unit", x.broadcast_mul(&norm_factor(at, x, epsilon)?)?)?;
    match weight {
        Some(weight) => at.value("weighted", unit.broadcast_mul(weight)?),
        None => Ok(unit),
    }
}

/// `N(x; w)`, with the block's weight called `leaf`.
pub fn learned_norm(at: &Scope, leaf: &str, x: &Tensor, epsilon: f64) -> Result<Tensor> {
    rms_norm(&at.enter(leaf), x, Some(&at.weight(leaf)?), epsilon)
}

/// `LN(x; w, b)`, with the block's weight called `leaf` and its bias.
pub fn layer_norm(at: &Scope, leaf: &str, x: &Tensor, epsilon: f64) -> Result<Tensor> {
    let own = at.enter(leaf);
    let mean = (own.wide().total("sum", x)? / x.dim(D::Minus1)? as f64)?;
    let centred = own.wide().add("centred", x, &mean.neg()?)?;
    own.add("biased", &learned_norm(at, leaf, &centred, epsilon)?, &own.weight("bias")?)
}
