//! The warp scheduler: it runs one cluster in seeded time slices, and detects deadlocks.

use std::collections::BTreeMap;
use std::ops::Range;

use dsconform_tensor::Generator;

use super::barrier::Barriers;
use super::cluster::{Cluster, UninitializedRead};
use super::turn::Turn;
use super::warp::Warp;
use crate::kernel::{Op, Pc, Wait};
use crate::memory::{Lines, Violation};
use crate::printing::Printed;
use crate::registers::{LANES, Mask};
use crate::{Counters, Fault, FaultKind, Hazard, HazardKind, LaunchError, simd};

/// A time slice lasts a seeded number of steps, up to this.
const LONGEST_TURN: usize = 4096;
/// When nothing else can run, waits on mbarriers time out. After this many timeouts without progress, it is a deadlock.
const MAX_TIMEOUTS: u32 = 4096;

/// What one cluster did, or all so far, up to the first fault.
#[derive(Default)]
pub(super) struct Effects {
    pub lines: Lines,
    /// All but `instructions`, which stay a plain list by kind until the end.
    pub counters: Counters,
    pub issued: Vec<u64>,
    pub suspect: Option<UninitializedRead>,
    /// A fault, or a call that the emulator lacks.
    pub stop: Option<LaunchError>,
    pub hazards: BTreeMap<(Pc, HazardKind), Hazard>,
    pub printed: Printed,
    /// The later clusters that it has cancelled, and whose work it has done.
    pub taken_over: Range<u64>,
}

impl Cluster<'_> {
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
            stop: fault.map(|fault| self.lacking.unwrap_or(fault.into())),
            hazards: self.hazards,
            printed: self.printed,
            taken_over: self.index + 1..self.index + 1 + self.taken_over,
        }
    }

    fn start_warp(&self, index: usize) -> Warp {
        let grid = self.grid;
        let rank = index / grid.warps_per_block();
        let within = index % grid.warps_per_block();
        let lanes = LANES.min(grid.threads_per_block() - within * LANES);
        let mut warp = Warp::new(grid.kernel, index, rank, Mask::MAX >> (LANES - lanes));
        simd::widest!({
            for &(place, preset) in &grid.kernel.presets {
                warp.registers.write(place, &grid.preset(preset, self.index, rank, within), Mask::MAX);
            }
        });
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
                self.check_freed(rank)?;
                self.leave(block);
            }
            if std::mem::take(&mut self.may_unblock) | self.peers.release(&mut warps) {
                timeouts = 0;
                warps.iter_mut().for_each(|warp| warp.flow.retry(|pc| self.wait_at(pc).is_some()));
            }

            if self.counters.warp_instructions > self.last_step {
                let detail = format!("is still running after {limit} warp instructions of its block");
                let lane = warps[index].flow.live.trailing_zeros() as usize % LANES;
                let violation = Violation { kind: FaultKind::StepLimit, lane, detail, conflicting: None };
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
        // The first thread at each blocking instruction, and how many wait there.
        let mut waits: Vec<(Pc, usize, u32)> = Vec::new();
        for warp in warps {
            for path in &warp.flow.waiting {
                let thread = warp.index * LANES + path.first_lane();
                match waits.iter_mut().find(|(pc, ..)| *pc == path.pc) {
                    Some((.., count)) => *count += path.lanes.count_ones(),
                    None => waits.push((path.pc, thread, path.lanes.count_ones())),
                }
            }
        }
        let Some(&(first_pc, first, _)) = waits.first() else { return Ok(()) };
        let describe = |&(pc, thread, count): &(Pc, usize, u32)| {
            format!("{count} wait, the first being {}", self.name_other(first, thread, pc))
        };
        let waits: Vec<String> =
            waits.iter().map(describe).chain(self.mbarriers.awaited(&self.shared)).collect();
        let block = self.grid.name_block(self.index, first);
        Err(Fault {
            kind: FaultKind::Deadlock,
            message: format!("{block}: no thread can go on: {}", waits.join("; ")),
            location: self.grid.kernel.location(first_pc),
        })
    }
}
