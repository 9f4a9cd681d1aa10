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
//!
//! # Gating a kernel of your own
//!
//! [`Candidate::read`] takes the manifest of a Python, Triton or CUDA kernel. A kernel in Rust implements [`Kernel`]:
//!
//! ```
//! use std::f64::consts::FRAC_1_SQRT_2;
//!
//! use dsconform::{Candidate, CheckOptions, Error, Inputs, Kernel, Outputs, Verdict};
//!
//! struct Hadamard;
//!
//! impl Kernel for Hadamard {
//!     fn run(&mut self, inputs: &Inputs, outputs: &mut Outputs) -> Result<(), Error> {
//!         let mut x = inputs.tensor("x")?.values();
//!         for half in [1, 2, 4, 8, 16, 32, 64] {
//!             for block in x.chunks_mut(2 * half) {
//!                 for at in 0..half {
//!                     let (a, b) = (block[at] * FRAC_1_SQRT_2, block[at + half] * FRAC_1_SQRT_2);
//!                     (block[at], block[at + half]) = (a + b, a - b);
//!                 }
//!             }
//!         }
//!         let [mut out] = outputs.tensors(["out"])?;
//!         out.fill(&x)
//!     }
//! }
//!
//! let mut options = CheckOptions::default();
//! let candidate = Candidate::of("indexer/hadamard", Hadamard).declaring("conventions.omits = 'rounded'")?;
//! options.candidates.push(candidate);
//! let report = dsconform::check(&options)?;
//! assert_eq!(report.verdict, Verdict::Pass, "{report}");
//! # Ok::<(), Error>(())
//! ```
//!
//! A program that checks CUDA kernels on a GPU should start its `main` with [`serve_gpu_if_asked`].

pub use anyhow::Error;
pub use dsconform_candidates::{
    Device, Inputs, Kernel, Manifest as Candidate, Output, Outputs, Unsupported, View,
};
pub use dsconform_conformance::{Backend, Baseline, Card, CaseList, CheckOptions, Shard, Tier};
pub use dsconform_kernels::device::serve_gpu_if_asked;
pub use dsconform_reports::{
    AxisCoverage, Breach, CaseResult, CheckReport, Coverage, Diagnosis, Distance, Explanation, FarCoverage,
    FeatureCoverage, FittedSetting, HeatMap, Measure, Shards, Skipped, Verdict,
};

/// Judges the selected kernels against the reference, and the reference against the goldens and its laws.
///
/// # Errors
/// If nothing could be judged, as with a filter that selects no case, a missing GPU or stale PTX. A case that fails
/// is not an error: it is in the report.
pub fn check(options: &CheckOptions) -> Result<CheckReport, Error> {
    dsconform_conformance::check(options, &|_, _| {})
}
