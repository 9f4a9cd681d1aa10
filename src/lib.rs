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
//! [`Candidate::read`] takes the TOML file of a Python, Triton or CUDA kernel. A kernel in Rust implements [`Kernel`]:
//!
//! ```
//! use dsconform::{Candidate, CheckOptions, Error, Inputs, Kernel, Outputs, Verdict};
//!
//! struct Hadamard;
//!
//! impl Kernel for Hadamard {
//!     fn run(&mut self, inputs: &Inputs, outputs: &mut Outputs) -> Result<(), Error> {
//!         let x = inputs.tensor("x")?.values();
//!         let transformed = (0..x.len()).map(|at| {
//!             let sign = |column: usize| (-1f64).powi((column & (at % 128)).count_ones() as i32);
//!             (0..128).map(|column| sign(column) * x[at / 128 * 128 + column]).sum::<f64>() / 128f64.sqrt()
//!         });
//!         let [mut out] = outputs.tensors(["out"])?;
//!         out.fill(&Vec::from_iter(transformed))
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
    FeatureCoverage, HeatMap, Measure, Shards, Skipped, Verdict,
};

/// Judges the selected kernels against the reference, and the reference against the goldens and its laws.
///
/// # Errors
/// If nothing could be judged, as with a filter that selects no case, a missing GPU or stale PTX. A case that fails
/// is not an error: it is in the report.
pub fn check(options: &CheckOptions) -> Result<CheckReport, Error> {
    dsconform_conformance::check(options, &|_, _| {})
}
