//! What the traces' precision says about their difference. Every figure is an L2 difference relative to its row.

use std::ops::Range;

use dsconform_judge::student;
use dsconform_tensor::DType;

use super::distance::median;
use super::pair::unit_roundoff;

/// As in the judge's test of a row.
const SIGMAS: f64 = 6.0;
/// Vectors that are further apart than this never pass, in any precision.
pub(super) const UNRELATED: f64 = 0.2;
/// A pass says that no sublayer's output is off by more than this for the median token. It is 8 roundings to bf16. Runs
/// that round differently drift further apart in a deep model, where a fault of that size would look like rounding.
pub(super) const RESOLUTION: f64 = 1.0 / 32.0;

/// Attention is of degree 3 in its input (query, key and value), and so is a weighted SwiGLU expert. A product of
/// degree `n` multiplies a relative error by `n` at most.
pub(super) const SUBLAYER_GAIN: f64 = 3.0;
/// A norm is a quotient of two terms of degree 1. A residual sum and the LM head are of degree 1.
pub(super) const NORM_GAIN: f64 = 2.0;
/// An attention logit is the product of a query and a key.
pub(super) const LOGIT_GAIN: f64 = 2.0;

/// Every published model has each of its kinds of attention and feed-forward block within this many layers.
pub(super) const LAYERS_OF_ALL_KINDS: usize = 4;

/// The values that eager PyTorch stores in a norm and a residual sum: the unit vector, its product with the weight,
/// and the sum.
const NORM_ROUNDINGS: usize = 3;
/// Those of attention: five projections, two norms, RoPE's table and its result, the scores, the probabilities and
/// the heads. Then those of an MoE block: three projections, the activation, the gated product, the routing weight,
/// the weighted expert and the sum.
const SUBLAYER_ROUNDINGS: [usize; 2] = [12, 8];

pub(super) fn is_attention(sublayer: usize) -> bool {
    sublayer.is_multiple_of(2)
}

/// Bounds the difference that arises in `sublayers` and the norm or sum after them, if one rounding causes `rounding`.
/// Errors that are independent add in quadrature.
pub(super) fn arising(sublayers: Range<usize>, rounding: f64, width: usize, position: usize) -> f64 {
    let float32 = unit_roundoff(DType::F32);
    let attentions = sublayers.end.div_ceil(2) - sublayers.start.div_ceil(2);
    let counts = [attentions, sublayers.len() - attentions];
    let inside: usize =
        counts.iter().zip(SUBLAYER_ROUNDINGS).map(|(count, own)| count * (own + NORM_ROUNDINGS)).sum();
    // The variance of a float32 dot product in `docs/budgets.md`, for both engines.
    let accumulation = 0.18 * width as f64 * float32.powi(2);
    // A float32 RoPE angle is off by this many radians at the highest frequency.
    let angle = float32 * position as f64;
    let roundings = inside.max(NORM_ROUNDINGS) as f64;
    (roundings * (rounding.powi(2) + accumulation) + attentions as f64 * angle.powi(2)).sqrt()
}

/// The limit of any one row, if the median row's is `bound`. An error that is uniform within a bound has a σ of
/// `bound / √3`.
pub(super) fn of_any_row(bound: f64) -> f64 {
    SIGMAS * bound / 3f64.sqrt()
}

/// A difference beyond this has lost half of the digits that `limit` leaves. An ill-conditioned stage can exceed
/// `limit`, but a model that lost as many digits in one stage could not be run in that precision.
pub(super) fn half_of_the_digits(limit: f64) -> f64 {
    limit.sqrt().max(limit)
}

/// How far the median of `values` certainly is from 0, given their scatter.
pub(super) fn certain_offset(values: &[f64]) -> f64 {
    /// The median absolute deviation of a normal distribution, in σ.
    const DEVIATION: f64 = 0.6745;
    let count = values.len() as f64;
    let centre = median(values.iter().copied());
    let sigma = median(values.iter().map(|value| (value - centre).abs())) / DEVIATION;
    // A median scatters √(π/2) times as much as a mean.
    let margin = student(SIGMAS, count - 1.0) * sigma * (std::f64::consts::FRAC_PI_2 / count).sqrt();
    if values.len() > 3 { (centre.abs() - margin).max(0.0) } else { 0.0 }
}

/// Whether `hits` among independent events of these `chances` is rarer than an error of 6σ, by Chernoff's bound.
pub(super) fn is_beyond_chance(hits: usize, chances: &[f64]) -> bool {
    let count = chances.len() as f64;
    let expected = chances.iter().sum::<f64>() / count;
    let seen = hits as f64 / count;
    let term = |seen: f64, expected: f64| if seen > 0.0 { seen * (seen / expected).ln() } else { 0.0 };
    seen > expected
        && count * (term(seen, expected) + term(1.0 - seen, 1.0 - expected)) > SIGMAS.powi(2) / 2.0
}
