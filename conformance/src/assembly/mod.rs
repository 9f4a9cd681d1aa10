//! A small engine: whole layers, assembled from a candidate's kernels.
//!
//! Every floating-point operation is a kernel's. The host only does what an engine's loader and scheduler do: it lays
//! out weights, slices and joins tensors, and works out pages, slots and lengths.

mod batch;
mod compressed_attention;
mod feed_forward;
mod fp8_caches;
mod indexer;
mod latent_attention;
mod step;
mod views;

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use dsconform_reference::blocks::hyper::HyperConnections;
use dsconform_reference::{Attention, ModelSettings};
use dsconform_tensor::{Call, DType, Tensor};

use crate::Candidate;
use crate::ops::slices::take;
use crate::ops::{WEIGHT_PREFIX, forward_calls, model_settings, write_rows};
use batch::Batch;
use step::Step;
use views::reshaped;

/// Computes a call of `layer/forward` with `kernels`.
pub(crate) fn forward(kernels: &mut dyn Candidate, call: &mut Call) -> Result<()> {
    let settings = model_settings(call)?.context("the call has no config")?;
    let dtype = call.settings.text("dtype")?.parse()?;
    let (caches, stages) = Default::default();
    let mut engine = Engine { kernels, call, settings: &settings, dtype, caches, stages, layer: 0 };
    let mut ids = call.inputs.require("input_ids")?.to_i64().into_iter().map(|id| id as usize);
    for positions in forward_calls() {
        engine.forward(&Batch::new(positions, &mut ids))?;
    }
    let stages = engine.stages;
    for (name, output) in call.outputs.iter_mut() {
        write_rows(output, 0.., stages.get(name).with_context(|| format!("no kernel gave `{name}`"))?);
    }
    Ok(())
}

struct Engine<'a> {
    kernels: &'a mut dyn Candidate,
    call: &'a Call,
    settings: &'a ModelSettings,
    dtype: DType,
    /// What lasts from one forward call to the next, by layer and name.
    caches: BTreeMap<String, Tensor>,
    /// The values so far of each stage.
    stages: BTreeMap<String, Vec<f64>>,
    layer: usize,
}

/// A sublayer's output, and what brings it to the scale in which the stream is stored.
struct Update {
    rows: Tensor,
    scale: f64,
}

