//! A noisy replica of the exact pass, with the same top-k selections.

use std::cell::RefCell;

use dsconform_reference::math::{tensor, values, with_values};
use dsconform_reference::{Chosen, Hook, Origin, Point, Probe, Result, Tensor, TopK};
use dsconform_tensor::Generator;

use crate::noise::{dither, perturb};
use crate::{Exact, Judge, Replica, SelectionRow, Storage};

impl Judge<'_> {
    /// Runs `computation` with noise from `generator`.
    pub fn replica(
        &self,
        exact: &Exact,
        generator: Generator,
        computation: impl FnOnce(&Probe) -> Result<()>,
    ) -> anyhow::Result<Replica> {
        let seed = generator.clone().word();
        let hook = ReplicaHook {
            judge: *self,
            exact,
            generator: generator.into(),
            seed,
            replica: RefCell::default(),
        };
        computation(&Probe::new(&hook))?;
        Ok(hook.replica.into_inner())
    }
}

struct ReplicaHook<'a> {
    judge: Judge<'a>,
    exact: &'a Exact,
    generator: RefCell<Generator>,
    /// The seed of the errors that recur in every step of an iteration.
    seed: u64,
    replica: RefCell<Replica>,
}

/// `noisy − exact`; 0 where either is masked or infinite.
fn errors(noisy: &[f64], exact: &[f64]) -> impl Iterator<Item = f32> {
    noisy.iter().zip(exact).map(|(noisy, exact)| {
        let error = (noisy - exact) as f32;
        if error.is_finite() { error } else { 0.0 }
    })
}

impl Hook for ReplicaHook<'_> {
    fn value(&self, point: Point<'_>, value: Tensor) -> Result<Tensor> {
        let Judge { evidence, precision } = self.judge;
        let generator = &mut *self.generator.borrow_mut();
        let mut value = self.judge.as_engine_rounds(point, value)?;
        let Some(observation) = evidence.value(point.name) else {
            return match point.origin {
                Origin::Recurring { role, .. } => {
                    perturb(point, value, precision, &mut Generator::new(self.seed, role))
                }
                _ => perturb(point, value, precision, generator),
            };
        };

        let mut replica = self.replica.borrow_mut();
        let recorded = replica.errors.entry(observation.name.clone()).or_default();
        let visit = observation
            .visit(recorded.len(), value.elem_count())
            .expect("the exact pass made the same visit");
        if matches!(point.origin, Origin::Either(_)) {
            let mut computed = values(&value)?;
            observation.break_ties(point.origin, visit.clone(), &mut computed)?;
            value = tensor(computed, value.shape())?;
        }
        let value = perturb(point, value, precision, generator)?;
        if visit.start == recorded.len() {
            let exact = &self.exact.values[point.name];
            recorded.reserve_exact(exact.len() - recorded.len());
            with_values(&value, |noisy| recorded.extend(errors(noisy, &exact[visit.clone()])))?;
        }
        if !observation.followed {
            return Ok(value);
        }
        let mut noisy = values(&value)?;
        observation.substitute(visit, &mut noisy);
        // A kernel continues from what it stored, but an engine continues from what it held before it was recorded.
        let is_recorded = matches!(precision.storage, Storage::Eager { .. });
        if is_recorded && observation.format().epsilon() > precision.format().epsilon() {
            dither(&mut noisy, observation.format(), generator);
        }
        tensor(noisy, value.shape())
    }

    fn choice(&self, top_k: TopK<'_>, chosen: Chosen) -> Result<Chosen> {
        let mut replica = self.replica.borrow_mut();
        let recorded = replica.score_errors.entry(top_k.name.to_owned()).or_default();
        let exact = &self.exact.choices[top_k.name][recorded.len()..][..chosen.len()];
        let noisy = SelectionRow::all(top_k, chosen)?;
        recorded.extend(
            noisy.iter().zip(exact).map(|(noisy, exact)| errors(&noisy.scores, &exact.scores).collect()),
        );
        Ok(exact.iter().map(|row| row.followed.clone()).collect())
    }
}
