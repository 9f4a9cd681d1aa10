//! Calls of routines, and their returns. Each lane has its own stack, so lanes at one step may be at different depths.

use std::ops::Range;

use dsconform_tensor::Tensor;

use super::flow::Path;
use super::turn::Turn;
use super::warp::{Activation, Undefined};
use crate::FaultKind;
use crate::kernel::{Call, Callee, Op, Routine};
use crate::memory::{Checked, bad_access, violation};
use crate::registers::{LANES, Slot, members};
use crate::syntax::{Source, Space};

/// The most calls of routines that a thread may be in.
const MAX_DEPTH: usize = 1024;

impl<'a> Turn<'_, 'a> {
    /// The lanes of `calling` enter their routines. Those of `skipping` wait for them at the next step.
    #[inline(never)]
    pub fn call(&mut self, call: &Call, calling: Path, skipping: Path) -> Checked<Path> {
        self.warp.flow.expect_at(skipping.pc, calling.lanes | skipping.lanes);
        self.warp.activations.resize_with(LANES, Vec::new);
        for lane in members(calling.lanes) {
            let index = self.callee(&call.callee, lane)?;
            self.enter(call, index, lane)?;
            self.warp.flow.make_ready(Path { pc: self.routine(index).start, lanes: 1 << lane });
        }
        Ok(skipping)
    }

    #[inline(never)]
    pub fn return_from_routine(&mut self, returning: Path) -> Checked {
        for lane in members(returning.lanes) {
            let outer = self.warp.activations[lane].pop().expect("only a call leads into a routine");
            let routine = self.routine(outer.routine);
            let Op::Call(call) = &self.steps[outer.call as usize].op else { unreachable!("a call made it") };
            for (&slot, word) in routine.slots.iter().zip(outer.words) {
                self.swap_register(slot, lane, word, None);
            }
            for (slot, undefined) in outer.undefined {
                let others = self.warp.undefined.get(slot).map_or(0, |own| own.lanes);
                self.warp.undefined.insert(slot.0, Undefined { lanes: others | 1 << lane, ..undefined });
            }
            self.warp.registers.replace(self.stack_pointer(), lane, Some(outer.stack_pointer));
            for (&actual, &(offset, size)) in call.actuals.iter().zip(&routine.formals[..routine.results]) {
                self.copy_local(lane, outer.frame + offset, self.warp.registers.get(actual)[lane], size)?;
            }
            self.warp.flow.make_ready(Path { pc: outer.call + 1, lanes: 1 << lane });
        }
        Ok(())
    }

    fn routine(&self, index: usize) -> &'a Routine {
        &self.cluster.grid.kernel.routines[index]
    }

    fn stack_pointer(&self) -> Slot {
        self.cluster.grid.kernel.stack_pointer.expect("a kernel that calls routines has one")
    }

    fn callee(&mut self, callee: &Callee, lane: usize) -> Checked<usize> {
        let (pointer, targets, misfits) = match callee {
            Callee::Direct(routine) => return Ok(*routine),
            Callee::Indirect { pointer, targets, misfits } => (pointer, targets, misfits),
        };
        let value = self.warp.registers.read(*pointer)[lane];
        let is_called = |address: u64| address & u64::MAX >> (64 - pointer.element.bits) == value;
        if let Some(&(_, routine)) = targets.iter().find(|(address, _)| is_called(*address)) {
            return Ok(routine);
        }
        let detail = match misfits.iter().find(|(address, _)| is_called(*address)) {
            Some((_, name)) => {
                format!("calls `{name}`, which does not fit the call's prototype or list of targets")
            }
            None if Source::is_address_of_function(value) => {
                let reason =
                    "the emulator lacks indirect calls of a function that the module does not define";
                return self.cluster.give_up(self.warp.pc, reason);
            }
            None => format!("calls the address {value:#x}, which is no function's"),
        };
        violation(FaultKind::Trap, lane, detail)
    }

    /// Gives `lane` a frame with the arguments, and unwritten registers.
    fn enter(&mut self, call: &Call, index: usize, lane: usize) -> Checked {
        let kernel = self.cluster.grid.kernel;
        let routine = self.routine(index);
        let depth = self.warp.activations[lane].len();
        let stack_pointer = self.warp.registers.get(self.stack_pointer())[lane];
        let frame = u64::from(stack_pointer).next_multiple_of(routine.frame_alignment.into());
        let end = frame + u64::from(routine.frame_bytes);
        if depth == MAX_DEPTH || end > kernel.local_bytes.into() {
            let detail = format!(
                "overflows its stack with a frame of {} bytes, {depth} calls deep; the limits are {} bytes and {MAX_DEPTH} calls",
                routine.frame_bytes,
                kernel.local_bytes - kernel.stack_start
            );
            return violation(FaultKind::OutOfBounds, lane, detail);
        }
        let bytes = self.local_range(lane, frame as u32, routine.frame_bytes)?;
        self.warp.local[bytes.clone()].fill(Tensor::POISON);
        self.warp.local_written[bytes].fill(false);
        for (&actual, &(offset, size)) in call.actuals.iter().zip(&routine.formals).skip(routine.results) {
            self.copy_local(lane, self.warp.registers.get(actual)[lane], frame as u32 + offset, size)?;
        }
        let mut undefined = Vec::new();
        let words = routine
            .slots
            .iter()
            .map(|&slot| self.swap_register(slot, lane, None, Some(&mut undefined)))
            .collect();
        for &(place, offset) in &routine.addresses {
            self.warp.registers.write(place, &[frame.wrapping_add(offset); LANES], 1 << lane);
        }
        self.warp.registers.replace(self.stack_pointer(), lane, Some(end as u32));
        let call = self.warp.pc;
        self.warp.activations[lane].push(Activation {
            routine: index,
            call,
            frame: frame as u32,
            stack_pointer,
            words,
            undefined,
        });
        Ok(())
    }

    /// Replaces one lane of a register, where `None` is unwritten. If the old word is undefined, `kept` gets the cause.
    fn swap_register(
        &mut self,
        slot: Slot,
        lane: usize,
        word: Option<u32>,
        kept: Option<&mut Vec<(Slot, Undefined)>>,
    ) -> Option<u32> {
        if let Some(own) = self.warp.undefined.remove(slot) {
            if let Some(kept) = kept.filter(|_| own.lanes >> lane & 1 == 1) {
                kept.push((slot, own.clone()));
            }
            let lanes = own.lanes & !(1 << lane);
            self.warp.undefined.extend((lanes != 0).then_some((slot.0, Undefined { lanes, ..own })));
        }
        self.warp.registers.replace(slot, lane, word)
    }

    /// Where the warp keeps these bytes of a lane's local memory.
    fn local_range(&self, lane: usize, address: u32, size: u32) -> Checked<Range<usize>> {
        let all = self.cluster.grid.kernel.local_bytes as usize;
        let (start, size) = (address as usize, size as usize);
        if start + size > all {
            let place = self.cluster.describe(Space::Local, address.into());
            return bad_access(FaultKind::OutOfBounds, lane, "passes", size, &place);
        }
        Ok(lane * all + start..lane * all + start + size)
    }

    /// Bytes that nothing has written stay so.
    fn copy_local(&mut self, lane: usize, from: u32, to: u32, size: u32) -> Checked {
        let (from, to) = (self.local_range(lane, from, size)?, self.local_range(lane, to, size)?);
        self.warp.local.copy_within(from.clone(), to.start);
        self.warp.local_written.copy_within(from, to.start);
        Ok(())
    }
}
