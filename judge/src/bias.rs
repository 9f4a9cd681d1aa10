//! The bias test regresses the error on the exact value, on one expert's part of it, or on its derivative with respect
//! to a setting. It weights rows by `1 / σ²`.
//!
//! Rounding errors average out over many elements, so a wrong factor far below one row's budget stands out.

use std::borrow::Cow;

use crate::values::{RowSums, TestResult, ValueStage, furthest};
use crate::{Precision, student};

/// A slope may be this many times the replicas' own.
const BIAS_SIGMAS: f64 = 5.0;
/// The same for one expert's contribution or one head, of which a model has thousands.
const SHARE_SIGMAS: f64 = 6.0;
/// A derivative with less than this fraction of its energy left is the same as those before it, but for its rounding.
const LEAST_LEFT: f64 = 1e-6;

/// One expert's contribution to some rows of a stage.
pub struct Contribution {
    /// Its name in messages.
    pub label: String,
    /// Each row that it adds to, with what it adds.
    pub rows: Vec<(usize, Vec<f32>)>,
}

/// Weighted least-squares slopes of errors on one direction.
struct Regression {
    observed: f64,
    /// The slope that rounding the exact value to float32, and then to the stage's type, would give.
    rounded: f64,
    /// The standard deviation of a slope if the elements' errors were independent.
    independent: f64,
    /// The root mean square of the replicas' slopes.
    replicas: f64,
}

/// The sums behind a [`Regression`], which add up over rows. Each element is weighted by its direction over σ².
#[derive(Default)]
struct Sums {
    energy: f64,
    observed: f64,
    rounded: f64,
    variance: f64,
    replicas: Vec<f64>,
}

impl Sums {
    fn add(mut self, other: &Self) -> Self {
        self.energy += other.energy;
        self.observed += other.observed;
        self.rounded += other.rounded;
        self.variance += other.variance;
        self.replicas.resize(other.replicas.len(), 0.0);
        self.replicas.iter_mut().zip(&other.replicas).for_each(|(own, other)| *own += other);
        self
    }

    fn slopes(&self) -> Regression {
        let squares = self.replicas.iter().map(|sum| (sum / self.energy).powi(2));
        Regression {
            observed: self.observed / self.energy,
            rounded: self.rounded / self.energy,
            independent: self.variance.sqrt() / self.energy,
            replicas: (squares.sum::<f64>() / self.replicas.len() as f64).sqrt(),
        }
    }
}

/// A dot product with several accumulators, so that it vectorises.
fn dot(weights: &[f64], errors: &[f32]) -> f64 {
    let (weights, last_weights) = weights.as_chunks::<8>();
    let (errors, last_errors) = errors.as_chunks::<8>();
    let mut sums = [0.0; 8];
    for (weights, errors) in weights.iter().zip(errors) {
        for lane in 0..8 {
            sums[lane] += weights[lane] * f64::from(errors[lane]);
        }
    }
    let last = last_weights.iter().zip(last_errors).map(|(weight, &error)| weight * f64::from(error));
    sums.into_iter().chain(last).sum()
}

impl Regression {
    /// `least` is a floor for the part that noise accounts for.
    fn budget(&self, least: f64, precision: &Precision) -> f64 {
        let noise = BIAS_SIGMAS * self.independent.max(self.replicas);
        self.rounded.abs() + precision.coherent_error() + noise.max(least)
    }

    /// The test of `scope`, whose rows are `members`.
    fn trial(&self, scope: &str, rows: &[RowSums], members: &[usize], budget: f64) -> Option<TestResult> {
        let offset = rows[furthest(rows, members.iter().copied())?].worst;
        let test = format!("the systematic relative error of {scope}").into();
        self.observed.is_finite().then(|| TestResult { test, offset, error: self.observed.abs(), budget })
    }
}

