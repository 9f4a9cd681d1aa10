//! Dense feed-forward networks and mixtures of experts.

use anyhow::Result;
use dsconform_reference::FeedForward;
use dsconform_reference::blocks::moe::Experts;
use dsconform_tensor::{DType, Tensor};

use super::batch::Batch;
use super::engine::{Engine, Update};
use super::views::{integers, reshaped, starts};

/// The channels that share a scale.
const GROUP: usize = 128;

/// A GEMM's input rows: in the activation type, or as FP8 values with their scales.
type Activations = (Tensor, Option<Tensor>);

impl Engine<'_> {
    pub(super) fn feed_forward(&mut self, x: &Tensor, batch: &Batch) -> Result<Update> {
        self.record("ffn_in", x.to_f64());
        let shrink = self.settings.overflow_scaling.0.recip();
        let update = match &self.settings.layers[self.layer].feed_forward {
            FeedForward::Dense { .. } => Update { rows: self.dense_mlp("ffn", x, None)?, scale: shrink },
            FeedForward::Experts(experts) => {
                Update { rows: self.mixture(experts, x, shrink, batch)?, scale: 1.0 }
            }
        };
        self.record_scaled("ffn_out", &update.rows, update.scale);
        Ok(update)
    }

    /// Quantises rows to FP8, and returns the values and their scales.
    pub(super) fn quantize(&mut self, x: &Tensor) -> Result<[Tensor; 2]> {
        let shape = [x.shape()[0], x.row_len() / GROUP, GROUP];
        let power_of_two = self.call.settings.flag("power_of_two")?;
        let step = self
            .step("fp8/quantize")
            .input("x", &reshaped(x, &shape))
            .set("floor", 1e-4)
            .set("power_of_two", power_of_two);
        let [codes, scales] = step
            .typed_output("codes", DType::F8E4M3, &shape)
            .fp32_output("scales", &shape[..2])
            .run(["codes", "scales"])?;
        Ok([reshaped(&codes, x.shape()), scales])
    }

    /// Quantises `x` if the weights of `block` are quantised.
    fn activations(&mut self, block: &str, x: &Tensor) -> Result<Activations> {
        match self.scales(&format!("{block}.w2")) {
            Some(_) => self.quantize(x).map(|[codes, scales]| (codes, Some(scales))),
            None => Ok((x.clone(), None)),
        }
    }

    /// Runs each group of rows through its own MLP of `block`, as two grouped GEMMs.
    fn grouped_mlp(
        &mut self,
        block: &str,
        x: Activations,
        offsets: &Tensor,
        limit: Option<f64>,
    ) -> Result<Tensor> {
        let gemm = |engine: &mut Self, leaf: &str, (x, x_scales): Activations, is_gated: bool| {
            let w = engine.weight(&format!("{block}.{leaf}"))?;
            let w_scales = engine.scales(&format!("{block}.{leaf}"));
            let step = engine
                .step("moe/matmul")
                .input("x", &x)
                .optional("x_scales", x_scales.as_ref())
                .input("offsets", offsets);
            let step = step.input("w", &w).optional("w_scales", w_scales.as_ref()).set("swiglu", is_gated);
            let step = limit.into_iter().fold(step, |step, limit| step.set("limit", limit));
            step.output("out", &[x.shape()[0], if is_gated { w.shape()[1] / 2 } else { w.shape()[1] }])
                .run_for("out")
        };
        let hidden = gemm(self, "w13", x, true)?;
        let hidden = self.activations(block, &hidden)?;
        gemm(self, "w2", hidden, false)
    }

    /// Runs all rows through the single MLP of `block`.
    fn dense_mlp(&mut self, block: &str, x: &Tensor, limit: Option<f64>) -> Result<Tensor> {
        let activations = self.activations(block, x)?;
        self.grouped_mlp(block, activations, &starts([x.shape()[0]]), limit)
    }

    /// Returns the selected experts, and their routing weights times `shrink`.
    fn route(&mut self, experts: &Experts, x: &Tensor, shrink: f64, batch: &Batch) -> Result<[Tensor; 2]> {
        let router = &experts.router;
        let logits = self.linear_as("router.gate", x, DType::F32)?;
        let bias = self.weight("router.bias").ok();
        let table = self.weight("router.tid2eid").ok();
        let table = table.map(|table| reshaped(&integers(DType::I32, table.to_i64()), table.shape()));
        let token_ids = table.as_ref().map(|_| integers(DType::I64, batch.ids.iter().map(|&id| id as i64)));
        let [scoring, method] = [serde_json::to_value(router.scoring)?, serde_json::to_value(router.method)?];

        let step = self.step("routing/topk").input("logits", &logits).optional("bias", bias.as_ref());
        let step = step.optional("table", table.as_ref()).optional("token_ids", token_ids.as_ref());
        let step = step
            .set("scoring", scoring.as_str().unwrap_or_default())
            .set("method", method.as_str().unwrap_or_default());
        let step = step
            .set("groups", router.groups)
            .set("kept_groups", router.kept_groups)
            .set("normalize", router.normalize);
        let step = step.set("scale", router.scale * shrink);
        let shape = [batch.ids.len(), router.top_k];
        step.typed_output("ids", DType::I32, &shape).fp32_output("weights", &shape).run(["ids", "weights"])
    }

    /// Computes `MoE(x)` times `shrink`. The unscaled sum is never stored, since it could overflow fp16.
    fn mixture(&mut self, experts: &Experts, x: &Tensor, shrink: f64, batch: &Batch) -> Result<Tensor> {
        let [ids, weights] = self.route(experts, x, shrink, batch)?;
        self.record("router.ids", ids.to_f64());

        let (rows, scales) = self.activations("ffn.experts", x)?;
        let routed_rows = ids.element_count();
        let dispatch = self.step("moe/dispatch").input("x", &rows).input("ids", &ids).typed_output(
            "places",
            DType::I32,
            ids.shape(),
        );
        let dispatch = dispatch.typed_output("offsets", DType::I32, &[experts.routed + 1]);
        let dispatch = dispatch
            .typed_output("out", rows.dtype(), &[routed_rows, rows.row_len()])
            .optional("x_scales", scales.as_ref());
        let dispatch =
            dispatch.fp32_output("out_scales", &[routed_rows, scales.as_ref().map_or(0, Tensor::row_len)]);
        let [sorted, sorted_scales, offsets, permutation] =
            dispatch.run(["out", "out_scales", "offsets", "places"])?;

        let routed = self.grouped_mlp(
            "ffn.experts",
            (sorted, scales.map(|_| sorted_scales)),
            &offsets,
            experts.limit,
        )?;
        let shared = (experts.shared > 0)
            .then(|| self.dense_mlp("ffn.shared_experts", x, experts.limit))
            .transpose()?;
        let combine = self
            .step("moe/combine")
            .input("rows", &routed)
            .input("places", &permutation)
            .input("weights", &weights);
        combine
            .optional("shared", shared.as_ref())
            .set("shared_scale", shrink)
            .output("out", x.shape())
            .run_for("out")
    }
}
