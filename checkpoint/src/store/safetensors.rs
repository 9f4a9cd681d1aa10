//! Safetensors shards. Which ones hold a checkpoint is what its index says, or else what their names suggest.

use std::collections::{BTreeMap, HashSet};
use std::path::{Component, Path};

use dsconform_reference::ModelSettings;
use dsconform_tensor::{HeaderEntry, HeaderError, read_text};
use serde::Deserialize;

use super::container::{Container, Entry, Header, Listing, series};
use super::folder::Folder;
use crate::error::Result;
use crate::names::{Part, parse_stored_name, published_name};

/// Kimi-K2's index, the largest published, has 14 MB.
const MAX_INDEX_BYTES: u64 = 256 << 20;
const INDEX_ENDING: &str = ".safetensors.index.json";
const SHARD_ENDING: &str = ".safetensors";
const USUAL_FILES: &[&str] = &[
    "model.safetensors.index.json",
    "model.safetensors",
    "consolidated.safetensors.index.json",
    "consolidated.safetensors",
];

pub(crate) struct Safetensors;

impl Container for Safetensors {
    fn holds_weights(&self, file: &str) -> bool {
        file.ends_with(SHARD_ENDING) || file.ends_with(INDEX_ENDING)
    }

    fn list(&self, folder: &Folder, chosen: Option<&str>) -> Result<Listing> {
        list_shards(folder, chosen)
    }

    fn strays(&self, folder: &Folder, shards: &[&str]) -> Vec<String> {
        let mut files = folder.list();
        let indexes = files.iter().filter(|file| file.ends_with(INDEX_ENDING));
        let indexed = indexes.flat_map(|index| read_index(folder, index).unwrap_or_default().into_values());
        let known: HashSet<String> = indexed.chain(shards.iter().map(|&shard| shard.to_owned())).collect();
        // Mistral publishes its own layout beside the hub's.
        files.retain(|file| {
            file.ends_with(SHARD_ENDING) && !known.contains(file) && !file.starts_with("consolidated")
        });
        files
    }

    fn read_header(&self, folder: &Folder, file: &str) -> Result<Header> {
        use dsconform_tensor::Header as Json;
        let in_file = |error| match error {
            HeaderError::Malformed(_) => folder.defect(file, error),
            _ => folder.unusable(file, error),
        };
        let (prefix, file_bytes) = folder.read_range(file, 0..Json::PREFIX_BYTES)?;
        let end = Json::PREFIX_BYTES + Json::json_length(&prefix, file_bytes).map_err(in_file)?;
        let (json, _) = folder.read_range(file, Json::PREFIX_BYTES..end)?;
        let tensors = Json::parse(&json, file_bytes).map_err(in_file)?.tensors.into_iter();
        let entries = tensors.map(|(name, HeaderEntry { dtype, shape, bytes })| {
            (name, Entry { dtype, blocks: None, shape, bytes })
        });
        Ok(Header { metadata: Default::default(), entries: Ok(entries.collect()) })
    }

    fn parse_name(&self, stored: &str, main_layers: usize) -> (String, Part) {
        parse_stored_name(stored, main_layers)
    }

    fn usual_name(&self, settings: &ModelSettings, name: &str) -> String {
        published_name(settings, name)
    }
}

fn list_shards(folder: &Folder, chosen: Option<&str>) -> Result<Listing> {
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
    let is_pickle = |file: &String| matches!(file.rsplit_once('.'), Some((_, "bin" | "pt" | "pth")));
    if let Some(file) = folder.list().into_iter().find(is_pickle) {
        return Err(folder.unusable(&file, "pickles are never loaded; convert the weights to safetensors"));
    }
    Err(folder.defect("", "the weights are missing: there is no safetensors file"))
}

fn read_index(folder: &Folder, file: &str) -> Result<BTreeMap<String, String>> {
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
