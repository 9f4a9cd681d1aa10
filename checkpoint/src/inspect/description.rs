//! A model's settings in words and counts.

use dsconform_reference::blocks::engram::Engram;
use dsconform_reference::blocks::indexer::Indexer;
use dsconform_reference::blocks::mla::Sparsity;
use dsconform_reference::blocks::rope::{Layout, Rotary};
use dsconform_reference::{
    Attention, FeedForward, LayerSettings, ModelSettings, Role, WeightSpec, weight_specs,
};
use serde_json::json;

use crate::names::split_expert;

/// One way in which some layers are set up.
#[derive(Clone, Debug)]
pub struct LayerKind {
    /// The part of the layer: `engram`, `attention`, `rotation`, `feed-forward` or `routing`.
    pub part: &'static str,
    /// Its settings.
    pub description: String,
    /// The main layers that have them.
    pub layers: Vec<usize>,
}

/// Parameter counts.
#[derive(Clone, Copy, Debug, Default)]
pub struct Parameters {
    /// The parameters of the main model.
    pub total: u64,
    /// The activated parameters: only the top-k routed experts count, and no Engram table.
    pub active: u64,
    /// The parameters of the MTP modules.
    pub prediction: u64,
}

impl Parameters {
    pub(super) fn new(settings: &ModelSettings) -> Self {
        let top_k = settings.layers.iter().find_map(|layer| match &layer.feed_forward {
            FeedForward::Experts(experts) => Some(experts.router.top_k),
            FeedForward::Dense { .. } => None,
        });
        let mut counts = Self::default();
        for spec in weight_specs(settings) {
            let is_main = !spec.name.starts_with("mtp.");
            let count = element_count(&spec);
            let is_active = is_main
                && spec.role != Role::Table
                && split_expert(&spec.name).is_none_or(|(_, expert, _)| Some(expert) < top_k);
            let sum = if is_main { &mut counts.total } else { &mut counts.prediction };
            *sum = sum.saturating_add(count);
            counts.active = counts.active.saturating_add(if is_active { count } else { 0 });
        }
        counts
    }
}

pub(crate) fn element_count(spec: &WeightSpec) -> u64 {
    spec.shape.iter().fold(1, |count, &extent| count.saturating_mul(extent as u64))
}

pub(super) fn layer_kinds(settings: &ModelSettings) -> Vec<LayerKind> {
    type Describe = fn(&LayerSettings) -> Option<String>;
    let parts: [(&str, Describe); 5] = [
        ("engram", |layer| layer.engram.as_ref().map(engram)),
        ("attention", |LayerSettings { attention: own, .. }| {
            Some(format!("{}; softmax scale {:.7}", attention(own), own.softmax_scale()))
        }),
        ("rotation", |layer| Some(rope(layer.attention.rotary()))),
        ("feed-forward", |layer| Some(feed_forward(&layer.feed_forward))),
        ("routing", |layer| routing(&layer.feed_forward)),
    ];
    let mut kinds: Vec<LayerKind> = Vec::new();
    for (part, describe) in parts {
        for (index, layer) in settings.layers.iter().enumerate() {
            let Some(description) = describe(layer) else { continue };
            match kinds.iter_mut().find(|kind| kind.description == description) {
                Some(kind) => kind.layers.push(index),
                None => kinds.push(LayerKind { part, description, layers: vec![index] }),
            }
        }
    }
    kinds
}

fn engram(Engram { hash, rows, row_width, .. }: &Engram) -> String {
    let (lookups, longest) = (hash.lookups(), hash.multipliers.len());
    format!(
        "{lookups} of {rows} rows of {row_width}, by n-grams of up to {longest} among {} classes",
        hash.classes
    )
}

fn attention(attention: &Attention) -> String {
    let indexer = |indexer: &Indexer| {
        format!(", indexer {}x{} with top-k {}", indexer.heads, indexer.width, indexer.top_k)
    };
    match attention {
        Attention::MultiHead(mha) => {
            format!("{} heads of {} with {} KV heads", mha.heads, mha.head_width, mha.key_heads)
        }
        Attention::Latent(mla) => {
            let rank =
                mla.query_rank.map_or("no q_lora_rank".to_owned(), |rank| format!("q_lora_rank {rank}"));
            let sparsity = match &mla.sparsity {
                Sparsity::Dense => String::new(),
                Sparsity::Indexed(own) => indexer(own),
                Sparsity::Shared => ", an earlier layer's top-k indices".to_owned(),
            };
            format!("MLA, {} heads, {rank}, kv_lora_rank {}{sparsity}", mla.heads, mla.kv_lora_rank)
        }
        Attention::Compressed(own) => {
            let ratio = if own.ratio > 0 { format!(", compressed {}:1", own.ratio) } else { String::new() };
            let source =
                own.sharing.as_ref().map(|shared| format!(" by layer {}", shared.source)).unwrap_or_default();
            let earlier = if own.sharing.is_some() { ", an earlier layer's top-k indices" } else { "" };
            let indexer = own.indexer.as_ref().map_or(earlier.to_owned(), indexer);
            let candidates = own.sharing.as_ref().and_then(|shared| shared.candidates.as_ref());
            let within = candidates.map_or(String::new(), |own| {
                format!(" within layer {}'s {} blocks of {}", own.source, own.kept, own.block)
            });
            format!(
                "{} heads of {}, window {}{ratio}{source}{indexer}{within}",
                own.heads, own.head_width, own.window
            )
        }
    }
}

fn rope(rotary: &Rotary) -> String {
    let layout = if rotary.layout == Layout::Interleaved { "interleaved" } else { "half-split" };
    let yarn = rotary.yarn.as_ref().map_or("no scaling".to_owned(), |yarn| {
        format!("YaRN x{} over {}, amplitude {:.4}", yarn.factor, yarn.original_length, rotary.amplitude())
    });
    format!("{} {layout} channels, theta {}, {yarn}", rotary.width, rotary.theta)
}

fn feed_forward(feed_forward: &FeedForward) -> String {
    match feed_forward {
        FeedForward::Dense { width } => format!("dense, width {width}"),
        FeedForward::Experts(moe) => {
            let limit = moe.limit.map(|limit| format!(", clamped at {limit}")).unwrap_or_default();
            format!("{} routed and {} shared experts of width {}{limit}", moe.routed, moe.shared, moe.width)
        }
    }
}

fn routing(feed_forward: &FeedForward) -> Option<String> {
    let FeedForward::Experts(moe) = feed_forward else { return None };
    let router = &moe.router;
    let names = json!(moe.router);
    let selection = match (moe.hashed, names["method"].as_str()?) {
        (true, _) => "by token id".to_owned(),
        (_, method) if method == "greedy" || router.groups == 1 => format!("by {method}"),
        (_, method) => format!("by {method} from {} of {} groups", router.kept_groups, router.groups),
    };
    let normalised = if router.normalize { "normalised" } else { "not normalised" };
    let scoring = names["scoring"].as_str()?;
    Some(format!("top {} {selection}; {scoring} scores, {normalised}, times {}", router.top_k, router.scale))
}
