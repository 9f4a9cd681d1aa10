//! From each spelling of a config to the hub's.

use dsconform_reference::Family;
use dsconform_reference::blocks::routing::Method;
use serde_json::{Value, json};

use super::remarks::Remarks;
use super::values::{Kind, OneOf, excerpt, number};
use super::{ConfigError, Object, Result, require};

/// Who wrote a config.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Dialect {
    /// The model hub, and transformers 4 and 5.
    Hub,
    /// DeepSeek's `inference/` code.
    Native,
    /// Mistral's `params.json`.
    Mistral,
}

/// Other names, and the hub's for the same thing. A dot leads into a section.
type Renames = &'static [(&'static str, &'static str)];

const HUB: Renames = &[
    ("num_local_experts", "n_routed_experts"),
    ("num_experts", "n_routed_experts"),
    ("num_shared_experts", "n_shared_experts"),
    ("q_head_dim", "qk_head_dim"),
    ("num_mtp_layers", "num_nextn_predict_layers"),
    ("compression_config", "quantization_config"),
];

const NATIVE: Renames = &[
    ("dim", "hidden_size"),
    ("inter_dim", "intermediate_size"),
    ("moe_inter_dim", "moe_intermediate_size"),
    ("n_layers", "num_hidden_layers"),
    ("n_heads", "num_attention_heads"),
    ("n_dense_layers", "first_k_dense_replace"),
    ("n_activated_experts", "num_experts_per_tok"),
    ("route_scale", "routed_scaling_factor"),
    ("score_func", "scoring_func"),
    ("n_expert_groups", "n_group"),
    ("n_limited_groups", "topk_group"),
    ("window_size", "sliding_window"),
    ("norm_eps", "rms_norm_eps"),
    ("rope_head_dim", "qk_rope_head_dim"),
    ("n_hash_layers", "num_hash_layers"),
    ("n_mtp_layers", "num_nextn_predict_layers"),
    ("kv_source_layers", "kv_source_layer_ids"),
    ("index_source_layers", "index_source_layer_ids"),
    ("candidate_source_layer", "candidate_source_layer_id"),
    ("engram_pad_id", "engram_pad_token_id"),
];

const MISTRAL: Renames = &[
    ("dim", "hidden_size"),
    ("hidden_dim", "intermediate_size"),
    ("n_layers", "num_hidden_layers"),
    ("n_heads", "num_attention_heads"),
    ("n_kv_heads", "num_key_value_heads"),
    ("norm_eps", "rms_norm_eps"),
    ("activation", "hidden_act"),
    ("tied_embeddings", "tie_word_embeddings"),
    ("quantization", "quantization_config"),
    ("moe.route_every_n", "moe_layer_freq"),
    ("moe.first_k_dense_replace", "first_k_dense_replace"),
    ("moe.num_experts_per_tok", "num_experts_per_tok"),
    ("moe.num_experts", "n_routed_experts"),
    ("moe.expert_hidden_dim", "moe_intermediate_size"),
    ("moe.routed_scale", "routed_scaling_factor"),
    ("moe.num_shared_experts", "n_shared_experts"),
    ("moe.num_expert_groups", "n_group"),
    ("moe.num_expert_groups_per_tok", "topk_group"),
];

const MODEL_TYPES: OneOf<Family> = OneOf(&[
    ("deepseek", Family::V1),
    ("deepseek_v2", Family::V2),
    ("deepseek_v3", Family::V3),
    ("kimi_k2", Family::V3),
    ("mistral4", Family::V3),
    ("glm4_moe_lite", Family::V3),
    ("sarvam_mla", Family::V3),
    ("youtu", Family::V3),
    ("deepseek_v32", Family::V32),
    ("glm_moe_dsa", Family::V32),
    ("deepseek_v4", Family::V4),
    ("deepseek_v41", Family::V41),
    ("deepseek_v41_text", Family::V41),
]);

/// Relatives that the reference cannot run, each with the blocks that it lacks.
const OTHER_BLOCKS: OneOf<&str> = OneOf(&[
    ("kimi_linear", KDA),
    ("kimi_k3", KDA),
    ("bailing_hybrid", KDA),
    ("glm5_next", KDA),
    ("glm5_next_text", KDA),
    ("longcat_flash", "identity experts, and layers with two attention blocks around one MoE"),
    ("mistral_large4", "MLA layers that read an earlier layer's latent, or have no RoPE"),
    ("hy_v4", "an output gate on attention, and hyper-connections without Sinkhorn"),
    ("axk1", "a norm on the output of each MoE block"),
    ("axk2", "gated norms"),
]);
const KDA: &str = "Kimi Delta Attention (KDA), a linear attention";