impl ValueStage<'_> {
    /// Tests the bias of the whole stage, and of each head.
    pub(crate) fn bias_trials(&self, rows: &[RowSums], precision: &Precision) -> Vec<TestResult> {
        let trial = |scope: &str, members: &[usize], sums: &Sums, sigmas: f64| {
            let regression = sums.slopes();
            regression.trial(scope, rows, members, self.slope_budget(&regression, sigmas, precision))
        };
        let heads = self.observation.heads().max(1);
        let members = |first, step| {
            Vec::from_iter((first..rows.len()).step_by(step).filter(|&row| rows[row].energy > 0.0))
        };
        let of_heads = Vec::from_iter(
            (0..heads).map(|head| self.sums_on_signal(rows, &members(head, heads), precision)),
        );
        let whole = of_heads.iter().fold(Sums::default(), Sums::add);
        let by_head = (of_heads.iter().enumerate().filter(|_| heads > 1)).filter_map(|(head, sums)| {
            trial(&format!("head {head}"), &members(head, heads), sums, SHARE_SIGMAS)
        });
        trial("the whole stage", &members(0, 1), &whole, BIAS_SIGMAS).into_iter().chain(by_head).collect()
    }

    /// The largest slope of a stage or a head that passes.
    ///
    /// All outputs of a matrix share the rounding of its input, so only the replicas show such a slope's spread, and
    /// they are few. That matters for an engine that rounds inputs or its cache more coarsely than its stream.
    fn slope_budget(&self, regression: &Regression, sigmas: f64, precision: &Precision) -> f64 {
        let budget = regression.budget(0.0, precision);
        match precision.cache.is_some() || precision.runs_on_ggml {
            true => budget.max(student(sigmas, self.replica_errors.len() as f64) * regression.replicas),
            false => budget,
        }
    }

    /// Tests the bias of each expert's contribution. Each test comes with its rows.
    pub(crate) fn share_trials(
        &self,
        rows: &[RowSums],
        shares: &[Contribution],
        precision: &Precision,
    ) -> Vec<(TestResult, Vec<usize>)> {
        let regress_share = |share: &Contribution| {
            let parts =
                share.rows.iter().map(|(row, part)| (*row, part.iter().map(|&element| f64::from(element))));
            self.sums(rows, parts).slopes()
        };
        let regressions = Vec::from_iter(shares.iter().map(regress_share));
        // An expert may have a single token, and among a model's thousands of experts some σ will be badly
        // underestimated. So each one's budget is at least that of the stage's average σ, scaled to its size.
        let excesses = regressions.iter().map(|one| (one.replicas / one.independent).powi(2));
        let excesses = Vec::from_iter(excesses.filter(|excess| excess.is_finite()));
        let sigmas = student(SHARE_SIGMAS, (excesses.len().max(1) * self.replica_errors.len()) as f64)
            * (excesses.iter().sum::<f64>() / excesses.len().max(1) as f64).sqrt();
        let trial = |(share, regression): (&Contribution, Regression)| {
            let members = Vec::from_iter(share.rows.iter().map(|(row, _)| *row));
            let budget = regression.budget(sigmas * regression.independent, precision);
            Some((regression.trial(&share.label, rows, &members, budget)?, members))
        };
        shares.iter().zip(regressions).filter_map(trial).collect()
    }

    /// Tests whether the error is what another value of some setting would cause.
    ///
    /// Each derivative is first made orthogonal to the stage itself and to the derivatives before it, since those have
    /// allowances of their own. One key's rounding can move every query's slope alike, so only the replicas can
    /// estimate a slope's spread.
    pub(crate) fn setting_trials(&self, rows: &[RowSums]) -> Vec<TestResult> {
        let members = Vec::from_iter((0..rows.len()).filter(|&row| rows[row].energy > 0.0));
        let Some(furthest) = furthest(rows, members.iter().copied()) else { return Vec::new() };
        let inner = |a: &[f64], b: &[f64]| {
            let of_row = |&row: &usize| {
                let products = self.offsets(row).map(|offset| a[offset] * b[offset]);
                products.filter(|product| product.is_finite()).sum::<f64>() / rows[row].variance
            };
            members.iter().map(of_row).sum::<f64>()
        };
        let sigmas = student(BIAS_SIGMAS, self.replica_errors.len() as f64);
        let mut basis = vec![Cow::Borrowed(self.exact)];
        let mut trials = Vec::new();
        for &(setting, change) in self.changes.iter().filter(|(_, change)| change.iter().any(|&x| x != 0.0)) {
            let mut direction = Vec::from_iter(change.iter().map(|&x| f64::from(x)));
            let energy = inner(&direction, &direction);
            for earlier in &basis {
                let share = inner(&direction, earlier) / inner(earlier, earlier);
                direction.iter_mut().zip(earlier.iter()).for_each(|(own, other)| *own -= share * other);
            }
            let left = inner(&direction, &direction) / energy;
            if left.is_nan() || left < LEAST_LEFT {
                continue;
            }
            let parts = members.iter().map(|&row| (row, direction[self.offsets(row)].iter().copied()));
            let fit = self.sums(rows, parts).slopes();
            let noise = (BIAS_SIGMAS * fit.independent).max(sigmas * fit.replicas);
            let slopes =
                [Some((fit.observed, fit.rounded.abs() + noise)), self.row_scale_slope(&members, change)];
            trials.extend(slopes.into_iter().flatten().map(|(slope, allowed)| TestResult {
                test: format!("the fitted error of {}", setting.label).into(),
                offset: rows[furthest].worst,
                error: setting.size * slope.abs(),
                budget: setting.size * (1.0 + allowed),
            }));
            basis.push(direction.into());
        }
        trials.retain(|trial| trial.error.is_finite());
        trials
    }

    /// The largest bias of the whole stage that would pass.
    pub(crate) fn bias_budget(&self, rows: &[RowSums], precision: &Precision) -> f64 {
        let members = Vec::from_iter((0..rows.len()).filter(|&row| rows[row].energy > 0.0));
        let budget = self.slope_budget(
            &self.sums_on_signal(rows, &members, precision).slopes(),
            BIAS_SIGMAS,
            precision,
        );
        if budget.is_nan() { f64::INFINITY } else { budget }
    }

    /// Regresses on the side that is free of the error. The other side holds it, and would seem too large by its variance.
    fn sums_on_signal(&self, rows: &[RowSums], members: &[usize], precision: &Precision) -> Sums {
        let signal = if precision.is_of_quantized_copy { &self.observation.values } else { self.exact };
        self.sums(rows, members.iter().map(|&row| (row, signal[self.offsets(row)].iter().copied())))
    }

    /// `direction` yields some rows, each with the elements to regress on.
    fn sums(
        &self,
        rows: &[RowSums],
        direction: impl Iterator<Item = (usize, impl Iterator<Item = f64>)>,
    ) -> Sums {
        let got = &self.observation.values;
        let format = self.observation.format();
        let mut sums = Sums { replicas: vec![0.0; self.replica_errors.len()], ..Sums::default() };
        let mut weights = vec![0.0; self.observation.row_len];
        for (row, elements) in direction {
            weights.fill(0.0);
            for ((offset, element), weight) in self.offsets(row).zip(elements).zip(&mut weights) {
                let exact = self.exact[offset];
                if (got[offset] - exact).is_finite() {
                    *weight = element / rows[row].variance;
                    sums.energy += *weight * element;
                    sums.observed += *weight * (got[offset] - exact);
                    // The rounding of a value that overflows the format is left out.
                    let rounding = *weight * (format.round(f64::from(exact as f32)) - exact);
                    sums.rounded += if rounding.is_finite() { rounding } else { 0.0 };
                    sums.variance += *weight * *weight * self.variances[offset];
                }
            }
            for (sum, errors) in sums.replicas.iter_mut().zip(&self.replica_errors) {
                *sum += dot(&weights, &errors[self.offsets(row)]);
            }
        }
        sums
    }
}

