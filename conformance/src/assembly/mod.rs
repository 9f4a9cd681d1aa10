//! A small engine: whole layers, assembled from a candidate's kernels.
//!
//! Kernels do all floating-point arithmetic. The host only does what an engine's loader and scheduler do: it lays out
//! weights, slices and joins tensors, and works out pages, slots and lengths.

mod batch;
mod compressed_attention;
mod compressor;
mod engine;
mod feed_forward;
mod fp8_caches;
mod indexer;
mod latent_attention;
mod step;
mod views;

use anyhow::{Context, Result, bail};
use dsconform_reference::Attention;
use dsconform_reference::blocks::hyper::HyperConnections;
use dsconform_tensor::{Call, Tensor};

use crate::ops::slices::take;
use crate::ops::{WEIGHT_PREFIX, forward_calls, model_settings, write_rows};
use batch::Batch;
use engine::{Engine, Update};
use step::{RunKernel, Step};
use views::reshaped;

/// Computes a call of `layer/forward` with `kernels`.
pub(crate) fn forward(kernels: RunKernel, call: &mut Call) -> Result<()> {
    let settings = model_settings(call)?.context("the call has no config")?;
    let dtype = call.settings.text("dtype")?.parse()?;
    let mut engine = Engine::new(kernels, call, &settings, dtype);
    let mut ids = call.inputs.require("input_ids")?.to_i64().into_iter().map(|id| id as usize);
    for positions in forward_calls() {
        engine.forward(&Batch::new(positions, &mut ids))?;
    }
    let stages = engine.stages;
    for (name, output) in call.outputs.iter_mut() {
        write_rows(output, 0.., stages.get(name).with_context(|| format!("no kernel computed `{name}`"))?);
    }
    Ok(())
}

impl Engine<'_> {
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

    /// Runs the layers of V2 to V3.2, fusing each residual add into the next norm. Returns the final norm's output.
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
            let next_norm = if self.layer < layers { "attn_norm" } else { "norm" };
            [stream, x] = self.add_norm(next_norm, &stream, 1.0, &update, epsilon)?;
            let factor = self.settings.overflow_scaling.0;
            self.stages
                .entry(out)
                .or_default()
                .extend(stream.to_f64().into_iter().map(|value| value * factor));
        }
        Ok(x)
    }

    /// Starts a hyper-connection call that reads `streams` with the weights of `block`.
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

    /// Runs V4's layers. Within a layer, post and pre are fused; between layers, post passes its norm factor to pre.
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
            let [read, post, comb] = pre
                .fp32_output("post", &[tokens, n])
                .fp32_output("comb", &[tokens, n, n])
                .run(["out", "post", "comb"])?;
            let x = self.norm("attn_norm", &read, epsilon)?;
            let update = self.attention(&x, batch)?.rows;

            let fused =
                self.read_step("hc/post_pre", hyper, "ffn_hc", &streams)?.output("streams_out", &shape);
            let fused = fused.input("update", &update).input("post", &post).input("comb", &comb);
            let fused =
                fused.fp32_output("next_post", &[tokens, n]).fp32_output("next_comb", &[tokens, n, n]);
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
                .fp32_output("norm_factor", &[tokens]);
            let [out, handed] = write.run(["out", "norm_factor"])?;
            self.record("out", out.to_f64());
            (streams, factor) = (out, Some(handed));
        }
        self.layer += 1;
        let hidden = self.read_step("hc/head", hyper, "head_hc", &streams)?.run_for("out")?;
        self.norm("norm", &hidden, epsilon)
    }
}
