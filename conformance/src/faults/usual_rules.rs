//! What the usual tolerances would make of a fault, on plain random inputs and at their fair best.
//!
//! A rule is held only against the outputs on which sound code passes it, and ids are compared as sets for free.

use anyhow::Result;
use dsconform_reports::{RuleOutcome, UsualRules};
use dsconform_tensor::{Call, DType, Generator};

use super::{Fault, Imitation};
use crate::judge::{Evidence, Observation};
use crate::trial::evidence;
use crate::{Case, Op};

/// The cosine threshold is this many times sound code's own distance from 1, which allows twice its error.
const COSINE_ROOM: f64 = 4.0;
/// A float32 cosine cannot tell a smaller distance from 1.
const COSINE_RESOLUTION: f64 = f32::EPSILON as f64;

/// A call with plain inputs, its exact result, and what sound code makes of it.
pub(super) struct PlainTest {
    call: Call,
    exact: Evidence,
    sound: Evidence,
}

impl PlainTest {
    /// Redraws every float input of `case` around zero, keeping its size. Unused slots get numbers too.
    pub(super) fn new(op: &dyn Op, case: &Case, seed: u64) -> Result<Self> {
        let mut call = case.call(seed);
        let mut random = Generator::new(seed, "plain inputs");
        for input in call.inputs.values_mut().filter(|input| input.dtype().is_float()) {
            let finite = Vec::from_iter(input.to_f64().into_iter().filter(|value| value.is_finite()));
            let size = (finite.iter().map(|value| value * value).sum::<f64>() / finite.len() as f64).sqrt();
            input.rewrite(|_, _| size * random.bell());
        }
        let exact = Imitation(&Fault::NONE).stages(op, &call, None)?;
        Ok(Self { sound: outputs(op, &call, &Fault::NONE)?, call, exact })
    }

    /// `fault` is `None` if it cannot change this call.
    pub(super) fn outcomes(&self, op: &dyn Op, fault: Option<&'static Fault>) -> Result<UsualRules> {
        let faulty = fault.map_or_else(|| Ok(self.sound.clone()), |fault| outputs(op, &self.call, fault))?;
        let sets = |evidence: &Evidence, index: usize| {
            let mut rows = evidence.choices[index].rows.clone();
            rows.iter_mut().for_each(|row| row.sort_unstable());
            rows
        };
        let by_ids =
            (0..faulty.choices.len()).filter(|&index| !faulty.choices[index].rows.is_empty()).map(|index| {
                let [exact, sound, faulty] =
                    [&self.exact, &self.sound, &faulty].map(|evidence| sets(evidence, index));
                RuleOutcome::of(sound == exact, faulty == exact)
            });
        let by_ids = by_ids.max().unwrap_or_default();
        // A rule is given an output, sound code's and the exact values.
        let apply = |passes: &dyn Fn(&Observation, &Observation, &[f64]) -> bool| {
            let stages = self.exact.values.iter().zip(&self.sound.values).zip(&faulty.values);
            let outcome = |((exact, sound), faulty): ((&Observation, &Observation), &Observation)| {
                let expected = Vec::from_iter(exact.values.iter().map(|&value| exact.format().round(value)));
                RuleOutcome::of(passes(sound, sound, &expected), passes(faulty, sound, &expected))
            };
            stages.map(outcome).fold(by_ids, RuleOutcome::max)
        };
        Ok(UsualRules {
            assert_close: apply(&|got, _, expected| is_close(got, expected, torch_defaults(got.dtype))),
            one_percent: apply(&|got, _, expected| is_close(got, expected, (1e-2, 1e-2))),
            cosine: apply(&|got, sound, expected| {
                let threshold = COSINE_RESOLUTION.max(COSINE_ROOM * cosine_distance(sound, expected));
                cosine_distance(got, expected) <= threshold
            }),
        })
    }
}

fn outputs(op: &dyn Op, call: &Call, fault: &'static Fault) -> Result<Evidence> {
    let mut finished = call.clone();
    Imitation(fault).fill(op, &mut finished)?;
    evidence(op, call, &finished)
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
