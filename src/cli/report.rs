//! `dsconform report`.

use std::path::PathBuf;

use anyhow::Result;
use dsconform_bench::History;
use dsconform_reports::Report;
use dsconform_validate::LayerRange;

use super::inputs::Inputs;
use super::output::{Answer, log};
use super::results::{self, PendingReport};

/// Merge results into one report: HTML, Markdown, JUnit, CSV and JSON
#[derive(clap::Args)]
#[command(after_help = "Examples:
  dsconform report shard-*.json -o report
  dsconform report check.json faults.json bench.json --history history.jsonl -o report")]
pub struct Merge {
    /// What check, faults, validate, bench or report printed with --json
    #[arg(value_name = "RESULT.json", required = true)]
    results: Vec<PathBuf>,
    /// Where to write the files [default: print only]
    #[arg(short, long, value_name = "DIR")]
    output: Option<PathBuf>,
    /// The layers that each validation must cover [default: all]
    #[arg(long, value_name = "A..B")]
    layers: Option<LayerRange>,
    /// Add the trend over the runs in this history of `bench`
    #[arg(long, value_name = "FILE")]
    history: Option<PathBuf>,
}

impl Merge {
    pub fn run(self) -> Result<Answer> {
        let pending =
            PendingReport::open(self.output.as_deref(), Inputs::of(&self.results).and(&self.history))?;
        let history = self.history.as_deref().map(History::read).transpose()?;
        history.iter().filter_map(|history| history.damage.as_deref()).for_each(log);
        // One job that died must not hide what the others found.
        let mut records = Vec::new();
        let mut problems = Vec::new();
        for path in &self.results {
            let (own, gaps) = results::read(path).unwrap_or_else(|error| {
                log(&format!("error: {error:#}"));
                (Vec::new(), vec![format!("{error:#}")])
            });
            records.extend(own);
            problems.extend(gaps);
        }
        let report = Report::merged(records, problems, self.layers.map(Into::into));
        let report = report.with_history(history.map(|history| history.runs).unwrap_or_default());
        pending.write_report(&report)?;
        Answer::of(report.verdict, &report)
    }
}
