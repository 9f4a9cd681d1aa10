//! Which files hold a checkpoint's tensors: what its index says, or else what their names suggest.

use std::collections::BTreeMap;
use std::path::{Component, Path};

use dsconform_tensor::read_text;
use serde::Deserialize;

use super::Folder;
use crate::error::Result;

/// Kimi-K2's index, the largest published, has 14 MB.
const MAX_INDEX_BYTES: u64 = 256 << 20;
pub(crate) const INDEX_ENDING: &str = ".safetensors.index.json";
pub(crate) const SHARD_ENDING: &str = ".safetensors";
pub(crate) const GGUF_REFUSAL: &str = "GGUF is not supported; weights must be in safetensors files";
const USUAL_FILES: &[&str] = &[
    "model.safetensors.index.json",
    "model.safetensors",
    "consolidated.safetensors.index.json",
    "consolidated.safetensors",
];

pub(super) enum Listing {
    /// The index file, and the shard of each tensor.
    Indexed(String, BTreeMap<String, String>),
    /// Files whose headers must be read to learn what they hold.
    Loose(Vec<String>),
}

/// `chosen` is the shard or index that the user named, if any.
pub(super) fn list_shards(folder: &Folder, chosen: Option<&str>) -> Result<Listing> {
    let usual = if chosen.is_some() { chosen } else { folder.find(USUAL_FILES)? };
    let files = folder.list();
    let ending_in = |ending: &'static str| files.iter().filter(move |file| file.ends_with(ending));
    match usual.or(ending_in(INDEX_ENDING).next().map(String::as_str)) {
        Some(index) if index.ends_with(INDEX_ENDING) => {
            Ok(Listing::Indexed(index.to_owned(), read_index(folder, index)?))
        }
        Some(shard) => {
            let own_index = ending_in(INDEX_ENDING).find_map(|index| {
                let map = read_index(folder, index).ok()?;
                map.values().any(|file| file == shard).then(|| Listing::Indexed(index.clone(), map))
            });
            own_index.map_or_else(|| loose(folder, series(shard).unwrap_or(vec![shard.to_owned()])), Ok)
        }
        None => {
            // Traces and adapters often lie beside the shards, so a numbered series or a model's usual name wins.
            let shards: Vec<String> = ending_in(SHARD_ENDING).cloned().collect();
            let named: Vec<String> =
                shards.iter().filter(|file| file.starts_with("model")).cloned().collect();
            let numbered = shards.iter().find_map(|shard| series(shard));
            loose(folder, numbered.unwrap_or(if named.is_empty() { shards } else { named }))
        }
    }
}

fn loose(folder: &Folder, shards: Vec<String>) -> Result<Listing> {
    // DeepSeek's converter writes `model{rank}-mp{ranks}.safetensors`.
    let ranks = |file: &str| file.strip_suffix(SHARD_ENDING)?.rsplit_once("-mp")?.1.parse::<usize>().ok();
    if let Some(slice) = shards.iter().find(|file| ranks(file).is_some_and(|ranks| ranks > 1)) {
        let cause =
            "tensor-parallel shards are not supported; use the checkpoint that they were converted from";
        return Err(folder.unusable(slice, cause));
    }
    if !shards.is_empty() {
        return Ok(Listing::Loose(shards));
    }
    for file in folder.list() {
        let cause = match file.rsplit_once('.') {
            Some((_, "gguf")) => GGUF_REFUSAL,
            Some((_, "bin" | "pt" | "pth")) => "pickles are never loaded; convert the weights to safetensors",
            _ => continue,
        };
        return Err(folder.unusable(&file, cause));
    }
    Err(folder.defect("", "the weights are missing: there is no safetensors file"))
}

/// Every file of the series that a name such as `model-00002-of-00163.safetensors` belongs to.
fn series(shard: &str) -> Option<Vec<String>> {
    let (numbered, total) = shard.strip_suffix(SHARD_ENDING)?.rsplit_once("-of-")?;
    let (stem, number) = numbered.rsplit_once('-')?;
    let count = total.parse::<u16>().ok()?;
    let digits = number.len();
    let files: Vec<_> =
        (1..=count).map(|index| format!("{stem}-{index:0digits$}-of-{total}{SHARD_ENDING}")).collect();
    files.iter().any(|file| file == shard).then_some(files)
}

pub(super) fn read_index(folder: &Folder, file: &str) -> Result<BTreeMap<String, String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }

    let defect = |cause: String| folder.defect(file, cause);
    let text = read_text(&folder.fetch(file)?, MAX_INDEX_BYTES)?;
    if text.starts_with("version https://git-lfs") {
        return Err(defect("this is a Git LFS pointer, not the index; run `git lfs pull`".to_owned()));
    }
    let Index { mut weight_map } =
        serde_json::from_str(&text).map_err(|error| defect(format!("the index is not valid: {error}")))?;
    for (tensor, shard) in &mut weight_map {
        if let Some(bare) = shard.strip_prefix("./") {
            *shard = bare.to_owned();
        }
        let descends = Path::new(shard).components().all(|part| matches!(part, Component::Normal(_)));
        if !descends || shard.is_empty() || shard.contains('\\') {
            let cause = format!("the path `{shard}` of tensor `{tensor}` leaves the checkpoint's folder");
            return Err(defect(cause));
        }
    }
    Ok(weight_map)
}
