//! The regression gate: compares the times, counters and estimates of a new run with those of an old one.

mod counts;
mod estimates;
mod outcome;
#[cfg(test)]
mod tests;
mod times;

use anyhow::Result;
use dsconform_reports::{BenchReport, Change, ChangeOutcome, Comparison, Untimed, Verdict};

pub(crate) use outcome::{OTHER_WORK, outcome};

use crate::Selection;

/// Compares the selected benchmarks. A figure regresses if it grows by more than the share `threshold`.
pub fn compare(
    runs: [&BenchReport; 2],
    labels: [String; 2],
    selection: &Selection,
    threshold: f64,
) -> Result<Comparison> {
    selection.require_all_used(&runs.map(names).concat())?;
    let (changes, notes) = changes(runs, selection, threshold);
    Ok(Comparison { notes, ..Comparison::new(labels, threshold, changes) })
}

fn names(run: &BenchReport) -> Vec<String> {
    let timed = run.timings.iter().map(|own| (&own.name, own.platform.backend.as_str()));
    let counted = run.counters.iter().map(|own| (&own.name, own.backend()));
    let estimated = run.estimates.iter().map(|own| (&own.name, own.backend()));
    let untimed = run.untimed.iter().map(|own| (&own.name, own.backend.as_str()));
    timed
        .chain(counted)
        .chain(estimated)
        .chain(untimed)
        .map(|(case, backend)| format!("{case}/{backend}"))
        .collect()
}

/// The changes, and notes on them.
pub(crate) fn changes(
    runs: [&BenchReport; 2],
    selection: &Selection,
    threshold: f64,
) -> (Vec<Change>, Vec<String>) {
    let selection = selection.without_peers();
    let [old, new] = runs.map(|run| {
        let mut run = run.clone();
        run.timings.retain(|own| selection.selects(&own.name, &own.platform.backend));
        run.counters.retain(|own| selection.selects(&own.name, own.backend()));
        run.estimates.retain(|own| selection.selects(&own.name, own.backend()));
        run.code.retain(|code| {
            let own = run.counters.iter().filter(|case| !case.is_candidate);
            own.flat_map(|case| &case.entries).any(|entry| code.is_like(entry))
        });
        run.untimed.retain(|own| selection.selects(&own.name, &own.backend));
        run
    });
    let mut changes = times::changes(&old.timings, &new.timings, threshold);
    let mut notes = Vec::new();
    if changes.iter().any(|change| change.outcome == ChangeOutcome::Undecided && change.interval.is_some()) {
        notes.push("Separate runs can be too noisy to decide. `--paired` interleaves two builds.".to_owned());
    }
    changes.extend(counts::changes(&old, &new, threshold, &mut notes));
    changes.extend(estimates::changes(&old.estimates, &new.estimates, threshold));
    for untimed in &new.untimed {
        let is_its = |change: &Change| change.name == untimed.name && change.backend == untimed.backend;
        let had_figure = changes.iter().any(is_its);
        changes.retain(|change| !is_its(change));
        changes.push(refused(untimed, had_figure));
    }
    (changes, notes)
}

/// A benchmark that has no new figure. One that is not supported matters only if it `had_figure` before.
pub(crate) fn refused(untimed: &Untimed, had_figure: bool) -> Change {
    let outcome = match untimed.verdict {
        Verdict::Fail => ChangeOutcome::Broken,
        Verdict::Pass if !had_figure => ChangeOutcome::Skipped,
        _ => ChangeOutcome::Undecided,
    };
    let figure = if untimed.backend == counts::EMULATOR { counts::ALL } else { Change::SECONDS };
    Change::new(&untimed.name, &untimed.backend, figure, outcome).because(&untimed.reason)
}
