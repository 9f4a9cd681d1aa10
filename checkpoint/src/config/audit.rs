//! Keys that nothing reads, and that might change the numbers in some engine.

use dsconform_reference::AttentionKind;
use serde_json::Value;

use super::Object;
use super::dialect::{Dialect, Normalized};
use super::remarks::Remarks;
use super::values::{excerpt, number};

// Each list is names separated by spaces. A `*` at either end of a name matches anything.

const EVERY_FAMILY: &str = "model_type architectures vocab_size hidden_size intermediate_size num_hidden_layers \
    num_attention_heads num_key_value_heads head_dim hidden_act rms_norm_eps tie_word_embeddings attention_bias \
    mlp_bias rope_theta rope_scaling rope_parameters num_nextn_predict_layers n_routed_experts n_shared_experts \
    moe_intermediate_size num_experts_per_tok moe_layer_freq mlp_layer_types n_group topk_group topk_method \
    scoring_func norm_topk_prob routed_scaling_factor moe.use_load_balancing_bias \
    dtype torch_dtype quantization_config quantization scale_fmt scale_dtype expert_dtype";
const BEFORE_V4: &str = "first_k_dense_replace";
const LATENT: &str = "q_lora_rank kv_lora_rank qk_nope_head_dim qk_rope_head_dim qk_head_dim v_head_dim \
    rope_interleave llama_4_scaling";
const INDEXER: &str = "index_n_heads index_head_dim index_topk";
const V32: &str = "indexer_rope_interleave indexer_types index_topk_pattern index_topk_freq index_skip_topk_offset \
    index_share_for_mtp_iteration";
const COMPRESSED: &str = "q_lora_rank qk_rope_head_dim partial_rotary_factor sliding_window compress_ratios \
    compress_rope_theta o_groups o_lora_rank swiglu_limit hc_mult hc_eps hc_sinkhorn_iters dspark_* qk_nope_head_dim \
    rope_interleave compress_rope_parameters";
const V4: &str = "compress_rates layer_types num_hash_layers";
const V41: &str = "kv_source_layer_ids index_source_layer_ids candidate_source_layer_id candidate_topk_blocks \
    candidate_block_size engram_layer_ids engram_num_embeddings engram_vocab_size engram_n_heads engram_head_dim \
    engram_compressed_vocab_size vision_*";
const NATIVE: &str = "original_seq_len rope_factor beta_fast beta_slow mscale";
const MISTRAL: &str =
    "yarn moe.expert_parallel moe.expert_model_parallel moe.renorm_strategy vision_encoder multimodal";

/// Training, sampling, tokenising, precision and bookkeeping: none changes what a forward pass computes.
const HARMLESS: &str = "_* *_token_id *_dropout *_version auto_map name_or_path *initializer_range use_cache \
    pretraining_tp ep_size max_position_embeddings max_seq_len max_batch_size aux_loss_alpha seq_aux \
    router_aux_loss_coef router_jitter_noise moe_router_dtype output_* return_dict* id2label label2id \
    attn_implementation tokenizer_class prefix problem_type finetuning_task task_specific_params is_decoder \
    chunk_size_feed_forward torchscript use_bfloat16 tf_legacy_loss unsloth_* vision_config do_sample temperature \
    top_k top_p typical_p *_penalty max_length min_length num_beams num_beam_groups num_return_sequences \
    early_stopping *_ngram_size bad_words_ids *suppress_tokens remove_invalid_values";

const ROTARY: &str = "type rope_type rope_theta factor original_max_position_embeddings max_position_embeddings \
    beta_fast beta_slow mscale mscale_all_dim attention_factor apply_yarn_scaling truncate llama_4_scaling_beta \
    partial_rotary_factor main compress";
const MISTRAL_YARN: &str = "factor original_max_position_embeddings alpha beta apply_scale";

/// The layer types that mean what the family implies anyway.
const USUAL_LAYERS: [&str; 3] = ["full_attention", "indexed_attention", "deepseek_sparse_attention"];

pub(super) fn unknown_keys(model: &Normalized, remarks: &Remarks) {
    let mut known = vec![EVERY_FAMILY, HARMLESS];
    known.extend_from_slice(match model.family.attention {
        AttentionKind::MultiHead => &[BEFORE_V4],
        AttentionKind::Latent => &[BEFORE_V4, LATENT],
        AttentionKind::SparseLatent => &[BEFORE_V4, LATENT, INDEXER, V32],
        AttentionKind::Compressed => &[INDEXER, COMPRESSED, V4],
        AttentionKind::SharedCompressed => &[INDEXER, COMPRESSED, V41],
    });
    known.extend(match model.dialect {
        Dialect::Hub => None,
        Dialect::Native => Some(NATIVE),
        Dialect::Mistral => Some(MISTRAL),
    });
    report(&model.keys, "", &known, remarks);

    let sections = [
        ("rope_scaling", ROTARY),
        ("rope_parameters", ROTARY),
        ("rope_parameters.main", ROTARY),
        ("rope_parameters.compress", ROTARY),
        ("compress_rope_parameters", ROTARY),
        ("yarn", MISTRAL_YARN),
        ("llama_4_scaling", "beta original_max_position_embeddings"),
    ];
    for (path, known) in sections {
        if let Some(section) = path.split('.').try_fold(&model.keys, |keys, key| keys.get(key)?.as_object()) {
            report(section, &format!("{path}."), &[known], remarks);
        }
    }
}

fn report(keys: &Object, prefix: &str, known: &[&str], remarks: &Remarks) {
    let patterns = Vec::from_iter(known.iter().flat_map(|list| list.split_whitespace()));
    for (key, value) in keys {
        if !is_inert(key, value) && !patterns.iter().any(|pattern| matches(pattern, key)) {
            let setting = format!("`{prefix}{}` is {}", excerpt(key), excerpt(value));
            remarks.problem(format!("{setting}, which is not applied here, and could change the numbers"));
        }
    }
}

fn matches(pattern: &str, key: &str) -> bool {
    match (pattern.strip_prefix('*'), pattern.strip_suffix('*')) {
        (Some(ending), _) => key.ends_with(ending),
        (_, Some(start)) => key.starts_with(start),
        _ => key == pattern,
    }
}

/// Whether the value leaves off whatever its key might turn on.
fn is_inert(key: &str, value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => true,
        Value::Object(object) => object.is_empty(),
        Value::Array(list) if key == "layer_types" => {
            list.iter().all(|kind| USUAL_LAYERS.iter().any(|usual| kind == usual))
        }
        _ if key == "num_hash_layers" => number(value) == Some(0.0),
        _ => (key.ends_with("_factor") || key == "gate_temp") && number(value) == Some(1.0),
    }
}
