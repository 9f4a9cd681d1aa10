//! Result records and the ways to show them.
//!
//! Internal to `dsconform`: this API may change in any release.

mod throughput;

pub use throughput::{Platform, ThroughputReport, Timing};
