//! The error that a correct implementation may make at each point, drawn at random.

use dsconform_reference::math::{tensor, with_values};
use dsconform_reference::{Origin, Point, Result, Tensor};
use dsconform_tensor::{FloatFormat, Generator};

use crate::sequential_sum::{Loop, beyond_chance};
use crate::statistics::ROW_SIGMAS;
use crate::{Accumulator, Precision, Storage};

/// Float32's unit roundoff.
const U: f64 = 1.0 / (1u64 << 24) as f64;
/// The mean square of one rounding's relative error: `ulp² / 12`, averaged over a binade.
const ROUNDING: f64 = 0.18 * U * U;
/// CUDA documents 2 ulp for `ex2`, `rsqrt` and division, and SIMD libraries do as well.
const FUNCTION_ULPS: f64 = 2.0;
/// CUDA documents an absolute error of about 2^-21 for `__sinf`, `__cosf` and `__logf`.
const FLAT_FUNCTION_ERROR: f64 = 8.0 * U;
/// A tensor core truncates each term to 24 bits below the running sum, losing half a step of `0.72 u` times that
/// sum on average. The running sum averages half the result, so `n` terms of one sign lose `0.18 n u` of it.
const TRUNCATION_PER_TERM: f64 = 0.18 * U;

/// A TF32 ulp is this many of float32's.
const TF32_COARSENESS: f64 = (1 << 13) as f64;
/// Tensor cores truncate float32 operands to TF32, so each loses `0.36 · 2^-10` of itself on average, and a product
/// twice that. The loss has one sign, so it does not average out over the matmuls of a call.
const TF32_LOSS: f64 = 0.72 / (1 << 10) as f64;

/// An FP8 tensor core's accumulator is this many times as coarse as float32.
const FP8_COARSENESS: f64 = (1 << 10) as f64;
/// It accumulates at most this many terms before they are promoted to float32.
const FP8_RUN: usize = 128;

/// The gap between two logits is off by at most this many ulps: half of one for the query, the key, their dot product
/// and its scaling, on each side.
const LOGIT_GAP_ULPS: f64 = 4.0;
/// Under a smaller shift of its logits, softmax is linear to within a twentieth.
const LEAST_SHIFT: f64 = 0.1;

/// The variance of rounding `value` to `format`.
#[inline(always)]
pub(crate) fn rounding_variance(format: FloatFormat, value: f64) -> f64 {
    let ulp = format.ulp(value);
    ulp * ulp * (1.0 / 12.0)
}

#[inline(always)]
fn float32_variance(value: f64) -> f64 {
    rounding_variance(FloatFormat::F32, value)
}

/// Adding `n` terms one by one rounds `n` partial sums, whose squares add up to `n (‖terms‖² / 2 + sum² / 3)`.
/// Any other order does better.
#[inline(always)]
fn accumulation_variance(terms: usize, energy: f64, sum: f64) -> f64 {
    ROUNDING * terms as f64 * (energy * 0.5 + sum * sum * (1.0 / 3.0))
}

/// The variance of an error that is uniform within `bound`.
#[inline(always)]
fn uniform_variance(bound: f64) -> f64 {
    bound * bound * (1.0 / 3.0)
}

/// For a GEMM with K = `terms`: its variance relative to round-to-nearest, and the fraction that truncation may lose.
fn truncation(accumulator: Accumulator, terms: usize) -> (f64, f64) {
    match accumulator {
        Accumulator::Float32 => (1.0, 0.0),
        // Truncation is about twice as noisy as rounding, and also shrinks the accumulator.
        Accumulator::TensorCore | Accumulator::Tf32TensorCore => (4.0, TRUNCATION_PER_TERM * terms as f64),
        // Its terms have both signs, so the running sum is `sqrt(n / 2)` times a term, and each term loses half a
        // step of that towards zero.
        Accumulator::Fp8TensorCore => {
            let run = terms.min(FP8_RUN) as f64;
            let roughness = 4.0 * FP8_COARSENESS.powi(2) * run / terms.max(1) as f64;
            (roughness, 4.0 * TRUNCATION_PER_TERM * FP8_COARSENESS * (run / 2.0).sqrt())
        }
    }
}

