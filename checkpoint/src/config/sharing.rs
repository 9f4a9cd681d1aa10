//! Which V4.1 layers share their compressed KV entries and their top-k selections.

use dsconform_reference::blocks::candidates::Candidates;
use dsconform_reference::blocks::shared_entries::SharedEntries;

use super::keys::{Keys, LENGTH, Layer};
use super::values::number;
use super::{ConfigError, Result, require};

const KV_SOURCES: &str = "kv_source_layer_ids";
const INDEX_SOURCES: &str = "index_source_layer_ids";
const CANDIDATE_SOURCE: &str = "candidate_source_layer_id";

/// The source of the entries of `layer`, unless it has the window alone, and whether it has an indexer.
pub(super) fn sharing(
    keys: Keys,
    layer: Layer,
    ratio_of: impl Fn(usize) -> Result<usize>,
) -> Result<(Option<SharedEntries>, bool)> {
    let index = layer.index;
    let kv_sources = keys.layers(KV_SOURCES, layer)?;
    let index_sources = keys.layers(INDEX_SOURCES, layer)?;
    let (kv_name, index_name) = (keys.name(KV_SOURCES), keys.name(INDEX_SOURCES));
    let has_indexer = index_sources.contains(&index);
    require!(
        has_indexer || !kv_sources.contains(&index),
        "layer {index} is in {kv_name}, but not in {index_name}"
    );
    let candidate_source = match keys.object.get(CANDIDATE_SOURCE).and_then(number) {
        Some(-1.0) => None,
        _ => keys.get(CANDIDATE_SOURCE, 0..=layer.main - 1)?,
    };
    let candidate_name = keys.name(CANDIDATE_SOURCE);
    require!(
        has_indexer || candidate_source != Some(index),
        "layer {index} is the {candidate_name}, but is not in {index_name}"
    );
    let ratio = ratio_of(index)?;
    if ratio == 0 {
        require!(!has_indexer, "layer {index} is in {index_name}, but its compression ratio is 0");
        return Ok((None, false));
    }

    let no_source =
        || ConfigError(format!("layer {index} is compressed, but no layer up to it is in {kv_name}"));
    let source = kv_sources.into_iter().rfind(|&source| source <= index).ok_or_else(no_source)?;
    require!(
        ratio_of(source)? == ratio,
        "layer {index} reads the compressed KV entries of layer {source}, whose ratio is not {ratio}"
    );
    let earlier = candidate_source.filter(|&earlier| has_indexer && earlier < index);
    require!(
        earlier.is_none_or(|earlier| earlier >= source),
        "layer {index} reads other compressed KV entries than the {candidate_name} does, which is not supported"
    );
    let candidates = earlier.map(|earlier| candidates(keys, earlier)).transpose()?.flatten();
    Ok((Some(SharedEntries { source, candidates, quantizer: None }), has_indexer))
}

fn candidates(keys: Keys, source: usize) -> Result<Option<Candidates>> {
    let kept = keys.need("candidate_topk_blocks", 0..=*LENGTH.end())?;
    if kept == 0 {
        return Ok(None);
    }
    let block = keys.need("candidate_block_size", 1..=1usize << 12)?;
    // The newest block may hold a single entry.
    let (fewest, top_k) = ((kept - 1) * block + 1, keys.need("index_topk", LENGTH)?);
    require!(
        fewest >= top_k,
        "the candidate blocks may hold only {fewest} entries, and engines differ in how they then pick {top_k}"
    );
    Ok(Some(Candidates { source, block, kept }))
}
