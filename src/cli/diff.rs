//! `dsconform diff`.

use std::path::Path;

use anyhow::{Result, bail};
use dsconform_checkpoint::Checkpoint;
use dsconform_golden::TraceFile;
use dsconform_validate::{CheckpointVocabulary, diff_traces};

use super::import::DumpFlags;
use super::output::Answer;

/// Compare two traces stage by stage, or two checkpoints tensor by tensor
#[derive(clap::Args)]
#[command(after_help = "Examples:
  dsconform diff before.safetensors after.safetensors
  dsconform diff ./model ./model-fp8
  dsconform diff ./model model-Q4_K_M.gguf")]
pub struct Diff {
    /// A trace or a dump, or a checkpoint's folder, GGUF file or hub id
    first: String,
    /// Another of the same kind
    second: String,
    #[command(flatten)]
    dump: DumpFlags,
}

/// A folder is a dump unless it has a config or a GGUF. A file is a trace, unless it lies beside a config and holds no tokens.
/// A broken file then gets a trace's error.
fn is_trace(source: &str) -> bool {
    let path = Path::new(source);
    let has_ending = |ending: &str| path.extension().is_some_and(|extension| extension == ending);
    match path.metadata() {
        Ok(_) if Checkpoint::is_at(path) => false,
        Ok(metadata) if metadata.is_dir() => true,
        Ok(_) if has_ending("json") => false,
        Ok(_) => !path.with_file_name("config.json").is_file() || TraceFile::open(path).is_ok(),
        Err(_) => has_ending("safetensors"),
    }
}

impl Diff {
    pub fn run(self) -> Result<Answer> {
        match [&self.first, &self.second].map(|source| is_trace(source)) {
            [true, true] => {
                // The flags for dumps are not held against a trace on the other side, nor `--dtype` against its own.
                let open = |source: &str| {
                    let flags = self.dump.options();
                    let path = Path::new(source);
                    let options = if path.is_dir() { flags.clone() } else { Default::default() };
                    let mut file = TraceFile::import(path, &options, &CheckpointVocabulary::of(None))?;
                    if let Some(dtype) = flags.dtype {
                        file.trace.metadata.entry("dtype".to_owned()).or_insert(dtype);
                    }
                    anyhow::Ok(file)
                };
                let report = diff_traces(open(&self.first)?, open(&self.second)?)?;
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
