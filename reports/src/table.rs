//! A table that every format can show. Its cells hold plain text, which each format escapes.

use std::fmt::{self, Display, Formatter};

use crate::Verdict;
use crate::text::{one_line, significant};

#[derive(Clone, Debug)]
pub(crate) enum Cell {
    /// The name of a case, a stage or the like.
    Name(String),
    Text(String),
    /// The harness formats it, so a leading sign needs no escaping in a spreadsheet.
    Number(String),
    /// Text in the colour of a verdict.
    Mark(Verdict, String),
}

impl Cell {
    pub fn name(name: &str) -> Self {
        Self::Name(name.to_owned())
    }

    pub fn text(text: impl Display) -> Self {
        Self::Text(text.to_string())
    }

    /// Empty for `None`.
    pub fn optional(text: Option<impl Display>) -> Self {
        Self::Text(text.map(|text| text.to_string()).unwrap_or_default())
    }

    pub fn count(count: impl Display) -> Self {
        Self::Number(count.to_string())
    }

    /// A number as `show` writes it, or nothing.
    pub fn shown(value: impl Into<Option<f64>>, show: impl Fn(f64) -> String) -> Self {
        Self::Number(value.into().map(show).unwrap_or_default())
    }

    /// A number for a program to read.
    pub fn exact(value: impl Into<Option<f64>>) -> Self {
        Self::shown(value, |value| match value.abs() {
            0.0 | 1e-4..1e15 => significant(value, 6),
            _ => format!("{value:.5e}"),
        })
    }

    pub fn verdict(verdict: Verdict) -> Self {
        Self::Mark(verdict, verdict.to_string().to_lowercase())
    }

    pub fn as_str(&self) -> &str {
        let (Self::Name(text) | Self::Text(text) | Self::Number(text) | Self::Mark(_, text)) = self;
        text
    }
}

/// A heading, and the cell that it makes of a record.
pub(crate) type Column<'a, T> = (&'a str, &'a dyn Fn(&T) -> Cell);

#[derive(Clone, Debug)]
pub(crate) struct Table {
    pub headings: Vec<String>,
    /// Each as long as `headings`.
    pub rows: Vec<Vec<Cell>>,
}

impl Table {
    pub fn new(
        headings: impl IntoIterator<Item = impl ToString>,
        rows: impl Iterator<Item = Vec<Cell>>,
    ) -> Self {
        Self {
            headings: headings.into_iter().map(|heading| heading.to_string()).collect(),
            rows: rows.collect(),
        }
    }

    pub fn of<'r, T: 'r>(records: impl IntoIterator<Item = &'r T>, columns: &[Column<T>]) -> Self {
        let row = |record| columns.iter().map(|(_, cell)| cell(record)).collect();
        Self::new(columns.iter().map(|(heading, _)| heading), records.into_iter().map(row))
    }

    pub fn without_empty_columns(mut self) -> Self {
        for column in (0..self.headings.len()).rev() {
            if self.rows.iter().all(|row| row[column].as_str().is_empty()) {
                self.headings.remove(column);
                self.rows.iter_mut().for_each(|row| drop(row.remove(column)));
            }
        }
        self
    }

    pub fn is_numeric(&self, column: usize) -> bool {
        self.rows.iter().all(|row| matches!(row[column], Cell::Number(_)))
    }

    /// Every row starts with `format`, the name and version of its layout.
    pub fn to_csv(&self, format: &str) -> Vec<u8> {
        const INFALLIBLE: &str = "rows of one length can be written to memory";
        let mut writer = csv::Writer::from_writer(Vec::new());
        let headings = self.headings.iter().map(String::as_str);
        writer.write_record(["format"].into_iter().chain(headings)).expect(INFALLIBLE);
        for row in &self.rows {
            writer
                .write_record([format.to_owned()].into_iter().chain(row.iter().map(inert)))
                .expect(INFALLIBLE);
        }
        writer.into_inner().expect(INFALLIBLE)
    }
}

/// A leading apostrophe keeps a spreadsheet from reading text as a formula.
fn inert(cell: &Cell) -> String {
    let text = one_line(cell.as_str());
    let is_formula = !matches!(cell, Cell::Number(_)) && text.trim_start().starts_with(['=', '+', '-', '@']);
    if is_formula { format!("'{text}") } else { text }
}

/// Prints whole lines, in aligned columns. Headings that are all empty get no line.
impl Display for Table {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        /// A longer cell pushes its own line along, and no other.
        const WIDEST: usize = 72;
        let rows = self.rows.iter().map(|row| Vec::from_iter(row.iter().map(|cell| one_line(cell.as_str()))));
        let headings = Vec::from_iter(self.headings.iter().map(|text| one_line(text)));
        let lines =
            Vec::from_iter(Some(headings).filter(|own| !own.concat().is_empty()).into_iter().chain(rows));
        let layout = Vec::from_iter((0..self.headings.len()).map(|column| {
            let widest = lines.iter().map(|line| line[column].chars().count()).max().unwrap_or(0);
            (widest.min(WIDEST), self.is_numeric(column))
        }));
        lines.iter().try_for_each(|line| {
            let cells = line.iter().zip(&layout).map(|(text, &(width, is_numeric))| match is_numeric {
                true => format!("{text:>width$}"),
                false => format!("{text:width$}"),
            });
            writeln!(f, "{}", Vec::from_iter(cells).join("  ").trim_end())
        })
    }
}
