//! Compares the times of two separate runs.

use dsconform_reports::{Change, ChangeOutcome, Timing};

use super::outcome::{MISSING, OTHER_WORK, outcome};
use crate::statistics::Estimate;

pub(super) fn changes(old: &[Timing], new: &[Timing], threshold: f64) -> Vec<Change> {
    let mut changes: Vec<Change> = Vec::new();
    for timing in new.iter().chain(old) {
        let name = &timing.name;
        let backend = &timing.platform.backend;
        if changes.iter().any(|change| change.name == *name && change.backend == *backend) {
            continue;
        }
        // A commit of the history may have been timed on several machines.
        let [old, new] = [old, new].map(|all| {
            Vec::from_iter(all.iter().filter(|own| own.name == *name && own.platform.backend == *backend))
        });
        let alike =
            new.iter().filter_map(|new| Some([*old.iter().find(|old| old.platform == new.platform)?, *new]));
        let compared = Vec::from_iter(alike.map(|pair| change(pair, threshold)));
        let bare = |outcome| Change::new(name, backend, Change::SECONDS, outcome);
        changes.extend(match (old.last(), new.last()) {
            _ if !compared.is_empty() => compared,
            (None, new) => {
                vec![Change { new: new.map(|own| own.figures.seconds), ..bare(ChangeOutcome::Added) }]
            }
            (Some(_), None) => vec![bare(ChangeOutcome::Undecided).because(MISSING)],
            (Some(old), Some(new)) => {
                let reason =
                    format!("the hardware differs: it was {}, and is {}", old.platform, new.platform);
                vec![bare(ChangeOutcome::Undecided).because(reason)]
            }
        });
    }
    changes
}

fn change([old, new]: [&Timing; 2], threshold: f64) -> Change {
    let undecided = Change::new(&new.name, &new.platform.backend, Change::SECONDS, ChangeOutcome::Undecided);
    if (old.work, &old.form) != (new.work, &new.form) {
        return undecided.because(OTHER_WORK);
    }
    let Some((before, after)) = Estimate::of(&old.rounds).zip(Estimate::of(&new.rounds)) else {
        return undecided.because("there are too few usable rounds to tell the noise");
    };
    // If the device itself changed its speed, the kernel's time may reflect all of that change or none of it.
    let slowdowns = Vec::from_iter(old.pace.iter().zip(&new.pace).map(|(old, new)| old / new));
    let [most, least] = [f64::max, f64::min].map(|extreme| slowdowns.iter().copied().fold(1.0, extreme));
    let [low, high] = after.over(before).bounds();
    let interval = [low / most, high / least];
    let change = Change {
        outcome: outcome(interval, threshold),
        old: Some(before.value()),
        new: Some(after.value()),
        interval: Some(interval).filter(|bounds| bounds.iter().all(|bound| bound.is_finite())),
        ..undecided
    };
    let was_throttled = [old, new].iter().any(|own| own.throttled.is_some_and(|share| share > 0.0));
    match change.outcome {
        ChangeOutcome::Undecided if was_throttled => change.because("the GPU was throttled"),
        ChangeOutcome::Undecided if outcome([low, high], threshold) != change.outcome => {
            change.because("the machine itself changed its speed")
        }
        ChangeOutcome::Undecided => change.because("noise"),
        _ => change,
    }
}
