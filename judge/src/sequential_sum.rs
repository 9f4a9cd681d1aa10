//! The error of a sequential float32 sum whose roundings are biased one way.
//!
//! Terms that are equal, or too small to change the accumulator, round the same way at every step, so their error grows
//! with their number rather than its square root. No formula in the terms' magnitudes predicts this. So a replica runs
//! the loop, and keeps its error if chance cannot explain it.

use std::f32::consts::{LN_2, LOG2_E};
use std::f64;

use dsconform_reference::math::softplus;
use dsconform_tensor::Generator;

/// Independent roundings stay within this many σ.
const CHANCE_SIGMAS: f64 = 3.0;

/// One way to write the loop.
#[derive(Clone, Copy)]
pub(crate) struct Loop {
    /// A factor on every term, which changes how each rounds: a softmax's other maximum, or a logarithm's other base.
    factor: f64,
    /// Whether each merge converts its logarithms to base 2 and back, as a kernel for two parts does.
    converts: bool,
}

impl Loop {
    pub(crate) fn draw(generator: &mut Generator) -> Self {
        Self { factor: 1.0 + generator.uniform(), converts: generator.below(2) == 0 }
    }

    /// The error of adding `terms` one by one.
    pub(crate) fn sum_error(self, terms: &[f64]) -> f64 {
        let scaled = from_largest(terms, f64::abs).map(|term| (term * self.factor) as f32);
        let (rounded, exact) =
            scaled.fold((0f32, 0.0), |(rounded, exact), term| (rounded + term, exact + f64::from(term)));
        (f64::from(rounded) - exact) / self.factor
    }

    /// The error of `exact`, the log-sum-exp of `terms`, if they are merged one by one.
    pub(crate) fn log_sum_error(self, terms: &[f64], exact: f64) -> f64 {
        let merge = |running: f64, term: f64| {
            if self.converts {
                let [running, term] = [running, term].map(|own| f64::from(own as f32 * LOG2_E));
                let merged = log_add_exp(running * f64::consts::LN_2, term * f64::consts::LN_2);
                f64::from((merged * f64::consts::LOG2_E) as f32 * LN_2)
            } else {
                f64::from((log_add_exp(running, term) * self.factor) as f32) / self.factor
            }
        };
        from_largest(terms, |term| term)
            .filter(|term| term.is_finite())
            .reduce(merge)
            .map_or(0.0, |merged| merged - exact)
    }
}

/// Yields `terms` from the one of greatest `size` on, wrapping around. Every later term is then added to a large
/// accumulator, as in the least favourable order.
fn from_largest(terms: &[f64], size: impl Fn(f64) -> f64) -> impl Iterator<Item = f64> {
    let mut start = 0;
    let mut largest = f64::NEG_INFINITY;
    for (index, &term) in terms.iter().enumerate() {
        if size(term) > largest {
            (start, largest) = (index, size(term));
        }
    }
    terms[start..].iter().chain(&terms[..start]).copied()
}

fn log_add_exp(a: f64, b: f64) -> f64 {
    a.max(b) + softplus(-(a - b).abs())
}

/// Returns a loop's `error` if independent roundings of this total `variance` cannot explain it, and otherwise 0.
pub(crate) fn beyond_chance(error: f64, variance: f64) -> f64 {
    if error.is_finite() && error * error > CHANCE_SIGMAS * CHANCE_SIGMAS * variance { error } else { 0.0 }
}
