//! Rows of the indexer's scores, and the selections among them.

use std::ops::Range;

use dsconform_judge::ObservedSelection;
use dsconform_reference::Tensor;
use dsconform_reference::math::{matrix, top_k_rows};

use super::prelude::*;

pub(super) const SCORES: Feature =
    Feature::of_values("scores", &["spread", "clustered", "last-bits", "tied", "masked", "striped"]);

pub(super) const ROW_FEATURES: [Feature; 3] = [
    Feature::one_of("lengths", &["full", "ragged", "with-empty"]),
    Feature::one_of("beyond", &["nan", "large"]),
    Feature::flag("row_starts"),
];

/// How scores are drawn.
#[derive(Clone, Copy, Debug)]
pub(super) enum Scores {
    Spread,
    /// Every score lies in `[1, 1.245)`, which is one bin of a radix selection.
    Clustered,
    /// Negative, and a few dozen steps of the type apart, so that the last bits decide.
    LastBits,
    /// A few whole numbers.
    Tied,
    /// Two thirds are `-∞`.
    Masked,
    /// The first 16 of every 256 are far above the others, which misleads a threshold estimated by sampling.
    Striped,
}

#[derive(Clone, Debug)]
pub(super) struct Rows {
    pub lengths: Vec<usize>,
    /// The column of each row's first key, if the call has `row_starts`.
    pub starts: Option<Vec<usize>>,
    pub top_k: usize,
    pub scores: Scores,
    /// The value that fills a row before its start and past its length.
    pub beyond: f64,
}

pub(super) fn rows(lengths: &[usize], top_k: usize, scores: Scores) -> Rows {
    Rows { lengths: lengths.to_vec(), starts: None, top_k, scores, beyond: f64::NAN }
}

/// A prefill batch whose sequences have so many `keys`, side by side. Each has a row for its last two tokens.
pub(super) fn prefill(keys: &[usize], top_k: usize, scores: Scores) -> Rows {
    let lengths = Vec::from_iter(keys.iter().flat_map(|&own| [own - 1, own]));
    let starts = (0..lengths.len()).map(|row| keys[..row / 2].iter().sum()).collect();
    Rows { starts: Some(starts), beyond: 100.0, ..rows(&lengths, top_k, scores) }
}

impl Rows {
    /// The rows at `point`, some of which have just `enough` scores. The last row ends at the last column.
    pub fn at(point: &Point, enough: usize) -> Option<Self> {
        use Scores::{Clustered, LastBits, Masked, Spread, Striped, Tied};
        let [count, width, top_k] = ["rows", "width", "top_k"].map(|name| point.size(name));
        let kind = point.text("lengths");
        let length = |row: usize| match row % 3 {
            _ if row + 1 == count || kind == "full" => width,
            0 if kind == "with-empty" => 0,
            turn => [enough + 1, 5 * width / 7, enough][turn].clamp(1, width),
        };
        let kinds = [Spread, Clustered, LastBits, Tied, Masked, Striped];
        let scores = kinds[SCORES.values.iter().position(|&own| own == point.text("scores"))?];
        let shape = rows(&Vec::from_iter((0..count).map(length)), top_k, scores);
        let shape = if point.has("row_starts") { shape.shifted(width) } else { shape };
        (count > 1 || kind == "full")
            .then(|| Self { beyond: point.pick("beyond", &[f64::NAN, 100.0]), ..shape })
    }

    /// The columns of `row` that hold its scores.
    fn columns(&self, row: usize) -> Range<usize> {
        let start = self.starts.as_ref().map_or(0, |starts| starts[row]);
        start..start + self.lengths[row]
    }

    /// Moves each row to a start within `width`. A row that is full gives up its first keys.
    fn shifted(mut self, width: usize) -> Self {
        let start = |(row, length): (usize, &mut usize)| {
            let room = if *length == width { width / 2 } else { width - *length };
            // Successive rows start at each element of a vector load in turn.
            let start = room.saturating_sub(row % 8);
            *length = (*length).min(width - start);
            start
        };
        self.starts = Some(self.lengths.iter_mut().enumerate().map(start).collect());
        self
    }
}

impl Shape for Rows {
    fn build(&self, call: &mut CallBuilder) {
        let rows = self.lengths.len();
        let width = (0..rows).map(|row| self.columns(row).end).max().unwrap_or(0);
        let step = call.dtype.float_format().map_or(0.0, |format| format.epsilon());
        // Rows start on a 16-byte boundary, and a ragged width gets extra padding.
        let row_gap = if width.is_multiple_of(8) { 0 } else { width.next_multiple_of(8) + 16 - width };
        call.draw("scores", call.dtype, &[rows, width], row_gap, |index, z| match self.scores {
            _ if !self.columns(index / width).contains(&(index % width)) => self.beyond,
            Scores::Spread => 4.0 * z,
            Scores::Clustered => 1.12 + 0.03 * z,
            Scores::LastBits => -1.5 + 30.0 * step * z,
            Scores::Tied => z.round(),
            Scores::Masked if z < 0.45 => f64::NEG_INFINITY,
            Scores::Masked => z - 1.0,
            Scores::Striped => z + if index % width % 256 < 16 { 20.0 } else { 0.0 },
        });
        call.counts("lengths", &[rows], &self.lengths);
        if let Some(starts) = &self.starts {
            call.counts("row_starts", &[rows], starts);
        }
        call.output("ids", DType::I32, &[rows, self.top_k], 0);
    }
}

/// Each row's scores from its start on, with `-∞` past its length.
pub(super) fn ranking(call: &Call) -> Result<Tensor> {
    let [rows, width] = call.inputs.dims("scores")?;
    let scores = call.inputs.require("scores")?.to_f64();
    let lengths = counts(call, "lengths")?;
    let has_starts = call.inputs.contains_key("row_starts");
    let starts = if has_starts { counts(call, "row_starts")? } else { vec![0; rows] };
    let fits = |row: usize| starts[row].saturating_add(lengths[row]) <= width;
    let is_valid = [starts.len(), lengths.len()] == [rows; 2] && (0..rows).all(fits);
    anyhow::ensure!(is_valid, "each row needs a start and a length that lie within `scores`");
    Ok(matrix(rows, width, |row, key| {
        if key < lengths[row] { scores[row * width + starts[row] + key] } else { f64::NEG_INFINITY }
    })?)
}

/// The computation that selects as many of each row of `ranking` as `ids` holds.
pub(super) fn selection(call: &Call, ranking: Tensor) -> Result<Computation<'static>> {
    let chosen = top_k_rows(&ranking, call.outputs.require("ids")?.row_len())?;
    Ok(Box::new(move |probe| probe.choose("ids", &ranking, None, chosen.clone()).map(drop)))
}

pub(super) fn selected(call: &Call) -> Result<Evidence> {
    Ok(Evidence {
        values: Vec::new(),
        choices: vec![ObservedSelection::new("ids", call.outputs.require("ids")?)],
    })
}
