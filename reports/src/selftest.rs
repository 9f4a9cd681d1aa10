//! The record of one `selftest`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{CaseResult, Distance, Timing, Untimed, Verdict};

/// What a `selftest` has found so far.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SelftestReport {
    /// [`Self::FORMAT`].
    pub format: String,
    /// The release that ran it.
    pub version: String,
    /// The worst verdict of the findings. It cannot be a pass while a step is unfinished.
    pub verdict: Verdict,
    /// The GPU and its driver. There is none in a rehearsal.
    pub gpu: Option<String>,
    /// Why the emulator stood in for a GPU, if it did. A rehearsal holds no measurement.
    pub rehearsal: Option<String>,
    /// The time that has passed.
    pub seconds: f64,
    /// All that was planned, in order.
    pub steps: Vec<SelftestStep>,
    /// The checks of the kernels.
    pub kernels: Vec<KernelCheck>,
    /// The emulator's assumptions, checked against the GPU.
    pub probes: Vec<ProbeResult>,
    /// How far the GPU and the emulator are apart.
    pub distances: Vec<Distance>,
    /// The times of the kernels that passed.
    pub timings: Vec<TargetedTiming>,
    /// The benchmarks that have no time.
    pub untimed: Vec<Untimed>,
}

/// One piece of the work, which has a process of its own.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SelftestStep {
    /// Such as `check mla/decode`.
    pub name: String,
    /// How long it ran.
    pub seconds: f64,
    /// Why it has not done all of its work, unless it has.
    pub unfinished: Option<String>,
}

/// The cases of one kernel, in one run of `check`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct KernelCheck {
    /// The operation, or `laws`.
    pub op: String,
    /// `sm80` or `sm90a`.
    pub architecture: String,
    /// `quick` or `full`.
    pub tier: String,
    /// `gpu` or `emulator`.
    pub backend: String,
    /// The worst verdict of its cases. It is inconclusive if none ran.
    pub verdict: Verdict,
    /// The number of cases that passed.
    pub passed: usize,
    /// The largest share of an error budget that one of those used.
    pub budget_used: f64,
    /// The cases that did not pass.
    pub failures: Vec<CaseResult>,
    /// The number of cases that were skipped, by the reason.
    pub skipped: BTreeMap<String, usize>,
}

/// One instruction on one kind of operand.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ProbeResult {
    /// As PTX spells it.
    pub instruction: String,
    /// The kind of operand.
    pub operands: String,
    /// The number of results.
    pub results: usize,
    /// The results with the expected bits: the emulator's for an MMA, or the correctly rounded value for an approximation.
    pub exact: usize,
    /// The results that the emulator could not have given.
    pub contradictions: usize,
    /// The largest share of the emulator's error bound that was used, where it allows an error.
    pub bound_used: Option<f64>,
    /// The first contradiction.
    pub example: Option<String>,
}

/// A kernel's time, and what it should be.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TargetedTiming {
    /// As `bench` records it.
    #[serde(flatten)]
    pub timing: Timing,
    /// The time to beat on this GPU, if there is one.
    pub target_seconds: Option<f64>,
}

impl SelftestReport {
    /// The name and version of this format.
    pub const FORMAT: &str = "dsconform-selftest-1";

    /// A report on `gpu`, or on a rehearsal and its cause, before any step.
    pub fn new(gpu: Result<String, String>) -> Self {
        Self {
            format: Self::FORMAT.to_owned(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            gpu: gpu.clone().ok(),
            rehearsal: gpu.err(),
            ..Self::default()
        }
    }

    /// Works out the verdict. A missed target is not a failure.
    pub fn conclude(&mut self) {
        let unfinished = self.unfinished().map(|_| Verdict::Inconclusive);
        let contradicted = self.probes.iter().filter(|probe| probe.contradictions > 0).map(|_| Verdict::Fail);
        let judged = self.kernels.iter().map(|kernel| kernel.verdict);
        let refused = self.untimed.iter().map(|untimed| untimed.verdict);
        self.verdict = itertools::chain!(unfinished, contradicted, judged, refused).max().unwrap_or_default();
    }

    pub(crate) fn unfinished(&self) -> impl Iterator<Item = (&str, &str)> {
        self.steps.iter().filter_map(|step| Some((step.name.as_str(), step.unfinished.as_deref()?)))
    }
}
