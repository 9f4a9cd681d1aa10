//! A `check`: the verdict matrix, the failures, and every error against its budget.

use super::{Section, Test};
use crate::table::{Cell, Table};
use crate::text::{budget_share, leading};
use crate::{CaseResult, CheckReport, Verdict, charts, distinct};

/// How many of the cases that came closest to their budget are listed.
const CLOSEST: usize = 20;

pub(super) fn section(check: &CheckReport) -> Section {
    let judged = check.cases.iter().map(|case| Test {
        heat_map: case.breach.as_ref().and_then(|breach| breach.heat_map.clone()),
        ..Test::new(&case.name, &case.backend, case.verdict, &case.details())
    });
    let skipped = check.skipped.iter().map(|case| Test::new(&case.name, &case.backend, None, &case.reason));
    let known = check.cases.iter().filter(|case| case.expected_failure);

    let mut closest = Vec::from_iter(
        check.cases.iter().filter(|case| case.verdict == Verdict::Pass && !case.expected_failure),
    );
    let used = |case: &CaseResult| case.measure.map_or(0.0, |measure| measure.budget_used);
    closest.sort_by(|a, b| used(b).total_cmp(&used(a)));
    let closest = Table::of(
        closest.into_iter().take(CLOSEST),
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
            ("Passed on", &|own| {
                Cell::text(Vec::from_iter(own.axes.iter().map(ToString::to_string)).join("; "))
            }),
            ("Not judged", &|own| Cell::text(own.gaps().join("; "))),
        ],
    );
    let shards = match &check.shards {
        shards if shards.count == 1 => String::new(),
        shards => format!("; {} of {} shards", shards.numbers.len(), shards.count),
    };
    Section {
        title: "Check".to_owned(),
        summary: check.tally() + &shards,
        tables: vec![(
            "Cases passed, and the largest share of an error budget that any used".to_owned(),
            matrix(check),
        )],
        tests: judged.chain(skipped).collect(),
        notes: check
            .problems
            .iter()
            .chain(&check.notes)
            .cloned()
            .chain(check.coverage.iter().filter(|own| own.is_candidate()).map(ToString::to_string))
            .chain(check.distances.iter().map(ToString::to_string))
            .collect(),
        charts: charts::error_against_budget(&check.cases).into_iter().collect(),
        appendices: vec![
            ("Closest to their budget".to_owned(), closest),
            ("Domain".to_owned(), coverage),
            ("Known failures".to_owned(), known),
            ("Skipped".to_owned(), unsupported),
        ],
        ..Section::default()
    }
}

/// Areas against backends, with the worst of each first.
fn matrix(check: &CheckReport) -> Table {
    let mut cases = Vec::from_iter(&check.cases);
    cases.sort_by_key(|case| std::cmp::Reverse(case.verdict));
    let backends = distinct(cases.iter().map(|case| case.backend.as_str()));
    let row = |area: &str| {
        let cells = backends.iter().map(|backend| match check.cell(area, backend) {
            Some((verdict, text)) => Cell::Mark(verdict, Vec::from_iter(text.split_whitespace()).join(" ")),
            None => Cell::text(""),
        });
        [Cell::name(area)].into_iter().chain(cells).collect()
    };
    Table {
        headings: ["Area"].iter().chain(&backends).map(|&heading| heading.to_owned()).collect(),
        rows: distinct(cases.iter().map(|case| leading(&case.name, 1))).into_iter().map(row).collect(),
    }
}
