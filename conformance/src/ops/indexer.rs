//! `indexer/scores` and `indexer/topk`: the two kernels of the sparse indexer.

use anyhow::Result;
use dsconform_reference::blocks::indexer::index_scores;
use dsconform_reference::math::{matrix, top_k_rows};
use dsconform_tensor::{Call, DType, Tensor};

use super::case::{CallBuilder, DTYPES, Shape, exact_input, observed};
use super::{Case, Op};
use crate::Fault;
use crate::judge::{Accumulator, Computation, Evidence, ObservedChoice, Precision};

const WIDTH: usize = 128;
const PAGE_SIZE: usize = 64;
/// A key's e4m3 codes and its float32 scale.
const KEY_BYTES: usize = WIDTH + 4;

pub(super) struct Scores;

#[derive(Clone, Debug)]
struct Keys {
    heads: usize,
    pages: usize,
}

impl Shape for Keys {
    fn build(&self, call: &mut CallBuilder) {
        let (tokens, mut bytes) = (3, Vec::new());
        for _ in 0..self.pages {
            bytes.extend(call.random.tensor(DType::F8E4M3, &[PAGE_SIZE, WIDTH], 0.0, 100.0).to_bytes());
            bytes.extend(call.random.tensor(DType::F32, &[PAGE_SIZE], 0.01, 0.002).to_bytes());
        }
        let cache = Tensor::from_fn(DType::U8, &[self.pages, PAGE_SIZE * KEY_BYTES], |at| bytes[at].into());
        call.input("cache", &cache, 0);
        call.draw("q", DType::F8E4M3, &[tokens, self.heads, WIDTH], 0, |_, z| 100.0 * z);
        call.draw("weights", call.dtype, &[tokens, self.heads], 0, |_, z| 1e-3 * z);
        call.output("scores", DType::F32, &[tokens, self.pages * PAGE_SIZE], 0);
    }
}

impl Op for Scores {
    fn name(&self) -> &'static str {
        "indexer/scores"
    }

    fn cases(&self) -> Vec<Case> {
        let shapes = [("v3.2", Keys { heads: 64, pages: 2 }), ("glm-5", Keys { heads: 32, pages: 3 })];
        Case::table(self.name(), &DTYPES, &shapes)
    }

    fn published(&self) -> &'static [&'static str] {
        &["v3.2"]
    }

    fn reference(&self, call: &Call, _: &'static Fault) -> Result<Computation<'static>> {
        let (bytes, [pages, page_bytes]) =
            (call.inputs.require("cache")?.to_bytes(), call.inputs.dims("cache")?);
        // A page holds the codes of all its keys, and then their scales.
        let keys = matrix(pages * PAGE_SIZE, WIDTH, |key, channel| {
            let (page, slot) = (&bytes[key / PAGE_SIZE * page_bytes..], key % PAGE_SIZE);
            DType::F8E4M3.decode(&page[slot * WIDTH + channel..][..1])
                * DType::F32.decode(&page[PAGE_SIZE * WIDTH + 4 * slot..][..4])
        })?;
        let (q, gamma) = (exact_input(call, "q")?, exact_input(call, "weights")?);
        Ok(Box::new(move |probe| index_scores(probe, &q, gamma.clone(), &keys).map(drop)))
    }

    fn precision(&self, call: &Call) -> Result<Precision> {
        let fused = Precision::fused(call.inputs.require("weights")?.dtype(), &[]);
        Ok(Precision { accumulator: Accumulator::TensorCore, ..fused })
    }

    fn evidence(&self, call: &Call) -> Result<Evidence> {
        Ok([observed(call, "scores")?].into())
    }
}

pub(super) struct TopK;

#[derive(Clone, Debug)]
struct Rows {
    lengths: &'static [i64],
    top_k: usize,
    /// Every score lies in `[1, 1.245)`, which is one bin of a radix selection.
    clustered: bool,
    row_gap: usize,
}

impl Shape for Rows {
    fn build(&self, call: &mut CallBuilder) {
        let (rows, width) = (self.lengths.len(), self.lengths.iter().copied().max().unwrap_or(0) as usize);
        call.draw("scores", call.dtype, &[rows, width], self.row_gap, |index, z| match self.clustered {
            _ if index % width >= self.lengths[index / width] as usize => f64::NAN,
            true => 1.12 + 0.03 * z,
            false => 4.0 * z,
        });
        call.integers("lengths", DType::I32, &[rows], self.lengths);
        call.output("ids", DType::I32, &[rows, self.top_k], 0);
    }
}

impl Op for TopK {
    fn name(&self) -> &'static str {
        "indexer/topk"
    }

    fn cases(&self) -> Vec<Case> {
        let plain = Rows { lengths: &[4096, 4096], top_k: 2048, clustered: false, row_gap: 0 };
        let shapes = [
            ("clustered", Rows { lengths: &[6000], top_k: 512, clustered: true, ..plain }),
            ("ragged-strided", Rows { lengths: &[1001, 3, 700], top_k: 512, row_gap: 23, ..plain }),
            ("v3.2", plain),
        ];
        Case::table(self.name(), &DTYPES, &shapes)
    }

    fn published(&self) -> &'static [&'static str] {
        &["v3.2"]
    }

    fn reference(&self, call: &Call, _: &'static Fault) -> Result<Computation<'static>> {
        let ([rows, width], scores) = (call.inputs.dims("scores")?, call.inputs.require("scores")?.to_f64());
        let (lengths, top_k) =
            (call.inputs.require("lengths")?.to_i64(), call.outputs.require("ids")?.row_len());
        let ranking = matrix(rows, width, |row, key| {
            if key < lengths[row] as usize { scores[row * width + key] } else { f64::NEG_INFINITY }
        })?;
        Ok(Box::new(move |probe| probe.choose("ids", &ranking, None, top_k_rows(&ranking, top_k)?).map(drop)))
    }

    fn precision(&self, call: &Call) -> Result<Precision> {
        Ok(Precision::fused(call.inputs.require("scores")?.dtype(), &[]))
    }

    fn evidence(&self, call: &Call) -> Result<Evidence> {
        Ok(Evidence {
            values: Vec::new(),
            choices: vec![ObservedChoice::new("ids", call.outputs.require("ids")?)],
        })
    }
}
