//! V4's hyper-connections: a token's state is `n` streams `X_i`, and `x̃ = [X_0; …; X_{n−1}]`.
//!
//! ```text
//! ν = 1 / sqrt(mean(x̃²) + ε),   m = ν · F x̃
//! pre_i  = σ(α_0 · m[i] + base[i]) + η
//! post_j = 2 · σ(α_1 · m[n + j] + base[n + j])
//! C      = Sinkhorn(α_2 · m[2n + n·i + j] + base[2n + n·i + j])
//!
//! pre:    u    = Σ_i pre_i · X_i                       the sublayer computes y from u
//! post:   X'_j = post_j · y + Σ_i C_ij · X_i           the sum is over the first index of C
//! head:   h    = Σ_i pre_i · X_i                       with F, base and α of its own
//! ```

use candle_core::{Result, Tensor};
use serde::Serialize;

use super::norm::norm_factor;
use super::softmax::softmax;
use crate::math::{sigmoid, tensor};
use crate::{Origin, Probe, Scope};

/// The settings of the streams.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct HyperConnections {
    /// `n`.
    pub streams: usize,
    /// `ε`, in `ν`.
    pub norm_epsilon: f64,
    /// `η`, in pre and Sinkhorn.
    pub epsilon: f64,
    /// The number of column steps in Sinkhorn.
    pub iterations: usize,
    /// Whether they are [one step late](super::late_hyper).
    pub is_late: bool,
}

/// The weights of one pre step, or of the head.
pub struct HyperWeights {
    /// `F`: `[(2 + n) n, n d]`; the head's is `[n, n d]`.
    pub projection: Tensor,
    /// One for each row of `F`.
    pub base: Tensor,
    /// `[3]`; the head's is `[1]`.
    pub alpha: Tensor,
}

impl HyperWeights {
    /// The weights of the block `at`.
    pub fn load(at: &Scope) -> Result<Self> {
        Ok(Self {
            projection: at.weight("projection")?,
            base: at.weight("base")?,
            alpha: at.weight("alpha")?,
        })
    }

    /// `α_part · m + base`, over `len` of the mixes.
    fn logits(
        &self,
        at: &Probe,
        leaf: &str,
        mixes: &Tensor,
        part: usize,
        start: usize,
        len: usize,
    ) -> Result<Tensor> {
        let scaled = mixes.narrow(1, start, len)?.broadcast_mul(&self.alpha.get(part)?)?;
        at.add(leaf, &scaled, &self.base.narrow(0, start, len)?)
    }
}

/// What a sublayer computes from its streams.
pub struct Coefficients {
    /// `[T, n]`.
    pub pre: Tensor,
    /// `[T, n]`.
    pub post: Tensor,
    /// `C`: `[T, n, n]`.
    pub comb: Tensor,
}

/// The outputs of the pre step.
pub struct Read {
    /// `u`: `[T, d]`.
    pub mixed: Tensor,
    /// `[T, n]`.
    pub post: Tensor,
    /// `C`: `[T, n, n]`.
    pub comb: Tensor,
}

impl HyperConnections {
    /// `ν` of streams `[T, n, d]`, as `[T, 1]`. A post step may pass it to the next pre step.
    pub fn norm_factor(&self, at: &Probe, streams: &Tensor) -> Result<Tensor> {
        norm_factor(at, &streams.flatten_from(1)?, self.norm_epsilon)
    }

    /// The pre step. It computes `ν` unless that is passed in.
    pub fn pre(
        &self,
        at: &Probe,
        weights: &HyperWeights,
        streams: &Tensor,
        handed: Option<&Tensor>,
    ) -> Result<Read> {
        let Coefficients { pre, post, comb } = self.coefficients(at, weights, streams, handed)?;
        Ok(Read { mixed: Self::collapse(at, &pre, streams)?, post, comb })
    }

