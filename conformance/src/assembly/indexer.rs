//! The indexers of V3.2 and V4.

use anyhow::Result;
use dsconform_reference::blocks::indexer::Indexer;
use dsconform_reference::blocks::rope::Rotary;
use dsconform_tensor::{DType, Tensor};

use super::batch::{Batch, Paging};
use super::engine::Engine;
use super::views::{integers, reshaped};
use crate::ops::slices::take;

const PAGING: Paging = Paging(64);
/// `ε` of the V3.2 key's LayerNorm.
const KEY_NORM_EPSILON: f64 = 1e-6;

/// Dequantises the e4m3 `codes`, which have one scale for each row.
fn dequantized(codes: &Tensor, scales: &Tensor) -> Vec<f64> {
    let scales = scales.to_f64();
    codes.to_f64().into_iter().enumerate().map(|(at, code)| code * scales[at / codes.row_len()]).collect()
}

impl Engine<'_> {
    /// V3.2: selects each token's top-k among the tokens up to itself. `inputs` are the layer's input and `c^Q`.
    pub(super) fn select_tokens(
        &mut self,
        indexer: &Indexer,
        rotary: &Rotary,
        inputs: [&Tensor; 2],
        batch: &Batch,
    ) -> Result<Tensor> {
        let tokens = batch.ids.len();
        let rotary = &Rotary { layout: indexer.layout, ..rotary.clone() };
        let k = reshaped(&self.linear("indexer.wk", inputs[0])?, &[tokens, 1, indexer.width]);
        let weight = self.weight("indexer.k_norm")?;
        let bias = self.weight("indexer.k_norm.bias")?;
        let rope = self
            .rope_heads(&k, rotary, batch)
            .set("norm", "layer")
            .set("epsilon", KEY_NORM_EPSILON)
            .set("rotated", "first");
        let k = rope.input("weight", &weight).input("bias", &bias).run_for("out")?;
        let q = self.index_queries(indexer, inputs[1])?;
        let q = self.rope_heads(&q, rotary, batch).set("rotated", "first").run_for("out")?;
        self.select(indexer, 1, [&q, &k], inputs[0], batch)
    }

    /// V4: selects each token's top-k among the compressed KV entries that are complete at its position.
    pub(super) fn select_entries(
        &mut self,
        indexer: &Indexer,
        rotary: &Rotary,
        ratio: usize,
        inputs: [&Tensor; 2],
        batch: &Batch,
    ) -> Result<Tensor> {
        let k = self.compress("indexer.compressor", rotary, inputs[0], batch)?;
        let q = self.index_queries(indexer, inputs[1])?;
        let q = self.rope_heads(&q, rotary, batch).run_for("out")?;
        self.select(indexer, ratio, [&q, &k], inputs[0], batch)
    }

    fn index_queries(&mut self, indexer: &Indexer, q_latent: &Tensor) -> Result<Tensor> {
        let q = self.linear("indexer.wq_b", q_latent)?;
        Ok(reshaped(&q, &[q_latent.shape()[0], indexer.heads, indexer.width]))
    }

    /// Applies the Hadamard transform to each row. V4 rounds the result to FP4, which e4m3 then holds exactly.
    fn encode(&mut self, x: &Tensor, is_fp4: bool) -> Result<Tensor> {
        let shape = [x.element_count() / x.row_len(), x.row_len()];
        let step = self.step("indexer/hadamard").input("x", &reshaped(x, &shape)).output("out", &shape);
        if is_fp4 { step.output("rounded", &shape).run_for("rounded") } else { step.run_for("out") }
    }

    /// Caches the keys, scores them and takes the top-k. `k` has a key at each token that completes a block of `ratio`.
    fn select(
        &mut self,
        indexer: &Indexer,
        ratio: usize,
        [q, k]: [&Tensor; 2],
        x: &Tensor,
        batch: &Batch,
    ) -> Result<Tensor> {
        let tokens = batch.ids.len();
        let width = indexer.width;
        let is_fp4 = ratio > 1;
        let closing =
            batch.tokens().enumerate().filter(|(_, (_, position))| (position + 1).is_multiple_of(ratio));
        let (rows, slots): (Vec<_>, Vec<_>) =
            closing.map(|(token, (sequence, at))| (token, PAGING.slot(sequence, at / ratio))).unzip();
        let k = self.encode(&take(k, 0, &rows), is_fp4)?;
        let cache = self.write_fp8("indexer.cache", "indexer", PAGING, PAGING.0 * (width + 4), &k, &slots)?;
        for &slot in &slots {
            let page = take(&cache, 0, &[slot as usize / PAGING.0]).to_bytes();
            let slot = slot as usize % PAGING.0;
            let codes = Tensor::from_bytes(DType::F8E4M3, &[width], &page[slot * width..][..width])?;
            let scale = Tensor::from_bytes(DType::F32, &[1], &page[PAGING.0 * width + 4 * slot..][..4])?;
            self.record("indexer.k", dequantized(&codes, &scale));
        }
        let q = self.encode(q, is_fp4)?;
        let [q, q_scales] = self.quantize(&q)?;
        let values = dequantized(&q, &q_scales);
        let by_token = values.chunks(indexer.heads * width).zip(batch.tokens());
        let used = by_token.filter(|(_, (sequence, _))| batch.runs[*sequence].end >= ratio);
        self.record("indexer.q", used.flat_map(|(own, _)| own.to_vec()));

        // Each token is passed as a sequence of its own, because the real sequences have different query counts.
        let heads = [tokens, 1, indexer.heads];
        let weights = self.linear("indexer.weights_proj", x)?;
        let lengths =
            integers(DType::I32, batch.tokens().map(|(_, position)| ((position + 1) / ratio) as i64));
        let score = self
            .step("indexer/scores")
            .input("q", &reshaped(&q, &[tokens, 1, indexer.heads, width]))
            .input("cache", &cache);
        let score = score
            .input("q_scales", &reshaped(&q_scales, &heads))
            .input("weights", &reshaped(&weights, &heads));
        let score = score.input("page_table", &PAGING.table(batch.tokens().map(|(sequence, _)| sequence)));
        let score = score
            .input("lengths", &reshaped(&lengths, &heads[..2]))
            .set("scale", ((indexer.heads * width) as f64).sqrt().recip());
        let scores = reshaped(
            &score.fp32_output("scores", &[tokens, 1, PAGING.0]).run_for("scores")?,
            &[tokens, PAGING.0],
        );
        let select = self.step("indexer/topk").input("scores", &scores).input("lengths", &lengths);
        let ids = select.typed_output("ids", DType::I32, &[tokens, indexer.top_k]).run_for("ids")?;
        self.record("indexer.ids", ids.to_f64());
        Ok(ids)
    }
}
