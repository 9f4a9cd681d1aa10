//! Records one cluster's [trace](crate::trace).

use std::collections::HashMap;

use foldhash::fast::FixedState;

use crate::Counters;
use crate::kernel::Pc;
use crate::memory::traffic::SECTOR_BYTES;
use crate::trace::{ClusterTrace, Effect, Gate, Step, Traffic, WarpTrace};

/// A cluster that takes more steps has no trace, which bounds the memory of one.
pub(crate) const MAX_STEPS: u64 = 30_000_000;
/// A sector is stale once this many others have come in after it: 64 KiB, a block's usual share of L1.
const CACHED_SECTORS: u32 = 2048;
/// A loop around a wait has at most this many steps.
const SPIN_STEPS: usize = 16;

#[derive(Default)]
pub(crate) struct Recorder {
    pub trace: ClusterTrace,
    /// For reads and for writes: each sector, and how many had come in when it last did.
    pub sectors: [HashMap<u64, u32, FixedState>; 2],
    arrivals: [u32; 2],
    /// For each warp, the position of a wait that has not yet succeeded.
    retries: Vec<Option<usize>>,
    /// The warp of the latest step, and the shared-memory wavefronts and the FLOPs before that step.
    latest: (usize, u64, u64),
    /// The completed phases of the cluster's barrier.
    pub cluster_phases: u32,
}

impl Recorder {
    pub fn new(index: u64, warps: usize) -> Self {
        let trace = ClusterTrace { index, warps: vec![WarpTrace::default(); warps] };
        Self { trace, retries: vec![None; warps], ..Self::default() }
    }

    /// Gives the latest step what the counters have gained since it began.
    pub fn settle(&mut self, counters: &Counters) {
        let (warp, passes, flops) = self.latest;
        self.latest =
            (warp, counters.shared_passes + counters.shared_bank_conflicts, counters.tensor_core_flops);
        if self.latest.1 > passes {
            self.note(warp, Effect::Shared((self.latest.1 - passes) as u32));
        }
        if self.latest.2 > flops {
            self.note(warp, Effect::Flops(self.latest.2 - flops));
        }
    }

    #[cold]
    pub fn step(&mut self, warp: usize, pc: Pc, is_active: bool, counters: &Counters) {
        self.settle(counters);
        self.latest.0 = warp;
        let WarpTrace { steps, effects } = &mut self.trace.warps[warp];
        if let Some(first) = self.retries[warp].take_if(|first| steps[*first].instruction() == pc as usize)
            && steps.len() - first <= SPIN_STEPS
            && effects.last().is_none_or(|last| (last.0 as usize) < first)
        {
            steps.truncate(first);
        }
        steps.push(Step::new(pc, is_active));
    }

    /// The warp's latest step is a wait that it will try again.
    #[cold]
    pub fn retry(&mut self, warp: usize) {
        self.retries[warp] = self.trace.warps[warp].steps.len().checked_sub(1);
    }

    /// An effect of the warp's latest step. Its lanes may all note the same one.
    #[cold]
    pub fn note(&mut self, warp: usize, effect: Effect) {
        let WarpTrace { steps, effects } = &mut self.trace.warps[warp];
        let noted = (steps.len().saturating_sub(1) as u32, effect);
        if effects.last() != Some(&noted) || !matches!(effect, Effect::Arrive(_) | Effect::Await(_)) {
            effects.push(noted);
        }
    }

    #[cold]
    pub fn access(&mut self, warp: usize, writes: bool, addresses: impl Iterator<Item = u64>) {
        let mut sectors = Vec::from_iter(addresses.map(|address| address / SECTOR_BYTES));
        sectors.sort_unstable();
        sectors.dedup();
        let lines = sectors.chunk_by(|a, b| a / 4 == b / 4).count() as u32;
        let mut traffic = Traffic { lines, sectors: sectors.len() as u32, ..Traffic::default() };
        let arrivals = &mut self.arrivals[usize::from(writes)];
        for sector in sectors {
            let last = self.sectors[usize::from(writes)].insert(sector, *arrivals);
            let is_stale = last.is_none_or(|last| arrivals.wrapping_sub(last) > CACHED_SECTORS);
            *arrivals = arrivals.wrapping_add(is_stale.into());
            traffic.stale_sectors += u32::from(is_stale);
            traffic.new_sectors += u32::from(last.is_none());
        }
        self.note(warp, if writes { Effect::Write(traffic) } else { Effect::Read(traffic) });
    }

    pub fn mbarrier(address: u64, phase: u32) -> Gate {
        Gate::Mbarrier { address: address as u32, phase }
    }
}
