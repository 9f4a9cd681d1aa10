//! `indexer/topk`: selects the top-k keys in each row of scores.

use dsconform_reference::blocks::indexer::Indexer;

use super::prelude::*;
use super::score_rows::{ROW_FEATURES, Rows, SCORES, Scores, prefill, ranking, rows, selected, selection};

pub(super) struct TopK;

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
        Domain {
            far: vec![Far::rows(&["rows"], "rows=1")],
            independent: &["rows"],
            main_outputs: &["ids"],
            rounded: &[],
            published_cases: &["v3.2"],
            ..Domain::new(tensors, axes, [&[SCORES], &ROW_FEATURES[..]].concat())
        }
    }

    fn case_at(&self, at: &Point) -> Option<Case> {
        Case::at(at, Rows::at(at, at.size("top_k"))?)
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
        selection(call, ranking(call)?)
    }

    fn evidence(&self, call: &Call) -> Result<Evidence> {
        selected(call)
    }

    /// Counts a comparison for each score.
    fn work(&self, call: &Call) -> Result<Work> {
        let [rows, width] = call.inputs.dims("scores")?;
        Ok(streaming_work(call, &[], 0, rows * width, rows))
    }
}
