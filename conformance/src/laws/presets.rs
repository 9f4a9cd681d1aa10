//! The laws of the reference as `check` runs them, each on the presets that it applies to.

use anyhow::Result;
use dsconform_checkpoint::presets::small;
use dsconform_reference::blocks::rope::Rotary;
use dsconform_reference::profile::DEEPSEEK;
use dsconform_reference::{Family, ModelSettings, Probe};
use dsconform_tensor::{DType, Fp8Cache, Quantizer, ScaleRule};
use serde_json::{Value, json};

use super::*;

/// A law on a preset.
pub(crate) struct Law {
    pub(crate) name: String,
    /// Takes the seed.
    pub(crate) run: Box<dyn Fn(u64) -> Result<Outcome> + Send + Sync>,
}

/// With this many tokens, every top-k drops some keys, and each of V4's compressors completes several blocks.
const TOKENS: usize = 23;
/// A prefill, a chunk and some decode steps. Of those, some complete a block of each compressor and some do not.
const STEPS: &[usize] = &[6, 5, 1, 1, 1, 3];

type ModelLaw = fn(&Subject) -> Result<Outcome>;

const CHUNKS: ModelLaw = |subject| chunks_equal_prefill(subject, STEPS);

/// The laws that every family obeys.
const OF_EVERY_MODEL: [(&str, ModelLaw); 7] = [
    ("decode-equals-prefill", CHUNKS),
    ("later-tokens-change-nothing", |subject| later_tokens_change_nothing(subject, 14)),
    ("sequences-are-independent", |subject| sequences_are_independent(subject, 3)),
    ("positions-are-relative", |subject| positions_are_relative(subject, 5000)),
    ("tensor-parallel", |subject| tensor_shards_recombine(subject, 2)),
    ("expert-parallel", |subject| expert_shards_recombine(subject, 4, 8)),
    ("pipeline-parallel", |subject| pipeline_stages_recombine(subject, 2, STEPS)),
];

/// Each family's preset, listed under the area that distinguishes the family.
fn families() -> [(&'static str, Family, Value); 6] {
    [
        ("mha", Family::V1, json!({"attention_bias": true})),
        ("routing", Family::V2, json!({})),
        ("mla", Family::V3, json!({"attention_bias": true})),
        ("indexer", Family::V32, json!({"indexer_types": ["full", "full", "shared"]})),
        ("v4", Family::V4, json!({})),
        ("v4.1", Family::V41, json!({})),
    ]
}

fn law(name: &str, run: impl Fn(u64) -> Result<Outcome> + Send + Sync + 'static) -> Law {
    Law { name: name.to_owned(), run: Box::new(run) }
}

fn on_preset(name: &str, family: Family, mut changes: Value, run: ModelLaw) -> Law {
    changes["moe_intermediate_size"] = 8.into(); // so that two ranks can share it
    law(name, move |seed| run(&Subject::new(small(family, changes.clone())?, TOKENS, seed)?))
}

/// A preset with the Hadamard transform and a quantised indexer and KV cache, as in DeepSeek's own code.
fn quantized(family: Family) -> Result<ModelSettings> {
    Ok(DEEPSEEK.adapt(&small(family, json!({}))?, DType::BF16))
}

fn rotary() -> Result<Rotary> {
    Ok(small(Family::V3, json!({}))?.layers[0].attention.rotary().clone())
}

pub(crate) fn laws() -> Vec<Law> {
    let llama_4 = json!({"llama_4_scaling": {"beta": 0.3, "original_max_position_embeddings": 5}});
    let no_query_rank = json!({"q_lora_rank": null});
    let window_only = json!({"compress_ratios": [0, 0, 0], "hc_mult": 3});
    let two_mtp_modules = json!({"num_nextn_predict_layers": 2});
    let absorbed = absorbed_equals_expanded;
    let fp8 = |rule| Quantizer::fp8(128, rule);
    let mut laws = vec![
        on_preset("mla/law/absorbed-equals-expanded", Family::V3, llama_4.clone(), absorbed),
        on_preset("mla/law/absorbed-equals-expanded-no-query-rank", Family::V2, no_query_rank, absorbed),
        on_preset("indexer/law/absorbed-equals-expanded", Family::V32, json!({}), absorbed),
        on_preset("rope/law/llama-4-decode-equals-prefill", Family::V3, llama_4, CHUNKS),
        on_preset("fp16/law/scaling-changes-epsilon", Family::V2, json!({}), |subject| {
            scaling_changes_epsilon(subject, 16.0)
        }),
        on_preset("hc/law/decode-equals-prefill", Family::V4, window_only, CHUNKS),
        on_preset("mtp/law/decode-equals-prefill", Family::V3, two_mtp_modules.clone(), CHUNKS),
        on_preset("mtp/law/v4-decode-equals-prefill", Family::V4, two_mtp_modules, CHUNKS),
        law("indexer/law/quantized-decode-equals-prefill", |seed| {
            CHUNKS(&Subject::new(quantized(Family::V32)?, TOKENS, seed)?)
        }),
        law("v4/law/quantized-decode-equals-prefill", |seed| {
            CHUNKS(&Subject::new(quantized(Family::V4)?, TOKENS, seed)?)
        }),
        law("v4.1/law/quantized-decode-equals-prefill", |seed| {
            CHUNKS(&Subject::new(quantized(Family::V41)?, TOKENS, seed)?)
        }),
        law("indexer/law/hadamard-keeps-products", |seed| {
            hadamard_keeps_products(&Probe::default(), 128, seed)
        }),
        law("rope/law/scores-depend-on-distance", |seed| {
            scores_are_relative(&Probe::default(), &rotary()?, 5000, seed)
        }),
        law("rope/law/layouts-agree", |seed| layouts_agree(&Probe::default(), &rotary()?, seed)),
        law("hc/law/handed-norm-factor", |seed| handed_norm_factor(&Probe::default(), 4, 24, seed)),
    ];
    for (name, shape, quantizer, height) in [
        ("fp8-ragged-blocks", [192, 300], fp8(ScaleRule::Quotient), 128),
        ("fp8-ragged-blocks-ue8m0", [192, 300], fp8(ScaleRule::PowerOfTwo), 128),
        ("fp4-packing", [9, 115], Quantizer::fp4(), 1),
    ] {
        let run = move |seed| blocks_are_independent(shape, quantizer, height, seed, |_| {});
        laws.push(law(&format!("formats/law/{name}"), run));
    }
    for (name, layout) in [
        ("cache-656", Fp8Cache::V32(ScaleRule::Quotient)),
        ("cache-656-ue8m0", Fp8Cache::V32(ScaleRule::PowerOfTwo)),
        ("cache-584", Fp8Cache::V4),
    ] {
        laws.push(law(&format!("formats/law/{name}"), move |seed| {
            cache_round_trips(layout, 16, seed, |_| {})
        }));
    }
    for (area, family, changes) in families() {
        laws.extend(
            OF_EVERY_MODEL
                .map(|(name, run)| on_preset(&format!("{area}/law/{name}"), family, changes.clone(), run)),
        );
    }
    laws
}
