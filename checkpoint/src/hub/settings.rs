//! The environment variables of `huggingface_hub`. hf-hub reads only two of them.

use std::path::{Path, PathBuf};

use dsconform_tensor::{read_text, user_cache_folder};
use hf_hub::Cache;

/// The limit on a file that holds a token or a commit hash.
const MAX_LINE_BYTES: u64 = 4096;

pub(super) fn cache() -> Cache {
    let chosen = variable("HF_HUB_CACHE").or(variable("HUGGINGFACE_HUB_CACHE"));
    Cache::new(chosen.map_or_else(|| home().join("hub"), PathBuf::from))
}

pub(super) fn endpoint() -> String {
    variable("HF_ENDPOINT").as_deref().unwrap_or("https://huggingface.co").trim_end_matches('/').to_owned()
}

pub(super) fn token() -> Option<String> {
    let file = variable("HF_TOKEN_PATH").map_or_else(|| home().join("token"), PathBuf::from);
    variable("HF_TOKEN").or_else(|| read_line(&file))
}

pub(super) fn is_offline() -> bool {
    variable("HF_HUB_OFFLINE")
        .is_some_and(|value| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase()))
}

/// The text of a one-line file, unless the file is missing or empty.
pub(super) fn read_line(path: &Path) -> Option<String> {
    trimmed(&read_text(path, MAX_LINE_BYTES).ok()?)
}

fn home() -> PathBuf {
    variable("HF_HOME")
        .map_or_else(|| user_cache_folder().unwrap_or_default().join("huggingface"), PathBuf::from)
}

fn variable(name: &str) -> Option<String> {
    trimmed(&std::env::var(name).ok()?)
}

fn trimmed(text: &str) -> Option<String> {
    Some(text.trim().to_owned()).filter(|text| !text.is_empty())
}
