//! Result records and the ways to show them.
//!
//! Internal to `dsconform`: this API may change in any release.

mod check;
mod terminal;
mod throughput;
mod verdict;

pub use check::{Breach, CaseResult, CheckReport, Measure, Skipped};
pub use throughput::{Platform, ThroughputReport, Timing};
pub use verdict::Verdict;
