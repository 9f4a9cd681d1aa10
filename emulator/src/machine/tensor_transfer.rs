//! `tcgen05.ld` and `tcgen05.st`, between a warp's registers and its quarter of the lanes of tensor memory.

use super::tensor_access::Spot;
use super::turn::Turn;
use super::warp::{Cause, Undefined};
use crate::FaultKind;
use crate::kernel::{Pattern, TensorTransfer};
use crate::memory::tensor::{BAND, Gaps, Worker};
use crate::memory::{Agent, Checked, Threads, violation};
use crate::registers::{LANES, Mask, each, lanes_where};

const QUARTERS: usize = 4;

/// The lane and the column of a thread's register, relative to the instruction's address. The columns of a packed
/// register are those of its low half.
fn position(transfer: &TensorTransfer, thread: usize, register: usize) -> (usize, usize) {
    let (lane, column) = match transfer.pattern {
        Pattern::Lanes32 => (thread, register),
        Pattern::Bits64 => (thread / 4 + 8 * (thread % 2), thread / 2 % 2 + 2 * register),
        Pattern::Bits128 => (thread / 4 + 8 * (register % 2), thread % 4 + 4 * (register / 2)),
        Pattern::Bits256 => {
            (thread / 4 + 8 * (register / 2 % 2), 2 * (thread % 4) + register % 2 + 8 * (register / 4))
        }
        Pattern::Halves(_) => (thread % BAND, register),
    };
    (lane, column << usize::from(transfer.is_packed))
}

/// The cells that one instruction covers, in two parts of equal size.
struct Region {
    /// Where each part starts.
    parts: [Spot; 2],
    /// The columns of each part.
    width: usize,
    pattern: Pattern,
}

impl Region {
    fn spots(&self) -> impl Iterator<Item = Spot> {
        self.parts.iter().flat_map(|&first| {
            (first.column..first.column + self.width).map(move |column| Spot { column, ..first })
        })
    }

    /// The index among [`Self::spots`] of what a thread has at a position, and the lane in that cell.
    fn locate(&self, thread: usize, (lane, column): (usize, usize)) -> (usize, usize) {
        match self.pattern {
            Pattern::Lanes32 | Pattern::Halves(_) => (thread / BAND * self.width + column, lane % BAND),
            _ => (column, lane),
        }
    }
}

impl Turn<'_, '_> {
    fn region(&self, transfer: &TensorTransfer) -> Checked<Region> {
        self.uniform(transfer.address.base.slot, "address")?;
        let (lane, column) = self.tensor_address(transfer.address, 0);
        let quarter = self.warp.index % self.cluster.grid.warps_per_block() % QUARTERS;
        // The hardware ignores the quarter that an address names, and DeepGEMM leaves it at 0.
        if lane >= LANES && lane / LANES != quarter {
            let first = quarter * LANES;
            let detail = format!(
                "names lane {lane} of tensor memory, but its warp has lanes {first} to {}",
                first + LANES - 1
            );
            return violation(FaultKind::OutOfBounds, 0, detail);
        }
        let height = if transfer.pattern == Pattern::Lanes32 { LANES } else { BAND };
        if !lane.is_multiple_of(height) {
            return violation(
                FaultKind::Misaligned,
                0,
                format!("starts at lane {lane} of tensor memory, no multiple of {height}"),
            );
        }
        let first = Spot { rank: self.warp.rank, band: (quarter * LANES + lane % LANES) / BAND, column };
        let width = transfer.registers.len() << usize::from(transfer.is_packed);
        let second = match transfer.pattern {
            Pattern::Lanes32 => Spot { band: first.band + 1, ..first },
            Pattern::Halves(distance) => Spot { column: column + distance as usize, ..first },
            _ => Spot { column: column + width, ..first },
        };
        Ok(Region { parts: [first, second], width, pattern: transfer.pattern })
    }

    pub fn transfer_tensor(&mut self, transfer: &TensorTransfer) -> Checked {
        let region = self.region(transfer)?;
        if transfer.stores {
            self.store_tensor(transfer, &region)
        } else {
            self.load_tensor(transfer, &region)
        }
    }