#[cfg(test)]
mod tests {
    use dsconform_tensor::{DType, Generator};

    use super::*;
    use crate::Observation;

    const SHAPE: [usize; 2] = [32, 64];

    /// Whether the bias test passes a copy whose values are `gain` times the original's, with as much noise as signal.
    fn passes(gain: f64, is_of_quantized_copy: bool) -> bool {
        let mut generator = Generator::new(0, "values");
        let mut normal = || Vec::from_iter((0..SHAPE[0] * SHAPE[1]).map(|_| generator.bell()));
        let original = normal();
        let copy = Vec::from_iter(original.iter().zip(normal()).map(|(signal, noise)| gain * signal + noise));
        let errors =
            Vec::from_iter((0..8).map(|_| Vec::from_iter(normal().into_iter().map(|own| own as f32))));
        let observation = Observation::gathered("stage", original, &SHAPE, DType::F32);
        let stage = ValueStage::new(&observation, &copy, errors.iter().map(Vec::as_slice).collect());
        let precision = Precision { is_of_quantized_copy, ..Precision::fused(DType::F32, &[]) };
        stage.bias_trials(&stage.row_sums(), &precision).iter().all(|trial| trial.budget_used() <= 1.0)
    }

    #[test]
    fn a_copys_own_noise_is_no_bias() {
        assert!(passes(1.0, true) && !passes(1.0, false));
        assert!(!passes(1.25, true) && !passes(0.75, true));
    }
}
