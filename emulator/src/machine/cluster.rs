//! The state that a cluster's warps share, and the messages of its faults and hazards.

use std::collections::{BTreeMap, BTreeSet};

use super::flags::Polling;
use super::grid::Grid;
use super::mbarrier_state::Mbarriers;
use super::peers::{Peers, describe_lifetime};
use super::racy_loads::RacyLoads;
use super::recorder::Recorder;
use super::reductions::Reduction;
use super::tensor_state::TensorState;
use super::warp::Warp;
use crate::kernel::{Op, Pc, Site};
use crate::memory::{Checked, Flags, Order, Overlay, SharedMemory, Stamp, Violation, rank_of, violation};
use crate::numeric::MmaOperands;
use crate::printing::Printed;
use crate::registers::LANES;
use crate::syntax::Space;
use crate::{Counters, Fault, FaultKind, Hazard, HazardKind, LaunchError};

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
    pub flags: Flags,
    pub polling: Polling,
    /// Whether it runs beside earlier clusters, and whether it has come to a step that must wait for those.
    pub is_early: bool,
    pub has_reached_flag: bool,
    pub reductions: Vec<Reduction>,
    /// Those that it finds, or else those that an earlier attempt has found.
    pub racy_loads: RacyLoads,
    pub known_racy: Option<&'a RacyLoads>,
    pub mbarriers: Mbarriers,
    pub peers: Peers,
    pub operands: MmaOperands,
    pub tensor: TensorState,
    /// How many of the clusters after this one it has cancelled, and the response to its first request that failed.
    pub taken_over: u64,
    pub failed_cancel: Option<Stamp>,
    /// For each warp, the groups of `wgmma` that it has committed.
    pub wgmma_groups: Vec<u32>,
    /// Whether something has happened that may end a wait.
    pub may_unblock: bool,
    pub counters: Counters,
    /// Steps by kind.
    pub issued: Vec<u64>,
    pub index: u64,
    pub suspect: Option<UninitializedRead>,
    /// Whether the current step has loaded shared bytes that nothing wrote. That counts only once they are used.
    pub has_loaded_undefined: bool,
    /// The count of warp instructions at which to give up.
    pub last_step: u64,
    /// The first of each kind at each step.
    pub hazards: BTreeMap<(Pc, HazardKind), Hazard>,
    pub printed: Printed,
    /// Set if the cluster has stopped for what the emulator lacks, which is no fault of the kernel's.
    pub lacking: Option<LaunchError>,
    pub recorder: Option<Box<Recorder>>,
}

impl<'a> Cluster<'a> {
    pub fn new(
        grid: &'a Grid<'a>,
        global: Overlay<'a>,
        index: u64,
        known_racy: Option<&'a RacyLoads>,
    ) -> Self {
        let blocks = grid.blocks_per_cluster();
        let warps = blocks * grid.warps_per_block();
        Self {
            grid,
            global,
            shared: SharedMemory::new(&grid.shared, blocks),
            order: Order::new(warps, grid.options.replicates_values)
                .with_blocks(grid.warps_per_block(), &grid.kernel.block_scoped),
            flags: Flags::default(),
            polling: Polling::default(),
            is_early: grid.kernel.blocks_communicate,
            has_reached_flag: false,
            reductions: Vec::new(),
            racy_loads: RacyLoads::default(),
            known_racy,
            mbarriers: Mbarriers::default(),
            peers: Peers::new(blocks),
            operands: MmaOperands::default(),
            tensor: TensorState::new(blocks),
            taken_over: 0,
            failed_cancel: None,
            wgmma_groups: vec![0; warps],
            may_unblock: false,
            counters: Counters::default(),
            issued: vec![0; grid.kernel.kinds.len()],
            index,
            suspect: None,
            has_loaded_undefined: false,
            last_step: grid.options.step_limit,
            hazards: BTreeMap::new(),
            printed: Printed::default(),
            lacking: None,
            recorder: grid.traced.contains(&index).then(|| Recorder::new(index, warps).into()),
        }
    }

    /// Lets `record` add to the cluster's trace, if it has one.
    #[inline(always)]
    pub fn record(&mut self, record: impl FnOnce(&mut Recorder)) {
        if let Some(recorder) = &mut self.recorder {
            record(recorder);
        }
    }

