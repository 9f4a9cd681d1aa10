//! Which known fault explains a failure. `docs/faults.md` has the method.
//!
//! A fault is named only if the error that it predicts is really there, and if with it every value is back within
//! budget. The first test is needed because a fault that adds noise also widens the budget.

use anyhow::Result;
use dsconform_judge::Exact;
use dsconform_reports::Explanation;

use crate::fit::fit_setting;
use crate::{Cause, FailedStage, Failure, Fault};

/// The fraction of a fault's predicted error that must be present. A failure is at least 5σ, so chance moves it by 0.2.
const SHARE_PRESENT: std::ops::RangeInclusive<f64> = 0.6..=1.4;
/// The same if the fault leaves the pick among tied options open. The options that it drops are then known and those that
/// it takes are not, so about half of the prediction holds.
const SHARE_PRESENT_WITH_TIES: std::ops::RangeInclusive<f64> = 0.3..=1.4;
/// Residuals within this factor of the smallest count as tied, and keep their order.
const TIE: f64 = 1.1;
/// A failure that is barely over budget vanishes under many a fault, and chance makes a small one seem present. A setting
/// is named instead if it removes this many times as much of the squared error.
const BETTER_FIT: f64 = 2.0;

/// A stage's squared error against the correct values, and against those that a cause predicts.
#[derive(Clone, Copy)]
struct Residual {
    whole: f64,
    left: f64,
}

impl Residual {
    fn removed(self) -> f64 {
        self.whole - self.left
    }
}

/// Names the faults that fit `failure`, best first, or else a setting that does, or else describes the error.
///
/// `progress` is told how many faults have been tried, and of how many. Its error ends the diagnosis.
pub fn diagnose(failure: &dyn Failure, progress: &dyn Fn(usize, usize) -> Result<()>) -> Result<Explanation> {
    let failed = failure.stage();
    let mut fits = Vec::new();
    for (index, fault) in Fault::all().enumerate() {
        // A fault that cannot even be injected here explains nothing.
        if let Ok(Some(faulty)) = failure.exact_with(Cause::Fault(fault))
            && let Some(residual) = residual(&failed, &faulty)
            && failure.passes_with(Cause::Fault(fault)).unwrap_or(false)
        {
            fits.push((fault, residual));
        }
        progress(index + 1, Fault::all().count())?;
    }
    fits.sort_by_key(|(fault, _)| fault.op != failure.op());
    let best = fits.iter().map(|&(_, residual)| residual).min_by(|a, b| a.left.total_cmp(&b.left));
    if best.is_none_or(|best| BETTER_FIT * best.removed() < best.whole) {
        let count = Fault::all().count();
        if let Some((nudge, explanation)) = fit_setting(failure, &|| progress(count, count))? {
            let beats = |best: Residual| {
                let exact = failure.exact_with(Cause::Setting(nudge)).ok().flatten();
                let own = exact.and_then(|exact| residual(&failed, &exact));
                own.is_some_and(|own| own.removed() > BETTER_FIT * best.removed())
            };
            if best.is_none_or(beats) {
                return Ok(explanation);
            }
        }
    }
    let Some(best) = best else { return Ok(Explanation::new(Vec::new(), Some(failed.describe()))) };
    let tie = TIE * best.left;
    fits.sort_by(|a, b| a.1.left.max(tie).total_cmp(&b.1.left.max(tie)));
    Ok(Explanation::new(fits.iter().map(|(fault, _)| fault.diagnosis()).collect(), None))
}

/// The residual against `faulty`, if the change that the fault predicts was observed.
fn residual(failed: &FailedStage, faulty: &Exact) -> Option<Residual> {
    let &FailedStage { stage, evidence, exact: correct, .. } = failed;
    let mut predicted = 0.0;
    let mut present = 0.0;
    let mut whole = 0.0;
    let mut left = 0.0;
    let mut add_row = |rows: [&[f64]; 3]| {
        // Each row is normalised by its largest magnitude, and a value that is not finite counts as 2.
        let size = rows
            .concat()
            .iter()
            .filter(|x| x.is_finite())
            .fold(f64::MIN_POSITIVE, |size, x| size.max(x.abs()));
        let [got, correct, faulty] =
            rows.map(|row| row.iter().map(|x| if x.is_finite() { x / size } else { 2.0 }));
        for ((got, correct), faulty) in got.zip(correct).zip(faulty) {
            predicted += (faulty - correct).powi(2);
            present += (faulty - correct) * (got - correct);
            whole += (got - correct).powi(2);
            left += (got - faulty).powi(2);
        }
    };
    if let Some(observed) = evidence.value(stage) {
        let stored = |exact: &Exact| {
            Some(Vec::from_iter(exact.values.get(stage)?.iter().map(|&x| observed.format().round(x))))
        };
        let correct = stored(correct)?;
        let faulty = stored(faulty)?;
        let width = observed.row_len;
        for ((got, correct), faulty) in
            observed.values.chunks(width).zip(correct.chunks(width)).zip(faulty.chunks(width))
        {
            add_row([got, correct, faulty]);
        }
    } else {
        let observed = evidence.choice(stage)?;
        for (row, (correct, faulty)) in
            correct.choices.get(stage)?.iter().zip(faulty.choices.get(stage)?).enumerate()
        {
            let got = Vec::from_iter(
                observed.ids(row, &faulty.scores).into_iter().filter_map(|id| usize::try_from(id).ok()),
            );
            let options = correct.options.max(faulty.options);
            let [got, correct, faulty] =
                [&got, &correct.exact, &faulty.exact].map(|chosen| counts(chosen, options));
            add_row([&got, &correct, &faulty]);
        }
    }
    let plausible = if faulty.undetermined.is_empty() { SHARE_PRESENT } else { SHARE_PRESENT_WITH_TIES };
    plausible.contains(&(present / predicted)).then_some(Residual { whole, left })
}

/// How often each of `options` was selected.
fn counts(chosen: &[usize], options: usize) -> Vec<f64> {
    let mut counts = vec![0.0; options];
    chosen.iter().filter(|&&option| option < options).for_each(|&option| counts[option] += 1.0);
    counts
}
