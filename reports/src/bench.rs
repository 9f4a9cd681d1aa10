//! The record of one `bench`.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};

use serde::{Deserialize, Serialize};

use crate::text::counted;
use crate::{CaseEstimate, KernelCode, Verdict};

/// Everything that one `bench` measured.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct BenchReport {
    /// [`Self::FORMAT`].
    pub format: String,
    /// The release that ran it.
    pub version: String,
    /// The worst verdict of `untimed`.
    pub verdict: Verdict,
    /// When it began, as in RFC 3339.
    pub started: String,
    /// How long the run took. Results of earlier releases lack it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seconds: Option<f64>,
    /// The sources of the kernels.
    #[serde(flatten)]
    pub revision: Revision,
    /// In the order in which they were measured.
    pub timings: Vec<Timing>,
    /// What the CUDA kernels did on the emulator.
    pub counters: Vec<CaseCounters>,
    /// Their estimated times on the benchmarks. Results of earlier releases lack them.
    #[serde(default)]
    pub estimates: Vec<CaseEstimate>,
    /// Their registers and spills, as ptxas reports them.
    pub code: Vec<KernelCode>,
    /// The selected benchmarks that were not measured.
    pub untimed: Vec<Untimed>,
    /// What else was not measured, a sentence each.
    pub notes: Vec<String>,
}

impl BenchReport {
    /// The name and version of this format.
    pub const FORMAT: &str = "dsconform-bench-1";

    /// A run that begins now.
    pub fn new(revision: Revision) -> Self {
        let now = chrono::DateTime::<chrono::Utc>::from(std::time::SystemTime::now());
        Self {
            format: Self::FORMAT.to_owned(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            verdict: Verdict::Pass,
            started: now.to_rfc3339_opts(chrono::SecondsFormat::Secs, true),
            revision,
            ..Self::default()
        }
    }

    /// Whether anything was timed, counted or estimated.
    pub fn has_figures(&self) -> bool {
        self.timings.len() + self.counters.len() + self.estimates.len() > 0
    }

    /// Lists a benchmark that was not measured.
    pub fn add_untimed(&mut self, untimed: Untimed) {
        self.verdict = self.verdict.max(untimed.verdict);
        self.untimed.push(untimed);
    }

    /// Works out each timing's [`Figures`].
    pub fn derive_figures(&mut self) {
        let figures = Vec::from_iter(self.timings.iter().map(|timing| Figures::of(timing, &self.timings)));
        self.timings.iter_mut().zip(figures).for_each(|(timing, figures)| timing.figures = figures);
    }
}

/// The commit that a build was made from.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Revision {
    /// Its id, unless the sources were not under git.
    pub commit: Option<String>,
    /// Whether the sources differed from it.
    pub dirty: bool,
}

impl Display for Revision {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let commit = self.commit.as_deref().unwrap_or("unknown");
        write!(f, "{commit:.7}{}", if self.dirty { "-dirty" } else { "" })
    }
}

/// Where a kernel ran. Timings can be compared only if all of this is equal.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Platform {
    /// `cpu`, `gpu`, `torch`, `candle`, `ggml` or `candidate`.
    pub backend: String,
    /// The CPU and its instruction set, or the GPU.
    pub hardware: String,
    /// The GPU's driver.
    pub driver: Option<String>,
    /// The size of the thread pool, on a CPU.
    pub threads: Option<usize>,
    /// Whether the host code had debug assertions, which slow the CPU kernels.
    pub debug_build: bool,
}

impl Platform {
    /// Whether the kernel is another library's. Those are there to be compared with, and are not gated.
    pub fn is_peer(&self) -> bool {
        ["torch", "candle", "ggml"].contains(&self.backend.as_str())
    }
}

impl Display for Platform {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(&self.hardware)?;
        self.driver.iter().try_for_each(|driver| write!(f, ", driver {driver}"))?;
        self.threads.iter().try_for_each(|&count| write!(f, ", {}", counted(count, "thread")))?;
        f.write_str(if self.debug_build { ", debug build" } else { "" })
    }
}

/// A device's roofline peaks, for the dtype that an operation computes in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Peaks {
    /// The bandwidth of its memory.
    pub bytes_per_second: f64,
    /// Its rate of multiply-adds, each counted as two operations.
    pub flops_per_second: f64,
}

/// The minimum work of one call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Work {
    /// Floating-point operations; a multiply-add counts as two.
    pub flops: u64,
    /// Bytes that must be read or written, each counted once.
    pub bytes: u64,
    /// Tokens produced.
    pub tokens: u64,
}

