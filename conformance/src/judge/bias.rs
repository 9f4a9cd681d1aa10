//! The test of bias: the error is regressed on the exact value, or on one part of it, weighting rows by `1 / σ²`.
//!
//! Rounding errors average out over many elements, so a wrong factor far below one row's budget stands out.

use super::values::{RowSums, Trial, ValueStage, furthest};
use super::{Precision, student};

/// A slope may be this many times the replicas' own.
const BIAS_SIGMAS: f64 = 5.0;
/// The same for a share, by the σ of all shares together.
const SHARE_SIGMAS: f64 = 6.0;

/// What one expert adds to some rows of a stage.
pub(crate) struct Share {
    pub(crate) label: String,
    pub(crate) rows: Vec<(usize, Vec<f32>)>,
}

/// Weighted least-squares slopes of errors on one direction.
struct Regression {
    observed: f64,
    /// That of the exact value, rounded to float32 and then to its own type.
    rounded: f64,
    /// The deviation of a slope if the elements' errors were independent.
    independent: f64,
    /// The root mean square of the replicas' slopes.
    replicas: f64,
}

impl Regression {
    /// `least` is a floor for the part that noise accounts for.
    fn budget(&self, least: f64, precision: &Precision) -> f64 {
        let noise = BIAS_SIGMAS * self.independent.max(self.replicas);
        self.rounded.abs() + precision.coherent_error() + noise.max(least)
    }
}

impl ValueStage<'_> {
    /// One trial for the whole stage, for each head and for each share.
    pub(super) fn bias_trials(
        &self,
        rows: &[RowSums],
        shares: &[Share],
        precision: &Precision,
    ) -> Vec<Trial> {
        let trial = |scope: &str, members: &[usize], regression: Regression, least| {
            let offset = rows[furthest(rows, members.iter().copied())?].worst;
            let (error, budget) = (regression.observed.abs(), regression.budget(least, precision));
            error.is_finite().then(|| Trial {
                test: format!("the relative bias of {scope}").into(),
                offset,
                error,
                budget,
            })
        };
        let of_rows = |scope: &str, first: usize, step: usize| {
            let members =
                Vec::from_iter((first..rows.len()).step_by(step).filter(|&row| rows[row].energy > 0.0));
            trial(scope, &members, self.regress_on_exact(rows, &members), 0.0)
        };
        let regress_share = |share: &Share| {
            let parts =
                share.rows.iter().map(|(row, part)| (*row, part.iter().map(|&element| f64::from(element))));
            self.regress(rows, parts)
        };
        let regressions = Vec::from_iter(shares.iter().map(regress_share));
        // A share may rest on one token, and among a model's thousands some σ will be badly underestimated. So each
        // is also given the σ that the stage's shares have on average, for its size.
        let excesses = regressions.iter().map(|one| (one.replicas / one.independent).powi(2));
        let excesses = Vec::from_iter(excesses.filter(|excess| excess.is_finite()));
        let sigmas = student(SHARE_SIGMAS, (excesses.len().max(1) * self.replica_errors.len()) as f64)
            * (excesses.iter().sum::<f64>() / excesses.len().max(1) as f64).sqrt();
        let by_share = shares.iter().zip(regressions).filter_map(|(share, regression)| {
            let (members, least) =
                (Vec::from_iter(share.rows.iter().map(|(row, _)| *row)), sigmas * regression.independent);
            trial(&share.label, &members, regression, least)
        });
        let heads = Some(self.observation.heads()).filter(|&heads| heads > 1).unwrap_or(0);
        let by_head = (0..heads).filter_map(|head| of_rows(&format!("head {head}"), head, heads));
        of_rows("the whole stage", 0, 1).into_iter().chain(by_head).chain(by_share).collect()
    }

    /// The largest bias of the whole stage that would pass.
    pub(super) fn bias_budget(&self, rows: &[RowSums], precision: &Precision) -> f64 {
        let members = Vec::from_iter((0..rows.len()).filter(|&row| rows[row].energy > 0.0));
        let budget = self.regress_on_exact(rows, &members).budget(0.0, precision);
        if budget.is_nan() { f64::INFINITY } else { budget }
    }

    fn regress_on_exact(&self, rows: &[RowSums], members: &[usize]) -> Regression {
        self.regress(rows, members.iter().map(|&row| (row, self.exact[self.offsets(row)].iter().copied())))
    }

    /// `direction` gives some rows, each with its elements.
    fn regress(
        &self,
        rows: &[RowSums],
        direction: impl Iterator<Item = (usize, impl Iterator<Item = f64>)>,
    ) -> Regression {
        let (got, format) = (&self.observation.values, self.observation.format());
        let (mut energy, mut observed, mut rounded, mut variance) = (0.0, 0.0, 0.0, 0.0);
        let mut replicas = vec![0.0; self.replica_errors.len()];
        for (row, elements) in direction {
            for (offset, element) in self.offsets(row).zip(elements) {
                let (exact, weighted) = (self.exact[offset], element / rows[row].variance);
                if (got[offset] - exact).is_finite() {
                    energy += weighted * element;
                    observed += weighted * (got[offset] - exact);
                    // A value beyond the format's range is not held against its neighbours.
                    rounded += Some(weighted * (format.round(f64::from(exact as f32)) - exact))
                        .filter(|term| term.is_finite())
                        .unwrap_or(0.0);
                    variance += weighted * weighted * self.variances[offset];
                    replicas
                        .iter_mut()
                        .zip(&self.replica_errors)
                        .for_each(|(sum, errors)| *sum += weighted * f64::from(errors[offset]));
                }
            }
        }
        Regression {
            observed: observed / energy,
            rounded: rounded / energy,
            independent: variance.sqrt() / energy,
            replicas: (replicas.iter().map(|sum| (sum / energy).powi(2)).sum::<f64>()
                / replicas.len() as f64)
                .sqrt(),
        }
    }
}
