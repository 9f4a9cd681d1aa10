//! Long jobs as a user runs them: what they may overwrite, what they leave behind, and `diff` of their traces.

#[path = "../common/mod.rs"]
#[allow(dead_code, reason = "these tests all need a folder")]
mod common;
mod concurrent;
mod diff;
#[path = "../common/model.rs"]
mod model;
#[cfg(unix)]
mod outputs;
mod released;
#[cfg(target_os = "linux")]
mod slurm;

use dsconform_reference::Family;
use serde_json::json;
use tempfile::TempDir;

/// A folder with `model` and its trace `golden`.
fn recorded() -> TempDir {
    let folder = TempDir::new().unwrap();
    model::write_model(&folder.path().join("model"), Family::V3, json!({}));
    assert_eq!(common::dsconform_in(folder.path(), model::RECORD).code, 0);
    folder
}
