//! `layer/forward`: whole layers with published head widths, over a batch in prefill, a chunk and decode.
//!
//! No single kernel computes it: [`crate::assembly`] builds it from the others. Its outputs are a trace's stages.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use anyhow::Context;
use dsconform_checkpoint::presets::small_keys;
use dsconform_judge::{Accumulator, Storage};
use dsconform_reference::blocks::quantize::quantized;
use dsconform_reference::stage::{has_ending, has_part};
use dsconform_reference::{
    Attention, Chunk, Family, Linear, Model, Probe, PublishedWeights, Residual, State, Tensor, Weights,
};
use dsconform_tensor::Quantizer;
use serde_json::{Value, json};

use super::fp8_quantize::{GROUP, scale_rule};
use super::matrices::{Format, exact_matrix};
use super::model_call::{WEIGHT_PREFIX, model_settings, seeded_weights, stage_outputs};
use super::prelude::*;

/// The operation's name.
pub(crate) const LAYER: &str = "layer/forward";
/// The tokens of each sequence in each forward call: prompts, chunks after a cached prefix, and two decode steps.
const CALLS: [[usize; 2]; 4] = [[13, 3], [5, 3], [1, 1], [1, 1]];

/// The positions of each sequence in each forward call. Stages hold the tokens in this order.
pub(crate) fn forward_calls() -> impl Iterator<Item = [Range<usize>; 2]> {
    let before = |call: usize, sequence: usize| CALLS[..call].iter().map(|tokens| tokens[sequence]).sum();
    (0..CALLS.len())
        .map(move |call| [0, 1].map(|sequence| before(call, sequence)..before(call + 1, sequence)))
}

pub(super) struct Layers;

#[derive(Clone, Debug)]
struct Preset {
    family: Family,
    changes: Value,
}

impl Preset {
    fn config(&self) -> Value {
        let mut keys = json!({
            "hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128, "vocab_size": 40,
            "num_attention_heads": 2, "q_lora_rank": 32, "kv_lora_rank": 512, "qk_nope_head_dim": 128,
            "qk_rope_head_dim": 64, "v_head_dim": 128, "n_routed_experts": 8, "n_shared_experts": 1,
            "index_n_heads": 8, "index_head_dim": 128, "num_nextn_predict_layers": 0,
            "num_hidden_layers": 1, "first_k_dense_replace": 0,
        });
        self.changes.as_object().into_iter().flatten().for_each(|(key, value)| keys[key] = value.clone());
        small_keys(self.family, keys)
    }

    /// The format in which the published models of this family store the matrix `name`.
    fn format(&self, name: &str) -> Format {
        let stays_plain = ["wkv_b", "wo_a", "gate", "weights_proj", "embed", "head", "compressor"];
        match self.family.weights {
            PublishedWeights::Plain => Format::Plain,
            _ if stays_plain.iter().any(|part| has_part(name, part)) => Format::Plain,
            PublishedWeights::Fp4Experts if has_part(name, "experts") => Format::Fp4,
            _ => Format::Fp8,
        }
    }

    fn add_weights(&self, call: &mut CallBuilder, settings: &ModelSettings) {
        for (name, weight) in seeded_weights(call, settings, call.dtype) {
            let add = |call: &mut CallBuilder, name: &str, groups: &[usize], shape| {
                let stored = format!("{WEIGHT_PREFIX}{name}");
                self.format(name).draw(call, [&stored, &format!("{stored}.scales")], groups, shape, 0.3);
            };
            match (stacked_name(&name), weight.shape()) {
                (Some((stack, group, 0)), &[rows, k]) if group + 1 == stack_size(settings, &stack) => {
                    let rows = if has_ending(&stack, "w13") { 2 * rows } else { rows };
                    add(call, &stack, &[group + 1], [rows, k]);
                }
                (Some(_), _) => {}
                (None, &[rows, k]) if weight.dtype() == call.dtype && self.format(&name) == Format::Fp8 => {
                    add(call, &name, &[], [rows, k]);
                }
                _ => call.input(&format!("{WEIGHT_PREFIX}{name}"), &weight, 0),
            }
        }
    }
}

