//! What the model says of a launch.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The source lines that an estimate names.
pub(crate) const HOT_LINES: usize = 3;

/// What can limit a launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Resource {
    /// The warp schedulers' one instruction a cycle.
    Issue,
    /// Float32 and 16-bit arithmetic, and integer multiplications.
    Fp32,
    /// Other integer arithmetic, comparisons and conversions.
    Integer,
    /// Exponentials, reciprocals and the like.
    SpecialFunctions,
    /// Float64 arithmetic.
    Fp64,
    /// The tensor cores.
    TensorCores,
    /// The port of shared memory and L1, which shuffles use too.
    SharedMemory,
    /// The bandwidth of L2.
    L2,
    /// The bandwidth of memory.
    Memory,
    /// No unit is busy enough: the warps wait, and too few others can run.
    Latency,
    /// Starting the kernel takes longer than its blocks do.
    Launch,
}

impl Resource {
    /// Those that are units of an SM. The first six exist once for each warp scheduler.
    pub(crate) const UNITS: [Self; 9] = [
        Self::Issue,
        Self::Fp32,
        Self::Integer,
        Self::SpecialFunctions,
        Self::Fp64,
        Self::TensorCores,
        Self::SharedMemory,
        Self::L2,
        Self::Memory,
    ];

    pub(crate) fn is_per_scheduler(self) -> bool {
        (self as usize) < Self::SharedMemory as usize
    }
}

impl fmt::Display for Resource {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Issue => "instruction issue",
            Self::Fp32 => "float32 units",
            Self::Integer => "integer units",
            Self::SpecialFunctions => "special functions",
            Self::Fp64 => "float64 units",
            Self::TensorCores => "tensor cores",
            Self::SharedMemory => "shared memory",
            Self::L2 => "L2",
            Self::Memory => "memory",
            Self::Latency => "latency",
            Self::Launch => "launch overhead",
        })
    }
}

/// A source line, and its part in the limit.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HotLine {
    /// With the line that calls it, if it was inlined.
    pub line: String,
    /// Its share of the limiting unit's load, or of the cycles that warps wait.
    pub share: f64,
}

/// An estimate of one launch, or of several in a row. It is no measurement.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Estimate {
    /// From a cold L2 cache, as a node of a CUDA graph.
    pub seconds: f64,
    /// What its distinct bytes or its tensor-core work take at the card's peaks.
    pub lower_bound_seconds: f64,
    /// Of the longest launch, as are the fields below.
    pub limit: Resource,
    /// The lines that load the limit most.
    pub lines: Vec<HotLine>,
    /// How many blocks an SM holds at once.
    pub resident_blocks: u32,
    /// The grid, in units of what the GPU holds at once.
    pub waves: f64,
    /// Of a thread. If ptxas has not counted them, they are taken not to limit `resident_blocks`.
    pub registers: Option<u32>,
}

impl Estimate {
    /// The estimate of `launches` in a row, if there are any.
    pub fn in_a_row(launches: &[Self]) -> Option<Self> {
        let longest = launches.iter().max_by(|a, b| a.seconds.total_cmp(&b.seconds))?;
        Some(Self {
            seconds: launches.iter().map(|own| own.seconds).sum(),
            lower_bound_seconds: launches.iter().map(|own| own.lower_bound_seconds).sum(),
            ..longest.clone()
        })
    }
}

impl fmt::Display for Estimate {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [seconds, bound] = [self.seconds, self.lower_bound_seconds].map(|own| own * 1e6);
        write!(formatter, "estimated {seconds:.1} µs (at least {bound:.1}), limited by {}", self.limit)?;
        self.lines
            .iter()
            .try_for_each(|own| write!(formatter, "\n  {:3.0}% at {}", 100.0 * own.share, own.line))
    }
}
