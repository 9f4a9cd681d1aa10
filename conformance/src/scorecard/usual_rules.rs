//! What the usual tolerances would make of a fault, on plain random inputs and at their fair best.
//!
//! A rule is held only against the outputs on which correct code passes it, and ids are compared as sets for free.

use dsconform_judge::{Evidence, Observation};
use dsconform_reports::{RuleOutcome, UsualRules};
use dsconform_tensor::DType;

/// The cosine threshold is this many times correct code's own distance from 1, which allows twice its error.
const COSINE_ROOM: f64 = 4.0;
/// A float32 cosine cannot tell a smaller distance from 1.
const COSINE_RESOLUTION: f64 = f32::EPSILON as f64;

/// The results of a case with plain inputs.
pub(super) struct PlainTest {
    pub(super) exact: Evidence,
    /// What correct code makes of it.
    pub(super) correct: Evidence,
}

/// The size at which an input is redrawn.
pub(super) fn root_mean_square(values: &[f64]) -> f64 {
    let finite = || values.iter().filter(|value| value.is_finite());
    (finite().map(|value| value * value).sum::<f64>() / finite().count() as f64).sqrt()
}

impl PlainTest {
    /// `faulty` is `None` if the fault cannot change this case.
    pub(super) fn outcomes(&self, faulty: Option<&Evidence>) -> UsualRules {
        let faulty = faulty.unwrap_or(&self.correct);
        let sets = |evidence: &Evidence, index: usize| {
            let mut rows = evidence.choices[index].rows.clone();
            rows.iter_mut().for_each(|row| row.sort_unstable());
            rows
        };
        let by_ids =
            (0..faulty.choices.len()).filter(|&index| !faulty.choices[index].rows.is_empty()).map(|index| {
                let [exact, correct, faulty] =
                    [&self.exact, &self.correct, faulty].map(|evidence| sets(evidence, index));
                RuleOutcome::of(correct == exact, faulty == exact)
            });
        let by_ids = by_ids.max().unwrap_or_default();
        // A rule is given an output, correct code's and the exact values.
        let apply = |passes: &dyn Fn(&Observation, &Observation, &[f64]) -> bool| {
            let stages = self.exact.values.iter().zip(&self.correct.values).zip(&faulty.values);
            let outcome = |((exact, correct), faulty): ((&Observation, &Observation), &Observation)| {
                let expected =
                    Vec::from_iter(exact.values.iter().map(|&value| correct.format().round(value)));
                RuleOutcome::of(passes(correct, correct, &expected), passes(faulty, correct, &expected))
            };
            stages.map(outcome).fold(by_ids, RuleOutcome::max)
        };
        UsualRules {
            assert_close: apply(&|got, _, expected| is_close(got, expected, torch_defaults(got.dtype))),
            one_percent: apply(&|got, _, expected| is_close(got, expected, (1e-2, 1e-2))),
            cosine: apply(&|got, correct, expected| {
                let threshold = COSINE_RESOLUTION.max(COSINE_ROOM * cosine_distance(correct, expected));
                cosine_distance(got, expected) <= threshold
            }),
        }
    }
}

/// `(rtol, atol)` of `torch.testing.assert_close`.
fn torch_defaults(dtype: DType) -> (f64, f64) {
    match dtype {
        DType::BF16 => (1.6e-2, 1e-5),
        DType::F16 => (1e-3, 1e-5),
        DType::F32 => (1.3e-6, 1e-5),
        _ => (0.0, 0.0),
    }
}

fn is_close(got: &Observation, expected: &[f64], (rtol, atol): (f64, f64)) -> bool {
    let close = |(got, expected): (&f64, &f64)| {
        got == expected || (got - expected).abs() <= atol + rtol * expected.abs()
    };
    got.values.iter().zip(expected).all(close)
}

/// One less the cosine of the whole tensors; NaN if `got` is not finite where it should be.
fn cosine_distance(got: &Observation, expected: &[f64]) -> f64 {
    let pairs = || got.values.iter().zip(expected).filter(|(_, expected)| expected.is_finite());
    let sum = |term: fn(f64, f64) -> f64| pairs().map(|(&got, &expected)| term(got, expected)).sum::<f64>();
    1.0 - sum(|a, b| a * b) / (sum(|a, _| a * a) * sum(|_, b| b * b)).sqrt()
}
