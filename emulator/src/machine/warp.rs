//! One warp, and the loop that runs its steps.

use dsconform_tensor::Tensor;

use super::block::Block;
use super::copies::Copies;
use super::flow::{Flow, Path};
use crate::kernel::{Branch, Kernel, Op, Pc, Step};
use crate::memory::{Checked, violation};
use crate::registers::{LANES, Mask, Registers, members};
use crate::{FaultKind, simd};

/// After this many atomics, volatile reads or sleeps in one turn, a warp may be spinning, and gives way.
const POLLS_PER_TURN: u32 = 16;

pub(super) struct Warp {
    pub index: usize,
    pub registers: Registers,
    /// Each lane's local memory in turn.
    pub local: Vec<u8>,
    pub flow: Flow,
    pub copies: Copies,
    /// The step being executed.
    pub pc: Pc,
}

impl Warp {
    pub fn new(kernel: &Kernel, index: usize, lanes: Mask) -> Self {
        Self {
            index,
            registers: Registers::new(kernel.slots),
            local: vec![Tensor::POISON; kernel.local_bytes as usize * LANES],
            flow: Flow::new(lanes),
            copies: Copies::default(),
            pc: 0,
        }
    }
}

/// A warp while it runs.
pub(super) struct Turn<'t, 'a> {
    pub block: &'t mut Block<'a>,
    pub warp: &'t mut Warp,
    pub steps: &'a [Step],
    pub polls: u32,
}

impl<'t, 'a> Turn<'t, 'a> {
    pub fn new(block: &'t mut Block<'a>, warp: &'t mut Warp) -> Self {
        Self { steps: &block.grid.kernel.steps, block, warp, polls: 0 }
    }

    /// Runs until the warp has made `length` steps, or cannot go on.
    pub fn take(mut self, length: u32) -> Checked {
        let end = self.block.counters.warp_instructions + u64::from(length);
        simd::widest(
            #[inline(always)]
            || self.run_until(end),
        )
    }

    #[inline(always)]
    fn run_until(&mut self, end: u64) -> Checked {
        while let Some(mut path) = self.warp.flow.next() {
            while path.lanes != 0 && !self.warp.flow.parks(path) {
                let is_spinning = self.polls >= POLLS_PER_TURN;
                if is_spinning || self.block.counters.warp_instructions >= end {
                    self.warp.flow.make_ready(path);
                    if self.polls > 0 {
                        self.warp.flow.give_way();
                    }
                    return self.serve_waiting();
                }
                path = self.step(path)?;
            }
            self.serve_waiting()?;
        }
        Ok(())
    }

    /// Executes one step, and returns the lanes that go straight on.
    #[inline(always)]
    fn step(&mut self, path: Path) -> Checked<Path> {
        let step = &self.steps[path.pc as usize];
        self.warp.pc = path.pc;
        self.block.counters.warp_instructions += 1;
        self.block.issued[step.kind] += 1;
        let lanes = step.guard.map_or(path.lanes, |guard| path.lanes & self.warp.registers.mask(guard));
        let (next, active) = (Path { pc: path.pc + 1, ..path }, Path { lanes, ..path });
        let skipping = Path { lanes: path.lanes & !lanes, ..next };

        match &step.op {
            _ if lanes == 0 => {}
            Op::Nothing => {}
            Op::Compute(computation) => computation(&mut self.warp.registers, lanes),
            Op::Clock(result) => {
                self.warp.registers.write(*result, &[self.block.counters.warp_instructions; LANES], lanes);
            }
            Op::Load(transfer) => self.load(transfer, lanes)?,
            Op::Store(transfer) => self.store(transfer, lanes)?,
            Op::Atomic(atomic) => self.atomic(atomic, lanes)?,
            Op::Fence => self.block.order.fence(self.warp.index),
            Op::CopyAsync(copy) => self.start_copies(copy, lanes)?,
            Op::CommitCopies => self.warp.copies.commit(lanes),
            Op::WaitCopies(pending) => self.wait_for_copies(*pending, lanes),
            Op::Sleep => self.polls += 1,
            Op::Matrix(matrix) if lanes == Mask::MAX => self.matrix(matrix)?,
            Op::Collective(collective) if self.is_self_contained(collective, lanes) => {
                self.exchange(&[active], lanes)
            }
            Op::Matrix(_) | Op::Collective(_) | Op::Barrier(_) => {
                if skipping.lanes != 0 {
                    self.warp.flow.expect_at(next.pc, path.lanes);
                }
                self.warp.flow.hold(active);
                return Ok(skipping);
            }
            Op::Branch(branch) => return self.branch(branch, active, skipping),
            Op::Exit => {
                self.warp.flow.live &= !lanes;
                return Ok(skipping);
            }
            Op::Trap(reason) => return violation(FaultKind::Trap, active.first_lane(), (*reason).into()),
        }
        Ok(next)
    }

    fn branch(&mut self, branch: &Branch, taken: Path, skipping: Path) -> Checked<Path> {
        if branch.index.is_none() && skipping.lanes == 0 {
            return Ok(Path { pc: branch.targets[0], ..taken });
        }
        if let Some(join) = branch.join {
            self.warp.flow.expect_at(join, taken.lanes | skipping.lanes);
        }
        let Some(index) = branch.index else {
            self.warp.flow.make_ready(Path { pc: branch.targets[0], ..taken });
            return Ok(skipping);
        };
        for lane in members(taken.lanes) {
            let index = self.warp.registers.get(index)[lane];
            let Some(&pc) = branch.targets.get(index as usize) else {
                return violation(FaultKind::Trap, lane, format!("there is no branch target {index}"));
            };
            self.warp.flow.make_ready(Path { pc, lanes: 1 << lane });
        }
        Ok(skipping)
    }

    /// Executes each held instruction whose threads have all come, or exited.
    fn serve_waiting(&mut self) -> Checked {
        let mut index = 0;
        while let Some(&path) = self.warp.flow.waiting.get(index) {
            self.warp.pc = path.pc;
            let served = match &self.steps[path.pc as usize].op {
                Op::Collective(collective) => self.serve_collective(collective, path)?,
                Op::Matrix(_) if path.lanes != self.warp.flow.live => 0,
                Op::Matrix(matrix) if path.lanes == Mask::MAX => self.matrix(matrix).map(|()| path.lanes)?,
                Op::Matrix(_) => {
                    let detail = format!("needs all 32 lanes, but only {:#010x} are left", path.lanes);
                    return violation(FaultKind::Trap, path.first_lane(), detail);
                }
                _ => 0,
            };
            self.warp.flow.resume(served);
            index = if served == 0 { index + 1 } else { 0 };
        }
        Ok(())
    }
}
