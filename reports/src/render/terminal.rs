//! Prints a section in the terminal: its tables, its failures, its notes, and the verdict on the last line.

use std::fmt::{self, Display, Formatter};

use itertools::Itertools;

use crate::section::Section;
use crate::text::{one_line, printable};

/// Failures beyond this many get one line each, unless they were diagnosed or saved.
const FAILURES_IN_FULL: usize = 5;
/// Those beyond this many are only counted.
const FAILURES_NAMED: usize = 25;

/// Indents every line but the first, so that text from a file cannot pose as a verdict.
fn paragraph(f: &mut Formatter<'_>, text: &str) -> fmt::Result {
    writeln!(f, "{}", printable(text).lines().format("\n    "))
}

impl Display for Section {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if !self.preface.is_empty() {
            writeln!(f, "{}\n", self.preface.iter().map(|line| one_line(line)).format("\n"))?;
        }
        for (caption, table) in self.tables.iter().filter(|(_, table)| !table.rows.is_empty()) {
            writeln!(f, "{}:\n{table}", one_line(caption))?;
        }
        let failures = self.failures();
        let mut unnamed = 0;
        for (index, (verdict, test)) in failures.iter().enumerate() {
            let heading = format!("{verdict} {} on {}", test.name, test.group);
            match index {
                _ if index < FAILURES_IN_FULL || test.is_studied => {
                    paragraph(f, &format!("{heading}\n{}", test.detail))?
                }
                ..FAILURES_NAMED => writeln!(f, "{heading}")?,
                _ => unnamed += 1,
            }
        }
        if unnamed > 0 {
            writeln!(f, "and {unnamed} more, which --json lists")?;
        }
        if !failures.is_empty() {
            writeln!(f)?;
        }
        self.notes.iter().try_for_each(|note| paragraph(f, note))?;
        self.verdict.iter().try_for_each(|verdict| write!(f, "{verdict}: "))?;
        write!(f, "{}", one_line(&self.summary))
    }
}
