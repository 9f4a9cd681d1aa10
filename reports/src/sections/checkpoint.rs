//! An `inspect` of one checkpoint, or a `diff` of two.

use itertools::Itertools;

use crate::section::Section;
use crate::table::{Cell, Table};
use crate::text::{counted, one_line};
use crate::{
    CheckpointDiffReport, FormatPair, InspectReport, LayerKind, ModelSummary, Remarks, Verdict, WeightSummary,
};

/// The text lists this many problems; the record has them all.
const PROBLEMS_SHOWN: usize = 30;

/// One table, and then the messages with the gravest last. `pass` says what a pass has shown.
fn section(caption: &str, table: Table, remarks: &Remarks, pass: &str) -> Section {
    let Remarks { notes, warnings, problems } = remarks;
    let shown = &problems[..problems.len().min(PROBLEMS_SHOWN)];
    let notes = [("note", &notes[..]), ("warning", warnings), ("problem", shown)].into_iter();
    let notes = notes
        .flat_map(|(label, all)| all.iter().map(move |own| format!("{label}: {}", one_line(&own.message))));
    let summary = match problems.len() {
        0 => pass.to_owned(),
        count @ ..=PROBLEMS_SHOWN => counted(count, "problem"),
        count => format!("{count} problems; --json lists those after the first {PROBLEMS_SHOWN}"),
    };
    let tables = vec![(caption.to_owned(), table)];
    Section { tables, notes: notes.collect(), ..Section::new(caption, remarks.verdict(), summary) }
}

fn model_rows(model: &ModelSummary) -> Vec<(&str, String)> {
    let ModelSummary { family, layers, hidden_size, vocab_size, streams, .. } = model;
    let streams = if *streams > 1 { format!(" in {streams} streams") } else { String::new() };
    let prediction = match model.prediction_parameters {
        0 => String::new(),
        prediction => format!(", and {} for multi-token prediction", count(prediction)),
    };
    let mut rows = vec![
        (
            "model",
            format!("{family}, {layers} layers, hidden size {hidden_size}{streams}, vocabulary {vocab_size}"),
        ),
        (
            "parameters",
            format!("{}, {} active{prediction}", count(model.parameters), count(model.active_parameters)),
        ),
    ];
    let mut previous = "";
    for LayerKind { part, description, layers: own } in &model.layer_kinds {
        let which = if own.len() == *layers { String::new() } else { format!("{}: ", layer_list(own)) };
        rows.push((if part == previous { "" } else { part }, format!("{which}{description}")));
        previous = part;
    }
    rows.push(("quantisation", model.quantization.clone().unwrap_or("none declared".to_owned())));
    rows
}

pub(super) fn inspect(report: &InspectReport) -> Section {
    let mut rows = model_rows(&report.model);
    if let Some(WeightSummary { shards, tensors, bytes, formats, .. }) = &report.weights {
        let shards = counted(*shards, "shard");
        rows.push(("files", format!("{tensors} tensors in {shards}, {}B", scaled(*bytes, "GT"))));
        let formats = formats.iter().map(|(format, own)| format!("{} in {format}", count(*own))).join(", ");
        rows.push(("formats", if formats.is_empty() { "none readable".to_owned() } else { formats }));
    }
    let table = Table::of(&rows, &[("", &|row| Cell::text(row.0)), ("", &|row| Cell::text(&row.1))]);
    let pass = match report.weights.as_ref().map(|weights| weights.scanned) {
        None => "the config resolves; no weights were read",
        Some(false) => "the config, index and headers agree; --scan reads the values too",
        Some(true) => "the config, index and headers agree, and the values show no defect",
    };
    section(&report.source, table, &report.remarks, pass)
}

pub(super) fn diff(report: &CheckpointDiffReport) -> Section {
    let error = |error| Cell::Number(if error > 0.0 { format!("{error:.2e}") } else { "0".to_owned() });
    let table = Table::of::<FormatPair>(
        &report.groups,
        &[
            ("First", &|group| Cell::text(&group.formats[0])),
            ("Second", &|group| Cell::text(&group.formats[1])),
            ("Weights", &|group| Cell::count(group.weights)),
            ("Equal", &|group| Cell::count(group.equal)),
            ("Failed", &|group| Cell::count(group.failed)),
            ("Usual error", &|group| error(group.usual_error)),
            ("Worst error", &|group| error(group.worst_error)),
            ("Worst weight", &|group| Cell::optional(group.worst_weight.as_ref())),
        ],
    );
    let pass = match report.groups.iter().all(|group| group.equal == group.weights) {
        true => "the settings and weights are equal",
        false => "the settings are equal, and rounding explains every difference of the weights",
    };
    let pass = match report.remarks.warnings.len() {
        0 => pass.to_owned(),
        _ if report.verdict == Verdict::Inconclusive => {
            format!(
                "{pass}, but calibrated scales differ; validate an engine's trace of the copy to judge those"
            )
        }
        _ => format!("{pass}, apart from what the warnings name"),
    };
    Section { verdict: Some(report.verdict), ..section("Weights by format", table, &report.remarks, &pass) }
}

/// `671.0 B`.
fn count(number: u64) -> String {
    scaled(number, "BT").trim_end().to_owned()
}

/// A number with a unit of its size. `large` are the units of 10^9 and 10^12.
fn scaled(number: u64, large: &str) -> String {
    let units = "kM".chars().chain(large.chars()).zip([1e3, 1e6, 1e9, 1e12]);
    let unit = units.filter(|&(_, size)| number as f64 >= size).last();
    unit.map_or(format!("{number} "), |(unit, size)| format!("{:.1} {unit}", number as f64 / size))
}

/// `layer 0`, `layers 3-60` or `layers 0-1, 2, 4, ..., 42`.
fn layer_list(layers: &[usize]) -> String {
    let run = |run: &[usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    let mut runs: Vec<String> = layers.chunk_by(|a, b| a + 1 == *b).map(run).collect();
    if runs.len() > 4 {
        runs.splice(2..runs.len() - 1, ["...".to_owned()]);
    }
    format!("layer{} {}", if layers.len() == 1 { "" } else { "s" }, runs.join(", "))
}
