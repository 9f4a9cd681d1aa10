//! RoPE with YaRN, for `r` rotary channels and base `θ`.
//!
//! ```text
//! f_i = θ^(−2i/r)                                   pair i < r/2
//! c(β) = r · ln(L0 / 2πβ) / (2 ln θ),   lo = max(floor c(β_fast), 0),   hi = min(ceil c(β_slow), r − 1)
//! ρ_i = clamp((i − lo) / (hi − lo), 0, 1),   ω_i = f_i · (1 − ρ_i + ρ_i / s)
//! R_t (a, b) = μ · (a cos φ − b sin φ,  a sin φ + b cos φ),   φ = t · ω_i
//!
//! G(m) = 1 + 0.1 · m · ln s,   μ = G(mscale) / G(mscale_all_dim),   τ = G(mscale_all_dim)² / sqrt(d_qk)
//! ```

use std::f64::consts::TAU;

use candle_core::{D, Result, Tensor};
use serde::{Deserialize, Serialize};

use crate::math::{join, map, matrix, split, tensor};
use crate::{Origin, Probe};

/// Which channels form pair `i`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Layout {
    /// `2i` and `2i + 1`, as in GPT-J.
    Interleaved,
    /// `i` and `i + r/2`, as in GPT-NeoX.
    HalfSplit,
}

impl Layout {
    /// The first and the second members of the pairs in the last axis.
    pub fn unpair(self, x: &Tensor) -> Result<(Tensor, Tensor)> {
        let pairs = x.dim(D::Minus1)? / 2;
        match self {
            Self::HalfSplit => split(x, pairs),
            Self::Interleaved => {
                let (a, b) = split(&x.reshape([&x.dims()[..x.rank() - 1], &[pairs, 2]].concat())?, 1)?;
                Ok((a.squeeze(D::Minus1)?, b.squeeze(D::Minus1)?))
            }
        }
    }

    /// The inverse of [`Self::unpair`].
    pub fn pair(self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        match self {
            Self::HalfSplit => join(a, b),
            Self::Interleaved => Tensor::stack(&[a, b], a.rank())?.flatten_from(a.rank() - 1),
        }
    }
}

/// YaRN's context extension.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Yarn {
    /// `s`.
    pub factor: f64,
    /// `L0`.
    pub original_length: usize,
    /// Pairs that make more rotations than this within `L0` keep their frequency.
    pub beta_fast: f64,
    /// Pairs that make fewer rotations than this have their frequency divided by `s`.
    pub beta_slow: f64,
    /// The argument of `G` in the numerator of `μ`.
    pub mscale: f64,
    /// The argument of `G` in the denominator of `μ`, and in `τ`.
    pub mscale_all_dim: f64,
    /// `μ` itself, where it is stated. V4 has `μ = 1`.
    pub amplitude: Option<f64>,
    /// Whether `τ` has its `G²`. It does not in V4, or with `apply_yarn_scaling = false`.
    pub scales_softmax: bool,
}

impl Yarn {
    /// `G(m)`.
    pub fn gain(&self, mscale: f64) -> f64 {
        if self.factor > 1.0 { 1.0 + 0.1 * mscale * self.factor.ln() } else { 1.0 }
    }

    /// `(lo, hi)`. The cap on `hi` is `r − 1` upstream, although `i` stops at `r/2 − 1`.
    pub fn ramp(&self, width: usize, theta: f64) -> (f64, f64) {
        let pair = |turns: f64| {
            width as f64 * (self.original_length as f64 / (TAU * turns)).ln() / (2.0 * theta.ln())
        };
        let low = pair(self.beta_fast).floor().max(0.0);
        let high = pair(self.beta_slow).ceil().min(width as f64 - 1.0);
        (low, if low == high { high + 0.001 } else { high })
    }
}

/// The settings of RoPE.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Rotary {
    /// `r`.
    pub width: usize,
    /// `θ`.
    pub theta: f64,
    /// How the attention's queries and keys are paired.
    pub layout: Layout,
    /// Without it, `ω = f` and `G = 1`.
    pub yarn: Option<Yarn>,
}

