//! `dsconform record`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use dsconform::Verdict;
use dsconform_validate::{Job, Prompt, record};
use serde_json::json;

use super::inputs::Inputs;
use super::output::{Answer, show_event};

/// Write the reference's trace of a checkpoint, as a golden for later copies of it
#[derive(clap::Args)]
#[command(after_help = "Examples:
  dsconform record ./model --prompt 'The capital of France is' -o golden.safetensors
  dsconform record ./model --tokens 0,671,6102 -o golden.safetensors")]
pub struct Record {
    /// A folder or a hub id
    checkpoint: String,
    /// Token ids, separated by commas or spaces
    #[arg(
        long,
        value_name = "1,2,3",
        allow_hyphen_values = true,
        required_unless_present = "prompt",
        conflicts_with = "prompt"
    )]
    tokens: Option<String>,
    /// Text for the checkpoint's tokenizer; no chat template is applied
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Also record this many chained draft steps of the MTP modules
    #[arg(long, value_name = "N", default_value_t = 0)]
    draft_steps: usize,
    /// Where to write the trace
    #[arg(short, long, value_name = "TRACE")]
    output: PathBuf,
}

/// Takes a list as Python prints it, too.
fn parse_ids(text: &str) -> Result<Vec<usize>> {
    let words = text.split(|character: char| character.is_whitespace() || ",[]".contains(character));
    words
        .filter(|word| !word.is_empty())
        .map(|word| word.parse().with_context(|| format!("--tokens: `{word}` is not a token id")))
        .collect()
}

impl Record {
    pub fn run(self) -> Result<Answer> {
        Inputs::default().and_checkpoint(&self.checkpoint).spare_trace(&self.output)?;
        let prompt = match self.tokens {
            Some(tokens) => Prompt::Ids(parse_ids(&tokens)?),
            None => Prompt::Text(self.prompt.unwrap_or_default()),
        };
        let ids = record(&self.checkpoint, &prompt, self.draft_steps, &self.output, &Job::new(&show_event))?;
        let path = self.output.display().to_string();
        let text = format!("{} tokens recorded in {path}", ids.len());
        Ok(Answer { verdict: Verdict::Pass, text, json: json!({"trace": path, "input_ids": ids}) })
    }
}