    /// Stops at a step that the emulator cannot make.
    #[cold]
    pub fn give_up<T>(&mut self, pc: Pc, reason: &str) -> Checked<T> {
        let Site { line, ref text, .. } = self.grid.kernel.sites[pc as usize];
        self.lacking =
            Some(LaunchError::Instruction { line, instruction: text.clone(), reason: reason.to_owned() });
        violation(FaultKind::Trap, 0, reason.to_owned())
    }

    /// Notes a hazard of the access `by`. `describe` gives what happened, and the other access if there is one.
    #[cold]
    pub fn hazard(
        &mut self,
        kind: HazardKind,
        by: Stamp,
        describe: impl FnOnce(&Self) -> (String, Option<Stamp>),
    ) {
        if !self.hazards.contains_key(&(by.pc, kind)) {
            let (detail, other) = describe(self);
            let message = self.message(by.thread(), by.pc, &detail, other.map(|own| (own.thread(), own.pc)));
            let location = self.grid.kernel.location(by.pc);
            self.hazards.insert((by.pc, kind), Hazard { kind, message, location });
        }
    }

    /// Notes an access to shared memory, if that is another block's.
    #[inline(always)]
    pub fn visit(&mut self, warp: &Warp, stamp: Stamp, address: u64) {
        if let Some(rank) = rank_of(address).filter(|&rank| rank != warp.rank)
            && let Some(kind) = self.peers.visit(warp.index, rank, stamp, &self.order)
        {
            self.hazard(kind, stamp, |_| (describe_lifetime(kind, rank), None));
        }
    }

    /// Records that all warps of `block` have exited.
    pub fn leave(&mut self, block: &[Warp]) {
        for (kind, visit) in self.peers.leave(block, &self.order) {
            self.hazard(kind, visit, |_| (describe_lifetime(kind, block[0].rank), None));
        }
    }

    /// An uninitialised read becomes a hazard only by a waiver.
    pub fn is_read_waived(&self, pc: Pc) -> bool {
        let kind = HazardKind::UninitializedRead;
        self.hazards.contains_key(&(pc, kind))
            || self.grid.waivers.iter().any(|waiver| waiver.covers(kind, &self.grid.kernel.location(pc)))
    }

    /// Lets the cluster continue after an uninitialised read, which may yet prove to be one half of a race.
    #[cold]
    pub fn suspect(&mut self, read: Stamp, violation: Box<Violation>) -> Checked {
        if violation.kind != FaultKind::Uninitialized {
            return Err(violation);
        }
        let step = &self.grid.kernel.steps[read.pc as usize];
        if matches!(&step.op, Op::Load(load) if load.address.space == Space::Shared) {
            self.has_loaded_undefined = true;
            return Ok(());
        }
        self.suspect_use(read, violation)
    }

    /// The same for a read whose value counts.
    pub fn suspect_use(&mut self, read: Stamp, violation: Box<Violation>) -> Checked {
        if violation.kind == FaultKind::Uninitialized && self.is_read_waived(read.pc) {
            self.hazard(HazardKind::UninitializedRead, read, |_| (violation.detail, None));
            return Ok(());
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

    #[cold]
    pub fn describe(&self, space: Space, address: u64) -> String {
        let kernel = self.grid.kernel;
        match space {
            Space::Shared => self.shared.describe(address),
            Space::Local => {
                format!("offset {} of local memory ({} bytes)", address as i32, kernel.local_bytes)
            }
            Space::Param => {
                format!("offset {} of the parameters ({} bytes)", address as i32, kernel.parameter_bytes)
            }
            _ => self.global.memory.describe(address),
        }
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
        let message = self.message(warp * LANES + lane, pc, &detail, conflicting);
        Fault { kind, message, location: self.grid.kernel.location(pc) }
    }

    fn message(&self, thread: usize, pc: Pc, detail: &str, conflicting: Option<(usize, Pc)>) -> String {
        let grid = self.grid;
        let mut message =
            format!("{}, {}: {detail}", grid.name_block(self.index, thread), grid.name_thread(thread, pc));
        if let Some((other, pc)) = conflicting {
            message += &format!(" by {}", self.name_other(thread, other, pc));
        }
        message
    }
}
