//! The published models, and small ones whose settings expose what the published ones hide.

use dsconform_reference::{AttentionKind, Family, ModelSettings};
use serde_json::{Value, json};

use crate::{ConfigError, parse_config};

/// The published models that [`published`] knows.
pub const PUBLISHED: [&str; 11] = [
    "moe-16b",
    "v2-lite",
    "v2",
    "v3",
    "v3.2",
    "kimi-k2",
    "glm-5",
    "mistral-large-3",
    "v4-flash",
    "v4-pro",
    "v4.1-flash",
];

/// A model with the dimensions of a published one, by a name from [`PUBLISHED`].
pub fn published(name: &str) -> Option<ModelSettings> {
    parse_config(&published_keys(name)?.to_string()).ok()
}

/// The config of a published model. Each is its predecessor with some keys changed.
pub fn published_keys(name: &str) -> Option<Value> {
    let yarn = |factor: f64, length: usize, beta_fast: f64, mscale: f64| {
        json!({
            "type": "yarn", "factor": factor, "original_max_position_embeddings": length, "beta_fast": beta_fast,
            "mscale": mscale, "mscale_all_dim": mscale, "apply_yarn_scaling": name != "mistral-large-3",
        })
    };
    let ratios = |leading: usize, layers: usize| {
        Vec::from_iter((0..layers).map(|layer| if layer < 2 { leading } else { [4, 128][layer % 2] }))
    };
    let (base, changes) = match name {
        "moe-16b" => {
            return Some(json!({
                "model_type": "deepseek", "vocab_size": 102_400, "hidden_size": 2048, "num_hidden_layers": 28,
                "num_attention_heads": 16, "intermediate_size": 10_944, "first_k_dense_replace": 1,
                "n_routed_experts": 64, "n_shared_experts": 2, "num_experts_per_tok": 6, "moe_intermediate_size": 1408,
            }));
        }
        "v2-lite" => (
            "moe-16b",
            json!({
                "model_type": "deepseek_v2", "num_hidden_layers": 27, "kv_lora_rank": 512, "qk_nope_head_dim": 128,
                "qk_rope_head_dim": 64, "v_head_dim": 128, "rope_scaling": yarn(40.0, 4096, 32.0, 0.707),
            }),
        ),
        "v2" => (
            "v2-lite",
            json!({
                "hidden_size": 5120, "num_hidden_layers": 60, "num_attention_heads": 128, "q_lora_rank": 1536,
                "intermediate_size": 12_288, "n_routed_experts": 160, "moe_intermediate_size": 1536,
                "topk_method": "group_limited_greedy", "n_group": 8, "topk_group": 3, "routed_scaling_factor": 16,
            }),
        ),
        "v3" => (
            "v2",
            json!({
                "model_type": "deepseek_v3", "vocab_size": 129_280, "hidden_size": 7168, "num_hidden_layers": 61,
                "intermediate_size": 18_432, "first_k_dense_replace": 3, "n_routed_experts": 256, "n_shared_experts": 1,
                "num_experts_per_tok": 8, "moe_intermediate_size": 2048, "topk_method": "noaux_tc", "topk_group": 4,
                "routed_scaling_factor": 2.5, "num_nextn_predict_layers": 1, "rope_scaling": yarn(40.0, 4096, 32.0, 1.0),
            }),
        ),
        "v3.2" => (
            "v3",
            json!({
                "model_type": "deepseek_v32", "index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048,
            }),
        ),
        "kimi-k2" => (
            "v3",
            json!({
                "vocab_size": 163_840, "num_attention_heads": 64, "first_k_dense_replace": 1, "n_routed_experts": 384,
                "n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.827, "num_nextn_predict_layers": 0,
                "rope_theta": 50_000, "rope_scaling": yarn(32.0, 4096, 1.0, 1.0),
            }),
        ),
        "glm-5" => (
            "v3.2",
            json!({
                "model_type": "glm_moe_dsa", "vocab_size": 154_880, "hidden_size": 6144, "num_hidden_layers": 78,
                "num_attention_heads": 64, "q_lora_rank": 2048, "qk_nope_head_dim": 192, "v_head_dim": 256,
                "intermediate_size": 12_288, "n_group": 1, "topk_group": 1, "index_n_heads": 32, "rms_norm_eps": 1e-5,
                "rope_theta": 1e6, "rope_scaling": null,
            }),
        ),
        // From the fixture of vLLM's config reader, not from a published file.
        "mistral-large-3" => (
            "v3",
            json!({
                "vocab_size": 131_072, "intermediate_size": 16_384, "n_routed_experts": 128, "num_experts_per_tok": 4,
                "moe_intermediate_size": 4096, "scoring_func": "softmax", "topk_method": "greedy", "n_group": 1,
                "topk_group": 1, "routed_scaling_factor": 1, "rms_norm_eps": 1e-5, "num_nextn_predict_layers": 0,
                "rope_scaling": yarn(36.0, 8192, 32.0, 1.0),
                "llama_4_scaling": {"beta": 0.1, "original_max_position_embeddings": 8192},
            }),
        ),
        "v4-flash" => (
            "v3.2",
            json!({
                "model_type": "deepseek_v4", "hidden_size": 4096, "num_hidden_layers": 43, "num_attention_heads": 64,
                "head_dim": 512, "q_lora_rank": 1024, "o_groups": 8, "o_lora_rank": 1024, "sliding_window": 128,
                "compress_ratios": ratios(0, 43), "index_topk": 512, "num_experts_per_tok": 6, "num_hash_layers": 3,
                "n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.5, "swiglu_limit": 10, "hc_mult": 4,
                "hc_sinkhorn_iters": 20, "compress_rope_theta": 160_000, "rope_scaling": yarn(16.0, 65_536, 32.0, 1.0),
            }),
        ),
        "v4-pro" => (
            "v4-flash",
            json!({
                "hidden_size": 7168, "num_hidden_layers": 61, "num_attention_heads": 128, "q_lora_rank": 1536,
                "o_groups": 16, "compress_ratios": ratios(128, 61), "index_topk": 1024, "n_routed_experts": 384,
                "moe_intermediate_size": 3072, "routed_scaling_factor": 2.5,
            }),
        ),
        "v4.1-flash" => (
            "v4-flash",
            json!({
                "model_type": "deepseek_v41", "hidden_size": 5120, "num_hidden_layers": 40, "q_lora_rank": 1280,
                "n_routed_experts": 384, "moe_intermediate_size": 2304, "num_hash_layers": 0, "rms_norm_eps": 1e-20,
                "compress_ratios": ([&[0; 2][..], &[2; 18], &[1; 20]].concat()), "index_n_heads": 32,
                "kv_source_layer_ids": [2, 8, 14, 20], "index_source_layer_ids": [2, 8, 14, 20, 24, 28, 32, 36],
                "candidate_source_layer_id": 20, "candidate_topk_blocks": 2048, "candidate_block_size": 8,
                "engram_layer_ids": [1, 14], "engram_num_embeddings": [384_006_168, 384_016_682],
                "engram_max_ngram_size": 4, "engram_vocab_size": 16_000_000, "engram_n_heads": 8, "engram_head_dim": 256,
                "engram_pad_token_id": 2, "engram_compressed_vocab_size": 99_092,
                "image_token_id": 129_264, "vision_config": {"num_hidden_layers": 32},
            }),
        ),
        _ => return None,
    };
    Some(merged([published_keys(base)?, changes]))
}

