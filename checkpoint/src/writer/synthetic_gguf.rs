//! Full-size GGUF files of random weights, in the types that `llama-quantize` gives V3 under Q4_K_M.

use std::path::{Path, PathBuf};

use dsconform_reference::stage::has_ending;
use dsconform_reference::{Role, WeightSpec, weight_specs};
use dsconform_tensor::{DType, Generator};
use serde_json::{Value, json};

use super::common::unwritable;
use super::encoding::encode;
use super::gguf::{GgufFile, GgufTensor};
use crate::arrangement::rearranged;
use crate::error::Result;
use crate::gguf::Gguf;
use crate::names::split_expert;
use crate::store::Container;
use crate::{BlockType, WeightFormat, parse_config};

/// The blocks that are drawn for each tensor, and then repeated.
const DRAWN_BLOCKS: usize = 1 << 10;

/// The hub's keys of a V3 config, and llama.cpp's.
const KEYS: &[(&str, &str)] = &[
    ("num_hidden_layers", "block_count"),
    ("hidden_size", "embedding_length"),
    ("intermediate_size", "feed_forward_length"),
    ("first_k_dense_replace", "leading_dense_block_count"),
    ("num_attention_heads", "attention.head_count"),
    ("q_lora_rank", "attention.q_lora_rank"),
    ("kv_lora_rank", "attention.kv_lora_rank"),
    ("kv_lora_rank", "attention.value_length"),
    ("v_head_dim", "attention.value_length_mla"),
    ("qk_rope_head_dim", "rope.dimension_count"),
    ("moe_intermediate_size", "expert_feed_forward_length"),
    ("n_routed_experts", "expert_count"),
    ("n_shared_experts", "expert_shared_count"),
    ("num_experts_per_tok", "expert_used_count"),
];

/// Writes the main layers of a V3 config as `STEM.gguf` or its `splits`, with a tokenizer of the real size. Unless it
/// `has_values`, its data is a hole in sparse files. Returns the first file.
pub fn write_synthetic_gguf(
    stem: &Path,
    config_text: &str,
    splits: usize,
    has_values: bool,
) -> Result<PathBuf> {
    let mut settings = parse_config(config_text).map_err(|error| unwritable(stem, error))?;
    settings.prediction_layers.clear();
    let config: Value = serde_json::from_str(config_text).map_err(|error| unwritable(stem, error))?;
    let with_rope = |key: &str| {
        json!([key, "qk_rope_head_dim"].iter().flat_map(|&own| config[own].as_u64()).sum::<u64>())
    };
    let derived = [
        ("attention.key_length", with_rope("kv_lora_rank")),
        ("attention.key_length_mla", with_rope("qk_nope_head_dim")),
        ("attention.head_count_kv", json!(1)),
        ("attention.layer_norm_rms_epsilon", json!(settings.epsilon)),
        ("expert_gating_func", json!(2)),
    ];
    let keys = KEYS.iter().map(|&(hub, own)| (own, config[hub].clone())).chain(derived);
    let mut file = GgufFile {
        metadata: keys.map(|(key, value)| (format!("deepseek2.{key}"), value)).collect(),
        tensors: Vec::new(),
    };
    file.metadata.insert("general.architecture".to_owned(), json!("deepseek2"));
    for list in ["tokens", "merges"] {
        file.metadata.insert(
            format!("tokenizer.ggml.{list}"),
            (0..settings.vocabulary).map(|id| format!("word {id}")).collect(),
        );
    }

    let split = rearranged(&settings, true, |name| has_ending(name, "wk_b"));
    let mut random = Generator::new(0, "synthetic");
    let experts = config["n_routed_experts"].as_u64().unwrap_or(0) as usize;
    for spec in weight_specs(&settings)
        .iter()
        .filter(|spec| split_expert(&spec.name).is_none_or(|(_, index, _)| index == 0))
    {
        for piece in split.get(&spec.name).map_or(std::slice::from_ref(spec), |(_, pieces)| pieces) {
            let format = format_of(piece);
            file.tensors.push(GgufTensor {
                name: Gguf.usual_name(&settings, &piece.name),
                format,
                shape: split_expert(&piece.name)
                    .map(|_| experts)
                    .into_iter()
                    .chain(piece.shape.iter().copied())
                    .collect(),
                bytes: if has_values { drawn(format, &mut random) } else { Vec::new() },
            });
        }
    }
    file.write(stem, splits).map_err(|error| unwritable(stem, error))
}

fn format_of(spec: &WeightSpec) -> WeightFormat {
    let name = match spec.name.rsplit('.').next() {
        _ if spec.role != Role::Matrix || has_ending(&spec.name, "router.gate") => "F32",
        Some("wk_b") => "Q5_0",
        Some("w2" | "head") => "Q6_K",
        _ => "Q4_K",
    };
    BlockType::named(name).map_or(WeightFormat::Plain(DType::F32), WeightFormat::Blocks)
}

fn drawn(format: WeightFormat, random: &mut Generator) -> Vec<u8> {
    let WeightFormat::Blocks(kind) = format else {
        return encode(DType::F32, &Vec::from_iter((0..DRAWN_BLOCKS).map(|_| 1.0 + 0.1 * random.bell())));
    };
    // Any two bytes below 0x10 are a small float16, wherever a block keeps its scales.
    (0..DRAWN_BLOCKS * kind.bytes()).map(|_| 1 + random.below(15) as u8).collect()
}
