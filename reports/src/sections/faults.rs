//! A `faults`: the scorecard.

use itertools::Itertools;

use crate::section::{Section, Test};
use crate::table::{Cell, Table};
use crate::{Catch, FaultResult, FaultsReport, Verdict, charts};

const LEGEND: [&str; 2] = [
    "A margin is the error over its budget in a case that fails; `yes` is a NaN or a stray write.",
    "Usual: the last three rules, on plain inputs: + caught, - missed, ! fails correct code too.",
];

pub(super) fn section(report: &FaultsReport) -> Section {
    let dtypes = report.dtypes();
    let scores = report.scores();
    let row = |(rule, counts): &(&str, Vec<usize>)| {
        [Cell::text(rule)].into_iter().chain(counts.iter().map(Cell::count)).collect()
    };
    let scorecard = Table::new(["Rule"].iter().chain(&dtypes), scores.iter().map(row));
    let test = |fault: &FaultResult| {
        let detail = format!("No case catches it in {}. {}", fault.dtype, fault.summary);
        Test {
            seconds: report.seconds.get(&fault.id).copied(),
            ..Test::new(&fault.id, &fault.op, fault.verdict(), &detail)
        }
    };
    let needs = |fault: &FaultResult| {
        Some(format!("{} needs {}: {}.", fault.id, fault.dtype, fault.reason.as_ref()?))
    };
    Section {
        tables: vec![("Faults caught by each rule".to_owned(), scorecard)],
        notes: LEGEND.map(str::to_owned).into_iter().chain(report.faults.iter().filter_map(needs)).collect(),
        tests: report.faults.iter().map(test).collect(),
        charts: charts::scorecard(&dtypes, &scores, report.faults.len()).into_iter().collect(),
        appendices: vec![("Every fault".to_owned(), every_fault(report))],
        ..Section::new("Faults", report.verdict, report.tally())
    }
}

fn margin(catch: Option<&Catch>) -> String {
    match catch.map(|catch| catch.margin) {
        None => "-".to_owned(),
        Some(None) => "yes".to_owned(),
        Some(Some(margin @ ..10.0)) => format!("{margin:.1}x"),
        Some(Some(margin @ ..1e4)) => format!("{margin:.0}x"),
        Some(Some(margin)) => format!("{margin:.0e}x"),
    }
}

/// Each fault's margin in each dtype, and what became of it in the dtype in which it must be caught.
fn every_fault(report: &FaultsReport) -> Table {
    let dtypes = report.dtypes();
    let row = |fault: &FaultResult| {
        let trial = |dtype: &&str| fault.trials.iter().find(|trial| trial.dtype == *dtype);
        let margins =
            dtypes.iter().map(|dtype| Cell::Number(margin(trial(dtype).and_then(|own| own.catch.as_ref()))));
        let required = fault.required_trial();
        let usual =
            required.map(|own| own.usual_rules.all().map(|rule| ["!", "-", "+"][rule as usize]).join(" "));
        let case = required.and_then(|own| own.catch.as_ref()?.case.rsplit('/').next());
        let rest = [
            Cell::optional(usual),
            Cell::text(if fault.is_named_first() { "+" } else { "-" }),
            case.map_or(Cell::Mark(Verdict::Fail, format!("SURVIVED in {}", fault.dtype)), Cell::name),
        ];
        [Cell::name(&fault.op), Cell::name(&fault.id)].into_iter().chain(margins).chain(rest).collect()
    };
    let headings = [&["Operation", "Fault"], &dtypes[..], &["Usual", "Named", "Caught by"]].concat();
    Table::new(headings, report.faults.iter().sorted_by_key(|fault| &fault.op).map(row))
}

/// The terminal also shows every fault.
pub(super) fn for_terminal(report: &FaultsReport) -> Section {
    let mut section = section(report);
    section.tables.splice(..0, section.appendices.drain(..));
    section
}
