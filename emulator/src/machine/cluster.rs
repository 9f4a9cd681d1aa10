//! One cluster: its memories, the turns that its warps take, and the wording of its faults.

use std::collections::BTreeSet;

use dsconform_tensor::Generator;

use super::barrier::Barriers;
use super::mbarrier::Mbarriers;
use super::peers::Peers;
use super::product::Factors;
use super::warp::{Turn, Warp};
use super::{Effects, Grid, Suspect};
use crate::kernel::{Op, Pc, Wait};
use crate::memory::{Checked, Order, Overlay, SharedMemory, Stamp, Violation};
use crate::registers::{LANES, Mask};
use crate::{Counters, Fault, FaultKind, simd};

/// A turn lasts a seeded number of steps, up to this.
const LONGEST_TURN: usize = 4096;
/// When nothing else can run, waits on mbarriers time out. After this many times in vain, it is a deadlock.
const MAX_TIMEOUTS: u32 = 4096;

/// How many steps and further such reads may follow an uninitialised read, in search of its late write.
const SEARCH_STEPS: u64 = 100_000;

/// All that a cluster's warps share.
pub(super) struct Cluster<'a> {
    pub grid: &'a Grid<'a>,
    pub global: Overlay<'a>,
    pub shared: SharedMemory<'a>,
    pub order: Order,
    pub mbarriers: Mbarriers,
    pub peers: Peers,
    pub factors: Factors,
    /// For each warp, the groups of `wgmma` that it has committed.
    pub wgmma_groups: Vec<u32>,
    /// Whether something has happened that may end a [`Wait`].
    pub has_news: bool,
    pub counters: Counters,
    /// Steps by kind.
    pub issued: Vec<u64>,
    index: u64,
    suspect: Option<Suspect>,
    /// The count of warp instructions at which to give up.
    last_step: u64,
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
            factors: Factors::default(),
            wgmma_groups: vec![0; warps],
            has_news: false,
            counters: Counters::default(),
            issued: vec![0; grid.kernel.kinds.len()],
            index,
            suspect: None,
            last_step: grid.options.step_limit,
        }
    }

    pub fn run(mut self) -> Effects {
        let fault = self.schedule().err();
        let lines = self.global.seal(&self.order, self.index);
        // What follows a read of garbage proves nothing, unless it is the write that came too late.
        let fault = fault.filter(|fault| self.suspect.is_none() || fault.kind == FaultKind::Race);
        Effects {
            lines,
            counters: self.counters,
            issued: self.issued,
            suspect: self.suspect.filter(|_| fault.is_none()),
            fault,
        }
    }

    /// Lets the cluster run on after an uninitialised read, which may yet prove to be one half of a race.
    #[cold]
    pub fn suspect(&mut self, read: Stamp, violation: Box<Violation>) -> Checked {
        if violation.kind != FaultKind::Uninitialized {
            return Err(violation);
        }
        if self.suspect.is_none() {
            let fault = self.fault(read.warp.into(), read.pc, *violation);
            self.suspect = Some(Suspect { fault, steps: BTreeSet::new() });
            self.last_step = self.counters.warp_instructions + SEARCH_STEPS;
        }
        self.suspect.iter_mut().for_each(|suspect| suspect.steps.extend([read.pc]));
        self.last_step = self.last_step.saturating_sub(1);
        Ok(())
    }

    fn start_warp(&self, index: usize) -> Warp {
        let grid = self.grid;
        let rank = index / grid.warps_per_block();
        let within = index % grid.warps_per_block();
        let lanes = LANES.min(grid.threads_per_block() - within * LANES);
        let mut warp = Warp::new(grid.kernel, index, rank, Mask::MAX >> (LANES - lanes));
        simd::widest(
            #[inline(always)]
            || {
                for &(place, preset) in &grid.kernel.presets {
                    warp.registers.write(place, &grid.preset(preset, self.index, rank, within), Mask::MAX);
                }
            },
        );
        warp
    }

    fn schedule(&mut self) -> Result<(), Fault> {
        let grid = self.grid;
        let steps = &grid.kernel.steps;
        let per_block = grid.warps_per_block();
        let limit = grid.options.step_limit;
        let mut warps: Vec<Warp> = (0..self.wgmma_groups.len()).map(|index| self.start_warp(index)).collect();
        let mut barriers: Vec<_> =
            (0..grid.blocks_per_cluster()).map(|rank| Barriers::new(steps, rank * per_block)).collect();
        let mut random = Generator::new(
            grid.options.seed ^ grid.options.warp_order.reverse_bits(),
            &format!("block {}", self.index),
        );
        let mut timeouts = 0;
        while !self.global.usage.must_restart() {
            let mut runnable = warps.iter().filter(|warp| warp.flow.can_run());
            let pick = random.below(runnable.clone().count());
            let Some(&Warp { index, rank, .. }) = runnable.nth(pick) else {
                timeouts += 1;
                if timeouts <= MAX_TIMEOUTS && self.time_out(&mut warps) {
                    continue;
                }
                return self.check_finished(&warps);
            };
            Turn::new(self, &mut warps[index])
                .take(1 + random.below(LONGEST_TURN) as u32)
                .and_then(|()| barriers[rank].arrive(&mut warps[index], &mut self.order))
                .map_err(|violation| self.fault(index, warps[index].pc, *violation))?;
            let block = &mut warps[rank * per_block..][..per_block];
            barriers[rank].release(block, &mut self.order);
            if block.iter().all(|warp| warp.flow.live == 0) {
                self.peers
                    .leave(block, &self.order)
                    .map_err(|(visit, violation)| self.fault(visit.warp.into(), visit.pc, violation))?;
            }
            if std::mem::take(&mut self.has_news) | self.peers.release(&mut warps) {
                timeouts = 0;
                warps.iter_mut().for_each(|warp| warp.flow.retry(|pc| self.wait_at(pc).is_some()));
            }

            if self.counters.warp_instructions > self.last_step {
                let detail = format!("is still running after {limit} warp instructions of its block");
                let lane = warps[index].flow.live.trailing_zeros() as usize % LANES;
                let violation = Violation { kind: FaultKind::StepLimit, lane, detail, rival: None };
                return Err(self.fault(index, warps[index].pc, violation));
            }
        }
        Ok(())
    }

    fn wait_at(&self, pc: Pc) -> Option<&Wait> {
        match &self.grid.kernel.steps[pc as usize].op {
            Op::Wait(wait) => Some(wait),
            _ => None,
        }
    }

    /// Makes the waits on mbarriers return false, and says whether there were any.
    fn time_out(&self, warps: &mut [Warp]) -> bool {
        for warp in &mut *warps {
            warp.flow.retry(|pc| matches!(self.wait_at(pc), Some(Wait::Mbarrier { .. })));
            warp.times_out = warp.flow.can_run();
        }
        warps.iter().any(|warp| warp.times_out)
    }

    /// Nothing can run any more, so threads that have not exited are in a deadlock.
    fn check_finished(&self, warps: &[Warp]) -> Result<(), Fault> {
        // The first thread at each place of waiting, and how many wait there.
        let mut places: Vec<(Pc, usize, u32)> = Vec::new();
        for warp in warps {
            for path in &warp.flow.waiting {
                match places.iter_mut().find(|(pc, ..)| *pc == path.pc) {
                    Some((.., count)) => *count += path.lanes.count_ones(),
                    None => places.push((
                        path.pc,
                        warp.index * LANES + path.first_lane(),
                        path.lanes.count_ones(),
                    )),
                }
            }
        }
        let Some(&(_, first, _)) = places.first() else { return Ok(()) };
        let describe = |&(pc, thread, count): &(Pc, usize, u32)| {
            format!("{count} wait, the first being {}", self.name_other(first, thread, pc))
        };
        let places: Vec<String> =
            places.iter().map(describe).chain(self.mbarriers.awaited(&self.shared)).collect();
        let block = self.grid.name_block(self.index, first);
        Err(Fault {
            kind: FaultKind::Deadlock,
            message: format!("{block}: no thread can go on: {}", places.join("; ")),
        })
    }

    /// Names the thread `other`, with its block unless that is the block of `thread`.
    fn name_other(&self, thread: usize, other: usize, pc: Pc) -> String {
        let [own, block] = [thread, other].map(|thread| self.grid.name_block(self.index, thread));
        let name = self.grid.name_thread(other, pc);
        if own == block { name } else { format!("{block}, {name}") }
    }

    fn fault(&self, warp: usize, pc: Pc, Violation { kind, lane, detail, rival }: Violation) -> Fault {
        if let Some(suspect) = &self.suspect
            && rival.is_none_or(|(_, other)| !suspect.steps.contains(&other) && !suspect.steps.contains(&pc))
        {
            return suspect.fault.clone();
        }
        let grid = self.grid;
        let thread = warp * LANES + lane;
        let mut message =
            format!("{}, {}: {detail}", grid.name_block(self.index, thread), grid.name_thread(thread, pc));
        if let Some((other, pc)) = rival {
            message += &format!(" by {}", self.name_other(thread, other, pc));
        }
        Fault { kind, message }
    }
}