/// One case on one platform.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Timing {
    /// The case, starting with its operation.
    pub name: String,
    /// Where it ran.
    #[serde(flatten)]
    pub platform: Platform,
    /// The type and the formulation in which a peer was fastest, or how a GPU was timed.
    pub form: Option<String>,
    /// What a call does.
    #[serde(flatten)]
    pub work: Work,
    /// The number of criterion's samples.
    pub samples: usize,
    /// Seconds for a call: the first quartile, the median and the third quartile of the samples.
    pub quartiles: [f64; 3],
    /// Seconds for a call, measured at intervals throughout the run. Their spread is the noise between runs.
    pub rounds: Vec<f64>,
    /// Rates that tell how fast the device itself was in this run, whatever the kernel.
    pub pace: Vec<f64>,
    /// The share of the batches after which a GPU said that it was throttled, if it could be asked.
    pub throttled: Option<f64>,
    /// Measured on the same device, in the same run.
    #[serde(rename = "roofs")]
    pub peaks: Option<Peaks>,
    /// The rates that are derived from the other fields.
    #[serde(flatten)]
    pub figures: Figures,
}

/// A timing's rates and ratios, at its median time.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Figures {
    /// The time of one call.
    pub seconds: f64,
    /// Tokens in a second.
    pub tokens_per_s: f64,
    /// 10⁹ bytes in a second.
    pub gb_per_s: f64,
    /// 10⁹ floating-point operations in a second.
    pub gflop_per_s: f64,
    /// The least time that the peaks allow, over the time taken.
    pub roofline_share: Option<f64>,
    /// Each peer's time over this one.
    pub speedups: BTreeMap<String, f64>,
}

impl Figures {
    /// The figures of `timing`, with its speed-ups over the peers in `run`.
    pub fn of(timing: &Timing, run: &[Timing]) -> Self {
        let seconds = timing.quartiles[1];
        let Work { flops, bytes, tokens } = timing.work;
        let least = |peaks: Peaks| {
            f64::max(bytes as f64 / peaks.bytes_per_second, flops as f64 / peaks.flops_per_second)
        };
        // The peers run on the CPU, so a GPU is not compared with them.
        let peers = run.iter().filter(|other| {
            timing.platform.backend == "cpu" && other.platform.is_peer() && other.name == timing.name
        });
        Self {
            seconds,
            tokens_per_s: tokens as f64 / seconds,
            gb_per_s: bytes as f64 / seconds / 1e9,
            gflop_per_s: flops as f64 / seconds / 1e9,
            roofline_share: timing.peaks.map(|peaks| least(peaks) / seconds),
            speedups: peers
                .map(|peer| (peer.platform.backend.clone(), peer.quartiles[1] / seconds))
                .collect(),
        }
    }

    /// The speed-up over the fastest peer.
    pub(crate) fn speedup(&self) -> Option<f64> {
        self.speedups.values().copied().reduce(f64::min)
    }
}

/// What the launches of one case did on the emulator. No figure depends on the host.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CaseCounters {
    /// The case.
    pub name: String,
    /// Whether the kernels are a user's.
    #[serde(default, rename = "candidate", skip_serializing_if = "std::ops::Not::not")]
    pub is_candidate: bool,
    /// What it does.
    #[serde(flatten)]
    pub work: Work,
    /// The kernels that it launches.
    pub entries: Vec<String>,
    /// The 32-byte sectors that each warp's reads touch, summed.
    pub sectors_read: u64,
    /// The 32-byte sectors that each warp's writes touch, summed.
    pub sectors_written: u64,
    /// The shared-memory wavefronts that it needs without bank conflicts.
    pub shared_passes: u64,
    /// The extra wavefronts that bank conflicts cause.
    pub bank_conflicts: u64,
    /// PTX instructions, counted once for a warp.
    pub instructions: u64,
}

impl CaseCounters {
    /// The backend that selects it.
    pub fn backend(&self) -> &'static str {
        if self.is_candidate { "candidate" } else { "emulator" }
    }
}

/// A benchmark that was not measured.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Untimed {
    /// The case.
    pub name: String,
    /// Its backend.
    pub backend: String,
    /// Its effect on the verdict of the run. A shape that the kernel does not support leaves it a pass.
    pub verdict: Verdict,
    /// Why.
    pub reason: String,
}

pub(crate) fn geometric_mean(ratios: impl Iterator<Item = f64>) -> Option<f64> {
    let logarithms = Vec::from_iter(ratios.map(f64::ln));
    (!logarithms.is_empty()).then(|| (logarithms.iter().sum::<f64>() / logarithms.len() as f64).exp())
}