/// Kernels take MLP weights stacked by expert, with `w3` after `w1`. Returns the name of the stack that holds the
/// weight `name`, the index of its expert, and which half of the rows it is.
fn stacked_name(name: &str) -> Option<(String, usize, usize)> {
    let (block, leaf) = name.rsplit_once('.').filter(|(block, _)| has_part(block, "ffn"))?;
    let (leaf, half) = match leaf {
        "w1" => ("w13", 0),
        "w3" => ("w13", 1),
        "w2" => ("w2", 0),
        _ => return None,
    };
    let numbered = block.rsplit_once('.').and_then(|(block, expert)| Some((block, expert.parse().ok()?)));
    let (block, expert) = numbered.unwrap_or((block, 0));
    Some((format!("{block}.{leaf}"), expert, half))
}

fn stack_size(settings: &ModelSettings, stack: &str) -> usize {
    model_parts::experts(settings).next().filter(|_| has_part(stack, "experts")).map_or(1, |moe| moe.routed)
}

impl Shape for Preset {
    fn build(&self, call: &mut CallBuilder) {
        call.set("config", self.config().to_string().as_str());
        call.set("dtype", call.dtype.short_name());
        let is_ue8m0 =
            matches!(self.family.weights, PublishedWeights::Fp8PowerOfTwo | PublishedWeights::Fp4Experts);
        call.set("power_of_two", is_ue8m0);
        let scales_stream = self.family.residual == Residual::Sum && call.dtype == DType::F16;
        let routed_scale = self.config()["routed_scaling_factor"].as_f64();
        call.set("overflow_scaling", routed_scale.filter(|_| scales_stream).unwrap_or(1.0));
        let mut settings = model_settings(&call.call).ok().flatten().expect("a preset is a model");
        self.add_weights(call, &settings);
        let tokens = CALLS.as_flattened().iter().sum();
        stage_outputs(call, &mut settings, tokens);

        // Quantised values are stages too, so that one rounded the other way does not affect the stages after it.
        for (index, layer) in settings.layers.iter_mut().enumerate() {
            let mut stage = |leaf: &str, shape: &[usize]| {
                call.output(&format!("layers.{index}.{leaf}"), DType::F32, shape, 0)
            };
            let entries =
                |ratio: usize| forward_calls().last().into_iter().flatten().map(|own| own.end / ratio).sum();
            // A sequence that has no keys yet does not use its queries.
            let used_queries = |ratio: usize| {
                forward_calls().flatten().filter(|own| own.end >= ratio).map(|own| own.len()).sum()
            };
            let (keys, queries) = match &layer.attention {
                Attention::Compressed(attention) => {
                    let quantized = attention.head_width - attention.rotary.width;
                    stage("attn.cached_window", &[tokens, quantized]);
                    let entries = if attention.ratio > 0 { entries(attention.ratio) } else { 0 };
                    (entries > 0).then(|| stage("attn.compressor.cached", &[entries, quantized]));
                    (entries, used_queries(attention.ratio))
                }
                Attention::Latent(attention) if attention.cache_quantizer.is_some() => {
                    stage("attn.cached_latent", &[tokens, attention.kv_lora_rank]);
                    (tokens, tokens)
                }
                _ => (tokens, tokens),
            };
            if let Some(indexer) = layer.attention.indexer_mut() {
                stage("indexer.k", &[keys, indexer.width]);
                stage("indexer.q", &[queries, indexer.heads, indexer.width]);
            }
        }
    }
}

/// The call's weights in float64. A quantised MLP weight also quantises its input.
struct StoredWeights {
    tensors: BTreeMap<String, Tensor>,
    activations: Option<Quantizer>,
}

impl StoredWeights {
    fn new(call: &Call, settings: &ModelSettings) -> Result<Self> {
        let mut tensors = BTreeMap::new();
        let mut is_quantized = false;
        for spec in dsconform_reference::weight_specs(settings) {
            let stack = stacked_name(&spec.name);
            let (name, group, half) = stack.clone().unwrap_or((spec.name.clone(), 0, 0));
            let stored = format!("{WEIGHT_PREFIX}{name}");
            let scales = format!("{WEIGHT_PREFIX}{name}.scales");
            is_quantized |= stack.is_some() && call.inputs.contains_key(&scales);
            let weight = match spec.shape[..] {
                [rows, _] => exact_matrix(call, [&stored, &scales], group)?.narrow(0, half * rows, rows)?,
                _ => exact_input(call, &stored)?,
            };
            tensors.insert(spec.name, weight);
        }
        let quantizer = Quantizer::fp8(GROUP, scale_rule(call.settings.flag("power_of_two")?));
        Ok(Self { tensors, activations: is_quantized.then_some(quantizer) })
    }
}

