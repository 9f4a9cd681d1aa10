//! What a run tests besides the built-in kernels and cases: the user's candidates and model.

use std::path::Path;

use anyhow::{Context, Result};
use dsconform_checkpoint::Checkpoint;
use dsconform_reference::ModelSettings;

use crate::UserKernel;

/// The running candidates, and the model of `--config`.
pub(super) struct Subjects<'a> {
    pub candidates: &'a [UserKernel],
    pub model: Option<ModelSettings>,
}

/// Reads the model's settings from a config file or a checkpoint.
pub(super) fn read_model(path: &Path) -> Result<ModelSettings> {
    let source = path.to_str().with_context(|| format!("{}: the name is not UTF-8", path.display()))?;
    Ok(Checkpoint::open(source)?.config().settings(None)?)
}
