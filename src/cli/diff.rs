//! `dsconform diff`.

use std::path::Path;

use anyhow::{Result, bail};
use dsconform_conformance::diff_traces;
use dsconform_golden::TraceFile;

use super::output::Answer;

/// Compare two traces stage by stage, or two checkpoints tensor by tensor
#[derive(clap::Args)]
#[command(after_help = "Examples:
  dsconform diff before.safetensors after.safetensors
  dsconform diff ./model ./model-fp8")]
pub struct Diff {
    /// A trace, or a checkpoint's folder or hub id
    first: String,
    /// Another of the same kind
    second: String,
}

/// A file is a trace, unless it lies beside a config and holds no tokens. A broken file then gets a trace's error.
fn is_trace(source: &str) -> bool {
    let path = Path::new(source);
    let is_safetensors = path.extension().is_some_and(|extension| extension == "safetensors");
    match path.metadata() {
        Ok(metadata)
            if metadata.is_dir() || path.extension().is_some_and(|extension| extension == "json") =>
        {
            false
        }
        Ok(_) => !path.with_file_name("config.json").is_file() || TraceFile::open(path).is_ok(),
        Err(_) => is_safetensors,
    }
}

impl Diff {
    pub fn run(self) -> Result<Answer> {
        match [&self.first, &self.second].map(|source| is_trace(source)) {
            [true, true] => {
                let report = diff_traces(Path::new(&self.first), Path::new(&self.second))?;
                Answer::of(report.verdict, &report)
            }
            [false, false] => super::diff_checkpoints::run(&self.first, &self.second),
            _ => bail!(
                "{} and {} are not two traces or two checkpoints; `validate` takes one of each",
                self.first,
                self.second
            ),
        }
    }
}