impl Engine<'_> {
    fn step(&mut self, op: &'static str) -> Step<'_> {
        Step::new(self.kernels, op, self.dtype)
    }

    /// `leaf` within the current layer, or within the model once the layers are done.
    fn name(&self, leaf: &str) -> String {
        if self.layer < self.settings.layers.len() {
            format!("layers.{}.{leaf}", self.layer)
        } else {
            leaf.to_owned()
        }
    }

    fn weight(&self, leaf: &str) -> Result<Tensor> {
        Ok(self.call.inputs.require(&format!("{WEIGHT_PREFIX}{}", self.name(leaf)))?.clone())
    }

    fn scales(&self, leaf: &str) -> Option<Tensor> {
        self.weight(&format!("{leaf}.scales")).ok()
    }

    /// This layer's cache called `leaf`, which starts as poison.
    fn cache(&mut self, leaf: &str, dtype: DType, shape: &[usize]) -> Tensor {
        self.caches.entry(self.name(leaf)).or_insert_with(|| Tensor::poisoned(dtype, shape)).clone()
    }

    fn keep(&mut self, leaf: &str, cache: &Tensor) {
        self.caches.insert(self.name(leaf), cache.clone());
    }

    fn record(&mut self, leaf: &str, values: impl IntoIterator<Item = f64>) {
        self.stages.entry(self.name(leaf)).or_default().extend(values);
    }

    /// Records stored rows in the model's true scale, as a capture does.
    fn record_scaled(&mut self, leaf: &str, rows: &Tensor, scale: f64) {
        let factor = scale * self.settings.overflow_scaling.0;
        self.record(leaf, rows.to_f64().into_iter().map(|value| value * factor));
    }

    /// `W x` for rows `[tokens, depth]`, in `dtype`.
    fn linear_as(&mut self, leaf: &str, x: &Tensor, dtype: DType) -> Result<Tensor> {
        let weight = self.weight(leaf)?;
        let tokens = x.shape()[0];
        let rows = weight.shape()[0];
        let depth = weight.row_len();
        let Some(scales) = self.scales(leaf) else {
            let out = self.by_group(
                &reshaped(&weight, &[1, rows, depth]),
                &reshaped(x, &[tokens, 1, depth]),
                dtype,
            )?;
            return Ok(reshaped(&out, &[tokens, rows]));
        };
        let step = self
            .step("fp8/matmul")
            .input("x", &reshaped(x, &[tokens, depth]))
            .input("codes", &weight)
            .input("scales", &scales);
        step.set("block_rows", 128)
            .set("block_columns", 128)
            .typed_output("out", dtype, &[tokens, rows])
            .run_for("out")
    }

    fn linear(&mut self, leaf: &str, x: &Tensor) -> Result<Tensor> {
        self.linear_as(leaf, x, self.dtype)
    }

    /// Each group's own matrix of `[groups, rows, depth]`, applied to `[tokens, groups, depth]`.
    fn by_group(&mut self, weights: &Tensor, x: &Tensor, dtype: DType) -> Result<Tensor> {
        let shape = [x.shape()[0], weights.shape()[0], weights.shape()[1]];
        self.step("layer/linear")
            .input("x", x)
            .input("w", weights)
            .typed_output("out", dtype, &shape)
            .run_for("out")
    }

    /// The sum of `stream` times `stream_scale` and `update`, and its norm.
    fn add_norm(
        &mut self,
        leaf: &str,
        stream: &Tensor,
        stream_scale: f64,
        update: &Update,
        epsilon: f64,
    ) -> Result<[Tensor; 2]> {
        let weight = self.weight(leaf)?;
        let shape = stream.shape();
        let step = self
            .step("fp16/add_norm")
            .input("x", &update.rows)
            .input("residual", stream)
            .input("weight", &weight);
        let step =
            step.set("x_scale", update.scale).set("residual_scale", stream_scale).set("epsilon", epsilon);
        step.output("out", shape).output("residual_out", shape).run(["residual_out", "out"])
    }

    fn norm(&mut self, leaf: &str, x: &Tensor, epsilon: f64) -> Result<Tensor> {
        let [_, out] = self.add_norm(leaf, x, 1.0, &Update { rows: x.clone(), scale: 0.0 }, epsilon)?;
        Ok(out)
    }

    fn forward(&mut self, batch: &Batch) -> Result<()> {
        let embeddings = take(self.call.inputs.require(&format!("{WEIGHT_PREFIX}embed"))?, 0, &batch.ids);
        let normed = match &self.settings.hyper_connections {
            Some(hyper) => self.through_streams(hyper, &embeddings, batch)?,
            None => self.through_residual(embeddings, batch)?,
        };
        let logits = self.linear("head", &normed)?;
        self.record("final_norm", normed.to_f64());
        self.record("logits", logits.to_f64());
        Ok(())
    }

    fn attention(&mut self, x: &Tensor, batch: &Batch) -> Result<Update> {
        self.record("attn_in", x.to_f64());
        let rows = match &self.settings.layers[self.layer].attention {
            Attention::Latent(attention) => self.latent_attention(attention, x, batch)?,
            Attention::Compressed(attention) => self.compressed_attention(attention, x, batch)?,
            Attention::MultiHead(_) => bail!("V1's attention has no kernel"),
        };
        self.record("attn_out", rows.to_f64());
        Ok(Update { rows, scale: self.settings.overflow_scaling.0.recip() })
    }

    /// V2 to V3.2: each addition is left to the next norm. Gives the final norm.
    fn through_residual(&mut self, mut stream: Tensor, batch: &Batch) -> Result<Tensor> {
        let epsilon = self.settings.epsilon;
        let layers = self.settings.layers.len();
        // The embedding is normalised as it is, and only then scaled.
        self.layer = 0;
        let mut x = self.norm("attn_norm", &stream, epsilon)?;
        let mut stream_scale = self.settings.overflow_scaling.0.recip();
        while self.layer < layers {
            let update = self.attention(&x, batch)?;
            [stream, x] = self.add_norm("ffn_norm", &stream, stream_scale, &update, epsilon)?;
            let update = self.feed_forward(&x, batch)?;
            let out = self.name("out");
            (self.layer, stream_scale) = (self.layer + 1, 1.0);
            [stream, x] = self.add_norm(
                if self.layer < layers { "attn_norm" } else { "norm" },
                &stream,
                1.0,
                &update,
                epsilon,
            )?;
            let factor = self.settings.overflow_scaling.0;
            self.stages
                .entry(out)
                .or_default()
                .extend(stream.to_f64().into_iter().map(|value| value * factor));
        }
        Ok(x)
    }

    /// A step that reads `streams` with the weights of `block`.
    fn read_step(
        &mut self,
        op: &'static str,
        hyper: &HyperConnections,
        block: &str,
        streams: &Tensor,
    ) -> Result<Step<'_>> {
        let weights =
            ["projection", "base", "alpha"].map(|leaf| (leaf, self.weight(&format!("{block}.{leaf}"))));
        let mut step =
            self.step(op).input("streams", streams).output("out", &[streams.shape()[0], streams.row_len()]);
        for (leaf, weight) in weights {
            step = step.input(leaf, &weight?);
        }
        Ok(step
            .set("norm_epsilon", hyper.norm_epsilon)
            .set("hc_epsilon", hyper.epsilon)
            .set("iterations", hyper.iterations))
    }

    /// V4. Within a layer the post and pre steps are fused; between layers, post hands its norm factor over.
    fn through_streams(
        &mut self,
        hyper: &HyperConnections,
        embeddings: &Tensor,
        batch: &Batch,
    ) -> Result<Tensor> {
        let tokens = batch.ids.len();
        let n = hyper.streams;
        let epsilon = self.settings.epsilon;
        let shape = [tokens, n, embeddings.row_len()];
        let copies = Vec::from_iter((0..tokens * n).map(|row| row / n));
        let mut streams = reshaped(&take(embeddings, 0, &copies), &shape);
        let mut factor = None;
        for layer in 0..self.settings.layers.len() {
            self.layer = layer;
            let pre = self
                .read_step("hc/pre", hyper, "attn_hc", &streams)?
                .optional("norm_factor", factor.as_ref());
            let [read, post, comb] =
                pre.wide("post", &[tokens, n]).wide("comb", &[tokens, n, n]).run(["out", "post", "comb"])?;
            let x = self.norm("attn_norm", &read, epsilon)?;
            let update = self.attention(&x, batch)?.rows;

            let fused =
                self.read_step("hc/post_pre", hyper, "ffn_hc", &streams)?.output("streams_out", &shape);
            let fused = fused.input("update", &update).input("post", &post).input("comb", &comb);
            let fused = fused.wide("next_post", &[tokens, n]).wide("next_comb", &[tokens, n, n]);
            let [mid, read, post, comb] = fused.run(["streams_out", "out", "next_post", "next_comb"])?;
            let x = self.norm("ffn_norm", &read, epsilon)?;
            let update = self.feed_forward(&x, batch)?.rows;

            let write = self
                .step("hc/post")
                .input("streams", &mid)
                .input("update", &update)
                .input("post", &post)
                .input("comb", &comb);
            let write = write
                .set("norm_epsilon", hyper.norm_epsilon)
                .output("out", &shape)
                .wide("norm_factor", &[tokens]);
            let [out, handed] = write.run(["out", "norm_factor"])?;
            self.record("out", out.to_f64());
            (streams, factor) = (out, Some(handed));
        }
        self.layer += 1;
        let hidden = self.read_step("hc/head", hyper, "head_hc", &streams)?.run_for("out")?;
        self.norm("norm", &hidden, epsilon)
    }
}