/// Uniform on `[-1, 1)`, whose variance is 1/3.
fn symmetric(generator: &mut Generator) -> f64 {
    2.0 * generator.uniform() - 1.0
}

/// One replica's random draws at one probed value.
#[derive(Clone, Copy)]
struct Noise {
    salt: u64,
    /// The error that all elements share, as a fraction of its bound.
    common: f64,
    /// The narrower format that the result is rounded to.
    stored: Option<FloatFormat>,
}

impl Noise {
    /// As [`symmetric`], but the same for equal values: arithmetic repeats its errors, so they do not average out
    /// over repeated keys, scores or tokens.
    #[inline(always)]
    fn draw_for(self, value: f64) -> f64 {
        // The last 24 bits are dropped, since they depend on the order of the reference's own sums.
        let key = (value.to_bits().wrapping_add(1 << 23) >> 24) ^ self.salt;
        // Products of 32-bit halves vectorise.
        let mix = |word: u64| ((word ^ word >> 32) & 0xffff_ffff).wrapping_mul(0x9e37_79b1);
        let hash = mix(mix(mix(key)));
        let from_two_to_four = f64::from_bits(2f64.to_bits() | (hash ^ hash << 32) >> 12);
        from_two_to_four - 3.0
    }

    /// Adds to `value` an independent error of this `variance`, and a shared relative error within `common_bound`.
    #[inline(always)]
    fn apply(self, value: f64, variance: f64, common_bound: f64) -> f64 {
        let variance = match self.stored {
            Some(format) => variance + rounding_variance(format, value),
            None => variance,
        };
        let noisy =
            value * (1.0 + common_bound * self.common) + (3.0 * variance).sqrt() * self.draw_for(value);
        // Zeros and infinities come from masks, and stay exact.
        if value.is_finite() & (value != 0.0) { noisy } else { value }
    }
}

/// Applies `function` to each value, with the widest SIMD instructions that the host has. Only a closure that is
/// inlined gets those.
fn each(values: &[f64], function: impl Fn(f64) -> f64) -> Vec<f64> {
    struct InPlace<'a, F>(&'a mut [f64], F);

    impl<F: Fn(f64) -> f64> pulp::WithSimd for InPlace<'_, F> {
        type Output = ();

        #[inline(always)]
        fn with_simd<S: pulp::Simd>(self, _: S) {
            for value in self.0 {
                *value = self.1(*value);
            }
        }
    }

    let mut results = values.to_vec();
    pulp::Arch::new().dispatch(InPlace(&mut results, function));
    results
}

