//! `model/forward`: a small model over two sequences, in prefill, chunks and decode. Its outputs are a trace's stages.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use dsconform_checkpoint::presets::small_keys;
use dsconform_checkpoint::{Recipe, SeededWeights, parse_config};
use dsconform_reference::blocks::overflow::OverflowScaling;
use dsconform_reference::math::{values, widen};
use dsconform_reference::profile::DEEPSEEK;
use dsconform_reference::{
    Chunk, Family, FeedForward, LayerState, Model, ModelSettings, Role, State, WeightSpec, weight_specs,
};
use dsconform_tensor::{Call, DType, Tensor};
use serde_json::{Value, json};

use super::builder::CallBuilder;
use super::case::{DTYPES, Shape};
use super::{Case, Op};
use crate::domain::Domain;
use crate::faults::{Fault, Handover};
use crate::judge::{Computation, Evidence, Observation, ObservedChoice, Precision, Storage};

/// The tokens in each forward call of each sequence. The second starts with a prompt shorter than any block.
const CALLS: [&[usize]; 2] = [&[19, 1, 3], &[2, 7]];
/// Starts the names of the inputs that are weights.
pub(crate) const WEIGHT_PREFIX: &str = "weights.";

pub(super) struct Forward;

#[derive(Clone, Debug)]
struct Preset {
    family: Family,
    changes: Value,
    /// The divisor of the stored stream, as in vLLM's float16 path.
    overflow_scaling: f64,
    /// The weights with this in their names are multiplied by that.
    resized: Option<(&'static str, f64)>,
}

fn preset(family: Family, mut changes: Value) -> Preset {
    changes["num_nextn_predict_layers"] = json!(0);
    Preset { family, changes, overflow_scaling: 1.0, resized: None }
}

impl Shape for Preset {
    fn build(&self, call: &mut CallBuilder) {
        call.set("config", small_keys(self.family, self.changes.clone()).to_string().as_str());
        call.set("dtype", call.dtype.short_name());
        call.set("overflow_scaling", self.overflow_scaling);
        let mut settings = model_settings(&call.call).ok().flatten().expect("a preset is a model");
        for (name, mut weight) in seeded_weights(call, &settings, DType::F32) {
            if let Some((_, factor)) = self.resized.filter(|(part, _)| name.contains(part)) {
                weight.rewrite(|_, value| factor * value);
            }
            call.input(&format!("{WEIGHT_PREFIX}{name}"), &weight, 0);
        }
        stage_outputs(call, &mut settings, CALLS.concat().iter().sum());
    }
}

/// Every weight of the model: in `dtype`, unless published checkpoints keep it in another.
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
            Role::Matrix | Role::Norm | Role::Bias => dtype,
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
    // Stages are in the true scale, which a scaled stream's own type cannot hold.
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
    match (call.settings.flag("quantized"), settings.family) {
        (Ok(true), Family::V32) => DEEPSEEK.v32.apply(&mut settings),
        (Ok(true), Family::V4) => DEEPSEEK.v4.apply(&mut settings),
        _ => {}
    }
    Ok(Some(settings))
}

impl Op for Forward {
    fn name(&self) -> &'static str {
        "model/forward"
    }

    fn domain(&self) -> Domain {
        Domain {
            published_cases: &["v3", "v3.2", "v4", "v2-scaled", "v2-scaled-unshared", "v1-scaled", "mistral"],
            ..Domain::default()
        }
    }

    fn cases(&self) -> Vec<Case> {
        use Family::{V1, V2, V3, V4, V32};
        let one_layer = |family, mut changes: Value| {
            changes["num_hidden_layers"] = json!(1);
            changes["first_k_dense_replace"] = json!(0);
            preset(family, changes)
        };
        let scaled = |factor: f64, preset| Preset { overflow_scaling: factor, ..preset };
        let mistral = json!({
            "llama_4_scaling": {"beta": 0.3, "original_max_position_embeddings": 5},
            "rope_scaling": {
                "type": "yarn", "factor": 8, "original_max_position_embeddings": 256, "apply_yarn_scaling": false,
                "mscale": 1, "mscale_all_dim": 1,
            },
        });
        let shapes = [
            ("v3", preset(V3, json!({"num_hidden_layers": 2, "attention_bias": true}))),
            ("v3.2", one_layer(V32, json!({}))),
            ("v4", preset(V4, json!({}))),
            ("v2-scaled", scaled(2.5, preset(V2, json!({"first_k_dense_replace": 2})))),
            ("v2-scaled-unshared", scaled(2.5, one_layer(V2, json!({"n_shared_experts": 0})))),
            ("v1-scaled", scaled(2.5, one_layer(V1, json!({"routed_scaling_factor": 2.5})))),
            ("mistral", one_layer(V3, mistral)),
            ("small-latents", Preset { resized: Some(("wkv_a", 1.0 / 32.0)), ..one_layer(V3, json!({})) }),
            (
                "beyond-fp16",
                Preset {
                    resized: Some(("ffn.experts", 16.0)),
                    ..scaled(64.0, one_layer(V2, json!({"routed_scaling_factor": 64})))
                },
            ),
        ];
        Case::table(self.name(), &DTYPES, &shapes)
    }

    fn reference(&self, call: &Call, fault: &'static Fault) -> Result<Computation<'static>> {
        let mut settings = model_settings(call)?.context("the call has no config")?;
        fault.edit_model(&mut settings);
        let stored =
            call.inputs.iter().filter_map(|(name, weight)| Some((name.strip_prefix(WEIGHT_PREFIX)?, weight)));
        let weights = stored.map(|(name, weight)| Ok((name.to_owned(), widen(weight)?)));
        let weights = weights.collect::<Result<BTreeMap<_, _>>>()?;
        let ids = Vec::from_iter(call.inputs.require("input_ids")?.to_i64().iter().map(|&id| id as usize));
        Ok(Box::new(move |probe| {
            let model = Model { settings: &settings, weights: &weights };
            let mut state = State::default();
            let mut rest = &ids[..];
            for calls in CALLS {
                let mut position = 0;
                for &length in calls {
                    for layer in 0..settings.layers.len() {
                        let left = state.layer(layer).clone();
                        let mut start = if position == 0 { LayerState::default() } else { left.clone() };
                        fault.edit_state(
                            &mut start,
                            &Handover { left: &left, is_new_sequence: position == 0 },
                        )?;
                        *state.layer(layer) = start;
                    }
                    let tokens;
                    (tokens, rest) = rest.split_at(length);
                    model.forward(&Chunk::at(position, tokens), &mut state, probe)?;
                    position += length;
                }
            }
            Ok(())
        }))
    }

    fn precision(&self, call: &Call) -> Result<Precision> {
        let dtype = call.settings.text("dtype")?.parse()?;
        Ok(Precision { storage: Storage::Eager { narrowed: Vec::new() }, ..Precision::fused(dtype, &[]) })
    }

    /// As in `validate`, each stage is judged from the candidate's own earlier ones.
    fn evidence(&self, call: &Call) -> Result<Evidence> {
        let (choices, values): (Vec<_>, Vec<_>) =
            call.outputs.iter().partition(|(name, _)| name.ends_with(".ids"));
        Ok(Evidence {
            values: values.into_iter().map(|(name, stage)| Observation::new(name, stage).follow()).collect(),
            choices: choices.into_iter().map(|(name, ids)| ObservedChoice::new(name, ids)).collect(),
        })
    }
}
