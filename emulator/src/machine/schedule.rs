//! The warp scheduler: it runs one cluster in seeded time slices, and detects deadlocks.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use dsconform_tensor::Generator;

use super::barrier::Barriers;
use super::cluster::{Cluster, UninitializedRead};
use super::racy_loads::RacyLoads;
use super::recorder::{self, Recorder};
use super::reductions::Reduction;
use super::turn::Turn;
use super::warp::Warp;
use crate::kernel::{Op, Pc, Wait};
use crate::memory::{Lines, Segment, Violation};
use crate::printing::Printed;
use crate::registers::{LANES, Mask};
use crate::{Counters, Fault, FaultKind, Hazard, HazardKind, LaunchError, simd};

/// A time slice lasts a seeded number of steps, up to this.
const LONGEST_TURN: usize = 4096;
/// When nothing else can run, waits on mbarriers time out. After this many timeouts without progress, it is a deadlock.
const MAX_TIMEOUTS: u32 = 4096;

/// What one cluster did, up to its first fault.
pub(super) struct Ending {
    pub index: u64,
    pub counters: Counters,
    pub issued: Vec<u64>,
    pub suspect: Option<UninitializedRead>,
    /// A fault, or a call that the emulator lacks.
    pub stop: Option<LaunchError>,
    pub hazards: BTreeMap<(Pc, HazardKind), Hazard>,
    pub printed: Printed,
    pub racy_loads: RacyLoads,
    /// How many of the next clusters it has cancelled, and done the work of.
    pub taken_over: u64,
    pub recorder: Option<Box<Recorder>>,
}

pub(super) enum Progress<'a> {
    Ended(Box<Ending>),
    /// It is about to read a flag in global memory for the first time.
    Early(Box<Running<'a>>),
    /// It keeps finding the same values there. If it has found nothing else since it resumed, it has idled for so long.
    Waiting {
        running: Box<Running<'a>>,
        idle_steps: Option<u64>,
    },
}

/// A cluster's run from its start or a pause to its end or the next.
pub(super) struct Stretch<'a> {
    pub segment: Segment,
    pub reductions: Vec<Reduction>,
    pub progress: Progress<'a>,
}

enum Pause {
    Early,
    Waiting,
}

/// A cluster that has started.
pub(super) struct Running<'a> {
    cluster: Cluster<'a>,
    warps: Vec<Warp>,
    barriers: Vec<Barriers<'a>>,
    random: Generator,
}

impl<'a> Running<'a> {
    pub fn new(cluster: Cluster<'a>) -> Self {
        let grid = cluster.grid;
        let first_warps = (0..grid.blocks_per_cluster()).map(|rank| rank * grid.warps_per_block());
        let seed = grid.options.seed ^ grid.options.warp_order.reverse_bits();
        Self {
            warps: (0..cluster.wgmma_groups.len()).map(|index| cluster.start_warp(index)).collect(),
            barriers: first_warps.map(|first| Barriers::new(&grid.kernel.steps, first)).collect(),
            random: Generator::new(seed, &format!("block {}", cluster.index)),
            cluster,
        }
    }

    pub fn run_out_of_steps(&mut self) {
        self.cluster.last_step = 0;
    }

    /// The step at which it keeps finding the same values, if it does.
    pub fn waits_at(&self) -> Option<Pc> {
        (self.cluster.polling.pauses > 0).then_some(self.cluster.polling.repeating)
    }

    /// Runs on, while other clusters wait at these steps.
    pub fn resume(mut self: Box<Self>, earlier: Arc<Lines>, waits: &BTreeSet<Pc>) -> Stretch<'a> {
        self.cluster.polling.waits.clone_from(waits);
        self.run(earlier)
    }

    /// Runs on what other clusters have left in `earlier`.
    pub fn run(mut self: Box<Self>, earlier: Arc<Lines>) -> Stretch<'a> {
        let Self { cluster, warps, barriers, random } = &mut *self;
        let start = cluster.counters.warp_instructions;
        cluster.global.resume(earlier);
        let outcome = cluster.schedule(warps, barriers, random);
        let has_ended = !matches!(outcome, Ok(Some(_)));
        let segment = cluster.global.seal(&cluster.order, &mut cluster.flags, cluster.index, has_ended);
        let reductions = std::mem::take(&mut cluster.reductions);
        let progress = match outcome {
            Ok(Some(Pause::Early)) => Progress::Early(self),
            Ok(Some(Pause::Waiting)) => {
                let idle_steps =
                    (cluster.polling.pauses > 1).then(|| cluster.counters.warp_instructions - start);
                Progress::Waiting { running: self, idle_steps }
            }
            ended => Progress::Ended(self.cluster.end(ended.err()).into()),
        };
        Stretch { segment, reductions, progress }
    }
}

