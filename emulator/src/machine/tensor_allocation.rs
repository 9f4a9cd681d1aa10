//! `tcgen05.alloc` and `tcgen05.dealloc`. The two blocks of a pair wait for each other at both.

use super::cluster::Cluster;
use super::peers::describe_lifetime;
use super::tensor_access::{Spot, precedes};
use super::tensor_state::Meeting;
use super::turn::Turn;
use crate::kernel::{Address, Allocation, Semantics};
use crate::memory::tensor::{COLUMNS, Mark, Worker};
use crate::memory::{Access, Agent, Checked, Threads, Violation, violation};
use crate::registers::{Mask, Slot};
use crate::syntax::Space;
use crate::{Fault, FaultKind, HazardKind};

const LEAST_COLUMNS: usize = 32;

impl Turn<'_, '_> {
    /// The blocks that a `tcgen05` instruction of this block works on, the even one first.
    pub fn tensor_ranks(&mut self, lane: usize) -> Checked<std::ops::Range<usize>> {
        let rank = self.warp.rank;
        if self.cluster.grid.kernel.blocks_per_tensor_op < 2 {
            return Ok(rank..rank + 1);
        }
        if rank | 1 >= self.cluster.grid.blocks_per_cluster() {
            return violation(
                FaultKind::Trap,
                lane,
                "has `.cta_group::2`, but its cluster has no second block for it".into(),
            );
        }
        if !self.cluster.peers.have_started(self.warp.index, &self.cluster.order) {
            let kind = HazardKind::PeerNotStarted;
            let stamp = self.access(Semantics::default()).by(lane).stamp;
            self.cluster.hazard(kind, stamp, |_| {
                (describe_lifetime(kind, rank ^ 1).replace("shared", "tensor"), None)
            });
        }
        Ok(rank & !1..(rank | 1) + 1)
    }

    /// The value that all lanes must have in `slot`.
    pub fn uniform(&self, slot: Slot, what: &str) -> Checked<u32> {
        let values = self.warp.registers.get(slot);
        match values.iter().position(|&value| value != values[0]) {
            Some(lane) => violation(
                FaultKind::Trap,
                lane,
                format!("has another {what} than the first lane of its warp"),
            ),
            None => Ok(values[0]),
        }
    }

    /// Says whether the instruction is done. If not, it waits for its warp, for the other block or for room.
    pub fn allocate_or_free(&mut self, allocation: &Allocation, lanes: Mask) -> Checked<bool> {
        if lanes != Mask::MAX {
            let held = self.warp.flow.waiting.iter().filter(|path| path.pc == self.warp.pc);
            self.cluster.may_unblock |= held.fold(lanes, |all, path| all | path.lanes) == Mask::MAX;
            return Ok(false);
        }
        let (Allocation::Take { columns, .. } | Allocation::Free { columns, .. }) = *allocation;
        let columns = self.uniform(columns, "number of columns")? as usize;
        if !columns.is_power_of_two() || !(LEAST_COLUMNS..=COLUMNS).contains(&columns) {
            let detail = format!(
                "names {columns} columns, which is no power of two from {LEAST_COLUMNS} to {COLUMNS}"
            );
            return violation(FaultKind::Trap, 0, detail);
        }
        match *allocation {
            Allocation::Take { result, .. } => self.take_columns(result, columns),
            Allocation::Free { start, .. } => self.free_columns(start, columns),
        }
    }

    /// Says whether this block may go on, since it has no pair or the other block waits for it.
    fn finds_peer(&mut self, allocates: bool, columns: usize) -> Checked<bool> {
        let rank = self.warp.rank;
        if self.tensor_ranks(0)?.len() == 1 {
            return Ok(true);
        }
        match self.cluster.tensor.meetings[rank ^ 1] {
            Meeting::Waiting { allocates: other, columns: size } if other == allocates => {
                match size == columns {
                    true => Ok(true),
                    false => violation(
                        FaultKind::Trap,
                        0,
                        format!("names {columns} columns, but the other block {size}"),
                    ),
                }
            }
            _ => {
                self.cluster.tensor.meetings[rank] = Meeting::Waiting { allocates, columns };
                Ok(false)
            }
        }
    }

