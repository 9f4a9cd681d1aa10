//! A `check`: the verdict matrix, the failures, and every error against its budget.

use itertools::Itertools;

use crate::section::{Section, Test};
use crate::table::{Cell, Table};
use crate::text::{budget_share, first_few, leading, percent};
use crate::{CaseResult, CheckReport, Coverage, Shards, Verdict, charts};

/// How many of the cases that came closest to their budget are listed.
const CLOSEST: usize = 20;

pub(super) fn section(check: &CheckReport) -> Section {
    let judged = check.cases.iter().map(|case| Test {
        heat_map: case.breach.as_ref().and_then(|breach| breach.heat_map.clone()),
        seconds: check.seconds.get(&case.backend).and_then(|own| own.get(&case.name)).copied(),
        is_studied: case.saved.is_some() || !case.explanation.to_string().is_empty(),
        ..Test::new(&case.name, &case.backend, case.verdict, &case.details())
    });
    let skipped = check.skipped.iter().map(|case| Test::new(&case.name, &case.backend, None, &case.reason));
    let known = check.cases.iter().filter(|case| case.expected_failure);

    let passed = check.cases.iter().filter(|case| case.verdict == Verdict::Pass && !case.expected_failure);
    let used = |case: &CaseResult| case.measure.map_or(0.0, |measure| measure.budget_used);
    let closest = Table::of(
        passed.sorted_by(|a, b| used(b).total_cmp(&used(a))).take(CLOSEST),
        &[
            ("Case", &|case| Cell::name(&case.name)),
            ("Backend", &|case| Cell::text(&case.backend)),
            ("Budget used", &|case| Cell::shown(used(case), budget_share)),
        ],
    );
    let known = Table::of(
        known,
        &[
            ("Case", &|case| Cell::name(&case.name)),
            ("Backend", &|case| Cell::text(&case.backend)),
            ("Reason", &|case| Cell::optional(case.message.as_ref())),
        ],
    );
    let unsupported = Table::of(
        &check.skipped,
        &[
            ("Case", &|case| Cell::name(&case.name)),
            ("Backend", &|case| Cell::text(&case.backend)),
            ("Reason", &|case| Cell::text(&case.reason)),
        ],
    );
    let coverage = Table::of(
        &check.coverage,
        &[
            ("Operation", &|own| Cell::name(&own.op)),
            ("Backend", &|own| Cell::text(&own.backend)),
            ("Kernel", &|own| Cell::optional(own.kernel.as_ref())),
            ("Passed on", &|own| Cell::text(own.axes.iter().format("; "))),
            ("Not judged", &|own| Cell::text(own.gaps().join("; "))),
        ],
    );
    let candidates = check.coverage.iter().filter(|own| own.is_candidate());
    let notes = (check.distances.iter().map(ToString::to_string))
        .chain(candidates.flat_map(Coverage::paragraphs))
        .chain(check.notes.iter().map(|note| format!("Note: {note}")))
        .chain(check.problems.iter().map(|problem| format!("Problem: {problem}")));
    let caption = "Results by area, with the largest share of an error budget that a case used";
    Section {
        tables: vec![(caption.to_owned(), matrix(check))],
        tests: judged.chain(skipped).collect(),
        notes: notes.collect(),
        charts: charts::error_against_budget(&check.cases).into_iter().collect(),
        appendices: vec![
            ("Closest to their budget".to_owned(), closest),
            ("Domain".to_owned(), coverage),
            ("Known failures".to_owned(), known),
            ("Skipped".to_owned(), unsupported),
        ],
        ..Section::new("Check", check.verdict, tally(check))
    }
}

fn tally(check: &CheckReport) -> String {
    let count = |verdict| check.cases.iter().filter(|case| case.verdict == verdict).count();
    let [passed, failed, undecided] = [Verdict::Pass, Verdict::Fail, Verdict::Inconclusive].map(count);
    let undecided = if undecided > 0 { format!("{undecided} inconclusive, ") } else { String::new() };
    let CheckReport { skipped, seed, shards: Shards { numbers, count }, .. } = check;
    let shards = if *count > 1 { format!("; {} of {count} shards", numbers.len()) } else { String::new() };
    format!("{passed} passed, {failed} failed, {undecided}{} skipped (seed {seed}){shards}", skipped.len())
}

/// Areas against backends, with the worst of each first.
fn matrix(check: &CheckReport) -> Table {
    let cases = check.cases.iter().sorted_by_key(|case| std::cmp::Reverse(case.verdict)).collect_vec();
    let backends = cases.iter().map(|case| case.backend.as_str()).unique().collect_vec();
    let row = |area: &str| {
        let cells = backends.iter().map(|&backend| {
            cell(check.cases.iter().filter(|case| leading(&case.name, 1) == area && case.backend == backend))
        });
        [Cell::name(area)].into_iter().chain(cells).collect()
    };
    let areas = cases.iter().map(|case| leading(&case.name, 1)).unique();
    Table::new(["Area"].iter().chain(&backends), areas.map(row))
}

/// Sums up the cases of one area on one backend.
fn cell<'a>(cases: impl Iterator<Item = &'a CaseResult> + Clone) -> Cell {
    let Some(verdict) = cases.clone().map(|case| case.verdict).max() else { return Cell::text("-") };
    let passed = cases.clone().filter(|case| case.verdict == Verdict::Pass).count();
    let correct = cases.clone().filter(|case| !case.expected_failure);
    let used = correct.filter_map(|case| Some(case.measure?.budget_used)).fold(0.0, f64::max);
    let used = if verdict == Verdict::Pass { format!(" {}", percent(used)) } else { String::new() };
    Cell::Mark(verdict, format!("{verdict} {passed}/{}{used}", cases.count()))
}

/// Stands in for the appendices in the terminal: the known failures, the skipped cases and the built-in kernels' domains.
fn digest(check: &CheckReport) -> Vec<String> {
    let mut notes = Vec::new();
    for CaseResult { name, backend, message, .. } in check.cases.iter().filter(|case| case.expected_failure) {
        notes.push(format!("Known: {name} on {backend}: {}", message.as_deref().unwrap_or_default()));
    }
    let skipped = check.skipped.iter().map(|case| ((&case.backend, &case.reason), &case.name));
    for ((backend, reason), names) in skipped.into_group_map().into_iter().sorted() {
        notes.push(format!("Skipped on {backend}: {}: {reason}", first_few(names, 1, ", ")));
    }
    let built_in = check.coverage.iter().filter(|own| !own.is_candidate()).collect_vec();
    let short = built_in.iter().filter(|own| !own.shortfalls().is_empty()).count();
    match built_in[..] {
        [] => {}
        [only] => notes.extend(only.paragraphs()),
        _ => notes.push(format!(
            "Of {} built-in kernels, {short} were not judged at every serving size. --json and --report list each one's domain.",
            built_in.len()
        )),
    }
    notes
}

pub(super) fn for_terminal(report: &CheckReport) -> Section {
    let section = section(report);
    Section { notes: [digest(report), section.notes].concat(), ..section }
}
