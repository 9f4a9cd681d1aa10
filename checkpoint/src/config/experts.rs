//! The settings of a layer's feed-forward part.

use dsconform_reference::blocks::moe::Experts;
use dsconform_reference::blocks::routing::{Method, Router, Scoring};
use dsconform_reference::{Family, FeedForward};

use super::dialect::Dialect;
use super::keys::{Keys, LAYERS, Layer, WIDTH};
use super::values::{Flag, OneOf};
use super::{Result, require_divisor};

const EXPERTS: usize = 1 << 16;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Dense,
    Scored,
    Hashed,
}

const KINDS: OneOf<Kind> = OneOf(&[
    ("dense", Kind::Dense),
    ("sparse", Kind::Scored),
    ("moe", Kind::Scored),
    ("hash_moe", Kind::Hashed),
]);
const SCORINGS: OneOf<Scoring> = OneOf(&[
    ("softmax", Scoring::Softmax),
    ("sigmoid", Scoring::Sigmoid),
    ("sqrtsoftplus", Scoring::SqrtSoftplus),
]);
const METHODS: OneOf<Method> = OneOf(&[
    ("greedy", Method::Greedy),
    ("gready", Method::Greedy), // the default of DeepSeek's own V2 config class
    ("group_limited_greedy", Method::GroupLimitedGreedy),
    ("noaux_tc", Method::NoauxTc),
]);

pub(super) fn feed_forward(keys: Keys, layer: Layer) -> Result<FeedForward> {
    let routed = routed_experts(keys)?;
    let kind = if routed == 0 { Kind::Dense } else { kind(keys, layer)? };
    if kind == Kind::Dense {
        return Ok(FeedForward::Dense { width: keys.need("intermediate_size", WIDTH)? });
    }
    let router = router(keys, routed)?;
    let biased = keys.or("moe.use_load_balancing_bias", Flag, router.method == Method::NoauxTc)?;
    let is_native_v3 = keys.dialect() == Dialect::Native && !keys.family().has_native_names;
    if is_native_v3 && biased && keys.need("hidden_size", WIDTH)? != 7168 {
        keys.remarks.note(
            "DeepSeek's code gives the router its correction bias only when `dim` is 7168; it is used here",
        );
    }
    let limit =
        if keys.family().clamps_swiglu { keys.assume("swiglu_limit", 0.0..=f64::MAX, 0.0)? } else { 0.0 };
    Ok(FeedForward::Experts(Experts {
        routed,
        shared: keys.assume("n_shared_experts", 0..=64usize, 0)?,
        width: keys.need("moe_intermediate_size", WIDTH)?,
        router,
        biased,
        hashed: kind == Kind::Hashed,
        image_token: keys.image_token()?,
        limit: Some(limit).filter(|&limit| limit > 0.0),
    }))
}

/// A config that describes experts must count them, since engines assume 64, 256 or none.
fn routed_experts(keys: Keys) -> Result<usize> {
    const KEY: &str = "n_routed_experts";
    let has_default = keys.profile.is_some_and(|profile| profile.default_for(keys.family(), KEY).is_some());
    if keys.object.contains_key(KEY) || has_default || !keys.object.contains_key("num_experts_per_tok") {
        keys.assume(KEY, 0..=EXPERTS, 0)
    } else {
        keys.need(KEY, 0..=EXPERTS)
    }
}

/// transformers 5 lists the kinds; older configs, and other engines, count the leading layers.
fn kind(keys: Keys, layer: Layer) -> Result<Kind> {
    let hashes = keys.family().router.hashes_leading_layers;
    if keys.family() == Family::V41 {
        return Ok(Kind::Scored);
    }
    let key = if hashes { "num_hash_layers" } else { "first_k_dense_replace" };
    let counted = || {
        let is_leading = layer.index < keys.assume(key, 0..=LAYERS, 0)?;
        let is_skipped = !layer.index.is_multiple_of(keys.or("moe_layer_freq", 1..=LAYERS, 1)?);
        Ok(match hashes {
            true if is_leading && layer.is_main() => Kind::Hashed,
            false if is_leading || is_skipped => Kind::Dense,
            _ => Kind::Scored,
        })
    };
    let Some(listed) = keys.of_layer("mlp_layer_types", layer, KINDS)? else { return counted() };
    if keys.object.contains_key(key) && counted()? != listed {
        keys.remarks.problem(format!("{} disagrees with `mlp_layer_types`, which is used", keys.name(key)));
    }
    Ok(listed)
}

fn router(keys: Keys, routed: usize) -> Result<Router> {
    let default = keys.family().router;
    let groups = keys.assume("n_group", 1..=routed, 1)?;
    require_divisor(&keys.name("n_group"), groups, routed, "experts")?;
    let kept_groups = keys.assume("topk_group", 1..=groups, groups)?;
    let mut router = Router {
        scoring: keys.or("scoring_func", SCORINGS, default.scoring)?,
        method: keys.or("topk_method", METHODS, default.method)?,
        groups,
        kept_groups,
        top_k: keys.need("num_experts_per_tok", 1..=routed / groups * kept_groups)?,
        normalize: keys.assume("norm_topk_prob", Flag, default.normalizes)?,
        scale: keys.assume("routed_scaling_factor", 1e-6..=1e6, 1.0)?,
    };
    // V4.1 keeps the score of a lone expert.
    router.normalize &= router.top_k > 1 || keys.family() != Family::V41;
    if router.method == Method::Greedy && kept_groups < groups {
        keys.remarks.note("routing is `greedy` but has groups: vLLM applies them, and other engines do not");
    }
    if !default.normalizes && router.normalize && router.scale != 1.0 {
        keys.remarks.note("routing weights are normalised and scaled; DeepSeek's V2 code only normalises");
    }
    Ok(router)
}
