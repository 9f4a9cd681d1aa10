//! Numerical conformance and benchmarking for DeepSeek model blocks and their kernels.
//!
//! This is the library behind the `dsconform` command, and the project's only public API.
//!
//! ```
//! use dsconform::{Backend, CheckOptions, Verdict};
//!
//! let mut options = CheckOptions::default();
//! options.filters.push("routing/topk/v3.bf16".to_owned());
//! options.backends.push(Backend::Emulator);
//! let report = dsconform::check(&options)?;
//! assert_eq!(report.verdict, Verdict::Pass, "{report}");
//! # Ok::<(), dsconform::Error>(())
//! ```

pub use anyhow::Error;
pub use dsconform_conformance::{Backend, Baseline, Card, CaseList, CheckOptions, Shard, Tier};
pub use dsconform_reports::{
    Breach, CaseResult, CheckReport, Diagnosis, Distance, Explanation, HeatMap, Measure, Shards, Skipped,
    Verdict,
};

/// Judges the selected kernels against the reference, and the reference against the goldens and its laws.
///
/// # Errors
/// If nothing could be judged, as with a filter that selects no case, a missing GPU or stale PTX. A case that fails
/// is not an error: it is in the report.
pub fn check(options: &CheckOptions) -> Result<CheckReport, Error> {
    dsconform_conformance::check(options, &|_, _| {})
}
