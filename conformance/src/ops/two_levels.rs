//! `v41/blocks` and `v41/topk`: V4.1 selects blocks of keys in one layer, and keys within those in later ones.

use dsconform_reference::blocks::candidates::Candidates;
use dsconform_reference::math::top_k_rows;

use super::prelude::*;
use super::score_rows::{ROW_FEATURES, Rows, SCORES, Scores, prefill, ranking, rows, selected, selection};

/// The two operations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Level {
    Blocks,
    Within,
}

#[derive(Clone, Debug)]
struct Blocks {
    rows: Rows,
    block_size: usize,
    /// The length of each row's list of blocks, in `v41/topk`.
    listed: Option<usize>,
}

impl Shape for Blocks {
    fn build(&self, call: &mut CallBuilder) {
        self.rows.build(call);
        call.set("block_size", self.block_size);
        let Some(listed) = self.listed else { return };
        // A list has the newest block and others, in any order, with its -1 anywhere.
        let mut lists = Vec::new();
        for length in &self.rows.lengths {
            let blocks = length.div_ceil(self.block_size);
            let mut kept = call.distinct(listed.min(blocks).saturating_sub(1), blocks.saturating_sub(1));
            kept.extend(blocks.checked_sub(1));
            let places = call.distinct(listed, listed);
            lists.extend(places.into_iter().map(|place| kept.get(place).map_or(-1, |&block| block as i64)));
        }
        call.integers("blocks", DType::I32, &[self.rows.lengths.len(), listed], &lists);
    }
}

impl Level {
    /// A selection of `kept` blocks, or of the top-k of `rows` within so many.
    fn blocks(self, rows: Rows, block_size: usize, kept: usize) -> Blocks {
        match self {
            Self::Blocks => Blocks { rows: Rows { top_k: kept, ..rows }, block_size, listed: None },
            Self::Within => Blocks { rows, block_size, listed: Some(kept) },
        }
    }
}

