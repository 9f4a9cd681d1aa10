//! Small models whose settings expose what the published ones hide.

use dsconform_reference::{Family, ModelSettings};
use serde_json::{Value, json};

use crate::{ConfigError, parse_config};

/// A small model of `family`, with the config keys of `changes` replaced.
///
/// Its mscales and epsilons are unequal, YaRN's ramp lies inside the table, no two widths are alike, and every
/// top-k is selective after a dozen tokens.
pub fn small(family: Family, changes: Value) -> Result<ModelSettings, ConfigError> {
    let common = json!({
        "vocab_size": 37, "hidden_size": 24, "intermediate_size": 20, "num_hidden_layers": 3,
        "num_attention_heads": 4, "rms_norm_eps": 1e-3, "first_k_dense_replace": 1,
        "n_routed_experts": 12, "n_shared_experts": 2, "moe_intermediate_size": 7, "num_experts_per_tok": 3,
        "norm_topk_prob": family >= Family::V3, "routed_scaling_factor": 2.5, "n_group": 4, "topk_group": 2,
        "q_lora_rank": 14, "kv_lora_rank": 18, "qk_nope_head_dim": 10, "qk_rope_head_dim": 8, "v_head_dim": 6,
        "index_n_heads": 9, "index_head_dim": 16, "index_topk": 5, "rope_theta": 1000,
        "rope_scaling": {
            "type": "yarn", "factor": 8, "original_max_position_embeddings": 256,
            "beta_fast": 16, "beta_slow": 2, "mscale": 1.3, "mscale_all_dim": 0.6,
        },
    });
    let own = match family {
        Family::V1 => json!({
            "model_type": "deepseek", "num_key_value_heads": 2, "rope_scaling": null, "routed_scaling_factor": 1,
        }),
        Family::V2 => json!({"model_type": "deepseek_v2", "topk_method": "group_limited_greedy"}),
        Family::V3 => json!({"model_type": "deepseek_v3", "num_nextn_predict_layers": 1}),
        Family::V32 => json!({"model_type": "deepseek_v32", "num_nextn_predict_layers": 1}),
        Family::V4 => json!({
            "model_type": "deepseek_v4", "num_nextn_predict_layers": 1, "first_k_dense_replace": 0,
            "scoring_func": "sqrtsoftplus", "n_group": 1, "topk_group": 1, "num_hash_layers": 1, "swiglu_limit": 1.5,
            "head_dim": 20, "sliding_window": 5, "o_groups": 2, "o_lora_rank": 11, "index_topk": 2,
            "compress_ratios": [0, 4, 7, 0], "compress_rope_theta": 4000,
            "hc_mult": 4, "hc_sinkhorn_iters": 5, "hc_eps": 1e-4,
        }),
    };
    let keys =
        [common, own, changes].into_iter().flat_map(|part| part.as_object().cloned().unwrap_or_default());
    parse_config(&Value::Object(keys.collect()).to_string())
}