    /// Lets the other block of the pair go on, if there is one.
    fn meet_peer(&mut self, allocated: Option<(usize, Mark)>) {
        if self.cluster.grid.kernel.blocks_per_tensor_op == 2 {
            self.cluster.tensor.meetings[self.warp.rank] = Meeting::Absent;
            self.cluster.tensor.meetings[self.warp.rank ^ 1] = Meeting::Met(allocated);
        }
        self.cluster.may_unblock = true;
    }

    fn take_columns(&mut self, result: Address, columns: usize) -> Checked<bool> {
        let rank = self.warp.rank;
        let memory = &self.cluster.tensor.memories[rank];
        if memory.is_relinquished {
            return violation(FaultKind::Trap, 0, "allocates after `tcgen05.relinquish_alloc_permit`".into());
        }
        if let Some(earlier) = memory.latest_size.filter(|&earlier| earlier < columns) {
            return violation(
                FaultKind::Trap,
                0,
                format!("allocates {columns} columns, more than the {earlier} before"),
            );
        }
        let start = if let Meeting::Met(Some((start, mark))) = self.cluster.tensor.meetings[rank] {
            self.cluster.tensor.meetings[rank] = Meeting::Absent;
            let other = Agent::Tensor(Worker::Issues(mark.stamp.warp.into()));
            self.cluster.order.await_agent(Threads::all(self.warp.index), other, mark.stamp.time + 1);
            start
        } else {
            let ranks = self.tensor_ranks(0)?;
            let has_peer = self.finds_peer(true, columns)?;
            let rooms =
                Vec::from_iter(ranks.clone().map(|own| self.cluster.tensor.memories[own].find_room(columns)));
            let Some(start) = rooms[0].filter(|_| has_peer && rooms.iter().all(|room| *room == rooms[0]))
            else {
                return Ok(false);
            };
            let mark = self.next_issue(0);
            ranks.for_each(|own| self.cluster.tensor.memories[own].allocate(start..start + columns, mark));
            self.meet_peer(Some((start, mark)));
            start
        };
        let address = self.shared_targets(result, 1, size_of::<u32>(), "writes")?.address(0);
        // DeepGEMM publishes the address with a relaxed barrier, so the write counts as work on tensor memory.
        let access = Access { stamp: self.next_issue(0).stamp, proxy: None };
        self.write_outlined(Space::Shared, &access, address, &(start as u32).to_le_bytes())?;
        Ok(true)
    }

    fn free_columns(&mut self, start: Slot, columns: usize) -> Checked<bool> {
        let rank = self.warp.rank;
        if matches!(self.cluster.tensor.meetings[rank], Meeting::Met(None)) {
            self.cluster.tensor.meetings[rank] = Meeting::Absent;
            self.cluster.may_unblock = true;
        } else if self.finds_peer(false, columns)? {
            self.meet_peer(None);
        } else {
            return Ok(false);
        }
        let start = self.uniform(start, "address")? as usize;
        let Some(cells) = self.cluster.tensor.memories[rank].free(start..start + columns) else {
            let detail =
                format!("frees {columns} columns of tensor memory at {start:#x}, which are not allocated");
            return violation(FaultKind::OutOfBounds, 0, detail);
        };
        let mark = self.next_issue(0);
        for (column, bands) in (start..).zip(cells) {
            for (band, mut cell) in bands.into_iter().enumerate() {
                if let Err(conflict) =
                    cell.write(mark, |earlier| precedes(&self.cluster.order, earlier, &mark))
                {
                    return self.tensor_race(mark, "frees", Spot { rank, band, column }, conflict);
                }
            }
        }
        Ok(true)
    }
}

impl Cluster<'_> {
    /// Checks that the block `rank`, which has exited, left no tensor memory allocated.
    pub fn check_freed(&self, rank: usize) -> Result<(), Fault> {
        let Some((columns, stamp)) = self.tensor.memories[rank].allocations.first() else { return Ok(()) };
        let detail = format!(
            "allocates {} columns of tensor memory, and rank {rank} exits with no `tcgen05.dealloc` of them",
            columns.len()
        );
        let violation = Violation { kind: FaultKind::Trap, lane: 0, detail, conflicting: None };
        Err(self.fault(stamp.warp.into(), stamp.pc, violation))
    }
}
