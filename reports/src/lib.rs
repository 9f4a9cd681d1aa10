//! Result records and the ways to show them.
//!
//! Internal to `dsconform`: this API may change in any release.

mod bench;
mod case_text;
mod charts;
mod check;
mod checkpoint_diff;
mod comparison;
mod coverage;
mod estimate;
mod explanation;
mod faults;
mod filter;
mod heat_map;
mod inspect;
mod kernel_table;
mod merge;
mod mutants;
mod operations;
mod record;
mod render;
mod report;
mod section;
mod sections;
mod selftest;
mod serving;
mod stages;
mod table;
mod text;
mod verdict;

pub use bench::{BenchReport, CaseCounters, Figures, Peaks, Platform, Revision, Timing, Untimed, Work};
pub use check::{Breach, CaseResult, CheckReport, Distance, Measure, Shards, Skipped};
pub use checkpoint_diff::{CheckpointDiffReport, FormatPair};
pub use comparison::{Change, ChangeOutcome, Comparison};
pub use coverage::{AxisCoverage, Coverage, FarCoverage, FeatureCoverage};
pub use estimate::{CaseEstimate, EstimatedLine};
pub use explanation::{Diagnosis, Explanation, FittedSetting};
pub use faults::{Catch, FaultResult, FaultTrial, FaultsReport, RuleOutcome, UsualRules};
pub use filter::Filter;
pub use heat_map::HeatMap;
pub use inspect::{InspectReport, LayerKind, ModelSummary, Remark, Remarks, WeightSummary};
pub use kernel_table::{KernelCode, KernelTable, KernelTraffic};
pub use mutants::{Fate, MutantResult, MutantsReport};
pub use operations::{
    AxisDescription, FeatureDescription, OpDescription, SettingDescription, TensorDescription,
};
pub use record::{Record, RecordError};
pub use render::bench_csv;
pub use report::Report;
pub use sections::history_text;
pub use selftest::{KernelCheck, ProbeResult, SelftestReport, SelftestStep, TargetedTiming};
pub use serving::{Phase, PhaseResult, Phases, Place};
pub use stages::{
    Agreement, LayerCost, SkippedStage, StageResult, TraceDiffReport, UnreachedExperts, ValidateReport,
};
pub use verdict::Verdict;
