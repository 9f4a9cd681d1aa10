//! The record of one `selftest`.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};

use serde::{Deserialize, Serialize};

use crate::table::{Cell, Table};
use crate::text::{budget_share, counted, duration, percent, significant};
use crate::{CaseResult, Distance, Timing, Untimed, Verdict};

/// A kernel's failures in the text. The JSON has them all.
const SHOWN_FAILURES: usize = 3;

/// What a `selftest` has found so far.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SelftestReport {
    /// [`Self::FORMAT`].
    pub format: String,
    /// The release that ran it.
    pub version: String,
    /// The worst verdict of the findings. It is no pass while a step is unfinished.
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
    /// The emulator's assumptions, held against the GPU.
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
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProbeResult {
    /// As PTX spells it.
    pub instruction: String,
    /// The kind of operand.
    pub operands: String,
    /// The number of results.
    pub results: usize,
    /// Those with the expected bits: the emulator's for a sum, or the correctly rounded value for an approximation.
    pub exact: usize,
    /// Those that the emulator could not have given.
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
            verdict: Verdict::Inconclusive,
            gpu: gpu.clone().ok(),
            rehearsal: gpu.err(),
            seconds: 0.0,
            steps: Vec::new(),
            kernels: Vec::new(),
            probes: Vec::new(),
            distances: Vec::new(),
            timings: Vec::new(),
            untimed: Vec::new(),
        }
    }

    /// Works out the verdict. A missed target is no failure.
    pub fn conclude(&mut self) {
        let unfinished = self.unfinished().map(|_| Verdict::Inconclusive);
        let contradicted = self.probes.iter().filter(|probe| probe.contradictions > 0).map(|_| Verdict::Fail);
        let judged = self.kernels.iter().map(|kernel| kernel.verdict);
        let refused = self.untimed.iter().map(|untimed| untimed.verdict);
        self.verdict = unfinished
            .chain(contradicted)
            .chain(judged)
            .chain(refused)
            .max()
            .unwrap_or(Verdict::Inconclusive);
    }

    fn unfinished(&self) -> impl Iterator<Item = (&str, &str)> {
        self.steps.iter().filter_map(|step| Some((step.name.as_str(), step.unfinished.as_deref()?)))
    }

    fn write_kernels(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let table = Table::of(
            &self.kernels,
            &[
                ("Kernel", &|own| Cell::text(format!("{} {}", own.op, own.architecture))),
                ("On", &|own| Cell::text(&own.backend)),
                ("Tier", &|own| Cell::text(&own.tier)),
                ("Verdict", &|own| Cell::verdict(own.verdict)),
                ("Passed", &|own| Cell::count(own.passed)),
                ("Not passed", &|own| Cell::count(own.failures.len())),
                ("Skipped", &|own| Cell::count(own.skipped.values().sum::<usize>())),
                ("Budget used", &|own| Cell::shown(own.budget_used, budget_share)),
            ],
        );
        write!(f, "\n{table}")?;
        let mut failures = self.kernels.iter().flat_map(|kernel| kernel.failures.iter().take(SHOWN_FAILURES));
        failures.try_for_each(|case| writeln!(f, "\n{}", case.to_string().trim_end()))
    }

    fn write_probes(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let table = Table::of(
            &self.probes,
            &[
                ("Instruction", &|own| Cell::name(&own.instruction)),
                ("Operands", &|own| Cell::text(&own.operands)),
                ("Results", &|own| Cell::count(own.results)),
                ("Exact", &|own| Cell::count(own.exact)),
                ("Bound used", &|own| Cell::shown(own.bound_used, budget_share)),
                ("Against the emulator", &|own| Cell::count(own.contradictions)),
                ("For example", &|own| Cell::optional(own.example.as_ref())),
            ],
        );
        write!(f, "\n{}", table.without_empty_columns())
    }

    fn write_timings(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let standing = |own: &TargetedTiming| {
            own.target_seconds.map(|target| match own.timing.figures.seconds / target {
                ..=1.0 => "met".to_owned(),
                ratio => format!("missed: {ratio:.2} times"),
            })
        };
        let table = Table::of(
            &self.timings,
            &[
                ("Benchmark", &|own| Cell::name(&own.timing.name)),
                ("Time", &|own| Cell::shown(own.timing.figures.seconds, duration)),
                ("GB/s", &|own| Cell::shown(own.timing.figures.gb_per_s, |rate| significant(rate, 3))),
                ("TFLOP/s", &|own| {
                    Cell::shown(own.timing.figures.gflop_per_s / 1e3, |rate| significant(rate, 3))
                }),
                ("Of roofline", &|own| Cell::shown(own.timing.figures.roofline_share, percent)),
                ("Throttled", &|own| Cell::shown(own.timing.throttled.filter(|&share| share > 0.0), percent)),
                ("Target", &|own| Cell::shown(own.target_seconds, duration)),
                ("", &|own| Cell::optional(standing(own))),
            ],
        );
        write!(f, "\n{}", table.without_empty_columns())
    }
}

impl Display for SelftestReport {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.gpu.iter().try_for_each(|gpu| writeln!(f, "Self-test on {gpu}"))?;
        self.rehearsal.iter().try_for_each(|cause| {
            writeln!(f, "Rehearsal on the emulator, because {cause}.")?;
            writeln!(f, "Nothing ran on a GPU, and nothing was timed, compared or measured.")
        })?;
        if !self.kernels.is_empty() {
            self.write_kernels(f)?;
        }
        if !self.probes.is_empty() {
            self.write_probes(f)?;
        }
        if !self.timings.is_empty() {
            self.write_timings(f)?;
        }
        let untimed = self.untimed.iter().map(|own| format!("Not timed: {}: {}", own.name, own.reason));
        let unfinished = self.unfinished().map(|(name, cause)| format!("Unfinished: {name}: {cause}"));
        let distances = self.distances.iter().map(ToString::to_string);
        for lines in [Vec::from_iter(untimed), distances.collect(), unfinished.collect()] {
            if !lines.is_empty() {
                writeln!(f, "\n{}", lines.join("\n"))?;
            }
        }
        let planned = self.steps.len();
        let finished = self.steps.len() - self.unfinished().count();
        let scope = if self.rehearsal.is_some() { ", in a rehearsal that says nothing of a GPU" } else { "" };
        write!(
            f,
            "\n{}: {finished} of {} finished in {:.0} s{scope}",
            self.verdict,
            counted(planned, "step"),
            self.seconds
        )
    }
}