/// The keys of all `parts`; a later value replaces an earlier one.
fn merged<const N: usize>(parts: [Value; N]) -> Value {
    Value::Object(parts.iter().flat_map(|part| part.as_object().cloned().unwrap_or_default()).collect())
}

/// A small model of `family`, with the config keys of `changes` replaced.
///
/// Its mscales and epsilons are unequal, YaRN's ramp lies inside the table, no two widths are alike, and every
/// top-k is selective after a dozen tokens.
pub fn small(family: Family, changes: Value) -> Result<ModelSettings, ConfigError> {
    parse_config(&small_keys(family, changes).to_string())
}

/// The config of [`small`].
pub fn small_keys(family: Family, changes: Value) -> Value {
    let common = json!({
        "vocab_size": 37, "hidden_size": 24, "intermediate_size": 20, "num_hidden_layers": 3,
        "num_attention_heads": 4, "rms_norm_eps": 1e-3,
        "n_routed_experts": 12, "n_shared_experts": 2, "moe_intermediate_size": 7, "num_experts_per_tok": 3,
        "norm_topk_prob": family.router.normalizes, "routed_scaling_factor": 2.5, "n_group": 4, "topk_group": 2,
        "rope_theta": 1000,
        "rope_scaling": {
            "type": "yarn", "factor": 8, "original_max_position_embeddings": 256,
            "beta_fast": 16, "beta_slow": 2, "mscale": 1.3, "mscale_all_dim": 0.6,
        },
    });
    let dense = json!({"first_k_dense_replace": 1});
    let queries = json!({"q_lora_rank": 14, "qk_rope_head_dim": 8});
    let latent = json!({"kv_lora_rank": 18, "qk_nope_head_dim": 10, "v_head_dim": 6});
    let indexer = json!({"index_n_heads": 9, "index_head_dim": 16, "index_topk": 5});
    let compressed = json!({
        "scoring_func": "sqrtsoftplus", "n_group": 1, "topk_group": 1, "swiglu_limit": 1.5,
        "head_dim": 20, "sliding_window": 5, "o_groups": 2, "o_lora_rank": 11, "num_key_value_heads": 1,
        "compress_rope_theta": 4000, "hc_mult": 4, "hc_sinkhorn_iters": 5, "hc_eps": 1e-4,
    });
    // A key that the family does not read is a problem of the config.
    let blocks = match family.attention {
        AttentionKind::MultiHead => dense,
        AttentionKind::Latent => merged([dense, queries, latent]),
        AttentionKind::SparseLatent => merged([dense, queries, latent, indexer]),
        AttentionKind::Compressed | AttentionKind::SharedCompressed => merged([queries, indexer, compressed]),
    };
    let own = match family {
        Family::V1 => json!({
            "model_type": "deepseek", "num_key_value_heads": 2, "rope_scaling": null, "routed_scaling_factor": 1,
        }),
        Family::V2 => json!({"model_type": "deepseek_v2", "topk_method": "group_limited_greedy"}),
        Family::V3 => json!({"model_type": "deepseek_v3", "num_nextn_predict_layers": 1}),
        Family::V32 => json!({"model_type": "deepseek_v32", "num_nextn_predict_layers": 1}),
        Family::V4 => json!({
            "model_type": "deepseek_v4", "num_nextn_predict_layers": 1, "num_hash_layers": 1, "index_topk": 2,
            "compress_ratios": [0, 4, 7, 0],
        }),
        Family::V41 => json!({
            "model_type": "deepseek_v41", "num_hidden_layers": 6, "compress_ratios": [0, 2, 2, 1, 1, 1], "index_topk": 3,
            "kv_source_layer_ids": [1, 3], "index_source_layer_ids": [1, 3, 4],
            "candidate_source_layer_id": 3, "candidate_topk_blocks": 2, "candidate_block_size": 3,
            "engram_layer_ids": [1, 3], "engram_num_embeddings": [112, 252], "engram_vocab_size": 11,
            "engram_max_ngram_size": 4, "engram_n_heads": 2, "engram_head_dim": 6, "engram_pad_token_id": 2,
            "engram_compressed_vocab_size": 29, "image_token_id": 36, "vision_config": {"num_hidden_layers": 1},
        }),
        _ => panic!("{} has no small preset", family.name),
    };
    merged([common, blocks, own, changes])
}