impl Op for Level {
    fn name(&self) -> &'static str {
        if *self == Self::Blocks { "v41/blocks" } else { "v41/topk" }
    }

    fn domain(&self) -> Domain {
        let mut tensors = vec![
            strided("scores", "rows width"),
            dense("lengths", "rows"),
            dense("row_starts", "rows"),
            dense("ids", "rows top_k"),
        ];
        let kept = |name| Axis::width(name, 1, [&[5, 47], &[2048]], 8192).needing("width=20000");
        let mut axes = vec![
            Axis::count("rows", &[1, 4], LONGEST_CONTEXT),
            Axis::count("width", &[77, 1024, 5001], LONGEST_CONTEXT),
            Axis::width("block_size", 1, [&[8, 3, 32], &[8]], 128).needing("width=5001"),
        ];
        let mut scores = SCORES;
        if *self == Self::Blocks {
            axes.push(kept("top_k"));
            // The newest block is the last that has a key, so no score within a row's length is masked.
            scores.values = &["spread", "clustered", "last-bits", "tied", "striped"];
        } else {
            tensors.insert(3, dense("blocks", "rows listed"));
            axes.push(kept("listed"));
            axes.push(Axis::width("top_k", 1, [&[5, 47], &[512]], 8192).needing("width=20000,listed=2048"));
        }
        Domain {
            far: vec![Far::rows(&["rows"], "rows=1")],
            independent: &["rows"],
            main_outputs: &["ids"],
            rounded: &[],
            published_cases: &["v4.1"],
            ..Domain::new(tensors, axes, [&[scores], &ROW_FEATURES[..]].concat())
        }
    }

    fn case_at(&self, at: &Point) -> Option<Case> {
        let block_size = at.size("block_size");
        let kept = at.size(if *self == Self::Blocks { "top_k" } else { "listed" });
        Case::at(at, self.blocks(Rows::at(at, kept * block_size)?, block_size, kept))
    }

    fn cases(&self) -> Vec<Case> {
        let with_large_beyond = |rows| Rows { beyond: 100.0, ..rows };
        // Rows end at each key of a block in turn. The scores are negative, so padding of 0 would win.
        let every_tail = rows(&Vec::from_iter(104..121), 19, Scores::LastBits);
        let shapes = [
            ("v4.1", self.blocks(rows(&[20_003, 16_385, 900], 512, Scores::Spread), 8, 2048)),
            (
                "ragged",
                self.blocks(with_large_beyond(rows(&[1001, 3, 0, 700, 320], 64, Scores::Spread)), 8, 40),
            ),
            ("every-tail", self.blocks(every_tail, 8, 6)),
            ("every-start", self.blocks(prefill(&[57; 9], 11, Scores::LastBits), 8, 4)),
            ("prefill", self.blocks(prefill(&[701, 90, 1302], 100, Scores::Clustered), 8, 30)),
            ("ties", self.blocks(rows(&[9000, 700], 110, Scores::Tied), 5, 150)),
            ("newest-alone", self.blocks(rows(&[77, 1, 128], 3, Scores::Spread), 128, 1)),
            // The blocks, and the listed scores, are more than a block's shared memory holds.
            (
                "long",
                self.blocks(
                    rows(&[130_003], 700, Scores::Striped),
                    if *self == Self::Blocks { 2 } else { 8 },
                    8192,
                ),
            ),
        ];
        Case::table(self.name(), &DTYPES, &shapes)
    }

    fn model_cases(&self, model: &ModelSettings) -> Vec<Case> {
        let levels = model_parts::shared_attention(model).filter_map(|own| {
            Some((own.sharing.as_ref()?.candidates.as_ref()?, own.indexer.as_ref()?.top_k))
        });
        let shapes = levels.map(|(&Candidates { block, kept, .. }, top_k)| {
            let keys = block * kept;
            (
                "spread",
                self.blocks(
                    rows(&[keys / 2, keys, keys + 1, 2 * keys + 5], top_k, Scores::Spread),
                    block,
                    kept,
                ),
            )
        });
        Case::of_model(self.name(), &[DType::F32], shapes)
    }

    fn workloads(&self) -> Workloads {
        let decode = |lengths: &[usize]| self.blocks(rows(lengths, 512, Scores::Spread), 8, 2048);
        let timed = Workloads::new(self.name(), DType::F32)
            .gpu_benchmark("128-rows-context-131072", decode(&[131_072; 128]))
            .gpu_benchmark("1-row-context-1048576", decode(&[LONGEST_CONTEXT]));
        match self {
            Self::Blocks => timed.memory_bound("v4.1", decode(&[131_072])),
            Self::Within => timed.compute_bound("v4.1", decode(&[131_072])),
        }
    }

    fn reference(&self, call: &Call, _: &'static Fault) -> Result<Computation<'static>> {
        let top_k = call.outputs.require("ids")?.row_len();
        let candidates = Candidates { source: 0, block: call.settings.count("block_size")?, kept: top_k };
        let ranking = ranking(call)?;
        let Some(lists) = call.inputs.get("blocks") else {
            return Ok(Box::new(move |probe| {
                // The judge takes only finite scores as eligible, so the newest block gets one above all others.
                let highest = ranking.maximum(0.0)?.max_all()?.to_scalar::<f64>()?;
                let scores = candidates.block_scores(probe, &ranking)?.minimum(2.0 * highest + 1.0)?;
                probe.choose("ids", &scores, None, top_k_rows(&scores, top_k)?).map(drop)
            }));
        };
        let listed =
            |row| row_values(lists, row).filter(|&block| block >= 0.0).map(|block| block as usize).collect();
        selection(call, candidates.within(&ranking, &(0..ranking.dim(0)?).map(listed).collect())?)
    }

    fn evidence(&self, call: &Call) -> Result<Evidence> {
        selected(call)
    }

    /// Counts a comparison for each score that matters.
    fn work(&self, call: &Call) -> Result<Work> {
        let scores = call.inputs.require("scores")?;
        let block_size = call.settings.count("block_size")?;
        let listed = call.inputs.get("blocks").map_or(usize::MAX, |lists| lists.element_count() * block_size);
        let read = scores.element_count().min(listed);
        Ok(streaming_work(call, &["scores"], read * scores.dtype().size(), read, scores.shape()[0]))
    }
}
