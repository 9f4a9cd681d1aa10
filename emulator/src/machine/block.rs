//! One block: its memories, the turns that its warps take, and the wording of its faults.

use std::array::from_fn;

use dsconform_tensor::Generator;

use super::barrier::Barriers;
use super::warp::{Turn, Warp};
use super::{Effects, Grid, coordinates};
use crate::kernel::{Pc, Preset};
use crate::memory::{GlobalMemory, Order, Overlay, SharedMemory, Violation};
use crate::registers::{LANES, Mask, members};
use crate::{Counters, Fault, FaultKind};

/// A turn lasts a seeded number of steps, up to this.
const LONGEST_TURN: usize = 4096;

/// All that a block's warps share.
pub(super) struct Block<'a> {
    pub grid: &'a Grid<'a>,
    pub global: &'a GlobalMemory,
    pub overlay: Overlay,
    pub shared: SharedMemory<'a>,
    pub order: Order,
    pub counters: Counters,
    /// Steps by kind.
    pub issued: Vec<u64>,
    index: u64,
    threads: usize,
}

impl<'a> Block<'a> {
    pub fn new(grid: &'a Grid<'a>, global: &'a GlobalMemory, index: u64) -> Self {
        let threads = grid.block_size.iter().product::<u32>() as usize;
        let warps = threads.div_ceil(LANES);
        Self {
            grid,
            global,
            overlay: Overlay::default(),
            shared: SharedMemory::new(&grid.shared, warps),
            order: Order::new(warps),
            counters: Counters::default(),
            issued: vec![0; grid.kernel.kinds.len()],
            index,
            threads,
        }
    }

    pub fn run(mut self) -> Effects {
        let fault = self.schedule().err();
        Effects { writes: vec![self.overlay], counters: self.counters, issued: self.issued, fault }
    }

    fn preset(&self, preset: Preset, warp: usize) -> [u64; LANES] {
        let grid = self.grid;
        let uniform = match preset {
            Preset::Thread(axis) => {
                return from_fn(|lane| coordinates((warp * LANES + lane) as u64, grid.block_size)[axis]);
            }
            Preset::Lane => return from_fn(|lane| lane as u64),
            Preset::LaneMask([below, at, above]) => {
                let part = |wanted: bool, lanes: u64| if wanted { lanes } else { 0 };
                return from_fn(|lane| {
                    part(below, (1 << lane) - 1) | part(at, 1 << lane) | part(above, !1 << lane)
                });
            }
            Preset::Literal(value) => value,
            Preset::Global(index, offset) => grid.variables[index].wrapping_add_signed(offset),
            Preset::DynamicShared(offset) => {
                u64::from(grid.kernel.dynamic_shared_start).wrapping_add_signed(offset)
            }
            Preset::BlockSize(axis) => grid.block_size[axis].into(),
            Preset::Block(axis) => coordinates(self.index, grid.size)[axis],
            Preset::GridSize(axis) => grid.size[axis].into(),
            Preset::Warp => warp as u64,
            Preset::Multiprocessor => self.index % u64::from(grid.card.multiprocessors()),
            Preset::Multiprocessors => grid.card.multiprocessors().into(),
            Preset::DynamicSharedBytes => grid.dynamic_shared_bytes.into(),
        };
        [uniform; LANES]
    }

    fn start_warp(&self, index: usize) -> Warp {
        let lanes = LANES.min(self.threads - index * LANES);
        let mut warp = Warp::new(self.grid.kernel, index, Mask::MAX >> (LANES - lanes));
        for &(place, preset) in &self.grid.kernel.presets {
            warp.registers.write(place, &self.preset(preset, index), Mask::MAX);
        }
        warp
    }

    fn schedule(&mut self) -> Result<(), Fault> {
        let mut warps: Vec<Warp> =
            (0..self.threads.div_ceil(LANES)).map(|index| self.start_warp(index)).collect();
        let mut barriers = Barriers::new(&self.grid.kernel.steps);
        let mut random = Generator::new(self.grid.seed, &format!("block {}", self.index));
        loop {
            let runnable: u32 = warps.iter().map(|warp| u32::from(warp.flow.can_run()) << warp.index).sum();
            let pick = random.below(runnable.count_ones() as usize);
            let Some(index) = members(runnable).nth(pick) else { break };
            let steps = 1 + random.below(LONGEST_TURN) as u32;
            Turn::new(self, &mut warps[index])
                .take(steps)
                .and_then(|()| barriers.arrive(&mut warps[index], &mut self.order))
                .map_err(|violation| self.fault(&warps[index], *violation))?;
            barriers.release(&mut warps, &mut self.order);

            if self.counters.warp_instructions > self.grid.step_limit {
                let detail =
                    format!("is still running after {} warp instructions of its block", self.grid.step_limit);
                let lane = warps[index].flow.live.trailing_zeros() as usize % LANES;
                return Err(self.fault(
                    &warps[index],
                    Violation { kind: FaultKind::StepLimit, lane, detail, rival: None },
                ));
            }
        }
        self.check_finished(&warps)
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
        if places.is_empty() {
            return Ok(());
        }
        let describe = |&(pc, thread, count): &(Pc, usize, u32)| {
            format!("{count} wait, the first being {}", self.locate(thread, pc))
        };
        let places: Vec<String> = places.iter().map(describe).collect();
        let message = format!("{}: no thread can go on: {}", self.name(), places.join("; "));
        Err(Fault { kind: FaultKind::Deadlock, message })
    }

    fn name(&self) -> String {
        let [x, y, z] = coordinates(self.index, self.grid.size);
        format!("block ({x}, {y}, {z})")
    }

    fn locate(&self, thread: usize, pc: Pc) -> String {
        let [x, y, z] = coordinates(thread as u64, self.grid.block_size);
        format!("thread ({x}, {y}, {z}) at {}", self.grid.kernel.sites[pc as usize])
    }

    fn fault(&self, warp: &Warp, Violation { kind, lane, detail, rival }: Violation) -> Fault {
        let mut message =
            format!("{}, {}: {detail}", self.name(), self.locate(warp.index * LANES + lane, warp.pc));
        if let Some((thread, pc)) = rival {
            message += &format!(" by {}", self.locate(thread, pc));
        }
        Fault { kind, message }
    }
}
