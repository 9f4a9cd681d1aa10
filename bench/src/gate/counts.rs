//! Compares the emulator's counters, and ptxas's registers and spills. These have no noise.

use dsconform_reports::{BenchReport, CaseCounters, Change, ChangeOutcome, KernelCode};

use super::outcome::{MISSING, OTHER_WORK, outcome};

pub(super) const EMULATOR: &str = "emulator";
const PTXAS: &str = "ptxas";
/// Stands for every count of a case.
pub(super) const ALL: &str = "counters";
/// Registers are allocated to a thread in units of 8, so growth within one unit costs no occupancy.
const REGISTER_UNIT: u32 = 8;
/// New bank conflicts below this share of all shared-memory wavefronts have no measurable cost.
const LEAST_CONFLICTS: f64 = 0.001;

type Count = (&'static str, fn(&CaseCounters) -> u64);

const COUNTS: [Count; 6] = [
    ("sectors_read", |case| case.sectors_read),
    ("sectors_written", |case| case.sectors_written),
    ("shared_passes", |case| case.shared_passes),
    ("bank_conflicts", |case| case.bank_conflicts),
    ("instructions", |case| case.instructions),
    ("launches", |case| case.entries.len() as u64),
];

fn change(name: &str, backend: &str, figure: &str, counts: [u64; 2], threshold: f64) -> Change {
    let [old, new] = counts.map(|count| count as f64);
    let ratio = if old == new { 1.0 } else { new / old };
    let outcome = match outcome([ratio; 2], threshold) {
        ChangeOutcome::Improved => ChangeOutcome::Reduced,
        other => other,
    };
    Change { old: Some(old), new: Some(new), ..Change::new(name, backend, figure, outcome) }
}

pub(super) fn changes(
    old: &BenchReport,
    new: &BenchReport,
    threshold: f64,
    notes: &mut Vec<String>,
) -> Vec<Change> {
    let bare = |case: &CaseCounters, outcome| Change::new(&case.name, case.backend(), ALL, outcome);
    let is_same = |a: &CaseCounters, b: &CaseCounters| (&a.name, a.backend()) == (&b.name, b.backend());
    let mut changes = Vec::new();
    for before in &old.counters {
        match new.counters.iter().find(|own| is_same(own, before)) {
            None => changes.push(bare(before, ChangeOutcome::Undecided).because(MISSING)),
            Some(after) if after.work != before.work => {
                changes.push(bare(before, ChangeOutcome::Undecided).because(OTHER_WORK))
            }
            Some(after) => changes.extend(of_case(before, after, threshold)),
        }
    }
    let added = new.counters.iter().filter(|own| old.counters.iter().all(|before| !is_same(before, own)));
    changes.extend(added.map(|case| bare(case, ChangeOutcome::Added)));

    match (old.code.is_empty(), new.code.is_empty()) {
        _ if [old, new].iter().any(|run| run.counters.iter().all(|case| case.is_candidate)) => {}
        (true, _) => notes.push("Registers and spills were not compared: the old run has none.".to_owned()),
        (false, true) => changes
            .push(Change::new("every kernel", PTXAS, "registers", ChangeOutcome::Undecided).because(MISSING)),
        (false, false) => {
            changes.extend(new.code.iter().flat_map(|after| of_kernel(&old.code, after, threshold)))
        }
    }
    changes
}

fn of_case(old: &CaseCounters, new: &CaseCounters, threshold: f64) -> [Change; COUNTS.len()] {
    let conflicts_matter =
        old.bank_conflicts.abs_diff(new.bank_conflicts) as f64 > LEAST_CONFLICTS * old.shared_passes as f64;
    COUNTS.map(|(figure, count)| {
        let change = change(&new.name, new.backend(), figure, [count(old), count(new)], threshold);
        let is_slight = figure == "bank_conflicts" && !conflicts_matter;
        if is_slight { Change { outcome: ChangeOutcome::Held, ..change } } else { change }
    })
}

fn of_kernel(old: &[KernelCode], new: &KernelCode, threshold: f64) -> Vec<Change> {
    let name = format!("{} on {}", new.entry, new.target);
    let Some(old) = old.iter().find(|own| (&own.entry, &own.target) == (&new.entry, &new.target)) else {
        // A new name must not hide a spill.
        let spills = (new.local_bytes > 0)
            .then(|| change(&name, PTXAS, "local_bytes", [0, new.local_bytes.into()], threshold));
        return vec![spills.unwrap_or_else(|| Change::new(&name, PTXAS, "registers", ChangeOutcome::Added))];
    };
    let figure = |figure, count: fn(&KernelCode) -> u64| {
        change(&name, PTXAS, figure, [count(old), count(new)], threshold)
    };
    let allotted = figure("registers", |code| code.registers.div_ceil(REGISTER_UNIT).into()).outcome;
    vec![
        Change { outcome: allotted, ..figure("registers", |code| code.registers.into()) },
        figure("local_bytes", |code| code.local_bytes.into()),
    ]
}
