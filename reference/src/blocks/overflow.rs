//! vLLM's FP16 overflow scaling: the residual stream is stored divided by the routed scale `f`.
//!
//! ```text
//! layer 0 normalises the embedding as it is, then divides the residual by f
//! attention and dense outputs are divided by f
//! an MoE layer returns Σ (w_e / f) · FFN_e(x) + FFN_shared(x) / f
//! ```
//!
//! `N(x / f)` with `ε` equals `N(x)` with `f²ε`. So this is the ordinary model with `f²ε` in every norm of the
//! stream but the first, and is not exact: it shows wherever activations are small.

use candle_core::{Result, Tensor};
use serde::Serialize;

use crate::Probe;

/// The divisor of the stored stream.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct OverflowScaling(pub f64);

impl OverflowScaling {
    /// The stream is stored as it is.
    pub const NONE: Self = Self(1.0);

    /// Divides a sublayer's output by `f`, and probes the result, since the engine rounds it.
    pub fn shrink(self, at: &Probe, leaf: &str, y: Tensor) -> Result<Tensor> {
        if self == Self::NONE { Ok(y) } else { at.value(leaf, self.stored(&y)?) }
    }

    /// From the model's true scale to the stored one.
    pub fn stored(self, x: &Tensor) -> Result<Tensor> {
        x / self.0
    }

    /// From the stored scale to the true one, in which traces hold their values.
    pub fn true_scale(self, x: &Tensor) -> Result<Tensor> {
        x * self.0
    }
}