    /// The part of the pre step that does not read `u`.
    pub fn coefficients(
        &self,
        at: &Probe,
        weights: &HyperWeights,
        streams: &Tensor,
        handed: Option<&Tensor>,
    ) -> Result<Coefficients> {
        let wide = at.wide();
        let n = self.streams;
        let mixes = self.mixes(&wide, weights, streams, handed)?;
        let post = wide.function("post", &weights.logits(&wide, "post_logits", &mixes, 1, n, n)?, |z| {
            2.0 * sigmoid(z)
        })?;
        let comb_logits =
            weights.logits(&wide, "comb_logits", &mixes, 2, 2 * n, n * n)?.reshape(((), n, n))?;
        let comb = wide.given("comb", self.sinkhorn(&wide.enter("sinkhorn"), &comb_logits)?)?;
        Ok(Coefficients { pre: self.pre_coefficients(&wide, weights, &mixes)?, post, comb })
    }

    /// The post step: the streams `[T, n, d]` after the sublayer's output `y`.
    pub fn post(at: &Probe, streams: &Tensor, y: &Tensor, post: &Tensor, comb: &Tensor) -> Result<Tensor> {
        let written = at.value("written", post.unsqueeze(2)?.broadcast_mul(&y.unsqueeze(1)?)?)?;
        at.add("streams", &written, &at.product("carried", &comb.t()?, &streams.contiguous()?)?)
    }

    /// The head: `[T, n, d]` to `[T, d]`.
    pub fn head(&self, at: &Probe, weights: &HyperWeights, streams: &Tensor) -> Result<Tensor> {
        let mixes = self.mixes(&at.wide(), weights, streams, None)?;
        Self::collapse(at, &self.pre_coefficients(&at.wide(), weights, &mixes)?, streams)
    }

    /// Balances logits `[T, n, n]`. Columns come last and sum to about 1; rows need not have converged.
    pub fn sinkhorn(&self, at: &Probe, logits: &Tensor) -> Result<Tensor> {
        let epsilon = tensor(vec![self.epsilon], 1)?;
        // Divides each row by its sum plus η.
        let balance = |step: usize, axis: &str, c: &Tensor| {
            let leaf = format!("{step}.{axis}");
            let divisor =
                at.add(&format!("{leaf}.divisor"), &at.total(&format!("{leaf}.sum"), c)?, &epsilon)?;
            let origin = Origin::Recurring { role: axis, roundings: c.dim(1)? };
            at.value(&leaf, c.broadcast_div(&at.visit(&format!("{leaf}.settled"), origin, divisor)?)?)
        };
        let mut c = at.add("start", &softmax(&at.enter("softmax"), logits, None)?.probabilities, &epsilon)?;
        for step in 0..self.iterations {
            if step > 0 {
                c = balance(step, "rows", &c)?;
            }
            c = balance(step, "columns", &c.t()?)?.t()?;
        }
        Ok(c)
    }

    /// `m`.
    fn mixes(
        &self,
        at: &Probe,
        weights: &HyperWeights,
        streams: &Tensor,
        handed: Option<&Tensor>,
    ) -> Result<Tensor> {
        let factor = handed.map_or_else(|| self.norm_factor(at, streams), |factor| Ok(factor.clone()))?;
        let projected = at.project("projected", &weights.projection, &streams.flatten_from(1)?)?;
        at.value("mixes", projected.broadcast_mul(&factor)?)
    }

    fn pre_coefficients(&self, at: &Probe, weights: &HyperWeights, mixes: &Tensor) -> Result<Tensor> {
        let logits = weights.logits(at, "pre_logits", mixes, 0, 0, self.streams)?;
        at.function("pre", &logits, |z| sigmoid(z) + self.epsilon)
    }

    /// `Σ_i pre_i · X_i`.
    pub fn collapse(at: &Probe, pre: &Tensor, streams: &Tensor) -> Result<Tensor> {
        at.product("mixed", &pre.unsqueeze(1)?, &streams.contiguous()?)?.squeeze(1)
    }
}
