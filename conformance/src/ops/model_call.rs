//! A whole small model as a call: its config and weights are the inputs, and its stages are the outputs.

use anyhow::Result;
use dsconform_checkpoint::{Recipe, SeededWeights, parse_config};
use dsconform_reference::blocks::overflow::OverflowScaling;
use dsconform_reference::math::values;
use dsconform_reference::profile::DEEPSEEK;
use dsconform_reference::{FeedForward, ModelSettings, Role, WeightSpec, weight_specs};
use dsconform_tensor::{Call, DType, Tensor};

use super::builder::CallBuilder;

/// The prefix of the names of the inputs that are weights.
pub(crate) const WEIGHT_PREFIX: &str = "weights.";

/// Draws every weight of the model in `dtype`, unless published checkpoints store it in another type.
pub(super) fn seeded_weights(
    call: &mut CallBuilder,
    settings: &ModelSettings,
    dtype: DType,
) -> Vec<(String, Tensor)> {
    let weights = SeededWeights::new(settings, &Recipe::exposing(call.random.word()))
        .expect("the recipe covers every weight");
    let stored = |spec: WeightSpec| {
        let dtype = match spec.role {
            Role::ExpertIds(_) => DType::I64,
            Role::Wide => DType::F32,
            Role::Matrix | Role::Table | Role::Norm | Role::Bias => dtype,
        };
        let elements = values(&weights.0[&spec.name]).expect("the weight is in memory");
        (spec.name, Tensor::from_fn(dtype, &spec.shape, |index| elements[index]))
    };
    weight_specs(settings).into_iter().map(stored).collect()
}

/// Adds `input_ids` for `tokens` tokens, and an output for each of their stages.
pub(super) fn stage_outputs(call: &mut CallBuilder, settings: &mut ModelSettings, tokens: usize) {
    let ids = Vec::from_iter((0..tokens).map(|_| call.random.below(settings.vocabulary) as i64));
    call.integers("input_ids", DType::I64, &[tokens], &ids);
    // Stages are recorded in the true scale, which can overflow the type of a scaled residual stream.
    let dtype = if settings.overflow_scaling == OverflowScaling::NONE { call.dtype } else { DType::F32 };
    let hidden = settings.hidden;
    let streams = settings.hyper_connections.as_ref().map(|hyper| hyper.streams);
    for (index, layer) in settings.layers.iter_mut().enumerate() {
        let mut stage = |leaf: &str, dtype, shape: &[usize]| {
            call.output(&format!("layers.{index}.{leaf}"), dtype, &[&[tokens], shape].concat(), 0)
        };
        ["attn_in", "attn_out", "ffn_in", "ffn_out"]
            .into_iter()
            .for_each(|leaf| stage(leaf, dtype, &[hidden]));
        stage("out", dtype, &Vec::from_iter(streams.into_iter().chain([hidden])));
        if let Some(indexer) = layer.attention.indexer_mut() {
            stage("indexer.ids", DType::I32, &[indexer.top_k]);
        }
        if let FeedForward::Experts(experts) = &layer.feed_forward {
            stage("router.ids", DType::I32, &[experts.router.top_k]);
        }
    }
    call.output("final_norm", dtype, &[tokens, hidden], 0);
    call.output("logits", dtype, &[tokens, settings.vocabulary], 0);
}

/// The model of `call`, if it has one.
pub(crate) fn model_settings(call: &Call) -> Result<Option<ModelSettings>> {
    let Ok(config) = call.settings.text("config") else { return Ok(None) };
    let overflow_scaling = OverflowScaling(call.settings.number("overflow_scaling")?);
    let mut settings = ModelSettings { overflow_scaling, ..parse_config(config)? };
    DEEPSEEK.quantization(settings.family).apply(&mut settings);
    Ok(Some(settings))
}
