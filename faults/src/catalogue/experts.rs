//! Faults in the experts, and in the scaling of the residual stream in float16.

use dsconform_reference::blocks::overflow::OverflowScaling;
use dsconform_reference::{Attention, FeedForward, Origin};

use super::edits::*;

pub(super) const FAULTS: &[Fault] = &[
    fault(
        "shared-expert-underweighted",
        MODEL,
        "The shared expert's output is divided by `routed_scaling_factor`, to cancel a multiplication that this path never does.",
        "Give the fused shared expert a weight of 1 on this path.",
    )
    .from(&["sgl-project/sglang/pull/28237"])
    .by(&[Edit::Value("ffn.shared", |site, shared| Ok((shared / site.router()?.scale)?))]),
    fault(
        "shared-expert-dropped",
        MODEL,
        "The shared experts' output is never added.",
        "Add it to the routed output, on one rank.",
    )
    .by(&[Edit::Value("ffn.shared", zeros)]),
    fault(
        "swiglu-limit-dropped",
        MODEL,
        "No expert applies `swiglu_limit`.",
        "Cap the gate from above, and clamp the up projection on both sides.",
    )
    .from(&["Cambricon/vllm-mlu (read in deepseek_v4.py)"])
    .by(&[Edit::Model(|model| model.experts_mut().for_each(|experts| experts.limit = None))]),
    fault(
        "shared-expert-unclamped",
        MODEL,
        "The shared expert does not apply `swiglu_limit`.",
        "Clamp it like the routed experts.",
    )
    .from(&["sgl-project/sglang/pull/23776", "huggingface/transformers/issues/46018"])
    .by(&[Edit::Value("shared_experts.gate", unclamped_gate), Edit::Value("shared_experts.up", unclamped_up)]),
    fault(
        "routed-experts-unclamped",
        MODEL,
        "The routed experts do not apply `swiglu_limit`.",
        "Pass the limit to every fused expert backend.",
    )
    .from(&["vllm-project/vllm-ascend/issues/14363"])
    .by(&[Edit::Value("experts.gate", unclamped_gate), Edit::Value("experts.up", unclamped_up)]),
    fault(
        "gate-clamped-from-below",
        MODEL,
        "SwiGLU's gate is clamped on both sides.",
        "Cap the gate from above only.",
    )
    .by(&[Edit::Value("gate", |site, gate| Ok(gate.maximum(-here(site.experts()?.limit)?)?))]),
    fault(
        "float16-overflows",
        MODEL,
        "The float16 residual stream is not divided by `routed_scaling_factor`, so it overflows past 65,504.",
        "Scale the stream as vLLM does, or use bfloat16.",
    )
    .from(&["vllm-project/vllm/pull/13232"])
    .only_in(DType::F16, "only float16 overflows")
    .by(&[
        Edit::Model(|model| model.overflow_scaling = OverflowScaling::NONE),
        Edit::Value("*", |site, value| {
            let is_stored = !site.point.wide && !matches!(site.point.origin, Origin::Given);
            only_if(site.scene.dtype == DType::F16 && site.scene.model.is_some() && is_stored)?;
            each(&value, |x| if FloatFormat::F16.round(x).is_infinite() { x * f64::INFINITY } else { x })
        }),
    ]),
    fault(
        "residual-scaled-in-every-dense-layer",
        MODEL,
        "Float16 scaling divides the residual stream again in each dense layer.",
        "Divide it once, in the first layer, and divide every attention output.",
    )
    .from(&["vllm-project/vllm/pull/14809"])
    .by(&[Edit::Value("attn_residual", |site, _| {
        only_if(site.layer_index()? > 0 && matches!(site.layer()?.feed_forward, FeedForward::Dense { .. }))?;
        let (stream, update) = site.terms()?;
        Ok((scaling(site)?.stored(stream)? + update)?)
    })]),
    fault(
        "float16-attention-unscaled",
        MODEL,
        "Float16 scaling skips V1's attention output, but not the rest of the stream.",
        "Divide the attention output too, or turn the scaling off for V1.",
    )
    .from(&["vllm-project/vllm (read in deepseek_v2.py)"])
    .by(&[Edit::Value("attn.scaled", |site, output| {
        only_if(matches!(site.layer()?.attention, Attention::MultiHead(_)))?;
        Ok(scaling(site)?.true_scale(&output)?)
    })]),
    fault(
        "float16-routed-scale-kept",
        MODEL,
        "Without shared experts, `routed_scaling_factor` is applied although the float16 residual stream is stored divided by it.",
        "Leave `routed_scaling_factor` out whenever the residual stream is scaled.",
    )
    .from(&["vllm-project/vllm (run: 0.35.0 on a CPU)"])
    .by(&[Edit::Value("ffn.routed", |site, routed| {
        only_if(site.experts()?.shared == 0)?;
        Ok(scaling(site)?.true_scale(&routed)?)
    })]),
    fault(
        "residual-scaled-in-place",
        "fp16/add_norm",
        "Float16 scaling divides the caller's embeddings in place.",
        "Scale a copy.",
    )
    .from(&["vllm-project/vllm (read in deepseek_v2.py of 0.9.0)"])
    .by(&[Edit::Finished(|call| {
        let scale = call.settings.number("residual_scale")?;
        let [residual] = call.inputs.require_mut(["residual"])?;
        residual.rewrite(|_, value| scale * value);
        Ok(())
    })]),
];

fn unclamped_gate(site: &Site, _: Tensor) -> Result<Tensor> {
    site.latest("w1").cloned()
}

fn unclamped_up(site: &Site, _: Tensor) -> Result<Tensor> {
    site.latest("w3").cloned()
}

fn scaling(site: &Site) -> Result<OverflowScaling> {
    here(Some(site.model()?.overflow_scaling).filter(|&scaling| scaling != OverflowScaling::NONE))
}