impl Weights for StoredWeights {
    fn tensor(&self, name: &str) -> dsconform_reference::Result<Tensor> {
        self.tensors.tensor(name)
    }

    fn linear(&self, name: &str) -> dsconform_reference::Result<Arc<dyn Linear + '_>> {
        let quantizer = self.activations.filter(|_| stacked_name(name).is_some());
        Ok(Arc::new(QuantizingMatrix(self.tensor(name)?, quantizer)))
    }
}

/// Each replica quantises its own noisy input, so its FP8 values round the other way as often as a kernel's do.
struct QuantizingMatrix(Tensor, Option<Quantizer>);

impl Linear for QuantizingMatrix {
    fn apply(&self, x: &Tensor) -> dsconform_reference::Result<Tensor> {
        Linear::apply(&self.0, &quantized(&Probe::default(), "", x.clone(), self.1)?)
    }

    fn rows(&self, rows: Range<usize>) -> dsconform_reference::Result<Tensor> {
        self.0.rows(rows)
    }
}

impl Op for Layers {
    fn name(&self) -> &'static str {
        LAYER
    }

    fn domain(&self) -> Domain {
        Domain::default()
    }

    fn cases(&self) -> Vec<Case> {
        let case = |label, dtype, family, changes| Case::new(LAYER, label, dtype, Preset { family, changes });
        let v2 = json!({"num_hidden_layers": 2, "first_k_dense_replace": 1, "n_shared_experts": 2, "routed_scaling_factor": 16});
        let v4 = |ratios: &[usize], hashed: usize| {
            json!({
                "num_hidden_layers": ratios.len(), "compress_ratios": ratios, "num_hash_layers": hashed,
                "head_dim": 512, "o_lora_rank": 16, "index_topk": 2, "hc_sinkhorn_iters": 20,
            })
        };
        vec![
            case("v2-scaled", DType::F16, Family::V2, v2),
            case("v3", DType::BF16, Family::V3, json!({})),
            case("v3.2", DType::BF16, Family::V32, json!({})),
            case("v4-window-and-pooled", DType::BF16, Family::V4, v4(&[0, 7], 1)),
            case("v4-indexed", DType::BF16, Family::V4, v4(&[4], 0)),
        ]
    }

    fn reference(&self, call: &Call, fault: &'static Fault) -> Result<Computation<'static>> {
        let settings = model_settings(call)?.context("the call has no config")?;
        let weights = StoredWeights::new(call, &settings)?;
        let ids = counts(call, "input_ids")?;
        let settings = fault.edited_model(&settings);
        Ok(Box::new(move |probe| {
            let model = Model { settings: &settings, weights: &weights };
            let mut states = <[State; 2]>::default();
            let mut rest = &ids[..];
            for call in forward_calls() {
                for (positions, state) in call.into_iter().zip(&mut states) {
                    let tokens;
                    (tokens, rest) = rest.split_at(positions.len());
                    model.forward(&Chunk::at(positions.start, tokens), state, probe)?;
                }
            }
            Ok(())
        }))
    }

    fn precision(&self, call: &Call) -> Result<Precision> {
        let fused = Precision::fused(call.settings.text("dtype")?.parse()?, &[]);
        let storage = Storage::Eager { narrowed: Vec::new() };
        Ok(Precision { accumulator: Accumulator::TensorCore, storage, ..fused })
    }

    fn evidence(&self, call: &Call) -> Result<Evidence> {
        let mut evidence = Evidence::default();
        call.outputs.iter().for_each(|(name, stage)| evidence.follow_stage(name, stage));
        // A kernel must write padding itself.
        evidence.choices.iter_mut().for_each(|choice| choice.masks_afterwards = false);
        Ok(evidence)
    }
}
