//! Renders sections for the terminal and as the files of a report. Each format escapes users' text in its own way.

mod html;
mod junit;
mod markdown;
mod sheets;
mod terminal;

use std::collections::HashMap;

pub(crate) use html::html;
pub(crate) use junit::junit;
pub(crate) use markdown::markdown;
pub use sheets::bench_csv;
pub(crate) use sheets::sheets;

use crate::section::Section;

/// The charts that are of use by themselves. A second one of a kind gets a number.
pub(crate) fn chart_files(sections: &[Section]) -> Vec<(String, Vec<u8>)> {
    let mut counts = HashMap::new();
    let charts = sections.iter().flat_map(|section| &section.charts).filter_map(|chart| {
        let stem = chart.file_stem?;
        let name = match *counts.entry(stem).and_modify(|count| *count += 1).or_insert(1) {
            1 => format!("{stem}.svg"),
            number => format!("{stem}-{number}.svg"),
        };
        Some((name, chart.svg.clone().into_bytes()))
    });
    charts.collect()
}