impl Rotary {
    /// `ω_i`, in radians per position.
    pub fn frequency(&self, pair: usize) -> f64 {
        let plain = self.theta.powf(-2.0 * pair as f64 / self.width as f64);
        let Some(yarn) = &self.yarn else { return plain };
        let (low, high) = yarn.ramp(self.width, self.theta);
        let slowed = ((pair as f64 - low) / (high - low)).clamp(0.0, 1.0);
        plain * (1.0 - slowed + slowed / yarn.factor)
    }

    /// `μ`.
    pub fn amplitude(&self) -> f64 {
        let of =
            |yarn: &Yarn| yarn.amplitude.unwrap_or(yarn.gain(yarn.mscale) / yarn.gain(yarn.mscale_all_dim));
        self.yarn.as_ref().map_or(1.0, of)
    }

    /// `τ`, for queries of width `d_qk`.
    pub fn softmax_scale(&self, query_width: usize) -> f64 {
        let yarn = self.yarn.as_ref().filter(|yarn| yarn.scales_softmax);
        yarn.map_or(1.0, |yarn| yarn.gain(yarn.mscale_all_dim).powi(2)) / (query_width as f64).sqrt()
    }

    /// `R_t` for each of `positions`.
    pub fn at(&self, probe: &Probe, positions: &[usize]) -> Result<Rotation> {
        let at = probe.enter("rope").wide();
        let pairs = self.width / 2;
        let frequencies = tensor((0..pairs).map(|pair| self.frequency(pair)).collect(), pairs)?;
        let frequencies = at.visit("frequencies", Origin::Function, frequencies)?;
        let positions =
            at.given("positions", matrix(positions.len(), 1, |token, _| positions[token] as f64)?)?;
        let angles = at.value("angles", positions.broadcast_mul(&frequencies)?)?;
        let amplitude = self.amplitude();
        let wave = |leaf, wave: fn(f64) -> f64| {
            at.visit(leaf, Origin::FlatFunction, map(&angles, |angle| amplitude * wave(angle))?)?.unsqueeze(1)
        };
        Ok(Rotation { cos: wave("cos", f64::cos)?, sin: wave("sin", f64::sin)?, layout: self.layout })
    }
}

/// `R_t` for each token of a chunk. It applies to tensors `[T, heads, width]`.
#[derive(Clone)]
pub struct Rotation {
    cos: Tensor, // [T, 1, r/2], with the amplitude
    sin: Tensor,
    layout: Layout,
}

impl Rotation {
    /// The same angles in another layout.
    pub fn with_layout(&self, layout: Layout) -> Self {
        Self { layout, ..self.clone() }
    }

    /// `φ` negated.
    pub fn inverse(&self) -> Result<Self> {
        Ok(Self { sin: self.sin.neg()?, ..self.clone() })
    }

    /// Rotates all `r` channels.
    pub fn apply(&self, at: &Probe, leaf: &str, x: &Tensor) -> Result<Tensor> {
        let (a, b) = self.layout.unpair(x)?;
        let along = self.layout.pair(&a.broadcast_mul(&self.cos)?, &b.broadcast_mul(&self.cos)?)?;
        let across = self.layout.pair(&b.neg()?.broadcast_mul(&self.sin)?, &a.broadcast_mul(&self.sin)?)?;
        at.add(
            leaf,
            &at.value(&format!("{leaf}.along"), along)?,
            &at.value(&format!("{leaf}.across"), across)?,
        )
    }

    /// Rotates the first `r` channels of a wider head.
    pub fn apply_to_first(&self, at: &Probe, leaf: &str, x: &Tensor) -> Result<Tensor> {
        let (first, rest) = split(x, self.width()?)?;
        join(&self.apply(at, leaf, &first)?, &rest)
    }

    /// Rotates the last `r` channels of a wider head.
    pub fn apply_to_last(&self, at: &Probe, leaf: &str, x: &Tensor) -> Result<Tensor> {
        let (rest, last) = split(x, x.dim(D::Minus1)? - self.width()?)?;
        join(&rest, &self.apply(at, leaf, &last)?)
    }

    fn width(&self) -> Result<usize> {
        Ok(2 * self.cos.dim(D::Minus1)?)
    }
}
