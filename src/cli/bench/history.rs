//! `dsconform bench history`.

use std::path::PathBuf;

use anyhow::Result;
use dsconform_bench::History;
use dsconform_reports::{bench_csv, history_text};
use serde_json::json;

use super::options::HistoryFile;
use crate::cli::inputs::Inputs;
use crate::cli::output::{Answer, log};
use crate::cli::results;

/// List the runs of the history, or export them
#[derive(clap::Args)]
#[command(after_help = "Example:\n  dsconform bench history --csv export")]
pub struct Show {
    #[command(flatten)]
    history: HistoryFile,
    /// Write timings.csv, counters.csv and estimates.csv in DIR
    #[arg(long, value_name = "DIR")]
    csv: Option<PathBuf>,
}

impl Show {
    pub fn run(self) -> Result<Answer> {
        let path = self.history.locate(None)?;
        let History { runs, damage, .. } = History::read(&path)?;
        damage.as_deref().inspect(|damage| log(damage));
        self.csv
            .iter()
            .try_for_each(|folder| results::write_files(folder, &bench_csv(&runs), &Inputs::of([&path])))?;
        Ok(Answer::pass(history_text(&runs), json!({"runs": runs, "damage": damage})))
    }
}