    fn load_tensor(&mut self, transfer: &TensorTransfer, region: &Region) -> Checked {
        let mark = self.mark(Worker::Loads(self.warp.index), self.warp.tensor.loads, 0);
        let cells = region.spots().map(|spot| self.read_cell(mark, spot)).collect::<Checked<Vec<_>>>()?;
        let has_gaps = cells.iter().any(|(_, gaps)| gaps.lanes != 0);
        let work = &mut self.warp.tensor;
        work.loads += 1;
        work.loaded.resize(self.cluster.grid.kernel.slots as usize, 0);
        for (register, &slot) in transfer.registers.iter().enumerate() {
            let places = each(|thread| region.locate(thread, position(transfer, thread, register)));
            let words = places.map(|(cell, lane)| match transfer.is_packed {
                true => cells[cell].0[lane] & 0xffff | cells[cell + 1].0[lane] << 16,
                false => cells[cell].0[lane],
            });
            self.warp.registers.set(slot, &words, Mask::MAX);
            self.warp.tensor.loaded[slot.0 as usize] = self.warp.tensor.loads;
            if has_gaps {
                let cause = |thread: usize| {
                    let (cell, lane) = places[thread];
                    let mut sources = cells[cell..=cell + usize::from(transfer.is_packed)].iter();
                    sources
                        .find(|(_, gaps)| gaps.lanes >> lane & 1 == 1)
                        .and_then(|(_, gaps)| gaps.cause.as_ref())
                };
                let lanes = lanes_where(|thread| cause(thread).is_some());
                if let Some(first) = (0..LANES).find_map(cause) {
                    let undefined = Undefined {
                        lanes,
                        cause: Cause::Memory,
                        read: first.read,
                        violation: first.violation.clone(),
                    };
                    self.warp.undefined.insert(slot.0, undefined);
                }
            }
        }
        Ok(())
    }

    fn store_tensor(&mut self, transfer: &TensorTransfer, region: &Region) -> Checked {
        let mut cells = vec![[0; BAND]; 2 * region.width];
        for (register, &slot) in transfer.registers.iter().enumerate() {
            for (thread, &word) in self.warp.registers.get(slot).iter().enumerate() {
                let (cell, lane) = region.locate(thread, position(transfer, thread, register));
                if transfer.is_packed {
                    cells[cell][lane] = word & 0xffff;
                    cells[cell + 1][lane] = word >> 16;
                } else {
                    cells[cell][lane] = word;
                }
            }
        }
        let mark = self.mark(Worker::Stores(self.warp.index), self.warp.tensor.store_waits, 0);
        region
            .spots()
            .zip(&cells)
            .try_for_each(|(spot, words)| self.write_cell(mark, spot, u16::MAX, words, Gaps::default()))
    }

    pub fn wait_for_tensor(&mut self, for_stores: bool) {
        if !for_stores {
            return self.complete_loads(self.warp.tensor.loads);
        }
        let warp = self.warp.index;
        self.warp.tensor.store_waits += 1;
        self.cluster.order.await_agent(
            Threads::all(warp),
            Agent::Tensor(Worker::Stores(warp)),
            self.warp.tensor.store_waits,
        );
    }

    fn complete_loads(&mut self, count: u32) {
        let warp = self.warp.index;
        self.warp.tensor.completed_loads = count;
        self.cluster.order.await_agent(Threads::all(warp), Agent::Tensor(Worker::Loads(warp)), count);
    }

    /// Runs before each step while a load is in flight. A step that uses a loaded register waits for it, as CUTLASS's
    /// kernels assume. A `mov` does not, since the assembler may remove it.
    pub fn follow_tensor_loads(&mut self) {
        let operands = &self.cluster.grid.kernel.operands[self.warp.pc as usize];
        let work = &mut self.warp.tensor;
        let needed = operands.read.iter().map(|slot| work.loaded[slot.0 as usize]).max().unwrap_or(0);
        operands.written.iter().for_each(|slot| work.loaded[slot.0 as usize] = needed);
        if needed > work.completed_loads && !operands.is_move {
            self.complete_loads(needed);
        }
    }
}
