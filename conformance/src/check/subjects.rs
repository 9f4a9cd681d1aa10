//! What a run is about, besides our own kernels: users' candidates, and a user's model.

use std::path::Path;

use anyhow::{Context, Result};
use dsconform_checkpoint::Checkpoint;
use dsconform_reference::ModelSettings;

use crate::Entrant;

/// The candidates of a run, started, and its model.
pub(super) struct Subjects<'a> {
    pub entrants: &'a [Entrant],
    pub model: Option<ModelSettings>,
}

/// The model of a config, or of a checkpoint's.
pub(super) fn read_model(path: &Path) -> Result<ModelSettings> {
    let source = path.to_str().with_context(|| format!("{}: the name is not UTF-8", path.display()))?;
    Ok(Checkpoint::open(source)?.config().settings(None)?)
}
