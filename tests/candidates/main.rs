//! Users' kernels, as far as they need no Python and no compiler. `python/tests` has the others.

#[path = "../common/mod.rs"]
mod common;
mod domain;
mod files;
mod formats;
#[path = "../common/helpers.rs"]
mod helpers;
mod launches;
mod library;
mod models;
#[cfg(unix)]
mod process;
mod ptx;
mod row_starts;
mod runs;

use common::{Run, dsconform_in};
use serde_json::Value;

/// Runs `dsconform COMMAND --candidate own.toml ARGUMENTS`, where that file holds `manifest`.
fn with_candidate(command: &str, manifest: &str, arguments: &[&str]) -> Run {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("own.toml"), manifest).unwrap();
    dsconform_in(folder.path(), &[&[command, "--candidate", "own.toml"], arguments].concat())
}

fn cases(run: &Run) -> &[Value] {
    run.json["cases"].as_array().unwrap_or_else(|| panic!("{}", run.json))
}

/// The case whose name ends in `ending`.
fn case<'r>(run: &'r Run, ending: &str) -> &'r Value {
    cases(run).iter().find(|case| case["name"].as_str().unwrap().ends_with(ending)).unwrap()
}

#[track_caller]
fn assert_says(text: &Value, words: &str) {
    assert!(text.to_string().contains(words), "{text} lacks `{words}`");
}
