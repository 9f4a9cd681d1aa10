//! Turns each kind of result into a [`Section`]. A result's `Display` prints that section.

mod bench;
mod check;
mod checkpoint;
mod comparison;
mod faults;
mod mutants;
mod selftest;
mod validate;

pub use bench::history_text;

use crate::section::{Section, Test};
use crate::{BenchReport, Record, Verdict, charts};

/// Makes each record's `Display` print the section that its function gives.
macro_rules! display_as {
    ($($record:ident => $section:path,)*) => {$(
        impl std::fmt::Display for crate::$record {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                $section(self).fmt(f)
            }
        }
    )*};
}

display_as! {
    BenchReport => bench::section,
    CheckReport => check::for_terminal,
    CheckpointDiffReport => checkpoint::diff,
    Comparison => comparison::section,
    FaultsReport => faults::for_terminal,
    InspectReport => checkpoint::inspect,
    MutantsReport => mutants::section,
    SelftestReport => selftest::section,
    TraceDiffReport => validate::trace_diff,
    ValidateReport => validate::for_terminal,
}

pub(crate) fn of(record: &Record) -> Section {
    let section = match record {
        Record::Check(check) => check::section(check),
        Record::Faults(faults) => faults::section(faults),
        Record::Validate(validation) => {
            Section { seconds: validation.seconds, ..validate::section(validation) }
        }
        Record::Bench(run) => Section { seconds: run.seconds, ..bench::section(run) },
        Record::Comparison(comparison) => {
            Section { seconds: comparison.seconds, ..comparison::section(comparison) }
        }
    };
    Section { verdict: Some(record.verdict()), ..section }
}

pub(crate) fn gaps(problems: &[String]) -> Section {
    let test = |(problem, number): (&String, usize)| {
        Test::new(&format!("gap {number}"), "report", Verdict::Inconclusive, problem)
    };
    let summary = "What is missing was not checked, so the report cannot pass".to_owned();
    let tests = problems.iter().zip(1..).map(test).collect();
    Section { tests, ..Section::new("Missing parts", Verdict::Inconclusive, summary) }
}

pub(crate) fn trend(history: &[BenchReport]) -> Option<Section> {
    let charts = charts::trends(history);
    (!charts.is_empty()).then(|| Section {
        title: "Trend".to_owned(),
        summary: format!("{} runs in the history. Lower is better", history.len()),
        charts,
        ..Section::default()
    })
}
