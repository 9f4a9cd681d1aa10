//! Reconciles the index, the shards and the folder, in both directions.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use rayon::prelude::*;

use crate::WeightFormat;
use crate::error::{CheckpointError, Result};
use crate::findings::Collector;
use crate::layout::Layout;
use crate::module::Extent;
use crate::progress::{Meter, Progress};

/// The readable part of a checkpoint.
#[derive(Clone, Debug, Default)]
pub struct Inventory {
    /// The number of files.
    pub shards: usize,
    /// The number of tensors, scales included.
    pub tensors: usize,
    /// The size of their data.
    pub bytes: u64,
    /// The number of parameters in each format.
    pub formats: BTreeMap<WeightFormat, u64>,
}

pub(super) fn reconcile(
    layout: &Layout,
    extent: Extent,
    found: &mut Collector,
    progress: Progress,
) -> Result<Inventory> {
    let store = &layout.store;
    let ids = BTreeSet::from_iter(layout.groups_in(extent).flat_map(|(_, parts)| parts).map(|&(_, id)| id));
    let numbers = match extent.0 {
        Some(_) => Vec::from_iter(BTreeSet::from_iter(ids.iter().map(|&id| store.tensors[id].1))),
        None => Vec::from_iter(0..store.shards.len()),
    };
    let meter = Meter::new(progress, numbers.len() as u64, 1);
    let headers: Vec<_> =
        numbers.par_iter().map(|&number| meter.count(1, store.shards[number].header())).collect();
    let listed: HashSet<(&str, usize)> =
        store.tensors.iter().map(|(name, shard)| (name.as_str(), *shard)).collect();
    let shard_of: HashMap<&str, usize> = listed.iter().copied().collect();

    let mut inventory = Inventory::default();
    for (number, header) in numbers.into_iter().zip(headers) {
        let shard = &store.shards[number];
        let Some(header) = found.check("damaged files", header)? else { continue };
        inventory.shards += 1;
        inventory.tensors += header.len();
        inventory.bytes += header.values().map(|entry| entry.byte_count()).sum::<u64>();
        for name in header.keys().filter(|name| !listed.contains(&(name.as_str(), number))) {
            let cause = match shard_of.get(name.as_str()).map(|&other| &store.shards[other].file) {
                Some(other) => format!("tensor `{name}` is here, but the index places it in {other}"),
                None => format!("tensor `{name}` is not in the index"),
            };
            found.problem("tensors that the index lacks", CheckpointError::defect(shard.describe(), cause));
        }
    }
    for id in ids {
        found.check("missing tensors", store.locate(id))?;
    }
    if extent.has_remainder() {
        check_unlisted_shards(layout, found);
    }
    Ok(inventory)
}

/// Engines that load every safetensors file of a folder would take stale weights from a shard that is left over.
fn check_unlisted_shards(layout: &Layout, found: &mut Collector) {
    let is_weight = |stored: &&String| {
        let name = layout.store.container.parse_name(stored, layout.settings.layers.len()).0;
        // A trace has a stage called `embed`.
        *stored != "embed" && (layout.groups.contains_key(&name) || layout.spec(&name).is_some())
    };
    for shard in layout.store.unlisted_shards() {
        match shard.header().map(|header| header.keys().find(is_weight)) {
            Ok(Some(name)) => {
                let cause = format!(
                    "this stray shard is not part of the checkpoint, but holds weights such as `{name}`"
                );
                found.problem("stray shards", CheckpointError::defect(shard.describe(), cause));
            }
            Ok(None) => {
                found.findings.notes.push(format!("{} holds no weight of the model", shard.describe()))
            }
            Err(error) => found.warn("unreadable files beside the checkpoint", error),
        }
    }
}
