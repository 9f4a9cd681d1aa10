//! Compares estimated times. Like counts, these have no noise.

use dsconform_reports::{CaseEstimate, Change, ChangeOutcome};

use super::outcome::{MISSING, OTHER_WORK, outcome};

fn bare(case: &CaseEstimate, outcome: ChangeOutcome) -> Change {
    Change::new(&case.name, case.backend(), Change::ESTIMATE, outcome)
}

fn change(old: &CaseEstimate, new: &CaseEstimate, threshold: f64) -> Change {
    let undecided = bare(new, ChangeOutcome::Undecided);
    if old.work != new.work {
        return undecided.because(OTHER_WORK);
    }
    if old.card != new.card {
        return undecided.because("the two estimates are for different GPUs");
    }
    if old.registers.is_some() != new.registers.is_some() {
        return undecided.because("only one of the runs counted registers");
    }
    let outcome = outcome([new.seconds / old.seconds; 2], threshold);
    let reason = (outcome == ChangeOutcome::Regressed).then(|| match new.lines.first() {
        Some(hottest) => format!("limited by {}, most of all at {}", new.limit, hottest.line),
        None => format!("limited by {}", new.limit),
    });
    Change { old: Some(old.seconds), new: Some(new.seconds), reason, ..bare(new, outcome) }
}

pub(super) fn changes(old: &[CaseEstimate], new: &[CaseEstimate], threshold: f64) -> Vec<Change> {
    let is_same = |a: &CaseEstimate, b: &CaseEstimate| (&a.name, a.backend()) == (&b.name, b.backend());
    let compared = old.iter().map(|before| match new.iter().find(|own| is_same(own, before)) {
        Some(after) => change(before, after, threshold),
        None => bare(before, ChangeOutcome::Undecided).because(MISSING),
    });
    let added = new.iter().filter(|own| old.iter().all(|before| !is_same(before, own)));
    compared.chain(added.map(|case| bare(case, ChangeOutcome::Added))).collect()
}
