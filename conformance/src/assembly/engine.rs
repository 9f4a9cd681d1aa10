//! The state of the assembled engine, and the GEMMs, norms and RoPE that all of its blocks use.

use std::collections::BTreeMap;

use anyhow::Result;
use dsconform_reference::ModelSettings;
use dsconform_reference::blocks::rope::Rotary;
use dsconform_tensor::{Call, DType, Tensor};

use super::batch::Batch;
use super::step::{RunKernel, Step};
use super::views::reshaped;
use crate::ops::WEIGHT_PREFIX;

pub(super) struct Engine<'a> {
    kernels: RunKernel<'a>,
    pub call: &'a Call,
    pub settings: &'a ModelSettings,
    pub dtype: DType,
    /// The KV caches and compressor states, which last from one forward call to the next.
    caches: BTreeMap<String, Tensor>,
    /// The values that each stage has recorded so far.
    pub stages: BTreeMap<String, Vec<f64>>,
    pub layer: usize,
}

/// A sublayer's output, and the factor that brings it to the scale in which the residual stream is stored.
pub(super) struct Update {
    pub rows: Tensor,
    pub scale: f64,
}

impl<'a> Engine<'a> {
    pub fn new(kernels: RunKernel<'a>, call: &'a Call, settings: &'a ModelSettings, dtype: DType) -> Self {
        Self { kernels, call, settings, dtype, caches: BTreeMap::new(), stages: BTreeMap::new(), layer: 0 }
    }

    pub fn step(&mut self, op: &'static str) -> Step<'_> {
        Step::new(self.kernels, op, self.dtype)
    }

    /// The full name of `leaf` in the current layer, or in the model once all layers have run.
    pub fn name(&self, leaf: &str) -> String {
        if self.layer < self.settings.layers.len() {
            format!("layers.{}.{leaf}", self.layer)
        } else {
            leaf.to_owned()
        }
    }

    pub fn weight(&self, leaf: &str) -> Result<Tensor> {
        Ok(self.call.inputs.require(&format!("{WEIGHT_PREFIX}{}", self.name(leaf)))?.clone())
    }

    pub fn scales(&self, leaf: &str) -> Option<Tensor> {
        self.weight(&format!("{leaf}.scales")).ok()
    }

    /// Returns this layer's cache called `leaf`. A new cache is filled with poison.
    pub fn cache(&mut self, leaf: &str, dtype: DType, shape: &[usize]) -> Tensor {
        self.caches.entry(self.name(leaf)).or_insert_with(|| Tensor::poisoned(dtype, shape)).clone()
    }

    pub fn keep(&mut self, leaf: &str, cache: &Tensor) {
        self.caches.insert(self.name(leaf), cache.clone());
    }

    pub fn record(&mut self, leaf: &str, values: impl IntoIterator<Item = f64>) {
        self.stages.entry(self.name(leaf)).or_default().extend(values);
    }

    /// Records rows of the scaled residual stream in the model's true scale, as a capture does.
    pub fn record_scaled(&mut self, leaf: &str, rows: &Tensor, scale: f64) {
        let factor = scale * self.settings.overflow_scaling.0;
        self.record(leaf, rows.to_f64().into_iter().map(|value| value * factor));
    }

    /// Computes `W x` for rows `[tokens, K]`, with an output of type `dtype`.
    pub fn linear_as(&mut self, leaf: &str, x: &Tensor, dtype: DType) -> Result<Tensor> {
        let weight = self.weight(leaf)?;
        let tokens = x.shape()[0];
        let rows = weight.shape()[0];
        let k = weight.row_len();
        let Some(scales) = self.scales(leaf) else {
            let weight = reshaped(&weight, &[1, rows, k]);
            let out = self.batched_gemm(&weight, &reshaped(x, &[tokens, 1, k]), dtype)?;
            return Ok(reshaped(&out, &[tokens, rows]));
        };
        let step = self
            .step("fp8/matmul")
            .input("x", &reshaped(x, &[tokens, k]))
            .input("codes", &weight)
            .input("scales", &scales);
        step.set("block_rows", 128)
            .set("block_columns", 128)
            .typed_output("out", dtype, &[tokens, rows])
            .run_for("out")
    }

    pub fn linear(&mut self, leaf: &str, x: &Tensor) -> Result<Tensor> {
        self.linear_as(leaf, x, self.dtype)
    }

    /// A batched GEMM: applies each group's matrix of `[groups, N, K]` to its part of `[tokens, groups, K]`.
    pub fn batched_gemm(&mut self, weights: &Tensor, x: &Tensor, dtype: DType) -> Result<Tensor> {
        let shape = [x.shape()[0], weights.shape()[0], weights.shape()[1]];
        self.step("layer/linear")
            .input("x", x)
            .input("w", weights)
            .typed_output("out", dtype, &shape)
            .run_for("out")
    }

    /// Returns the sum of `stream` times `stream_scale` and `update`, and the RMSNorm of that sum.
    pub fn add_norm(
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

    pub fn norm(&mut self, leaf: &str, x: &Tensor, epsilon: f64) -> Result<Tensor> {
        let [_, out] = self.add_norm(leaf, x, 1.0, &Update { rows: x.clone(), scale: 0.0 }, epsilon)?;
        Ok(out)
    }

    /// Starts a `rope/heads` call. With the initial settings it only applies RoPE to each head's last channels.
    pub fn rope_heads(&mut self, x: &Tensor, rotary: &Rotary, batch: &Batch) -> Step<'_> {
        let step = self
            .step("rope/heads")
            .input("x", x)
            .input("positions", &batch.positions())
            .rotary(rotary)
            .output("out", x.shape());
        step.set("norm", "none").set("epsilon", 0.0).set("rotated", "last").set("inverse", false)
    }
}