/// Adds to `exact`, which has rows of `width`, the errors of float32 arithmetic of this `origin`.
fn with_errors(
    origin: Origin<'_>,
    exact: &[f64],
    width: usize,
    accumulator: Accumulator,
    noise: Noise,
    order: Loop,
) -> Result<Vec<f64>> {
    let reduced = |terms: &Tensor, noisy: &dyn Fn(&[f64], f64) -> f64| {
        let count = terms.dims()[terms.rank() - 1];
        let of_row =
            |terms: &[f64], (row, &value): (usize, &f64)| noisy(&terms[row * count..][..count], value);
        with_values(terms, |terms| exact.iter().enumerate().map(|row| of_row(terms, row)).collect())
    };
    Ok(match origin {
        Origin::Given | Origin::Either(_) => each(
            exact,
            #[inline(always)]
            move |value| noise.apply(value, 0.0, 0.0),
        ),
        // The common part is a constant factor that was itself rounded.
        Origin::Arithmetic | Origin::Softmax(_) => each(
            exact,
            #[inline(always)]
            move |value| noise.apply(value, 2.0 * float32_variance(value), U),
        ),
        Origin::Function => each(
            exact,
            #[inline(always)]
            move |value| {
                // Results below the least normal number may be flushed to zero.
                let bound = (FUNCTION_ULPS * FloatFormat::F32.ulp(value)).max(f32::MIN_POSITIVE.into());
                let noisy = noise.apply(value, uniform_variance(bound), 2.0 * U);
                // An exponential that underflows stops at zero; a negative one would poison a logarithm or a root.
                if noisy.is_sign_negative() == value.is_sign_negative() { noisy } else { 0.0 }
            },
        ),
        Origin::FlatFunction => each(
            exact,
            #[inline(always)]
            move |value| {
                noise.apply(value, uniform_variance(FLAT_FUNCTION_ERROR * value.abs().max(1.0)), 2.0 * U)
            },
        ),
        Origin::Sum(terms) => {
            let mut variances = each(exact, float32_variance);
            for term in terms {
                with_values(term, |term| {
                    variances.iter_mut().zip(term).for_each(|(sum, &term)| *sum += float32_variance(term));
                })?;
            }
            variances.into_iter().zip(exact).map(|(variance, &sum)| noise.apply(sum, variance, 0.0)).collect()
        }
        Origin::Total(terms) => reduced(terms, &|terms, sum| {
            let variance =
                accumulation_variance(terms.len(), terms.iter().map(|term| term * term).sum(), sum);
            noise.apply(sum, variance, 0.0) + beyond_chance(order.sum_error(terms), variance)
        })?,
        // Each merge takes a logarithm and rounds the running result. While that result still affects the final one, it
        // is within `ln n` of it.
        Origin::LogTotal(terms) => reduced(terms, &|terms, total| {
            let merges = terms.iter().filter(|term| term.is_finite()).count().max(1) as f64;
            let rounding = float32_variance(total).max(float32_variance(total - merges.ln()));
            let variance = merges * (rounding + uniform_variance(FLAT_FUNCTION_ERROR));
            noise.apply(total, variance, 0.0) + beyond_chance(order.log_sum_error(terms, total), variance)
        })?,
        Origin::Recurring { roundings, .. } => {
            let bound = U * (roundings as f64).sqrt();
            (1u32..)
                .zip(exact)
                .map(|(place, value)| value * (1.0 + bound * noise.draw_for(place.into())))
                .collect()
        }
        // Noise in proportion to each input gives every output the right variance, without a second GEMM.
        Origin::Operand => {
            let (roughness, _) = truncation(accumulator, width);
            // Cutting the right operand costs each term as much as cutting this one.
            let is_tf32 = accumulator == Accumulator::Tf32TensorCore;
            let cuts = if is_tf32 { 2.0 * TF32_COARSENESS.powi(2) } else { 0.0 };
            each(
                exact,
                #[inline(always)]
                move |value| {
                    let summing = roughness * accumulation_variance(width, value * value, 0.0);
                    noise.apply(value, summing + cuts * float32_variance(value), 0.0)
                },
            )
        }
        Origin::Product(terms) => {
            let (roughness, shrinkage) = truncation(accumulator, terms);
            let kept = if accumulator == Accumulator::Tf32TensorCore { 1.0 - TF32_LOSS } else { 1.0 };
            each(
                exact,
                #[inline(always)]
                move |sum| {
                    let variance = roughness * accumulation_variance(terms, 0.0, sum) + float32_variance(sum);
                    noise.apply(kept * sum, variance, shrinkage)
                },
            )
        }
        // A slightly different input can round the other way, so either side may be off by the whole rounding.
        Origin::Quantized(input) | Origin::Rounded { input, .. } => with_values(input, |input| {
            let noisy = |(&value, input): (&f64, &f64)| {
                noise.apply(value, 2.0 * (value - input) * (value - input), 0.0)
            };
            exact.iter().zip(input).map(noisy).collect()
        })?,
    })
}

