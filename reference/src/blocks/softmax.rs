//! Softmax over the last axis, with an optional sink that takes weight and has no value.
//!
//! ```text
//! p_j = exp(ℓ_j) / (exp(sink) + Σ exp(ℓ)),   lse = ln Σ exp(ℓ)
//! ```

use candle_core::{D, Result, Tensor};

use crate::math::map;
use crate::{Origin, Probe};

/// A softmax and its normaliser.
pub struct Softmax {
    /// Shaped like the logits. A row whose logits are all `-∞` is all 0.
    pub probabilities: Tensor,
    /// The log-sum-exp, without the sink; its last axis has extent 1.
    pub lse: Tensor,
}

/// The softmax of `logits`. `sink` broadcasts against [`Softmax::lse`].
pub fn softmax(at: &Probe, logits: &Tensor, sink: Option<&Tensor>) -> Result<Softmax> {
    let wide = at.wide();
    let largest = logits.max_keepdim(D::Minus1)?.maximum(f64::MIN)?;
    let exponentials = wide.function("exponentials", &logits.broadcast_sub(&largest)?, f64::exp)?;
    let total = wide.total("total", &exponentials)?;
    let log_total = wide.visit("log_total", Origin::FlatFunction, map(&total, f64::ln)?)?;
    let denominator = match sink {
        Some(sink) => (total + wide.function("sink", &sink.broadcast_sub(&largest)?, f64::exp)?)?,
        None => total.maximum(f64::MIN_POSITIVE)?,
    };
    Ok(Softmax {
        probabilities: at.visit(
            "probabilities",
            Origin::Softmax(logits),
            exponentials.broadcast_div(&denominator)?,
        )?,
        lse: wide.add("lse", &log_total, &largest)?,
    })
}
