//! Reads and applies the lists of `--require` and `--expect-fail`.

use std::path::Path;

use anyhow::{Result, bail};
use dsconform_reports::{CaseResult, Filter, Verdict};
use dsconform_tensor::read_text;

use super::Entry;
use super::selection::filter_of;
use crate::Backend;

/// This limit is far above the size of a list of every case on every backend.
const MAX_BYTES: u64 = 4 << 20;

/// Lines of `FILTER [BACKEND] [# REASON]`. Blank lines and lines that start with `#` are ignored.
#[derive(Clone, Debug, Default)]
pub struct CaseList(Vec<Line>);

#[derive(Clone, Debug)]
struct Line {
    /// `FILE:LINE`.
    place: String,
    filter: String,
    backend: Option<Backend>,
    reason: String,
}

/// Splits off the first word. Spaces, commas, semicolons and colons all separate words.
fn first_word(text: &str) -> (&str, &str) {
    let is_separator = |character: char| character.is_whitespace() || ",;:".contains(character);
    let text = text.trim_start_matches(is_separator);
    let (word, rest) = text
        .split_at(text.find(|character| is_separator(character) || character == '#').unwrap_or(text.len()));
    (word.trim_matches('"'), rest.trim_start_matches(is_separator))
}

impl CaseList {
    /// Reads a list of cases that must run.
    pub fn required(path: &Path) -> Result<Self> {
        let list = Self::read(path)?;
        if list.0.is_empty() {
            bail!("{}: the list is empty, so it would require nothing", path.display());
        }
        // A misspelt backend would otherwise be taken for a comment.
        if let Some(line) =
            list.0.iter().find(|line| !line.reason.is_empty() && !line.reason.starts_with('#'))
        {
            bail!(
                "{}: `{}` is not a backend; list one case on a line, and start a comment with #",
                line.place,
                line.reason
            );
        }
        Ok(list)
    }

    /// Reads a list of known failures, each with its reason.
    pub fn expected_failures(path: &Path) -> Result<Self> {
        let mut list = Self::read(path)?;
        for line in &mut list.0 {
            line.reason = line.reason.trim_start_matches(['#', ' ']).to_owned();
            if line.reason.is_empty() {
                bail!("{}: `{}` has no reason; write one after a #", line.place, line.filter);
            }
        }
        Ok(list)
    }

    fn read(path: &Path) -> Result<Self> {
        let parse = |(index, text): (usize, &str)| {
            let (filter, rest) = first_word(text);
            let (second, after_second) = first_word(rest);
            let backend = second.parse().ok();
            (!filter.is_empty()).then(|| Line {
                place: format!("{}:{}", path.display(), index + 1),
                filter: filter.to_owned(),
                backend,
                reason: if backend.is_some() { after_second } else { rest }.trim_end().to_owned(),
            })
        };
        Ok(Self(read_text(path, MAX_BYTES)?.lines().enumerate().filter_map(parse).collect()))
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns a problem for each required case that neither ran here nor belongs to another shard.
    pub(super) fn missing(
        &self,
        known: &[Entry],
        other_shards: &[&Entry],
        ran: &[CaseResult],
    ) -> Vec<String> {
        let is_covered = |entry: &Entry| {
            ran.iter().any(|case| entry.is(&case.name, &case.backend))
                || other_shards.iter().any(|&other| std::ptr::eq(other, entry))
        };
        let mut problems = Vec::new();
        for line in &self.0 {
            let required = line.entries(known);
            if required.is_empty() {
                problems.push(format!(
                    "{}: `{}` is required, but no backend of this run has it",
                    line.place, line.filter
                ));
            }
            // The emulator cannot run every generated case, and the report says so. They count only if named in full.
            let is_binding = |entry: &Entry| entry.generated().is_none() || entry.name == line.filter;
            for entry in required.into_iter().filter(|entry| is_binding(entry) && !is_covered(entry)) {
                problems.push(format!(
                    "{}: {} is required on {}, but did not run",
                    line.place, entry.name, entry.backend
                ));
            }
        }
        problems
    }

    /// Passes the listed cases that failed, and fails those that passed. Returns the lines that name no case.
    pub(super) fn excuse(&self, known: &[Entry], cases: &mut [CaseResult]) -> Vec<String> {
        let patterns: Vec<_> =
            self.0.iter().map(|line| filter_of(std::slice::from_ref(&line.filter), known)).collect();
        for case in cases {
            let applies = |(line, pattern): &(&Line, &Filter)| {
                pattern.selects(&[&case.name])
                    && line.backend.is_none_or(|backend| backend.name() == case.backend)
            };
            let Some((line, _)) = self.0.iter().zip(&patterns).find(applies) else { continue };
            match case.verdict {
                Verdict::Fail => (case.verdict, case.expected_failure) = (Verdict::Pass, true),
                Verdict::Pass => case.verdict = Verdict::Fail,
                Verdict::Inconclusive => continue,
            }
            case.message = Some(match case.expected_failure {
                true => line.reason.clone(),
                false => format!("it passes, but {} expects it to fail: {}", line.place, line.reason),
            });
        }
        let is_in_run = |line: &&Line| {
            line.backend.is_none_or(|backend| known.iter().any(|entry| entry.backend == backend))
        };
        let unknown = self.0.iter().filter(is_in_run).filter(|line| line.entries(known).is_empty());
        unknown
            .map(|line| format!("{}: `{}` names no case of this run's backends", line.place, line.filter))
            .collect()
    }
}

impl Line {
    fn entries<'k, 'a>(&self, known: &'k [Entry<'a>]) -> Vec<&'k Entry<'a>> {
        let pattern = filter_of(std::slice::from_ref(&self.filter), known);
        let on_backend =
            known.iter().filter(|entry| self.backend.is_none_or(|backend| backend == entry.backend));
        on_backend.filter(|entry| pattern.selects(&[&entry.name])).collect()
    }
}
