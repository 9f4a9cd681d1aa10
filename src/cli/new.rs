//! `dsconform new`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use dsconform_candidates::{Language, starter_files};
use dsconform_conformance::candidate_op;
use dsconform_tensor::write_atomically;
use serde_json::json;

use super::output::Answer;
use super::results::make_folder;

/// Write a working candidate to start from: its manifest and its source
#[derive(clap::Args)]
#[command(after_help = "Examples:
  dsconform new routing/topk
  dsconform new fp16/add_norm --language triton -o gate
  dsconform new hc/post --language cuda")]
pub struct New {
    /// An operation; `dsconform list` names them
    op: String,
    /// python, triton or cuda
    #[arg(long, short, default_value = "python")]
    language: Language,
    /// Where to write the two files
    #[arg(short, long, value_name = "DIR")]
    output: Option<PathBuf>,
}

impl New {
    pub fn run(self) -> Result<Answer> {
        let files = starter_files(candidate_op(&self.op)?.name(), self.language)?;
        let files = files.map(|(name, text)| (self.output.clone().unwrap_or_default().join(name), text));
        for (path, _) in &files {
            ensure!(
                path.symlink_metadata().is_err(),
                "{} exists already; -o names another folder",
                path.display()
            );
        }
        self.output.iter().try_for_each(|folder| make_folder(folder))?;
        for (path, text) in &files {
            write_atomically(path, text.as_bytes()).with_context(|| path.display().to_string())?;
        }
        let [manifest, source] = files.map(|(path, _)| path.display().to_string());
        let text = format!("Wrote {manifest} and {source}. Next:\n  dsconform check --candidate {manifest}");
        Ok(Answer::pass(text, json!({"files": [manifest, source]})))
    }
}
