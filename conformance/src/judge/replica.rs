//! A noisy replica of the exact pass, with the same choices.

use std::cell::RefCell;
use std::collections::HashMap;

use dsconform_reference::math::{tensor, values};
use dsconform_reference::{GroupChoice, Hook, Point, Probe, Result, Tensor};
use dsconform_tensor::Generator;

use super::noise::{dither, perturb};
use super::{ChoiceRow, Exact, Judge, Storage};

/// How far one replica was from the exact pass.
#[derive(Default)]
pub(crate) struct Replica {
    /// The error of each element of each observed stage.
    pub(super) errors: HashMap<String, Vec<f32>>,
    /// For each row of each choice, the errors of its options' scores and then of its groups'.
    pub(super) score_errors: HashMap<String, Vec<Vec<f32>>>,
}

impl Judge<'_> {
    /// Runs `computation` with noise from `generator`.
    pub(crate) fn replica(
        &self,
        exact: &Exact,
        generator: Generator,
        computation: impl FnOnce(&Probe) -> Result<()>,
    ) -> anyhow::Result<Replica> {
        let hook =
            ReplicaHook { judge: *self, exact, generator: generator.into(), replica: RefCell::default() };
        computation(&Probe::new(&hook))?;
        Ok(hook.replica.into_inner())
    }
}

struct ReplicaHook<'a> {
    judge: Judge<'a>,
    exact: &'a Exact,
    generator: RefCell<Generator>,
    replica: RefCell<Replica>,
}

/// `noisy − exact`; 0 where either is masked or infinite.
fn errors<'a>(
    noisy: impl IntoIterator<Item = &'a f64>,
    exact: impl IntoIterator<Item = &'a f64>,
) -> impl Iterator<Item = f32> {
    noisy
        .into_iter()
        .zip(exact)
        .map(|(noisy, exact)| Some((noisy - exact) as f32).filter(|error| error.is_finite()).unwrap_or(0.0))
}

impl Hook for ReplicaHook<'_> {
    fn value(&self, point: Point<'_>, value: Tensor) -> Result<Tensor> {
        let (Judge { evidence, precision }, generator) = (self.judge, &mut *self.generator.borrow_mut());
        let value = perturb(point, self.judge.as_engine_rounds(point, value)?, precision, generator)?;
        let Some(observation) = evidence.value(point.name) else { return Ok(value) };

        let mut replica = self.replica.borrow_mut();
        let (recorded, mut noisy) =
            (replica.errors.entry(observation.name.clone()).or_default(), values(&value)?);
        let visit =
            observation.visit(recorded.len(), noisy.len()).expect("the exact pass made the same visit");
        if visit.start == recorded.len() {
            recorded.extend(errors(&noisy, &self.exact.values[point.name][visit.clone()]));
        }
        if !observation.substitute(visit, &mut noisy) {
            return Ok(value);
        }
        // A kernel goes on with what it stored; an engine goes on with what it had before it was recorded.
        let is_recorded = matches!(precision.storage, Storage::Eager { .. });
        if is_recorded && observation.format().epsilon() > precision.format().epsilon() {
            dither(&mut noisy, observation.format(), generator);
        }
        tensor(noisy, value.shape())
    }

    fn choice(
        &self,
        name: &str,
        ranking: &Tensor,
        groups: Option<GroupChoice<'_>>,
        chosen: Vec<Vec<usize>>,
    ) -> Result<Vec<Vec<usize>>> {
        let mut replica = self.replica.borrow_mut();
        let recorded = replica.score_errors.entry(name.to_owned()).or_default();
        let exact = &self.exact.choices[name][recorded.len()..][..chosen.len()];
        let noisy = ChoiceRow::all(ranking, groups, chosen)?;
        recorded.extend(
            noisy.iter().zip(exact).map(|(noisy, exact)| errors(&noisy.scores, &exact.scores).collect()),
        );
        Ok(exact.iter().map(|row| row.followed.clone()).collect())
    }
}
