//! A replica of the exact pass, with the same top-k selections and, as a rule, with noise.

use std::cell::RefCell;
use std::collections::HashMap;

use dsconform_reference::math::{tensor, values, with_values};
use dsconform_reference::stage::has_ending;
use dsconform_reference::{Chosen, Hook, Origin, Point, Probe, Result, Tensor, TopK};
use dsconform_tensor::{FloatFormat, Generator};

use crate::noise::{dither, perturb};
use crate::{Exact, Judge, Replica, SelectionRow, Storage};

/// How much of the real rounding of a norm's unit vector each replica has.
pub(crate) const REAL_ROUNDING_SHARE: f64 = 0.25;

impl Judge<'_> {
    /// Runs `computation` with `noise`. Without any, the result is how `computation` itself differs from `exact`.
    pub fn replica(
        &self,
        exact: &Exact,
        noise: Option<Generator>,
        computation: impl FnOnce(&Probe) -> Result<()>,
    ) -> anyhow::Result<Replica> {
        let hook = ReplicaHook::new(*self, Some(exact), noise);
        computation(&Probe::new(&hook))?;
        Ok(hook.replica.into_inner())
    }

    /// Runs `computation` from the observed values as a replica does, but measures nothing.
    pub fn follow<T>(
        &self,
        noise: Option<Generator>,
        computation: impl FnOnce(&Probe) -> Result<T>,
    ) -> Result<T> {
        computation(&Probe::new(&ReplicaHook::new(*self, None, noise)))
    }
}

struct ReplicaHook<'a> {
    judge: Judge<'a>,
    exact: Option<&'a Exact>,
    /// The generator, and the seed of the errors that recur in every step of an iteration.
    noise: Option<(RefCell<Generator>, u64)>,
    /// How many elements of each observed stage have been reached.
    reached: RefCell<HashMap<&'a str, usize>>,
    /// The factor of the latest norm, `[..., 1]`, until its unit vector takes it.
    norm_factor: RefCell<Option<Tensor>>,
    replica: RefCell<Replica>,
}

impl<'a> ReplicaHook<'a> {
    fn new(judge: Judge<'a>, exact: Option<&'a Exact>, noise: Option<Generator>) -> Self {
        let noise = noise.map(|generator| (generator.clone().into(), generator.clone().word()));
        let (reached, norm_factor, replica) = Default::default();
        Self { judge, exact, noise, reached, norm_factor, replica }
    }

    fn perturbed(&self, point: Point<'_>, value: Tensor) -> Result<Tensor> {
        let precision = self.judge.precision;
        match (&self.noise, point.origin) {
            (None, _) => Ok(value),
            (Some((_, seed)), Origin::Recurring { role, .. }) => {
                perturb(point, value, precision, &mut Generator::new(*seed, role), *seed)
            }
            (Some((generator, seed)), _) => {
                let noisy = perturb(point, value.clone(), precision, &mut generator.borrow_mut(), *seed)?;
                if has_ending(point.name, "norm_factor") {
                    self.norm_factor.replace(Some(noisy.clone()));
                } else if has_ending(point.name, "unit")
                    && matches!(precision.storage, Storage::Eager { .. })
                    && let (Some(factor), Some(format)) =
                        (self.norm_factor.take(), precision.stored_as(point))
                {
                    return with_real_rounding(&value, &factor, &noisy, format);
                }
                Ok(noisy)
            }
        }
    }
}

/// Mixes a quarter of the real rounding error into `noisy`, and keeps its variance.
///
/// A norm multiplies 16-bit values by one factor. If that is within an ulp of a power of two, rounding takes every
/// element back to where it was. The row then has an error of scale, which looks like that of a wrong epsilon.
/// A replica's input is noisy instead of rounded, so it is rounded here.
fn with_real_rounding(unit: &Tensor, factor: &Tensor, noisy: &Tensor, format: FloatFormat) -> Result<Tensor> {
    let rest = (1.0 - REAL_ROUNDING_SHARE.powi(2)).sqrt();
    let factors = values(factor)?;
    let width = unit.elem_count() / factors.len().max(1);
    let mixed = |(at, (exact, noisy)): (usize, (f64, f64))| {
        let factor = factors[at / width];
        let product = format.round(exact / factor) * factor;
        let error = rest * (noisy - exact) + REAL_ROUNDING_SHARE * (format.round(product) - product);
        if error.is_finite() { exact + error } else { noisy }
    };
    tensor(values(unit)?.into_iter().zip(values(noisy)?).enumerate().map(mixed).collect(), unit.shape())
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
        let mut value = self.judge.as_engine_rounds(point, value)?;
        let Some(observation) = evidence.value(point.name) else { return self.perturbed(point, value) };

        let mut reached = self.reached.borrow_mut();
        let reached = reached.entry(&observation.name).or_default();
        let visit = observation.next_visit(*reached, value.elem_count())?;
        if matches!(point.origin, Origin::Either(_) | Origin::Rounded { .. }) {
            let mut computed = values(&value)?;
            observation.break_ties(point.origin, visit.clone(), &mut computed)?;
            value = tensor(computed, value.shape())?;
        }
        // The observed value has settled which way the coarse rounding went.
        let origin =
            if let Origin::Rounded { .. } = point.origin { Origin::Arithmetic } else { point.origin };
        let value = self.perturbed(Point { origin, ..point }, value)?;
        let is_new = visit.start == std::mem::replace(reached, visit.end);
        if let Some(exact) = self.exact.filter(|_| is_new) {
            let exact = &exact.values[point.name];
            let mut replica = self.replica.borrow_mut();
            let recorded = replica.errors.entry(observation.name.clone()).or_default();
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
        if let Some((generator, _)) = &self.noise
            && is_recorded
            && observation.format().epsilon() > precision.format().epsilon()
        {
            dither(&mut noisy, observation.format(), &mut generator.borrow_mut());
        }
        tensor(noisy, value.shape())
    }

    fn choice(&self, top_k: TopK<'_>, chosen: Chosen) -> Result<Chosen> {
        let Some(exact) = self.exact else { return Ok(chosen) };
        let mut replica = self.replica.borrow_mut();
        let recorded = replica.score_errors.entry(top_k.name.to_owned()).or_default();
        let exact = &exact.choices[top_k.name][recorded.len()..][..chosen.len()];
        let noisy = SelectionRow::all(top_k, chosen)?;
        // A replica that takes its queries in shorter chunks has fewer masked options, and fewer groups of them.
        recorded.extend(noisy.iter().zip(exact).map(|(noisy, exact)| {
            let mut row =
                Vec::from_iter(errors(&noisy.scores[..noisy.options], &exact.scores[..exact.options]));
            row.resize(exact.options, 0.0);
            row.extend(errors(&noisy.scores[noisy.groups()], &exact.scores[exact.groups()]));
            row
        }));
        Ok(exact.iter().map(|row| row.followed.clone()).collect())
    }
}
