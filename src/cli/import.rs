//! `dsconform import`, and the flags with which `validate` and `diff` read the same sources.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use dsconform_checkpoint::Checkpoint;
use dsconform_golden::{ImportOptions, TraceFile};
use dsconform_tensor::{DType, replace_atomically};
use dsconform_validate::CheckpointVocabulary;
use serde_json::json;

use super::inputs::Inputs;
use super::output::Answer;

#[derive(clap::Args)]
#[command(next_help_heading = "Dumps")]
pub struct DumpFlags {
    /// A name map, or sglang-dumper, sglang-hooks or transformers-debugger [default: the dump's map.toml, or what it looks like]
    #[arg(long, value_name = "FILE|PRESET")]
    map: Option<String>,
    /// The tensor-parallel size, if the dump does not say
    #[arg(long, value_name = "N")]
    ranks: Option<usize>,
    /// The rank whose copy of a replicated tensor is judged [default: 0]
    #[arg(long, value_name = "K")]
    rank: Option<usize>,
    /// The dtype that the engine computed in: float32, bfloat16 or float16
    #[arg(long)]
    dtype: Option<DType>,
}

impl DumpFlags {
    /// What is read to open `source`.
    pub fn inputs(&self, source: &Path) -> Inputs {
        Inputs::of([source]).and(&self.map)
    }

    pub fn options(&self) -> ImportOptions {
        let Self { map, ranks, rank, dtype } = self;
        let dtype = dtype.map(|dtype| dtype.short_name().to_owned());
        ImportOptions { map: map.clone(), ranks: *ranks, rank: *rank, dtype }
    }
}

/// Convert a folder of dumped tensors, or saved responses with log-probabilities, to one trace
#[derive(clap::Args)]
#[command(after_help = "Examples:
  dsconform import /tmp/dumper/run -o sglang.safetensors
  dsconform import dump --map map.toml --ranks 8 -o trace.safetensors
  dsconform import responses.jsonl --checkpoint ./model -o trace.safetensors")]
pub struct Import {
    /// A folder of .safetensors, .npy or .pt files, or responses in .json or .jsonl
    source: PathBuf,
    /// Where to write the trace
    #[arg(short, long, value_name = "TRACE")]
    output: PathBuf,
    /// The checkpoint whose tokenizer turns the tokens that responses give as text into ids
    #[arg(long)]
    checkpoint: Option<String>,
    #[command(flatten)]
    dump: DumpFlags,
}

impl Import {
    pub fn run(self) -> Result<Answer> {
        let inputs = self.dump.inputs(&self.source);
        self.checkpoint
            .as_deref()
            .into_iter()
            .fold(inputs, Inputs::and_checkpoint)
            .spare_trace(&self.output)?;
        let checkpoint = self.checkpoint.as_deref().map(Checkpoint::open).transpose()?;
        let vocabulary = CheckpointVocabulary::of(checkpoint.as_ref());
        let file = TraceFile::import(&self.source, &self.dump.options(), &vocabulary)?;
        ensure!(file.path() != self.source, "{} is a trace already", self.source.display());
        let path = self.output.display().to_string();
        replace_atomically(&self.output, |output| {
            std::io::copy(&mut File::open(file.path())?, output).map(drop)
        })
        .with_context(|| format!("cannot write {path}"))?;
        let tokens = file.trace.positions.len();
        let stages = Vec::from_iter(file.stages.keys());
        let notes = file.trace.notes();
        let summary = format!("{} tensors of {tokens} tokens are in {path}", stages.len());
        let text = [notes.clone(), vec![summary]].concat().join("\n");
        Ok(Answer::pass(text, json!({"trace": path, "tokens": tokens, "stages": stages, "notes": notes})))
    }
}
