//! V4.1's hyper-connections, which are one step late. Sublayer `s` computes `pre`, `post` and `C` from its input as
//! [V4's](super::hyper) does, but reads the streams with the `pre` of the sublayer before it.
//!
//! ```text
//! u^s = Σ_i pre^{s−1}_i · X^s_i,   pre^{−1} = (1, 0, …, 0)
//! head:   h = Σ_i pre^last_i · X_i                    it has no weights of its own
//! ```
//!
//! Between sublayers, `pre_i` travels as one more channel of `X_i`, so the residual stream is `[T, n, d + 1]`.

use candle_core::{Result, Tensor};

use super::hyper::{HyperConnections, HyperWeights};
use crate::math::{join, matrix, split};
use crate::{Probe, Scope};

/// What one sublayer hands to the next.
pub struct LateStreams {
    /// `X`: `[T, n, d]`.
    pub streams: Tensor,
    /// `[T, n]`.
    pub pre: Tensor,
}

impl LateStreams {
    /// What the first sublayer gets.
    pub fn first(streams: Tensor) -> Result<Self> {
        Ok(Self { pre: matrix(streams.dim(0)?, streams.dim(1)?, |_, i| f64::from(i == 0))?, streams })
    }

    /// The parts of a residual stream.
    pub fn unpack(stream: &Tensor) -> Result<Self> {
        let (streams, pre) = split(stream, stream.dim(2)? - 1)?;
        Ok(Self { streams: streams.contiguous()?, pre: pre.squeeze(2)?.contiguous()? })
    }

    /// The residual stream.
    pub fn pack(&self) -> Result<Tensor> {
        join(&self.streams, &self.pre.unsqueeze(2)?)
    }

    /// `u`, or the head's `h`.
    pub fn collapse(&self, at: &Probe) -> Result<Tensor> {
        HyperConnections::collapse(at, &at.wide().given("earlier_pre", self.pre.clone())?, &self.streams)
    }

    /// The state after the sublayer that computes `y` from `u`.
    pub fn step(
        &self,
        at: &Scope,
        hyper: &HyperConnections,
        sublayer: impl FnOnce(&Tensor) -> Result<Tensor>,
    ) -> Result<Self> {
        let own = hyper.coefficients(at, &HyperWeights::load(at)?, &self.streams, None)?;
        let y = sublayer(&self.collapse(at)?)?;
        Ok(Self {
            streams: HyperConnections::post(at, &self.streams, &y, &own.post, &own.comb)?,
            pre: own.pre,
        })
    }
}
