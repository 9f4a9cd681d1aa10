//! Any number of results as one report, in every format.

use std::fmt::{self, Display, Formatter};
use std::ops::Range;

use itertools::Itertools;
use serde::Serialize;

use crate::record::REPORT_FORMAT;
use crate::section::Section;
use crate::text::{counted, one_line};
use crate::{BenchReport, Record, Verdict, merge, render, sections};

/// Results, with the parts of each job put together.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    format: &'static str,
    /// The worst of the results. With a problem it is inconclusive at best.
    pub verdict: Verdict,
    /// The parts that are missing or unreadable.
    problems: Vec<String>,
    results: Vec<Record>,
    /// The runs that the trend is drawn from.
    #[serde(skip)]
    history: Vec<BenchReport>,
}

impl Report {
    /// The one of its files that can be read back.
    pub const JSON_FILE: &str = "report.json";

    /// Merges the shards of each check and the layers of each validation, and says which are missing. A validation
    /// must cover `layers`, or else its whole model.
    pub fn merged(records: Vec<Record>, mut problems: Vec<String>, layers: Option<Range<usize>>) -> Self {
        if layers.is_some() && !records.iter().any(|record| matches!(record, Record::Validate(_))) {
            problems.push("--layers asks for a validation, but none of the results is one.".to_owned());
        }
        let results = merge::merge(records, layers, &mut problems);
        Self::new(results, problems.into_iter().unique().collect())
    }

    /// A report of these results, without merging them.
    pub fn new(results: Vec<Record>, problems: Vec<String>) -> Self {
        let gaps = problems.iter().map(|_| Verdict::Inconclusive);
        let verdict = results.iter().map(Record::verdict).chain(gaps).max().unwrap_or_default();
        Self { format: REPORT_FORMAT, verdict, problems, results, history: Vec::new() }
    }

    /// This report with the trend over these runs.
    pub fn with_history(self, history: Vec<BenchReport>) -> Self {
        Self { history, ..self }
    }

    /// The worst first.
    fn sections(&self) -> Vec<Section> {
        let gaps = (!self.problems.is_empty()).then(|| sections::gaps(&self.problems));
        let mut all = Vec::from_iter(gaps.into_iter().chain(self.results.iter().map(sections::of)));
        all.sort_by_key(|section| std::cmp::Reverse(section.verdict));
        all.extend(sections::trend(&self.history));
        all
    }

    /// The name and the content of each of its files.
    pub fn files(&self) -> Vec<(String, Vec<u8>)> {
        let sections = self.sections();
        let json = serde_json::to_string_pretty(self).expect("every key is a string") + "\n";
        let pages = [
            ("report.html", render::html(self.verdict, &sections)),
            ("report.md", render::markdown(self.verdict, &sections)),
            ("junit.xml", render::junit(&sections)),
            (Self::JSON_FILE, json),
        ];
        let pages = pages.map(|(name, text)| (name.to_owned(), text.into_bytes()));
        pages.into_iter().chain(render::sheets(&self.results)).chain(render::chart_files(&sections)).collect()
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for record in &self.results {
            let section = sections::of(record);
            writeln!(f, "{}\n{section}\n", one_line(&section.title))?;
        }
        self.problems.iter().try_for_each(|problem| writeln!(f, "Missing: {}", one_line(problem)))?;
        write!(f, "{}: {}", self.verdict, counted(self.results.len(), "result"))?;
        if !self.problems.is_empty() {
            write!(f, ", {}", counted(self.problems.len(), "gap"))?;
        }
        Ok(())
    }
}