impl Cluster<'_> {
    fn end(mut self, fault: Option<Fault>) -> Ending {
        self.recorder.iter_mut().for_each(|recorder| recorder.settle(&self.counters));
        // What follows a read of garbage proves nothing, unless it is the write that came too late.
        let fault = fault.filter(|fault| self.suspect.is_none() || fault.kind == FaultKind::Race);
        Ending {
            index: self.index,
            counters: self.counters,
            issued: self.issued,
            suspect: self.suspect.filter(|_| fault.is_none()),
            stop: fault.map(|fault| self.lacking.unwrap_or(fault.into())),
            hazards: self.hazards,
            printed: self.printed,
            racy_loads: self.racy_loads,
            taken_over: self.taken_over,
            recorder: self.recorder,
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
                let bits = grid.preset(preset, self.index, rank, within);
                match grid.preset_by_lane(preset, within) {
                    Some(words) => warp.registers.set(place.slot, &words, Mask::MAX),
                    None => warp.registers.set(place.slot, &[bits as u32; LANES], Mask::MAX),
                }
                if place.wide {
                    warp.registers.set(place.slot.high(), &[(bits >> 32) as u32; LANES], Mask::MAX);
                }
            }
        });
        warp
    }

    /// Runs until the cluster ends, or pauses.
    fn schedule(
        &mut self,
        warps: &mut [Warp],
        barriers: &mut [Barriers],
        random: &mut Generator,
    ) -> Result<Option<Pause>, Fault> {
        let grid = self.grid;
        let per_block = grid.warps_per_block();
        let limit = grid.options.step_limit;
        let mut timeouts = 0;
        let mut runnable = [0; 1 << u8::BITS];
        while !self.global.usage.must_restart() {
            let mut count = 0;
            for warp in &*warps {
                runnable[count] = warp.index as u8;
                count += usize::from(warp.flow.can_run());
            }
            let Some(&index) = runnable[..count].get(random.below(count)) else {
                timeouts += 1;
                if timeouts <= MAX_TIMEOUTS && self.time_out(warps) {
                    continue;
                }
                return self.check_finished(warps).map(|()| None);
            };
            let Warp { index, rank, .. } = warps[usize::from(index)];
            Turn::new(self, &mut warps[index])
                .take(1 + random.below(LONGEST_TURN) as u32)
                .and_then(|()| {
                    barriers[rank].arrive(&mut warps[index], &mut self.order, self.recorder.as_deref_mut())
                })
                .map_err(|violation| self.fault(index, warps[index].pc, *violation))?;
            let block = &mut warps[rank * per_block..][..per_block];
            barriers[rank].release(block, &mut self.order);
            if barriers[rank].have_all_exited(per_block) {
                self.check_freed(rank)?;
                self.leave(block);
            }
            let is_released = grid.kernel.has_cluster_barrier && self.peers.release(warps);
            self.record(|recorder| recorder.cluster_phases += u32::from(is_released));
            self.recorder.take_if(|_| self.counters.warp_instructions > recorder::MAX_STEPS);
            if std::mem::take(&mut self.may_unblock) | is_released {
                timeouts = 0;
                warps.iter_mut().for_each(|warp| warp.flow.retry(|pc| self.wait_at(pc).is_some()));
            }

            if self.counters.warp_instructions > self.last_step {
                let detail = format!("is still running after {limit} warp instructions of its block");
                let lane = warps[index].flow.live.trailing_zeros() as usize % LANES;
                let violation = Violation { kind: FaultKind::StepLimit, lane, detail, conflicting: None };
                return Err(self.fault(index, warps[index].pc, violation));
            }
            if std::mem::take(&mut self.has_reached_flag) {
                self.is_early = false;
                return Ok(Some(Pause::Early));
            }
            // A cluster that takes over work must end before the next one starts.
            if !grid.offers_work && self.polling.gives_up() {
                return Ok(Some(Pause::Waiting));
            }
        }
        Ok(None)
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
