//! What can be wrong with a checkpoint.

use std::fmt::Display;

use dsconform_tensor::FileError;

use crate::ConfigError;

/// A file, and what is wrong with it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct CheckpointError {
    message: String,
    is_defect: bool,
}

pub(crate) type Result<T> = std::result::Result<T, CheckpointError>;

impl CheckpointError {
    /// The checkpoint is broken.
    pub(crate) fn defect(file: impl Display, cause: impl Display) -> Self {
        Self { message: format!("{file}: {cause}"), is_defect: true }
    }

    /// The checkpoint may be correct, but it is out of reach or in a form that is not supported.
    pub(crate) fn unusable(file: impl Display, cause: impl Display) -> Self {
        Self { is_defect: false, ..Self::defect(file, cause) }
    }

    /// Whether this shows the checkpoint to be broken, rather than unreadable here.
    pub fn is_defect(&self) -> bool {
        self.is_defect
    }
}

impl From<FileError> for CheckpointError {
    fn from(error: FileError) -> Self {
        Self::defect(error.file, error.cause)
    }
}

impl From<ConfigError> for CheckpointError {
    fn from(error: ConfigError) -> Self {
        Self { message: error.to_string(), is_defect: false }
    }
}

impl From<CheckpointError> for dsconform_reference::Error {
    fn from(error: CheckpointError) -> Self {
        Self::Msg(error.to_string())
    }
}
