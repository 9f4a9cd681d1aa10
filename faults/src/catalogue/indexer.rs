//! Faults in the sparse indexer of V3.2 and V4.

use dsconform_reference::blocks::mla::{LatentAttention, Sparsity};
use dsconform_reference::blocks::rope::Rotary;
use dsconform_reference::math::top_k;
use dsconform_reference::{Attention, Probe};

use super::edits::*;
use super::rope::{other_layout, unrotated};

const SCORES: &str = "indexer/scores";
const TOPK: &str = "indexer/topk";
/// How many scores a radix select has room for in one bin.
const BIN_CAPACITY: usize = 2048;

pub(super) const FAULTS: &[Fault] = &[
    fault(
        "indexer-layout-swapped",
        MODEL,
        "The indexer applies RoPE in the wrong layout, so it selects the wrong keys of a long context.",
        "V3.2's indexer uses the half-split (NeoX) layout; GLM-5's and V4's use the interleaved (GPT-J) one.",
    )
    .from(&[
        "vllm-project/vllm/pull/28968",
        "sgl-project/sglang/pull/13495",
        "xLLM-AI/xllm/pull/853",
        "ml-explore/mlx-lm/pull/1431",
    ])
    .by(&[Edit::Model(|model| {
        let indexers = model.all_layers_mut().filter_map(|layer| layer.attention.indexer_mut());
        indexers.for_each(|indexer| indexer.layout = other_layout(indexer.layout));
    })]),
    fault(
        "indexer-key-layout-swapped",
        MODEL,
        "The indexer applies RoPE to its keys and to its queries in different layouts.",
        "Use one layout for both.",
    )
    .by(&[Edit::Value("indexer.k_rope", |site, rotated| {
        let Attention::Latent(LatentAttention { sparsity: Sparsity::Indexed(indexer), .. }) = &site.layer()?.attention
        else {
            return Ok(rotated);
        };
        let rotary = Rotary { layout: indexer.layout, ..site.layer()?.attention.rotary().clone() };
        let probe = Probe::default();
        let (positions, plain) = unrotated(site, &rotary, &rotated)?;
        Ok(rotary.at(&probe, &positions)?.with_layout(other_layout(indexer.layout)).apply(&probe, "", &plain)?)
    })]),
    fault(
        "indexer-relu-dropped",
        SCORES,
        "The indexer sums its heads' dot products without the ReLU.",
        "Apply ReLU to each head's dot product before weighting it.",
    )
    .from(&["huggingface/transformers/pull/44364"])
    .by(&[Edit::Value("indexer.rectified", |site, rectified| Ok(site.latest("indexer.dots")?.reshape(rectified.shape())?))]),
    fault(
        "indexer-cache-read-as-records",
        SCORES,
        "The indexer's K cache is read as if each key were followed by its scale, but a page holds all keys and then all scales.",
        "Read the scales from after the page's last key.",
    )
    .from(&["1CatAI/1Cat-vLLM/pull/250"])
    .by(&[Edit::Inputs(|call| {
        let width = call.inputs.require("q")?.row_len();
        let [cache] = call.inputs.require_mut(["cache"])?;
        let bytes = cache.to_f64();
        let page = cache.row_len();
        let record = width + 4;
        let values = page / record * width;
        cache.rewrite(|at, _| {
            let read = match (at % page).checked_sub(values) {
                None => at % page / width * record + at % page % width,
                Some(scale) => scale / 4 * record + width + scale % 4,
            };
            bytes[at / page * page + read]
        });
        Ok(())
    })]),
    fault(
        "topk-bin-overflows",
        TOPK,
        "A radix top-k keeps only the first 2,048 scores in the threshold bin.",
        "Refine the bin again when it overflows.",
    )
    .from(&["sgl-project/sglang/pull/37591", "vllm-project/vllm/issues/51782", "flashinfer-ai/flashinfer/pull/2605"])
    .by(&[Edit::Choice("indexer.ids", |_, ranking, chosen| {
        let bin = |score: f64| FloatFormat::F16.encode(score) >> 8;
        let choose = |(mut row, own): (Vec<f64>, Vec<usize>)| {
            let threshold = own.last().map(|&last| bin(row[last]));
            let candidates = row.iter_mut().filter(|score| Some(bin(**score)) == threshold);
            candidates.skip(BIN_CAPACITY).for_each(|score| *score = f64::NEG_INFINITY);
            top_k(&row, own.len())
        };
        Ok(ranking.to_vec2::<f64>()?.into_iter().zip(chosen).map(choose).collect())
    })]),
    fault(
        "topk-ignores-row-stride",
        TOPK,
        "The top-k kernel advances from row to row by the row's width rather than by its stride.",
        "Pass the scores' stride.",
    )
    .from(&["vllm-project/vllm/pull/42169"])
    .by(&[Edit::Inputs(|call| ignore_stride(call, "scores"))]),
    fault(
        "topk-ignores-row-start",
        TOPK,
        "In a prefill batch the top-k kernel reads each row from column 0, where another sequence's keys are.",
        "Start each row at its sequence's first key.",
    )
    .from(&["sgl-project/sglang/pull/12582"])
    .by(&[Edit::Inputs(|call| {
        if let Some(starts) = call.inputs.get_mut("row_starts") {
            *starts = dsconform_tensor::Tensor::zeros(starts.dtype(), starts.shape());
        }
        Ok(())
    })]),
];