const ARCHITECTURES: OneOf<Family> = OneOf(&[
    ("DeepseekForCausalLM", Family::V1),
    ("DeepseekV2ForCausalLM", Family::V2),
    ("DeepseekV3ForCausalLM", Family::V3),
    ("Glm4MoeLiteForCausalLM", Family::V3),
    ("SarvamMLAForCausalLM", Family::V3),
    ("YoutuForCausalLM", Family::V3),
    ("DeepseekV32ForCausalLM", Family::V32),
    ("GlmMoeDsaForCausalLM", Family::V32),
    ("DeepseekV4ForCausalLM", Family::V4),
    ("DeepseekV41ForCausalLM", Family::V41),
]);

/// What a multimodal wrapper may state on behalf of its language model.
const INHERITED: [&str; 7] = [
    "quantization_config",
    "quantization",
    "dtype",
    "torch_dtype",
    "tie_word_embeddings",
    "vision_config",
    "image_token_id",
];

/// A config's keys in the hub's spelling.
#[derive(Clone, Debug)]
pub(super) struct Normalized {
    pub(super) keys: Object,
    pub(super) dialect: Dialect,
    pub(super) family: Family,
}

impl Dialect {
    fn of(keys: &Object) -> Self {
        let has = |names: &[&str]| names.iter().any(|name| keys.contains_key(*name));
        match has(&["dim", "n_layers"]) {
            false => Self::Hub,
            true if has(&["moe", "hidden_dim"]) => Self::Mistral,
            true => Self::Native,
        }
    }

    fn renames(self) -> Renames {
        match self {
            Self::Hub => HUB,
            Self::Native => NATIVE,
            Self::Mistral => MISTRAL,
        }
    }
}

impl Normalized {
    pub(super) fn new(keys: Object, remarks: &Remarks) -> Result<Self> {
        let mut keys = language_model(keys, remarks);
        let dialect = Dialect::of(&keys);
        if let Some(Value::Object(moe)) = (dialect == Dialect::Mistral).then(|| keys.remove("moe")).flatten()
        {
            keys.extend(moe.into_iter().map(|(key, value)| (format!("moe.{key}"), value)));
        }
        for (other, hub) in dialect.renames() {
            let Some(value) = keys.remove(*other) else { continue };
            let kept = keys.entry(*hub).or_insert(value.clone());
            require!(
                same(kept, &value),
                "`{other}` is {} and `{hub}` is {}, but they are one setting",
                excerpt(&value),
                excerpt(kept)
            );
        }
        let family = match dialect {
            Dialect::Hub => hub_family(&keys, remarks)?,
            Dialect::Native => native_family(&keys)?,
            Dialect::Mistral => {
                require!(keys.contains_key("kv_lora_rank"), "this Mistral model has no latent attention");
                Family::V3
            }
        };
        let mut model = Self { keys, dialect, family };
        for (key, value) in model.implied().as_object().into_iter().flatten() {
            if key != "first_k_dense_replace" || !model.keys.contains_key("mlp_layer_types") {
                model.keys.entry(key).or_insert(value.clone());
            }
        }
        Ok(model)
    }

    /// The name that this dialect gives the hub's `key`.
    pub(super) fn spelling(&self, key: &str) -> String {
        let renames = if self.dialect == Dialect::Hub { &[] } else { self.dialect.renames() };
        renames.iter().find(|(_, hub)| *hub == key).map_or(key, |(other, _)| other).to_owned()
    }

