//! The feed-forward network of dense layers and of every expert.
//!
//! ```text
//! g = W_1 x,   u = W_3 x
//! with a limit L (V4):   g ← min(g, L),   u ← clamp(u, −L, L)
//! FFN(x) = W_2 (g ⊙ σ(g) ⊙ u)
//! ```

use candle_core::{Result, Tensor};

use crate::Scope;
use crate::math::sigmoid;

/// `FFN(x)` for `x` of `[T, d]`.
pub fn swiglu(at: &Scope, x: &Tensor, limit: Option<f64>) -> Result<Tensor> {
    let limit = limit.unwrap_or(f64::INFINITY);
    let gate = at.given("gate", at.linear("w1", x)?.minimum(limit)?)?;
    let up = at.given("up", at.linear("w3", x)?.clamp(-limit, limit)?)?;
    let silu = at.function("silu", &gate, |g| g * sigmoid(g))?;
    at.linear("w2", &at.value("hidden", (silu * up)?)?)
}
