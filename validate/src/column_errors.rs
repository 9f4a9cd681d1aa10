//! The quantisation error of each column of a matrix in FP4 or integers, kept while the replicas of one layer ask for it.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use dsconform_checkpoint::{CheckpointWeights, ColumnError, Module};
use dsconform_reference::stage::has_ending;
use dsconform_reference::{Attention, ModelSettings, WeightSpec};

/// Rows of a matrix that compute one thing. A column can be large in one band and vanish in the next.
#[derive(Debug)]
pub(crate) struct Band {
    pub(crate) rows: Range<usize>,
    pub(crate) columns: Vec<ColumnError>,
}

/// By the name of the matrix.
type Known = HashMap<String, Option<Arc<[Band]>>>;

pub(crate) struct ColumnErrors<'a> {
    weights: &'a CheckpointWeights,
    /// The rows of `W_kva` that make the latent. The others make the rotary key.
    latent_rows: Option<usize>,
    /// Those of all of V3's layers would take 2 GB.
    latest: Mutex<(Module, Known)>,
}

impl<'a> ColumnErrors<'a> {
    pub(crate) fn new(settings: &ModelSettings, weights: &'a CheckpointWeights) -> Self {
        let latent_rows = settings.layers.iter().find_map(|layer| match &layer.attention {
            Attention::Latent(mla) => Some(mla.kv_lora_rank),
            _ => None,
        });
        Self { weights, latent_rows, latest: Mutex::new((Module::Embedding, Known::new())) }
    }

    /// The bands of a matrix. A weight that cannot be read has none, and fails when it is used.
    pub(crate) fn of(&self, WeightSpec { name, shape, .. }: &WeightSpec) -> Option<Arc<[Band]>> {
        let mut latest = self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        if latest.0 != Module::of(name) {
            *latest = (Module::of(name), Known::new());
        }
        let measure = || {
            let edge = self.latent_rows.filter(|_| has_ending(name, "wkv_a")).unwrap_or(0);
            let band = |rows: Range<usize>| {
                Some(Band { columns: self.weights.column_errors(name, rows.clone()).ok()??, rows })
            };
            [0..edge, edge..*shape.first()?].into_iter().filter(|rows| !rows.is_empty()).map(band).collect()
        };
        latest.1.entry(name.clone()).or_insert_with(measure).clone()
    }
}
