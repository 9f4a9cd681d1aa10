//! `dsconform judge`, which `dsconform.testing.assert_close` calls.

use std::path::PathBuf;

use anyhow::Result;
use dsconform::Verdict;
use dsconform_conformance::{Outcome, Passes};
use serde_json::json;

use super::output::Answer;

/// Judge outputs by the passes of a PyTorch reference, which the Python package has written
#[derive(clap::Args)]
#[command(after_help = "Examples:
  dsconform judge passes.safetensors --json")]
pub struct Judge {
    /// The file of passes
    file: PathBuf,
}

impl Judge {
    pub fn run(self) -> Result<Answer> {
        let passes = Passes::read(&self.file)?;
        let (verdict, measure, text) = match passes.outcome() {
            Outcome::WithinBudget(measure) | Outcome::KnownDivergence(measure, _) => {
                (Verdict::Pass, Some(measure), "every value is within its budget".to_owned())
            }
            Outcome::OverBudget(measure, breach) => {
                let lines = Vec::from_iter([breach.to_string()].into_iter().chain(passes.description()));
                (Verdict::Fail, Some(measure), lines.join("\n"))
            }
            Outcome::Faulted(fault) => (Verdict::Fail, None, fault),
            Outcome::Unsupported(reason) | Outcome::Undecided(reason) => {
                (Verdict::Inconclusive, None, reason)
            }
        };
        let json = json!({"message": text, "budget_used": measure.map(|measure| measure.budget_used)});
        Ok(Answer { verdict, text, json })
    }
}
