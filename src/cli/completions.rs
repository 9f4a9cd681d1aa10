//! `dsconform completions`.

use anyhow::Result;
use clap_complete::Shell;
use serde_json::json;

use super::output::Answer;

/// Print the script that completes commands and flags in a shell
#[derive(clap::Args)]
#[command(after_help = "Examples:
  source <(dsconform completions bash)
  dsconform completions zsh > ~/.zfunc/_dsconform
  dsconform completions fish > ~/.config/fish/completions/dsconform.fish")]
pub struct Completions {
    shell: Shell,
}

impl Completions {
    pub fn run(self, mut command: clap::Command) -> Result<Answer> {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut command, "dsconform", &mut script);
        let text = String::from_utf8(script)?;
        Ok(Answer::pass(text.clone(), json!({"script": text})))
    }
}
