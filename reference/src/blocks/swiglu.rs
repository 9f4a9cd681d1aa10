//! The feed-forward network of dense layers and of every expert.
//!
//! ```text
//! g = W_1 x,   u = W_3 x
//! with a limit L (V4):   g ← min(g, L),   u ← clamp(u, −L, L)
//! FFN(x) = W_2 (g ⊙ σ(g) ⊙ u)
//! ```

use candle_core::{Result, Tensor};

use crate::math::sigmoid;
use crate::{Linear, Probe, Scope};

/// `FFN(x)` for `x` of `[T, d]`.
pub fn swiglu(at: &Scope, x: &Tensor, limit: Option<f64>) -> Result<Tensor> {
    at.linear("w2", &gated(at, [&*at.matrix("w1")?, &*at.matrix("w3")?], x, limit)?)
}

/// `g ⊙ σ(g) ⊙ u`, from `W_1` and `W_3`.
pub fn gated(at: &Probe, [w1, w3]: [&dyn Linear; 2], x: &Tensor, limit: Option<f64>) -> Result<Tensor> {
    let limit = limit.unwrap_or(f64::INFINITY);
    let gate = at.given("gate", at.project("w1", w1, x)?.minimum(limit)?)?;
    let up = at.given("up", at.project("w3", w3, x)?.clamp(-limit, limit)?)?;
    let silu = at.function("silu", &gate, |g| g * sigmoid(g))?;
    at.value("hidden", (silu * up)?)
}
