//! The problems, warnings and notes of `inspect` and `diff`.

use std::collections::{BTreeMap, HashSet};

use crate::error::Result;

/// The most messages of one kind. It is above V3's 163 shards, so that each damaged one is named.
const MAX_OF_A_KIND: usize = 200;

/// Messages, each naming a file and a cause.
#[derive(Clone, Debug, Default)]
pub struct Findings {
    /// Defects.
    pub problems: Vec<String>,
    /// Things that deserve a look, but occur in correct checkpoints too.
    pub warnings: Vec<String>,
    /// What was assumed or skipped.
    pub notes: Vec<String>,
}

/// Gathers findings by kind, which is a plural such as `damaged shards`.
#[derive(Default)]
pub(crate) struct Collector {
    pub findings: Findings,
    seen: HashSet<String>,
    problems: BTreeMap<&'static str, usize>,
    /// The first warning of each kind, and the count.
    warnings: BTreeMap<&'static str, (String, usize)>,
}

impl Collector {
    /// Adds a defect, unless it is a repeat: every tensor of a missing shard gives the same error.
    pub fn problem(&mut self, kind: &'static str, message: impl ToString) {
        let message = message.to_string();
        if self.seen.insert(message.clone()) {
            let count = self.problems.entry(kind).or_default();
            *count += 1;
            self.findings.problems.extend((*count <= MAX_OF_A_KIND).then_some(message));
        }
    }

    /// Adds a warning. Those of one kind are reported as their first and a count.
    pub fn warn(&mut self, kind: &'static str, message: impl ToString) {
        let message = message.to_string();
        if self.seen.insert(message.clone()) {
            self.warnings.entry(kind).or_insert((message, 0)).1 += 1;
        }
    }

    /// Takes over the warnings of one `kind` from `other`.
    pub fn adopt_warning(&mut self, other: &Self, kind: &'static str) {
        self.warnings.extend(other.warnings.get(kind).map(|warning| (kind, warning.clone())));
    }

    /// Records a defect and carries on. Any other error means that there can be no verdict, and is passed up.
    pub fn check<T>(&mut self, kind: &'static str, result: Result<T>) -> Result<Option<T>> {
        match result {
            Err(error) if error.is_defect() => {
                self.problem(kind, error);
                Ok(None)
            }
            result => result.map(Some),
        }
    }

    pub fn finish(mut self) -> Findings {
        for (kind, count) in self.problems.into_iter().filter(|&(_, count)| count > MAX_OF_A_KIND) {
            self.findings.problems.push(format!("{} more {kind} are not listed", count - MAX_OF_A_KIND));
        }
        for (kind, (first, count)) in self.warnings {
            let warning = if count > 1 { format!("{first} (the first of {count} {kind})") } else { first };
            self.findings.warnings.push(warning);
        }
        self.findings
    }
}
