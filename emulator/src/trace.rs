//! What some of a launch's warps did, step by step, so that a time model can replay it.

use crate::{Card, Location};

/// One launch. Its blocks are counted in clusters, each of which is one block if the launch has none.
#[derive(Clone, Debug)]
pub struct Trace {
    /// The emulated GPU.
    pub card: Card,
    /// The kernel, with its calls inlined.
    pub instructions: Vec<Instruction>,
    /// Those of the whole grid.
    pub clusters: u64,
    /// Each runs on an SM of its own.
    pub blocks_per_cluster: usize,
    /// A partial warp counts.
    pub warps_per_block: usize,
    /// Static and dynamic, of one block.
    pub shared_bytes: u32,
    /// Of one thread, if ptxas has counted them.
    pub registers: Option<u32>,
    /// The index and the warp instructions of every cluster that ran, by index.
    pub ran: Vec<(u64, u64)>,
    /// Some of those, by index.
    pub traced: Vec<ClusterTrace>,
    /// The distinct bytes that the whole grid reads and writes, in whole sectors. They are extrapolated unless all of
    /// it ran.
    pub footprint: [f64; 2],
}

impl Trace {
    /// The warp instructions of a cluster. One that did not run is taken to be like the nearest that did. The two ends of
    /// a grid are often special, so they stand only for themselves.
    pub fn work_of(&self, index: u64) -> u64 {
        let ran = match &self.ran[..] {
            [_, inner @ .., _] if !inner.is_empty() && (1..self.clusters - 1).contains(&index) => inner,
            all => all,
        };
        let after = ran.partition_point(|own| own.0 < index);
        let neighbours = &ran[after.saturating_sub(1)..ran.len().min(after + 1)];
        neighbours.iter().min_by_key(|own| own.0.abs_diff(index)).map_or(1, |own| own.1.max(1))
    }

    /// The work of the whole grid, relative to that of the traced clusters.
    pub fn scale(&self) -> f64 {
        /// A longer grid is summed in strides.
        const MOST_TERMS: u64 = 1 << 16;
        let stride = self.clusters.div_ceil(MOST_TERMS);
        let all =
            (0..self.clusters).step_by(stride as usize).map(|index| self.work_of(index) as f64).sum::<f64>();
        all * stride as f64 / self.traced.iter().map(|own| self.work_of(own.index) as f64).sum::<f64>()
    }
}

/// One PTX instruction.
#[derive(Clone, Debug)]
pub struct Instruction {
    /// As the file has it.
    pub text: String,
    /// Its source line.
    pub location: Location,
    /// The 32-bit registers that it reads, its guard included.
    pub reads: Vec<u32>,
    /// Those that it writes.
    pub writes: Vec<u32>,
    /// The index of the instruction that it may branch to.
    pub target: Option<usize>,
}

/// One cluster's run.
#[derive(Clone, Debug, Default)]
pub struct ClusterTrace {
    /// In the grid, with x running fastest.
    pub index: u64,
    /// Block after block.
    pub warps: Vec<WarpTrace>,
}

/// One warp's run. A wait appears once, however often it was tried.
#[derive(Clone, Debug, Default)]
pub struct WarpTrace {
    /// In order.
    pub steps: Vec<Step>,
    /// Each with its position in `steps`, in order.
    pub effects: Vec<(u32, Effect)>,
}

/// An instruction that a warp issued.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Step(u32);

impl Step {
    pub(crate) fn new(instruction: u32, is_active: bool) -> Self {
        Self(instruction << 1 | u32::from(is_active))
    }

    /// The index in [`Trace::instructions`].
    pub fn instruction(self) -> usize {
        self.0 as usize >> 1
    }

    /// Whether its guard held in any lane.
    pub fn is_active(self) -> bool {
        self.0 & 1 == 1
    }
}

/// What only the run can tell of a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// Wavefronts of shared memory, with those of bank conflicts.
    Shared(u32),
    /// A read of global memory.
    Read(Traffic),
    /// A write to it.
    Write(Traffic),
    /// Floating-point operations on tensor cores.
    Flops(u64),
    /// The gate cannot open before this step is complete.
    Arrive(Gate),
    /// The step is not over before the gate opens.
    Await(Gate),
}

/// The global memory that one step touches.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// Lines of 128 bytes.
    pub lines: u32,
    /// Sectors of 32 bytes.
    pub sectors: u32,
    /// Those that the cluster has not touched so lately that an L1 cache would hold them.
    pub stale_sectors: u32,
    /// Those that it has never touched in this direction.
    pub new_sectors: u32,
}

/// One phase of something that warps wait for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "the variants say it")]
pub enum Gate {
    Barrier { first_warp: u16, id: u8, phase: u32 },
    Mbarrier { address: u32, phase: u32 },
    Cluster { phase: u32 },
}
