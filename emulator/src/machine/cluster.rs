//! The state that a cluster's warps share, and the messages of its faults.

use std::collections::BTreeSet;

use super::grid::Grid;
use super::mbarrier_state::Mbarriers;
use super::peers::Peers;
use crate::kernel::Pc;
use crate::memory::{Checked, Order, Overlay, SharedMemory, Stamp, Violation};
use crate::numeric::MmaOperands;
use crate::registers::LANES;
use crate::{Counters, Fault, FaultKind};

/// How many steps and further such reads may follow an uninitialised read, in search of its late write.
const SEARCH_STEPS: u64 = 100_000;

/// The first read of uninitialised memory. If an unordered write to it follows, the fault is a race instead.
pub(super) struct UninitializedRead {
    pub fault: Fault,
    /// Its step, and those of later such reads.
    pub steps: BTreeSet<Pc>,
}

/// All that a cluster's warps share.
pub(super) struct Cluster<'a> {
    pub grid: &'a Grid<'a>,
    pub global: Overlay<'a>,
    pub shared: SharedMemory<'a>,
    pub order: Order,
    pub mbarriers: Mbarriers,
    pub peers: Peers,
    pub operands: MmaOperands,
    /// For each warp, the groups of `wgmma` that it has committed.
    pub wgmma_groups: Vec<u32>,
    /// Whether something has happened that may end a wait.
    pub may_unblock: bool,
    pub counters: Counters,
    /// Steps by kind.
    pub issued: Vec<u64>,
    pub index: u64,
    pub suspect: Option<UninitializedRead>,
    /// The count of warp instructions at which to give up.
    pub last_step: u64,
}

impl<'a> Cluster<'a> {
    pub fn new(grid: &'a Grid<'a>, global: Overlay<'a>, index: u64) -> Self {
        let blocks = grid.blocks_per_cluster();
        let warps = blocks * grid.warps_per_block();
        Self {
            grid,
            global,
            shared: SharedMemory::new(&grid.shared, blocks),
            order: Order::new(warps, grid.options.replicates_values),
            mbarriers: Mbarriers::default(),
            peers: Peers::new(blocks),
            operands: MmaOperands::default(),
            wgmma_groups: vec![0; warps],
            may_unblock: false,
            counters: Counters::default(),
            issued: vec![0; grid.kernel.kinds.len()],
            index,
            suspect: None,
            last_step: grid.options.step_limit,
        }
    }

    /// Lets the cluster continue after an uninitialised read, which may yet prove to be one half of a race.
    #[cold]
    pub fn suspect(&mut self, read: Stamp, violation: Box<Violation>) -> Checked {
        if violation.kind != FaultKind::Uninitialized {
            return Err(violation);
        }
        if self.suspect.is_none() {
            let fault = self.fault(read.warp.into(), read.pc, *violation);
            self.suspect = Some(UninitializedRead { fault, steps: BTreeSet::new() });
            self.last_step = self.counters.warp_instructions + SEARCH_STEPS;
        }
        self.suspect.iter_mut().for_each(|suspect| suspect.steps.extend([read.pc]));
        self.last_step = self.last_step.saturating_sub(1);
        Ok(())
    }

    /// Names the thread `other`, with its block unless that is the block of `thread`.
    pub fn name_other(&self, thread: usize, other: usize, pc: Pc) -> String {
        let [own, block] = [thread, other].map(|thread| self.grid.name_block(self.index, thread));
        let name = self.grid.name_thread(other, pc);
        if own == block { name } else { format!("{block}, {name}") }
    }

    pub fn fault(
        &self,
        warp: usize,
        pc: Pc,
        Violation { kind, lane, detail, conflicting }: Violation,
    ) -> Fault {
        if let Some(suspect) = &self.suspect
            && conflicting
                .is_none_or(|(_, other)| !suspect.steps.contains(&other) && !suspect.steps.contains(&pc))
        {
            return suspect.fault.clone();
        }
        let grid = self.grid;
        let thread = warp * LANES + lane;
        let mut message =
            format!("{}, {}: {detail}", grid.name_block(self.index, thread), grid.name_thread(thread, pc));
        if let Some((other, pc)) = conflicting {
            message += &format!(" by {}", self.name_other(thread, other, pc));
        }
        Fault { kind, message }
    }
}