    /// The settings that a model's own code fixes, so that its configs need not state them.
    fn implied(&self) -> Value {
        let softmax = json!({"scoring_func": "softmax", "topk_method": "noaux_tc", "moe.use_load_balancing_bias": false});
        let model_type = self.keys.get("model_type").and_then(Value::as_str);
        match (self.dialect, self.family, model_type) {
            (Dialect::Mistral, ..) => json!({
                "scoring_func": "softmax", "topk_method": "group_limited_greedy", "norm_topk_prob": true,
            }),
            (Dialect::Native, Family::V4 | Family::V41, _) => json!({
                "norm_topk_prob": true, "num_nextn_predict_layers": 1, "n_group": 1, "topk_group": 1,
            }),
            (Dialect::Native, family, _) => json!({
                "topk_method": if family.router.method == Method::NoauxTc { "noaux_tc" } else { "group_limited_greedy" },
                "norm_topk_prob": family.router.normalizes, "n_group": 1, "topk_group": 1,
            }),
            (_, Family::V1, _) => json!({"routed_scaling_factor": 1, "n_group": 1, "topk_group": 1}),
            (_, Family::V4 | Family::V41, _) => json!({"n_group": 1, "topk_group": 1}),
            (.., Some("mistral4")) => softmax,
            // The engines' defaults in the profiles are those of DeepSeek's own config classes.
            (.., Some("glm4_moe_lite")) => json!({
                "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.8,
                "n_shared_experts": 1, "rms_norm_eps": 1e-5, "q_lora_rank": 768,
            }),
            (.., Some("sarvam_mla")) => json!({
                "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.5,
                "n_shared_experts": 1, "q_lora_rank": 0,
            }),
            (.., Some("youtu")) => {
                json!({"n_routed_experts": 0, "tie_word_embeddings": true, "q_lora_rank": 1536})
            }
            (.., Some("glm_moe_dsa")) => json!({"indexer_rope_interleave": true}),
            _ => Value::Null,
        }
    }
}

/// Whether two values are equal, however their numbers are spelled.
pub(super) fn same(a: &Value, b: &Value) -> bool {
    a == b || number(a).is_some_and(|a| Some(a) == number(b))
}

/// The `text_config` of a multimodal model, or else the config itself.
fn language_model(mut outer: Object, remarks: &Remarks) -> Object {
    let Some(Value::Object(mut inner)) = outer.remove("text_config") else { return outer };
    remarks.note("the language model is read from `text_config`");
    for key in INHERITED {
        let Some(value) = outer.remove(key).filter(|value| !value.is_null()) else { continue };
        match inner.get(key).filter(|own| !own.is_null()) {
            Some(own) if same(own, &value) => {}
            Some(_) => remarks
                .problem(format!("`{key}` differs inside and outside `text_config`; the inner one is used")),
            None => drop(inner.insert(key.to_owned(), value)),
        }
    }
    inner
}

fn hub_family(keys: &Object, remarks: &Remarks) -> Result<Family> {
    let architecture = keys.get("architectures").and_then(|names| ARCHITECTURES.read(&names[0]).ok());
    let Some(model_type) = keys.get("model_type").filter(|name| !name.is_null()) else {
        let cause = "this is not a model config: it has neither `model_type` nor DeepSeek's `dim`";
        let family = architecture.ok_or_else(|| ConfigError(cause.to_owned()))?;
        remarks.note("`model_type` is missing; the family is taken from `architectures`");
        return Ok(family);
    };
    if let Ok(blocks) = OTHER_BLOCKS.read(model_type) {
        let name = excerpt(model_type);
        return Err(ConfigError(format!(
            "`model_type` is {name}, which needs what the reference lacks: {blocks}"
        )));
    }
    match (MODEL_TYPES.read(model_type), architecture) {
        // V3.2 is often relabelled as V3 for loaders that do not know it.
        (Ok(Family::V3), Some(Family::V32)) => Ok(Family::V32),
        (Ok(family), other) => {
            if other.is_some_and(|other| other != family) {
                remarks.problem("`architectures` names another family than `model_type`, which is used");
            }
            Ok(family)
        }
        (Err(_), Some(family)) => {
            remarks
                .problem(format!("`model_type` {} is unknown; `architectures` is used", excerpt(model_type)));
            Ok(family)
        }
        (Err(known), None) => Err(ConfigError(format!(
            "`model_type` is {}, which is not a DeepSeek-family model: it must be {known}",
            excerpt(model_type)
        ))),
    }
}

/// Native configs name no family, so it follows from the blocks that they describe.
fn native_family(keys: &Object) -> Result<Family> {
    let has = |names: &[&str]| names.iter().any(|name| keys.contains_key(*name));
    if has(&["kv_source_layer_ids", "engram_layer_ids"]) {
        return Ok(Family::V41);
    }
    if has(&["hc_mult", "compress_ratios", "o_groups"]) {
        return Ok(Family::V4);
    }
    require!(
        has(&["kv_lora_rank", "n_routed_experts", "num_experts_per_tok"]),
        "this is not a DeepSeek-family model: it has neither `kv_lora_rank` nor experts"
    );
    Ok(match keys.get("scoring_func").and_then(Value::as_str) {
        _ if has(&["index_topk", "index_n_heads"]) => Family::V32,
        Some(scoring) if !scoring.eq_ignore_ascii_case("softmax") => Family::V3,
        _ => Family::V2,
    })
}
