//! The quantisation error of each column of a matrix in FP4 or integers, kept while the replicas of one layer ask for it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use dsconform_checkpoint::{CheckpointWeights, ColumnError, Module};

/// By the name of the matrix.
type Known = HashMap<String, Option<Arc<[ColumnError]>>>;

pub(crate) struct ColumnErrors<'a> {
    weights: &'a CheckpointWeights,
    /// Those of all of V3's layers would take 2 GB.
    latest: Mutex<(Module, Known)>,
}

impl<'a> ColumnErrors<'a> {
    pub(crate) fn new(weights: &'a CheckpointWeights) -> Self {
        Self { weights, latest: Mutex::new((Module::Embedding, Known::new())) }
    }

    /// A weight that cannot be read has none, and fails when it is used.
    pub(crate) fn of(&self, name: &str) -> Option<Arc<[ColumnError]>> {
        let mut latest = self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        if latest.0 != Module::of(name) {
            *latest = (Module::of(name), Known::new());
        }
        let measure = || self.weights.column_errors(name).ok().flatten().map(Arc::from);
        latest.1.entry(name.to_owned()).or_insert_with(measure).clone()
    }
}
