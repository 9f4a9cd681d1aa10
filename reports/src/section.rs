//! A result as tables, tests, notes and charts. The terminal, Markdown, HTML and JUnit all render this.

use crate::charts::Chart;
use crate::table::Table;
use crate::text::{one_line, printable};
use crate::{HeatMap, Verdict};

#[derive(Default)]
pub(crate) struct Section {
    pub title: String,
    /// `None` if it judges nothing.
    pub verdict: Option<Verdict>,
    /// How long the run took, where its tests have no times of their own.
    pub seconds: Option<f64>,
    /// One line.
    pub summary: String,
    /// What the terminal prints ahead of the tables, such as where the run took place.
    pub preface: Vec<String>,
    /// What to read first.
    pub tables: Vec<(String, Table)>,
    /// All that was judged or skipped.
    pub tests: Vec<Test>,
    /// Whether `tables` already show every test that did not pass.
    pub lists_its_failures: bool,
    pub notes: Vec<String>,
    pub charts: Vec<Chart>,
    /// The tables that the HTML page folds away.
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
    /// How long it took, if that was measured.
    pub seconds: Option<f64>,
    /// Whether it was diagnosed or saved, so that the terminal shows its detail however many failures precede it.
    pub is_studied: bool,
}

impl Test {
    pub fn new(name: &str, group: &str, verdict: impl Into<Option<Verdict>>, detail: &str) -> Self {
        let name = one_line(name);
        let group = one_line(group);
        let detail = printable(detail.trim_end());
        Self {
            name,
            group,
            verdict: verdict.into(),
            detail,
            heat_map: None,
            seconds: None,
            is_studied: false,
        }
    }
}

impl Section {
    /// A section that so far has only its `title` and its last line.
    pub fn new(title: &str, verdict: Verdict, summary: String) -> Self {
        Self { title: title.to_owned(), verdict: Some(verdict), summary, ..Self::default() }
    }

    /// The tests to be shown one by one, the worst first.
    pub fn failures(&self) -> Vec<(Verdict, &Test)> {
        let tests = self.tests.iter().filter(|_| !self.lists_its_failures);
        let mut failures = Vec::from_iter(tests.filter_map(|test| Some((test.verdict?, test))));
        failures.retain(|&(verdict, _)| verdict != Verdict::Pass);
        failures.sort_by_key(|&(verdict, _)| std::cmp::Reverse(verdict));
        failures
    }
}
