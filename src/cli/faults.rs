//! `dsconform faults`.

use anyhow::Result;
use dsconform_conformance::score_faults;
use dsconform_reports::Record;

use super::inputs::Inputs;
use super::output::{Answer, show_progress};
use super::results::ReportFlag;

/// Inject each known fault, and show that the ordinary cases catch it
#[derive(clap::Args)]
#[command(after_help = "Examples:
  dsconform faults
  dsconform faults routing/topk mscale --json")]
pub struct Faults {
    /// A part of a fault's id, or of the operation that it is injected in
    #[arg(value_name = "FILTER")]
    filters: Vec<String>,
    /// Seed of the inputs
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    #[command(flatten)]
    report: ReportFlag,
}

impl Faults {
    pub fn run(self) -> Result<Answer> {
        let pending = self.report.open(Inputs::default())?;
        let report = score_faults(&self.filters, self.seed, &show_progress)?;
        pending.write(Record::Faults(report.clone()))?;
        Answer::of(report.verdict, &report)
    }
}
