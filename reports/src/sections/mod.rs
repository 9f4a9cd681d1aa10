//! Each kind of result as a section of a report. The terminal, Markdown, HTML and JUnit all show these.

mod bench;
mod check;
mod comparison;
mod faults;
mod validate;

use std::fmt::{self, Display, Formatter};

pub use bench::history_text;

use crate::charts::{self, Chart};
use crate::table::Table;
use crate::text::{one_line, printable};
use crate::{BenchReport, HeatMap, Record, Verdict};

#[derive(Default)]
pub(crate) struct Section {
    pub title: String,
    /// `None` if it judges nothing.
    pub verdict: Option<Verdict>,
    /// One line.
    pub summary: String,
    /// What to read first.
    pub tables: Vec<(String, Table)>,
    /// All that was judged or skipped.
    pub tests: Vec<Test>,
    /// Whether `tables` say all of the tests that did not pass.
    pub lists_its_failures: bool,
    pub notes: Vec<String>,
    pub charts: Vec<Chart>,
    /// What is shown on request.
    pub appendices: Vec<(String, Table)>,
}

pub(crate) struct Test {
    pub name: String,
    /// Its backend, or whatever else it belongs to.
    pub group: String,
    /// `None` if it was skipped.
    pub verdict: Option<Verdict>,
    /// Why it did not pass.
    pub detail: String,
    pub heat_map: Option<HeatMap>,
}

impl Test {
    fn new(name: &str, group: &str, verdict: impl Into<Option<Verdict>>, detail: &str) -> Self {
        let name = one_line(name);
        let group = one_line(group);
        let detail = printable(detail.trim_end());
        Self { name, group, verdict: verdict.into(), detail, heat_map: None }
    }
}

impl Section {
    /// The tests to be shown one by one, the worst first.
    pub fn failures(&self) -> Vec<(Verdict, &Test)> {
        let tests = self.tests.iter().filter(|_| !self.lists_its_failures);
        let mut failures = Vec::from_iter(tests.filter_map(|test| Some((test.verdict?, test))));
        failures.retain(|&(verdict, _)| verdict != Verdict::Pass);
        failures.sort_by_key(|&(verdict, _)| std::cmp::Reverse(verdict));
        failures
    }
}

pub(crate) fn of(record: &Record) -> Section {
    let section = match record {
        Record::Check(check) => check::section(check),
        Record::Faults(faults) => faults::section(faults),
        Record::Validate(validation) => validate::section(validation),
        Record::Bench(run) => bench::section(run),
        Record::Comparison(comparison) => comparison::section(comparison),
    };
    Section { verdict: Some(record.verdict()), ..section }
}

pub(crate) fn gaps(problems: &[String]) -> Section {
    let test = |(problem, number): (&String, usize)| {
        Test::new(&format!("gap {number}"), "report", Verdict::Inconclusive, problem)
    };
    Section {
        title: "Missing parts".to_owned(),
        verdict: Some(Verdict::Inconclusive),
        summary: "What is missing was not checked, so the report cannot pass".to_owned(),
        tests: problems.iter().zip(1..).map(test).collect(),
        ..Section::default()
    }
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

/// For the terminal.
impl Display for Section {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        const FAILURES_IN_FULL: usize = 10;
        for (index, (verdict, test)) in self.failures().into_iter().enumerate() {
            writeln!(f, "{verdict} {} ({})", test.name, test.group)?;
            let lines = test.detail.lines().filter(|_| index < FAILURES_IN_FULL);
            lines.into_iter().try_for_each(|line| writeln!(f, "    {line}"))?;
        }
        self.tables.iter().try_for_each(|(caption, table)| writeln!(f, "{}\n{table}", one_line(caption)))?;
        self.notes.iter().try_for_each(|note| writeln!(f, "{}", one_line(note)))?;
        self.verdict.iter().try_for_each(|verdict| write!(f, "{verdict}: "))?;
        write!(f, "{}: {}", one_line(&self.title), one_line(&self.summary))
    }
}
