//! `indexer/topk`: selects the top-k keys in each row of scores.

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
    top_k: usize,
    scores: Scores,
    /// The value that fills a row past its length.
    beyond: f64,
}

fn rows(lengths: &[usize], top_k: usize, scores: Scores) -> Rows {
    Rows { lengths: lengths.to_vec(), top_k, scores, beyond: f64::NAN }
}

impl Shape for Rows {
    fn build(&self, call: &mut CallBuilder) {
        let rows = self.lengths.len();
        let width = self.lengths.iter().copied().max().unwrap_or(0);
        let step = call.dtype.float_format().map_or(0.0, |format| format.epsilon());
        // Rows start on a 16-byte boundary, and a ragged width gets extra padding.
        let row_gap = if width.is_multiple_of(8) { 0 } else { width.next_multiple_of(8) + 16 - width };
        call.draw("scores", call.dtype, &[rows, width], row_gap, |index, z| match self.scores {
            _ if index % width >= self.lengths[index / width] => self.beyond,
            Scores::Spread => 4.0 * z,
            Scores::Clustered => 1.12 + 0.03 * z,
            Scores::LastBits => -1.5 + 30.0 * step * z,
            Scores::Tied => z.round(),
            Scores::Masked if z < 0.45 => f64::NEG_INFINITY,
            Scores::Masked => z - 1.0,
            Scores::Striped => z + if index % width % 256 < 16 { 20.0 } else { 0.0 },
        });
        call.counts("lengths", &[rows], &self.lengths);
        call.output("ids", DType::I32, &[rows, self.top_k], 0);
    }
}

impl Op for TopK {
    fn name(&self) -> &'static str {
        "indexer/topk"
    }

    fn domain(&self) -> Domain {
        let tensors =
            vec![strided("scores", "rows width"), dense("lengths", "rows"), dense("ids", "rows top_k")];
        let axes = vec![
            Axis::count("rows", &[1, 4], LONGEST_CONTEXT),
            Axis::count("width", &[77, 1024, 5001], LONGEST_CONTEXT / 4).needing("top_k=2048"),
            Axis::width("top_k", 1, [&[5, 47, 512], &[2048, 512, 1024]], 8192).needing("width=20000"),
        ];
        let features = vec![
            Feature::of_values("scores", &["spread", "clustered", "last-bits", "tied", "masked", "striped"]),
            Feature::one_of("lengths", &["full", "ragged", "with-empty"]),
            Feature::one_of("beyond", &["nan", "large"]),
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

    /// The last row is full.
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
            ]
        });
        Case::of_model(self.name(), &[DType::F32], shapes)
    }

    fn workloads(&self) -> Workloads {
        Workloads::new(self.name(), DType::F32)
            .benchmark("v3.2-32-rows-context-32768", rows(&[32_768; 32], 2048, Scores::Spread))
            .benchmark("v4-pro-256-rows-8192-entries", rows(&[8192; 256], 1024, Scores::Spread))
            .memory_bound("v3.2", rows(&[32_768], 2048, Scores::Spread))
            .memory_bound("clustered", rows(&[32_768], 2048, Scores::Clustered))
    }

    fn reference(&self, call: &Call, _: &'static Fault) -> Result<Computation<'static>> {
        let [rows, width] = call.inputs.dims("scores")?;
        let scores = call.inputs.require("scores")?.to_f64();
        let lengths = counts(call, "lengths")?;
        let top_k = call.outputs.require("ids")?.row_len();
        let ranking = matrix(rows, width, |row, key| {
            if key < lengths[row] { scores[row * width + key] } else { f64::NEG_INFINITY }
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
