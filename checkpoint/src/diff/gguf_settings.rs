//! What it takes to compare a GGUF's settings with a config's.

use serde_json::{Value, json};

/// Settings that a GGUF lacks, and that change nothing in a main model's text.
pub(super) const NOT_STORED: [&str; 3] = ["family", "blanks_first_embedding", "image_token"];

/// The ends of settings' paths, each with how llama.cpp comes by that setting.
const CAUSES: &[(&str, &str)] = &[
    ("yarn.mscale", "a GGUF does not store `mscale`, and llama.cpp derives it from `yarn_log_multiplier`"),
    (
        "yarn.mscale_all_dim",
        "llama.cpp derives it from `yarn_log_multiplier`, which must be a tenth of `mscale_all_dim`",
    ),
    ("yarn.beta_fast", "llama.cpp does not read YaRN's betas"),
    ("yarn.beta_slow", "llama.cpp does not read YaRN's betas"),
    ("router.scoring", "llama.cpp reads `expert_gating_func`, and takes a softmax without it"),
    ("router.groups", "llama.cpp reads `expert_group_count`, and has no groups without it"),
    ("router.kept_groups", "llama.cpp reads `expert_group_used_count`"),
    (
        "router.method",
        "llama.cpp scores a group by the sum of its best two experts, whenever `expert_group_count` is set",
    ),
    ("router.normalize", "llama.cpp reads `expert_weights_norm`, and does not normalise without it"),
    ("router.scale", "llama.cpp reads `expert_weights_scale`, and takes 1 without it"),
    ("rotary.layout", "llama.cpp always rotates neighbouring channels of MLA"),
];

pub(super) fn with_cause(line: String) -> String {
    match CAUSES.iter().find(|(path, _)| line.contains(&format!("{path}`"))) {
        Some((_, cause)) => format!("{line}; {cause}"),
        None => line,
    }
}

/// Rewrites a layer's settings so that two which compute the same are equal.
pub(super) fn keep_effects(settings: &mut Value) {
    let Some(keys) = settings.as_object_mut() else { return };
    keys.retain(|key, _| !NOT_STORED.contains(&key.as_str()));
    if let Some(router) = keys.get_mut("router")
        && (router["method"] == "greedy" || router["kept_groups"] == router["groups"])
    {
        (router["method"], router["groups"], router["kept_groups"]) = (json!("greedy"), json!(1), json!(1));
    }
    if let Some(yarn) = keys.get_mut("yarn").filter(|yarn| yarn.is_object()) {
        in_mscales(yarn);
    }
    keys.values_mut().for_each(keep_effects);
}

/// States YaRN's amplitude and its factor of the softmax scale through the two mscales alone.
fn in_mscales(yarn: &mut Value) {
    let number = |key: &str| yarn[key].as_f64();
    let slope = 0.1 * number("factor").map_or(0.0, f64::ln);
    if slope == 0.0 && number("amplitude").is_none_or(|amplitude| amplitude == 1.0) {
        *yarn = Value::Null;
    } else if slope > 0.0 {
        let gain = |key: &str| 1.0 + slope * number(key).unwrap_or(0.0);
        let amplitude = number("amplitude").unwrap_or(gain("mscale") / gain("mscale_all_dim"));
        let of_softmax = if yarn["scales_softmax"] == true { gain("mscale_all_dim") } else { 1.0 };
        let [mscale, all_dim] = [amplitude * of_softmax, of_softmax]
            .map(|gain| json!(((gain - 1.0) / slope * 1e5).round() / 1e5));
        (yarn["mscale"], yarn["mscale_all_dim"], yarn["amplitude"], yarn["scales_softmax"]) =
            (mscale, all_dim, Value::Null, json!(true));
    }
}
