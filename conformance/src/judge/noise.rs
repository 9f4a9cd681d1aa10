//! The error that a correct implementation may make at each point, drawn at random.

use dsconform_reference::math::{tensor, values};
use dsconform_reference::{Origin, Point, Result, Tensor};
use dsconform_tensor::{FloatFormat, Generator};

use super::{Accumulator, Precision};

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

/// An FP8 tensor core's steps are this many times as coarse as float32's,
const FP8_COARSENESS: f64 = (1 << 10) as f64;
/// within runs of at most this many terms.
const FP8_RUN: usize = 128;

/// The variance of rounding `value` to `format`.
pub(super) fn rounding_variance(format: FloatFormat, value: f64) -> f64 {
    format.ulp(value).powi(2) / 12.0
}

fn float32_variance(value: f64) -> f64 {
    rounding_variance(FloatFormat::F32, value)
}

/// Adding `n` terms one by one rounds `n` partial sums, whose squares add up to `n (‖terms‖² / 2 + sum² / 3)`.
/// Any other order does better.
fn accumulation_variance(terms: usize, energy: f64, sum: f64) -> f64 {
    ROUNDING * terms as f64 * (energy / 2.0 + sum * sum / 3.0)
}

/// The variance of each element's own error in float32, and the bound of a relative error common to all.
fn arithmetic_error(
    origin: Origin<'_>,
    width: usize,
    exact: &[f64],
    accumulator: Accumulator,
) -> Result<(Vec<f64>, f64)> {
    let each = |variance: &dyn Fn(usize, f64) -> f64| {
        exact.iter().enumerate().map(|(at, &v)| variance(at, v)).collect()
    };
    // Truncation is about twice as noisy as rounding, and shrinks sums besides.
    let truncation = |terms: usize| match accumulator {
        Accumulator::Float32 => (1.0, 0.0),
        Accumulator::TensorCore => (4.0, TRUNCATION_PER_TERM * terms as f64),
        // Its terms have both signs, so the running sum is `sqrt(n / 2)` times a term, and each term loses half a
        // step of that towards zero.
        Accumulator::Fp8TensorCore => {
            let run = terms.min(FP8_RUN) as f64;
            let roughness = 4.0 * FP8_COARSENESS.powi(2) * run / terms.max(1) as f64;
            (roughness, 4.0 * TRUNCATION_PER_TERM * FP8_COARSENESS * (run / 2.0).sqrt())
        }
    };
    Ok(match origin {
        Origin::Given => (vec![0.0; exact.len()], 0.0),
        // The common part is a constant factor that was itself rounded.
        Origin::Arithmetic => (each(&|_, value| 2.0 * float32_variance(value)), U),
        Origin::Function => {
            // Results below the least normal number may be flushed to zero.
            let bound = |value| (FUNCTION_ULPS * FloatFormat::F32.ulp(value)).max(f32::MIN_POSITIVE.into());
            (each(&|_, value| bound(value).powi(2) / 3.0), 2.0 * U)
        }
        Origin::FlatFunction => {
            (each(&|_, value| (FLAT_FUNCTION_ERROR * value.abs().max(1.0)).powi(2) / 3.0), 2.0 * U)
        }
        Origin::Sum(terms) => {
            let terms = terms.iter().map(|term| values(term)).collect::<Result<Vec<_>>>()?;
            let of_terms = |at: usize| terms.iter().map(|term| float32_variance(term[at])).sum::<f64>();
            (each(&|at, value| of_terms(at) + float32_variance(value)), 0.0)
        }
        Origin::Total(terms) => {
            let (count, terms) = (terms.dims()[terms.rank() - 1], values(terms)?);
            let energy = |at: usize| terms[at * count..][..count].iter().map(|term| term * term).sum();
            (each(&|at, sum| accumulation_variance(count, energy(at), sum)), 0.0)
        }
        // Noise in proportion to each input gives every output its share of the energy, with no second product.
        Origin::Operand => {
            (each(&|_, value| truncation(width).0 * accumulation_variance(width, value * value, 0.0)), 0.0)
        }
        Origin::Product(terms) => {
            let (roughness, shrinkage) = truncation(terms);
            let variance =
                |_, sum| roughness * accumulation_variance(terms, 0.0, sum) + float32_variance(sum);
            (each(&variance), shrinkage)
        }
        // A slightly different input can round the other way, so either side may be off by the whole rounding.
        Origin::Quantized(input) => {
            let input = values(input)?;
            (each(&|at, value| 2.0 * (value - input[at]).powi(2)), 0.0)
        }
    })
}

/// Uniform on `[-1, 1)`, whose variance is 1/3.
fn symmetric(generator: &mut Generator) -> f64 {
    2.0 * generator.uniform() - 1.0
}

/// `value` as one replica computes it.
pub(super) fn perturb(
    point: Point<'_>,
    value: Tensor,
    precision: &Precision,
    generator: &mut Generator,
) -> Result<Tensor> {
    let is_rescaled = precision.rescaled.iter().any(|name| name == point.name);
    let point = if is_rescaled { Point { origin: Origin::Arithmetic, ..point } } else { point };
    let stored = precision.stored_as(point);
    if matches!(point.origin, Origin::Given) && stored.is_none() {
        return Ok(value);
    }
    let mut elements = values(&value)?;
    let width = value.dims().last().copied().unwrap_or(1);
    let (variances, common_bound) = arithmetic_error(point.origin, width, &elements, precision.accumulator)?;
    let common = common_bound * symmetric(generator);
    // Zeros and infinities come from masks, and stay exact.
    for (element, variance) in elements.iter_mut().zip(variances).filter(|(v, _)| v.is_finite() && **v != 0.0)
    {
        let variance = variance + stored.map_or(0.0, |format| rounding_variance(format, *element));
        let noisy = *element * (1.0 + common) + (3.0 * variance).sqrt() * symmetric(generator);
        // An exponential that underflows stops at zero; a negative one would poison a logarithm or a root.
        let crossed = matches!(point.origin, Origin::Function) && noisy.signum() != element.signum();
        *element = if crossed { 0.0 } else { noisy };
    }
    tensor(elements, value.shape())
}

/// Undoes a rounding to `format` at random: the values that an engine went on with, before they were recorded.
pub(super) fn dither(elements: &mut [f64], format: FloatFormat, generator: &mut Generator) {
    for element in elements.iter_mut().filter(|element| element.is_finite()) {
        *element += format.ulp(*element) / 2.0 * symmetric(generator);
    }
}
