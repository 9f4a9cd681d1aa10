//! Result records and the ways to show them.
//!
//! Internal to `dsconform`: this API may change in any release.

mod check;
mod checkpoint_diff;
mod engines;
mod explanation;
mod faults;
mod inspect;
mod kernel_table;
mod mutants;
mod stage_chart;
mod stages;
mod terminal;
mod throughput;
mod verdict;

pub use check::{Breach, CaseResult, CheckReport, Distance, Measure, Skipped};
pub use checkpoint_diff::{CheckpointDiffReport, FormatPair};
pub use engines::{BlockRow, EngineTable, Standing};
pub use explanation::{Diagnosis, Explanation};
pub use faults::{Catch, FaultResult, FaultTrial, FaultsReport, RuleOutcome, UsualRules};
pub use inspect::{InspectReport, LayerKind, ModelSummary, Remark, Remarks, WeightSummary};
pub use kernel_table::{KernelCode, KernelTable, KernelTraffic};
pub use mutants::{Fate, MutantResult, MutantsReport};
pub use stages::{Agreement, SkippedStage, StageResult, TraceDiffReport, UnreachedExperts, ValidateReport};
pub use throughput::{Platform, Roofs, ThroughputReport, Timing};
pub use verdict::Verdict;

/// The items in order of first appearance.
fn distinct<T: PartialEq>(items: impl Iterator<Item = T>) -> Vec<T> {
    let mut seen = Vec::new();
    for item in items {
        if !seen.contains(&item) {
            seen.push(item);
        }
    }
    seen
}
