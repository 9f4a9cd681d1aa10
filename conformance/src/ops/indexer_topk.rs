//! `indexer/topk`: selects the top-k keys in each row of scores.

use std::ops::Range;

use dsconform_judge::ObservedSelection;
use dsconform_reference::blocks::indexer::Indexer;
use dsconform_reference::math::{matrix, top_k_rows};

use super::prelude::*;

pub(super) struct TopK;

/// How scores are drawn.
#[derive(Clone, Copy, Debug)]
enum Scores {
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
struct Rows {
    lengths: Vec<usize>,
    /// The column of each row's first key, if the call has `row_starts`.
    starts: Option<Vec<usize>>,
    top_k: usize,
    scores: Scores,
    /// The value that fills a row before its start and past its length.
    beyond: f64,
}

fn rows(lengths: &[usize], top_k: usize, scores: Scores) -> Rows {
    Rows { lengths: lengths.to_vec(), starts: None, top_k, scores, beyond: f64::NAN }
}

/// A prefill batch whose sequences have so many `keys`, side by side. Each has a row for its last two tokens.
fn prefill(keys: &[usize], top_k: usize, scores: Scores) -> Rows {
    let lengths = Vec::from_iter(keys.iter().flat_map(|&own| [own - 1, own]));
    let starts = (0..lengths.len()).map(|row| keys[..row / 2].iter().sum()).collect();
    Rows { starts: Some(starts), beyond: 100.0, ..rows(&lengths, top_k, scores) }
}

impl Rows {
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

impl Op for TopK {
    fn name(&self) -> &'static str {
        "indexer/topk"
    }

    fn domain(&self) -> Domain {
        let tensors = vec![
            strided("scores", "rows width"),
            dense("lengths", "rows"),
            dense("row_starts", "rows"),
            dense("ids", "rows top_k"),
        ];
        let axes = vec![
            Axis::count("rows", &[1, 4], LONGEST_CONTEXT),
            Axis::count("width", &[77, 1024, 5001], LONGEST_CONTEXT / 4).needing("top_k=2048"),
            Axis::width("top_k", 1, [&[5, 47, 512], &[2048, 512, 1024]], 8192).needing("width=20000"),
        ];
        let features = vec![
            Feature::of_values("scores", &["spread", "clustered", "last-bits", "tied", "masked", "striped"]),
            Feature::one_of("lengths", &["full", "ragged", "with-empty"]),
            Feature::one_of("beyond", &["nan", "large"]),
            Feature::flag("row_starts"),
        ];
        Domain {
            far: vec![Far::rows(&["rows"], "rows=1")],
            independent: &["rows"],
            main_outputs: &["ids"],
            rounded: &[],
            published_cases: &["v3.2"],
            ..Domain::new(tensors, axes, features)
        }
    }

    /// The last row ends at the last column.
    fn case_at(&self, at: &Point) -> Option<Case> {
        use Scores::{Clustered, LastBits, Masked, Spread, Striped, Tied};
        let [count, width, top_k] = ["rows", "width", "top_k"].map(|name| at.size(name));
        let kind = at.text("lengths");
        let length = |row: usize| match row % 3 {
            _ if row + 1 == count || kind == "full" => width,
            0 if kind == "with-empty" => 0,
            turn => [top_k + 1, 5 * width / 7, top_k][turn].clamp(1, width),
        };
        let scores = at.pick("scores", &[Spread, Clustered, LastBits, Tied, Masked, Striped]);
        let shape = rows(&Vec::from_iter((0..count).map(length)), top_k, scores);
        let shape = if at.text("row_starts") == "yes" { shape.shifted(width) } else { shape };
        (count > 1 || kind == "full")
            .then(|| Case::at(at, Rows { beyond: at.pick("beyond", &[f64::NAN, 100.0]), ..shape }))?
    }

