//! Tensor names: from the reference's to the published ones, and back from any that checkpoints use.

mod published;
mod stored;

pub(crate) use published::native_name;
pub use published::published_name;
pub(crate) use stored::{Part, parse_stored_name};

/// The tensor in which a GGUF keeps the rows of all of Engram's tables.
pub(crate) const JOINED_TABLES: &str = "engram_tables";

/// Matrices that engines join by rows: the name of the whole, and its members from first row to last.
pub(crate) const FUSIONS: &[(&str, &[&str])] = &[
    ("w13", &["w1", "w3"]),
    ("qkv_proj", &["wq", "wk", "wv"]),
    ("fused_qkv_a_proj", &["wq_a", "wkv_a"]),
    ("fused_wqa_wkv", &["wq_a", "wkv"]),
    ("fused_wkv_wgate", &["wkv", "wgate"]),
    ("wk_weights_proj", &["wk", "weights_proj"]),
];

/// Cuts the name of a routed expert's matrix: `layers.3.ffn.experts.7.w1` gives `layers.3.ffn.experts`, 7 and `w1`.
pub(crate) fn split_expert(name: &str) -> Option<(&str, usize, &str)> {
    let (expert, leaf) = name.rsplit_once('.')?;
    let (experts, index) = expert.rsplit_once('.').filter(|(experts, _)| experts.ends_with(".experts"))?;
    Some((experts, index.parse().ok()?, leaf))
}

/// Applies the first of `starts` that begins the name, and then the first of `endings` that ends it.
fn rename(name: &str, starts: &[(&str, &str)], endings: &[(&str, &str)]) -> String {
    let started = starts.iter().find_map(|(old, new)| Some(format!("{new}{}", name.strip_prefix(old)?)));
    let name = started.unwrap_or_else(|| name.to_owned());
    endings.iter().find_map(|(old, new)| Some(format!("{}{new}", name.strip_suffix(old)?))).unwrap_or(name)
}

/// The depth of the prediction module that `name` is in, and the rest of the name.
pub(crate) fn split_module(name: &str) -> Option<(usize, &str)> {
    let (depth, rest) = name.strip_prefix("mtp.")?.split_once('.')?;
    Some((depth.parse().ok()?, rest))
}
