//! `dsconform diff`, given two checkpoints.

use anyhow::Result;
use dsconform_checkpoint::Checkpoint;
use dsconform_reports::{CheckpointDiffReport, FormatPair, Verdict};

use super::inspect::remarks;
use super::output::{Answer, show_progress};

pub fn run(first: &str, second: &str) -> Result<Answer> {
    let comparison = Checkpoint::open(first)?.compare(&Checkpoint::open(second)?, &show_progress)?;
    let groups = comparison.groups.into_iter().map(|(formats, agreement)| {
        let (worst_weight, worst_error) = agreement.worst.unzip();
        FormatPair {
            formats: formats.map(|format| format.to_string()),
            weights: agreement.weights,
            equal: agreement.equal,
            failed: agreement.failed,
            usual_error: agreement.usual_error,
            worst_error: worst_error.unwrap_or(0.0),
            worst_weight,
        }
    });
    let mut report =
        CheckpointDiffReport::new([first, second], groups.collect(), remarks(comparison.findings));
    if comparison.is_inconclusive {
        report.verdict = report.verdict.max(Verdict::Inconclusive);
    }
    Answer::of(report.verdict, &report)
}
