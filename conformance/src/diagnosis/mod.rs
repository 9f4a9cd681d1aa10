//! Which known fault explains a failure. `docs/faults.md` has the method.
//!
//! A fault is named only if the error that it predicts is really there, and if with it every value is back within
//! budget. The first test is needed because a fault that adds noise also widens the budget.

mod description;

use anyhow::Result;
use dsconform_reports::Explanation;
use dsconform_tensor::Call;

pub(crate) use description::{Failure, axis_names};

use crate::faults::{Seen, scope};
use crate::judge::{Evidence, Exact, Judge, Precision, judge};
use crate::ops::model_settings;
use crate::{Fault, Op, trial};

/// How much of a fault's predicted error must be there. A failure is at least 5σ, so chance moves this by a fifth.
const SHARE_PRESENT: std::ops::RangeInclusive<f64> = 0.6..=1.4;
/// Residuals within this factor of the least are a tie, which keeps the order of the fits.
const TIE: f64 = 1.1;

/// Explains why `finished`, a candidate's answer to `call`, is not within budget.
pub fn diagnose(op: &dyn Op, call: &Call, finished: &Call, seed: u64) -> Result<Explanation> {
    let evidence = trial::evidence(op, call, finished)?;
    let precision = trial::precision(op, call, finished)?;
    let reference = op.reference(call, &Fault::NONE)?;
    let findings = judge(&reference, &evidence, &precision, seed)?;
    let Some(stage) = findings.into_iter().find_map(|finding| Some(finding.breach?.stage)) else {
        return Ok(Explanation::default());
    };
    let precision = Precision { predicts_nan: true, ..precision };
    let exact_judge = Judge { evidence: &evidence, precision: &precision };
    let sound = exact_judge.whole_exact(&reference)?;
    let seen = Seen::in_call(op, call)?;
    let model = model_settings(call)?;
    let fit = |fault: &'static Fault| {
        // A fault that cannot even be planted here explains nothing.
        let computation = fault.computation(op, call).ok()?;
        let residual = residual(&stage, &evidence, &sound, &exact_judge.whole_exact(&computation).ok()?)?;
        // Which outputs must be exact can depend on a setting that the fault misreads.
        let misread = Call { settings: fault.misread(op, call).ok()?.settings, ..call.clone() };
        let findings =
            judge(&computation, &trial::evidence(op, &misread, finished).ok()?, &precision, seed).ok()?;
        findings.iter().all(|finding| finding.breach.is_none()).then_some((fault, residual))
    };
    let fits = Fault::all().filter(|fault| fault.may_change(op, &seen, model.as_ref())).filter_map(fit);
    let mut fits = Vec::from_iter(fits);
    // A kernel is handed its settings, so in a tie its own faults go ahead of a misread config.
    fits.sort_by_key(|(fault, _)| fault.op != op.name());
    Ok(explanation(fits, || {
        let rank = evidence.value(&stage).map_or(0, |observed| observed.shape.len());
        let axes = axis_names(&format!("{}{stage}", scope(op.name())), rank);
        Failure { stage: &stage, evidence: &evidence, exact: &sound, axes, parts: &[], rows: None }.describe()
    }))
}

/// The faults that fit, best first, or else a description of the error.
pub(crate) fn explanation(mut fits: Vec<(&Fault, f64)>, describe: impl FnOnce() -> String) -> Explanation {
    let tie = TIE * fits.iter().map(|&(_, residual)| residual).fold(f64::INFINITY, f64::min);
    fits.sort_by(|a, b| a.1.max(tie).total_cmp(&b.1.max(tie)));
    Explanation::new(
        fits.iter().map(|(fault, _)| fault.diagnosis()).collect(),
        fits.is_empty().then(describe),
    )
}

/// What `faulty` leaves of the error in `stage`, if the change that it predicts is really there.
pub(crate) fn residual(stage: &str, evidence: &Evidence, sound: &Exact, faulty: &Exact) -> Option<f64> {
    let mut predicted = 0.0;
    let mut present = 0.0;
    let mut left = 0.0;
    let mut add_row = |rows: [&[f64]; 3]| {
        // Each row counts in its own scale, and a value that is not finite as twice that.
        let size = rows
            .concat()
            .iter()
            .filter(|x| x.is_finite())
            .fold(f64::MIN_POSITIVE, |size, x| size.max(x.abs()));
        let [got, sound, faulty] =
            rows.map(|row| row.iter().map(|x| if x.is_finite() { x / size } else { 2.0 }));
        for ((got, sound), faulty) in got.zip(sound).zip(faulty) {
            predicted += (faulty - sound).powi(2);
            present += (faulty - sound) * (got - sound);
            left += (got - faulty).powi(2);
        }
    };
    if let Some(observed) = evidence.value(stage) {
        let stored = |exact: &Exact| {
            Some(Vec::from_iter(exact.values.get(stage)?.iter().map(|&x| observed.format().round(x))))
        };
        let sound = stored(sound)?;
        let faulty = stored(faulty)?;
        let width = observed.row_len;
        for ((got, sound), faulty) in
            observed.values.chunks(width).zip(sound.chunks(width)).zip(faulty.chunks(width))
        {
            add_row([got, sound, faulty]);
        }
    } else {
        let rows = evidence
            .choice(stage)?
            .rows
            .iter()
            .zip(sound.choices.get(stage)?)
            .zip(faulty.choices.get(stage)?);
        for ((got, sound), faulty) in rows {
            let got = Vec::from_iter(got.iter().filter_map(|&id| usize::try_from(id).ok()));
            let options = sound.options.max(faulty.options);
            let [got, sound, faulty] =
                [&got, &sound.exact, &faulty.exact].map(|chosen| counts(chosen, options));
            add_row([&got, &sound, &faulty]);
        }
    }
    SHARE_PRESENT.contains(&(present / predicted)).then_some(left)
}

/// How often each of `options` was chosen.
fn counts(chosen: &[usize], options: usize) -> Vec<f64> {
    let mut counts = vec![0.0; options];
    chosen.iter().filter(|&&option| option < options).for_each(|&option| counts[option] += 1.0);
    counts
}