    fn cases(&self) -> Vec<Case> {
        let shapes = [
            ("clustered", rows(&[6000], 512, Scores::Clustered)),
            ("ragged-strided", rows(&[1001, 3, 700], 512, Scores::Spread)),
            ("v3.2", rows(&[4096, 4096], 2048, Scores::Spread)),
            (
                "last-bits",
                Rows {
                    beyond: 100.0,
                    ..rows(&[901, 0, 102, 259, 516, 103, 104, 105], 101, Scores::LastBits)
                },
            ),
            // Rows end at each element of a vector load in turn. The scores are negative, so padding of 0 would win.
            ("every-tail", rows(&Vec::from_iter(40..56), 47, Scores::LastBits)),
            ("prefill", prefill(&[701, 90, 1302], 512, Scores::Spread)),
            // Sequences start at each element of a vector load in turn.
            ("every-start", prefill(&[57; 9], 47, Scores::LastBits)),
            ("ties", rows(&[9000, 700], 1100, Scores::Tied)),
            ("masked", rows(&[2001, 500], 300, Scores::Masked)),
            ("top-1", rows(&[77, 1], 1, Scores::Spread)),
            // The row is larger than a block's shared memory.
            ("long-striped", rows(&[70_003], 8192, Scores::Striped)),
        ];
        Case::table(self.name(), &DTYPES, &shapes)
    }

    fn model_cases(&self, model: &ModelSettings) -> Vec<Case> {
        let shapes = model_parts::indexers(model).flat_map(|(&Indexer { top_k, .. }, _)| {
            let lengths = [top_k / 2, top_k, top_k + 1, 3 * top_k + 5];
            [
                ("spread", rows(&lengths, top_k, Scores::Spread)),
                ("clustered", rows(&lengths, top_k, Scores::Clustered)),
                ("prefill", prefill(&[top_k + 3, 2 * top_k + 1], top_k, Scores::Spread)),
            ]
        });
        Case::of_model(self.name(), &[DType::F32], shapes)
    }

    fn workloads(&self) -> Workloads {
        Workloads::new(self.name(), DType::F32)
            .benchmark("v3.2-32-rows-context-32768", rows(&[32_768; 32], 2048, Scores::Spread))
            .benchmark("v4-pro-256-rows-8192-entries", rows(&[8192; 256], 1024, Scores::Spread))
            .gpu_benchmark("v3.2-1-row-context-131072", rows(&[131_072], 2048, Scores::Spread))
            .memory_bound("v3.2", rows(&[32_768], 2048, Scores::Spread))
            .memory_bound("clustered", rows(&[32_768], 2048, Scores::Clustered))
    }

    fn reference(&self, call: &Call, _: &'static Fault) -> Result<Computation<'static>> {
        let [rows, width] = call.inputs.dims("scores")?;
        let scores = call.inputs.require("scores")?.to_f64();
        let lengths = counts(call, "lengths")?;
        let has_starts = call.inputs.contains_key("row_starts");
        let starts = if has_starts { counts(call, "row_starts")? } else { vec![0; rows] };
        let fits = |row: usize| starts[row].saturating_add(lengths[row]) <= width;
        let is_valid = [starts.len(), lengths.len()] == [rows; 2] && (0..rows).all(fits);
        anyhow::ensure!(is_valid, "each row needs a start and a length that lie within `scores`");
        let top_k = call.outputs.require("ids")?.row_len();
        let ranking = matrix(rows, width, |row, key| {
            if key < lengths[row] { scores[row * width + starts[row] + key] } else { f64::NEG_INFINITY }
        })?;
        let chosen = top_k_rows(&ranking, top_k)?;
        Ok(Box::new(move |probe| probe.choose("ids", &ranking, None, chosen.clone()).map(drop)))
    }

    fn evidence(&self, call: &Call) -> Result<Evidence> {
        Ok(Evidence {
            values: Vec::new(),
            choices: vec![ObservedSelection::new("ids", call.outputs.require("ids")?)],
        })
    }

    /// Counts a comparison for each score.
    fn work(&self, call: &Call) -> Result<Work> {
        let [rows, width] = call.inputs.dims("scores")?;
        Ok(streaming_work(call, &[], 0, rows * width, rows))
    }
}
