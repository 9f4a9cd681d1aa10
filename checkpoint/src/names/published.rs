//! From the reference's weight names to those of published checkpoints.

use dsconform_reference::ModelSettings;

use super::rename;

/// Replacements within a layer for the hub layout of V1 to V3.2. The first whose pattern starts the name applies.
const HUB: &[(&str, &str)] = &[
    ("attn_norm", "input_layernorm"),
    ("ffn_norm", "post_attention_layernorm"),
    ("attn.wq_a", "self_attn.q_a_proj"),
    ("attn.wq_b", "self_attn.q_b_proj"),
    ("attn.wq", "self_attn.q_proj"),
    ("attn.q_norm", "self_attn.q_a_layernorm"),
    ("attn.wkv_a", "self_attn.kv_a_proj_with_mqa"),
    ("attn.wkv_b", "self_attn.kv_b_proj"),
    ("attn.kv_norm", "self_attn.kv_a_layernorm"),
    ("attn.wk", "self_attn.k_proj"),
    ("attn.wv", "self_attn.v_proj"),
    ("attn.wo", "self_attn.o_proj"),
    ("indexer.", "self_attn.indexer."),
    ("router.bias", "mlp.gate.e_score_correction_bias"),
    ("router.gate", "mlp.gate"),
    ("ffn.", "mlp."),
    ("norm", "shared_head.norm"),
];

/// The same for V4, whose published names are DeepSeek's own.
const NATIVE: &[(&str, &str)] = &[
    ("indexer.", "attn.indexer."),
    ("router.gate", "ffn.gate"),
    ("router.", "ffn.gate."),
    ("attn_hc.", "hc_attn_"),
    ("ffn_hc.", "hc_ffn_"),
    ("head_hc.", "hc_head_"),
    ("engram.q", "engram.q_weight"),
    ("engram.k", "engram.k_weight"),
];

const HUB_ENDINGS: &[(&str, &str)] = &[(".w1", ".gate_proj"), (".w2", ".down_proj"), (".w3", ".up_proj")];
const NATIVE_ENDINGS: &[(&str, &str)] = &[("_projection", "_fn"), ("_alpha", "_scale")];

/// Tensors that are plain parameters; every other name ends in `.weight`.
const BARE_ENDINGS: &[&str] =
    &["bias", "bias_vl", "_weight", "_fn", "_base", "_scale", "attn_sink", ".ape", "tid2eid"];

/// The name under which a published checkpoint of this model stores the reference's weight `name`.
pub fn published_name(settings: &ModelSettings, name: &str) -> String {
    if settings.family.has_native_names {
        return native_name(name);
    }
    with_suffix(match name.splitn(3, '.').collect::<Vec<_>>().as_slice() {
        [block, index, rest] => {
            // Prediction modules are stored as the layers after the last.
            let first = if *block == "mtp" { settings.layers.len() } else { 0 };
            format!("model.layers.{}.{}", first + index.parse().unwrap_or(0), rename(rest, HUB, HUB_ENDINGS))
        }
        ["embed"] => "model.embed_tokens".to_owned(),
        ["head"] => "lm_head".to_owned(),
        _ => format!("model.{name}"),
    })
}

/// The name that DeepSeek's own inference code gives to the reference's weight `name`.
pub(crate) fn native_name(name: &str) -> String {
    with_suffix(match name.splitn(3, '.').collect::<Vec<_>>().as_slice() {
        [block @ ("layers" | "mtp"), index, rest] => {
            format!("{block}.{index}.{}", rename(rest, NATIVE, NATIVE_ENDINGS))
        }
        _ => rename(name, NATIVE, NATIVE_ENDINGS),
    })
}

fn with_suffix(stem: String) -> String {
    if BARE_ENDINGS.iter().any(|ending| stem.ends_with(ending)) { stem } else { stem + ".weight" }
}
