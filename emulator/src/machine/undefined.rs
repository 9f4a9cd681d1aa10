//! Follows what a load found in unwritten shared memory through the registers, until it is dropped or used.
//!
//! nvcc turns `if (warp < count) sum += tile[warp]`, as in CUB's reductions, into a load that always runs and a `selp`,
//! and pipelined kernels load a whole stage before they test which of its rows exist. DeepGEMM gives `wgmma` a tile of
//! fewer than its 64 rows, and drops the results of the warps whose rows lie past it.

use super::targets::Targets;
use super::turn::Turn;
use super::warp::Undefined;
use crate::FaultKind;
use crate::kernel::{Matrix, Op, Step, Transfer};
use crate::memory::{Access, Checked};
use crate::registers::{Mask, Slot, lanes_where, members};

impl Turn<'_, '_> {
    /// Notes which elements of a load nothing had written.
    #[cold]
    pub fn note_undefined(&mut self, load: &Transfer, targets: &Targets, access: Access, lanes: Mask) {
        for (index, value) in load.values.iter().enumerate() {
            let size = value.element.bytes() as usize;
            for lane in members(lanes) {
                let address = targets.addresses[lane] + (index * size) as u64;
                let access = access.by(lane);
                let bytes = &mut [0; 16][..size];
                let read = self.cluster.shared.read::<false>(&self.cluster.order, &access, address, bytes);
                if let Some(found) = read.err().filter(|found| found.kind == FaultKind::Uninitialized) {
                    let first = || Undefined { lanes: 0, read: access.stamp, violation: found.into() };
                    self.warp.undefined.entry(value.slot.0).or_insert_with(first).lanes |= 1 << lane;
                }
            }
        }
    }

    /// Runs before each step while a register is undefined. `reached` lanes come to the step, and `lanes` pass its guard.
    #[cold]
    pub fn follow_undefined(&mut self, step: &Step, reached: Mask, lanes: Mask) -> Checked {
        let operands = &self.cluster.grid.kernel.operands[self.warp.pc as usize];
        let guard = step.guard.map(|guard| guard.slot);
        let hands_on = match &step.op {
            Op::Compute(_) => !operands.written.is_empty(),
            Op::Matrix(matrix) => matches!(**matrix, Matrix::Wgmma(_)) && self.warp.spare_rows.is_some(),
            _ => false,
        };
        let mut source: Option<Undefined> = None;
        for &slot in guard.iter().chain(&operands.read) {
            let Some(own) = self.warp.undefined.get(&slot.0) else { continue };
            let is_guard = Some(slot) == guard;
            let needing = own.lanes
                & if is_guard { reached } else { lanes & self.lanes_that_take(slot, operands.selection) };
            if needing != 0 && hands_on && !is_guard {
                source.get_or_insert(Undefined { lanes: 0, ..own.clone() }).lanes |= needing;
            } else if needing != 0 {
                self.cluster.suspect_use(own.read, Box::new((*own.violation).clone()))?;
            }
        }
        for slot in &operands.written {
            let before =
                self.warp.undefined.remove(&slot.0).map(|own| Undefined { lanes: own.lanes & !lanes, ..own });
            let kept = before.as_ref().map_or(0, |own| own.lanes);
            let after = source.clone().map(|own| Undefined { lanes: own.lanes | kept, ..own }).or(before);
            self.warp.undefined.extend(after.filter(|own| own.lanes != 0).map(|own| (slot.0, own)));
        }
        Ok(())
    }

    /// The lanes in which a step's result depends on `slot`. That is all of them, unless it is a value of a `selp`.
    fn lanes_that_take(&self, slot: Slot, selection: Option<[Slot; 3]>) -> Mask {
        let Some([first, second, predicate]) = selection.filter(|own| own[2] != slot) else {
            return Mask::MAX;
        };
        let values = self.warp.registers.get(predicate);
        lanes_where(|lane| slot == if values[lane] & 1 == 1 { first } else { second })
    }
}