/// Softmax is not linear in its logits' error. At a logit of 3,000 a bf16 ulp is 16, so a key that has no weight in
/// most replicas may take half of it in the engine. This adds noise whose budget covers the part of the largest
/// possible swing that the linear error does not.
fn add_swing(probabilities: &mut [f64], logits: &[f64], format: FloatFormat, noise: Noise) {
    let largest = logits.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let shift = if largest.is_finite() { LOGIT_GAP_ULPS * format.ulp(largest) } else { 0.0 };
    if shift < LEAST_SHIFT {
        return;
    }
    let odds = shift.exp().min(f64::MAX);
    let lesser: f64 = probabilities.iter().filter(|&&p| p <= 0.5).sum();
    let beyond_linear = |probability: &f64| {
        let p = probability.clamp(0.0, 1.0);
        // Near 1, `1 − p` is mostly the rounding of `p`.
        let rest = if p > 0.5 { lesser.max(1.0 - p - format.epsilon()).max(0.0) } else { 1.0 - p };
        let up = p * odds / (rest + p * odds) - p / (rest + p);
        let down = p / (rest + p) - p / (rest * odds + p);
        (up.max(down) - p * rest * shift).max(0.0)
    };
    let swings = Vec::from_iter(probabilities.iter().map(beyond_linear));
    // Not every key can gain at once: two distributions are at most √2 apart.
    let excess = (swings.iter().map(|swing| swing * swing).sum::<f64>() / 2.0).sqrt().max(1.0);
    for (probability, swing) in probabilities.iter_mut().zip(swings) {
        *probability += 3f64.sqrt() * swing / (excess * ROW_SIGMAS) * noise.draw_for(*probability);
    }
}

/// Rounds `values` to `format` after multiplying them by `scale`, with no limit on their size.
///
/// Independent noise is a poor model of so coarse a rounding: nearly equal values round the same way, and small ones
/// all vanish. So a replica really rounds, on a grid of its own.
fn round_scaled(values: &mut [f64], format: FloatFormat, scale: f64) {
    for value in values.iter_mut().filter(|value| value.is_finite()) {
        let step = format.ulp(*value * scale) / scale;
        *value = (*value / step).round_ties_even() * step;
    }
}

/// `value` as one replica computes it. `replica_seed` is for the draws that hold in all of its visits to `point`.
pub(crate) fn perturb(
    point: Point<'_>,
    value: Tensor,
    precision: &Precision,
    generator: &mut Generator,
    replica_seed: u64,
) -> Result<Tensor> {
    let is_rescaled = precision.rescaled.iter().any(|name| name == point.name);
    let point = if is_rescaled { Point { origin: Origin::Arithmetic, ..point } } else { point };
    let stored = precision.stored_as(point);
    let named = precision.named_format(point);
    if matches!(point.origin, Origin::Given | Origin::Either(_)) && stored.or(named).is_none() {
        return Ok(value);
    }
    let noise = Noise { salt: generator.word(), common: symmetric(generator), stored };
    let width = value.dims().last().copied().unwrap_or(1);
    let order = Loop::draw(generator);
    let noisy = |exact: &[f64]| with_errors(point.origin, exact, width, precision.accumulator, noise, order);
    let mut noisy = with_values(&value, noisy)??;
    // An eager engine that rounds its probabilities has rounded its logits too.
    if let (Origin::Softmax(logits), Some(format), Storage::Eager { .. }) =
        (point.origin, stored, &precision.storage)
    {
        let rows = |logits: &[f64]| {
            for (row, logits) in noisy.chunks_mut(width.max(1)).zip(logits.chunks(width.max(1))) {
                add_swing(row, logits, format, noise);
            }
        };
        with_values(logits, rows)?;
    }
    if let Some(format) = named {
        // A kernel has one grid for all its sequences, so their biases must not average out here either.
        let scale = (symmetric(&mut Generator::new(replica_seed, point.name)) / 2.0).exp2();
        for row in noisy.chunks_mut(width.max(1)) {
            // Flash attention rounds its weights before it normalises them, when the largest is 1.
            let is_softmax = matches!(point.origin, Origin::Softmax(_));
            let unit =
                if is_softmax { row.iter().copied().fold(f32::MIN_POSITIVE.into(), f64::max) } else { 1.0 };
            round_scaled(row, format, scale / unit);
        }
    }
    tensor(noisy, value.shape())
}

/// Undoes a rounding to `format` at random, to model the values that an engine held before they were recorded.
pub(crate) fn dither(elements: &mut [f64], format: FloatFormat, generator: &mut Generator) {
    for element in elements.iter_mut().filter(|element| element.is_finite()) {
        *element += format.ulp(*element) / 2.0 * symmetric(generator);
    }
}
