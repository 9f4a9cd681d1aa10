//! The checks that every access to tensor memory goes through.

use std::sync::Arc;

use super::turn::Turn;
use crate::FaultKind;
use crate::kernel::{Address, Op, Semantics};
use crate::memory::tensor::{BAND, BadRead, Cell, Conflict, Gaps, Mark, Worker};
use crate::memory::{Agent, Checked, Order, Threads, Violation, violation};

/// A band of 16 lanes in one column of one block.
#[derive(Clone, Copy)]
pub(super) struct Spot {
    pub rank: usize,
    pub band: usize,
    pub column: usize,
}

/// Whether `earlier` precedes the access `later`. One agent's work keeps its order, and so does the tensor core's.
#[inline(always)]
pub(super) fn precedes(order: &Order, earlier: &Mark, later: &Mark) -> bool {
    let warp = later.stamp.warp.into();
    earlier.stamp.agent == later.stamp.agent
        || order.knows(warp, earlier.stamp.agent, earlier.stamp.time)
        || later
            .issued
            .and(earlier.issued)
            .is_some_and(|issues| order.knows(warp, issues, earlier.stamp.time))
}

impl Turn<'_, '_> {
    /// The lane and the column that `address` names in the thread `lane`.
    pub fn tensor_address(&self, address: Address, lane: usize) -> (usize, usize) {
        let bits = self.warp.registers.get(address.base.slot)[lane].wrapping_add(address.offset as u32);
        ((bits >> 16) as usize, (bits & 0xffff) as usize)
    }

    /// An access of the current step, which is complete once `worker` has passed `time`.
    pub fn mark(&mut self, worker: Worker, time: u32, lane: usize) -> Mark {
        let component = self.cluster.tensor.component(&mut self.cluster.order, worker);
        Mark { stamp: self.access(Semantics::default()).by(lane).on(component, time).stamp, issued: None }
    }

    /// The next event in the order of this warp's issues.
    pub fn next_issue(&mut self, lane: usize) -> Mark {
        let worker = Worker::Issues(self.warp.index);
        let mark = self.mark(worker, self.warp.tensor.issues, lane);
        self.warp.tensor.issues += 1;
        self.cluster.order.await_agent(
            Threads::all(self.warp.index),
            Agent::Tensor(worker),
            self.warp.tensor.issues,
        );
        mark
    }

    /// An access by the tensor core, which is complete with the thread's next commit.
    pub fn issue(&mut self, lane: usize) -> Mark {
        let warp = self.warp.index;
        let issue = self.next_issue(lane).stamp;
        let mark = Mark { issued: Some(issue.agent), ..self.mark(Worker::Core(warp), issue.time, lane) };
        let cluster = &mut *self.cluster;
        cluster.tensor.queues.insert(issue.agent, mark.stamp.agent);
        self.warp.tensor.uncommitted.insert(lane, cluster.tensor.queued_before(&mut cluster.order, warp));
        mark
    }

    pub fn describe_spot(&self, Spot { rank, band, column }: Spot) -> String {
        let block = if self.cluster.grid.blocks_per_cluster() > 1 {
            format!(" in rank {rank}")
        } else {
            String::new()
        };
        format!(
            "column {column}, lanes {} to {}, of tensor memory{block}",
            band * BAND,
            band * BAND + BAND - 1
        )
    }

    #[cold]
    pub fn tensor_race<T>(
        &self,
        mark: Mark,
        verb: &str,
        spot: Spot,
        (earlier, is_write): Conflict,
    ) -> Checked<T> {
        let missing = match &self.steps[earlier.pc as usize].op {
            Op::Wait(_) => "with no barrier after the allocation",
            Op::TensorCore(_) if is_write => "before the wait for the commit of the write",
            Op::TensorCore(_) => "before the wait for the commit of the read",
            _ if is_write => "with no `tcgen05.wait::st`, or no barrier, after the write",
            _ => "with no `tcgen05.wait::ld`, or no barrier, after the read",
        };
        let detail = format!("{verb} {}, {missing}", self.describe_spot(spot));
        let conflicting = Some((earlier.thread(), earlier.pc));
        Err(Box::new(Violation { kind: FaultKind::Race, lane: mark.stamp.lane(), detail, conflicting }))
    }

    /// Checks and records an access, and gives its cell.
    #[inline]
    pub fn touch(&mut self, mark: Mark, spot: Spot, writes: bool) -> Checked<&mut Cell> {
        let verb = if writes { "writes" } else { "reads" };
        let order = &self.cluster.order;
        let follows = |earlier: &Mark| precedes(order, earlier, &mark);
        let Some(cell) = self.cluster.tensor.memories[spot.rank].cell(spot.column, spot.band) else {
            let detail = format!("{verb} {}, which is not allocated", self.describe_spot(spot));
            return violation(FaultKind::OutOfBounds, mark.stamp.lane(), detail);
        };
        if let Err(conflict) = if writes { cell.write(mark, follows) } else { cell.read(mark, follows) } {
            return self.tensor_race(mark, verb, spot, conflict);
        }
        Ok(self.cluster.tensor.memories[spot.rank].cell(spot.column, spot.band).expect("it was found above"))
    }

    /// Gives `gaps` the read `mark` of `spot` as their cause, if they are there because nothing wrote it.
    #[inline]
    pub fn blame(&self, mut gaps: Gaps, mark: Mark, spot: Spot) -> Gaps {
        if gaps.lanes != 0 && gaps.cause.is_none() {
            let lane = spot.band * BAND + gaps.lanes.trailing_zeros() as usize;
            let detail =
                format!("reads {}, of which nothing has written lane {lane}", self.describe_spot(spot));
            let violation = Violation {
                kind: FaultKind::Uninitialized,
                lane: mark.stamp.lane(),
                detail,
                conflicting: None,
            };
            gaps.cause = Some(Arc::new(BadRead { read: mark.stamp, violation: violation.into() }));
        }
        gaps
    }

    /// The words of a cell, and its gaps with their cause.
    #[inline]
    pub fn read_cell(&mut self, mark: Mark, spot: Spot) -> Checked<([u32; BAND], Gaps)> {
        let cell = self.touch(mark, spot, false)?;
        let words = cell.words;
        let gaps = cell.gaps.clone();
        Ok((words, self.blame(gaps, mark, spot)))
    }

    /// Writes the `lanes` of a cell.
    #[inline]
    pub fn write_cell(
        &mut self,
        mark: Mark,
        spot: Spot,
        lanes: u16,
        words: &[u32; BAND],
        mut gaps: Gaps,
    ) -> Checked {
        let cell = self.touch(mark, spot, true)?;
        gaps.lanes &= lanes;
        if lanes == u16::MAX {
            cell.words = *words;
        } else {
            (0..BAND).filter(|lane| lanes >> lane & 1 == 1).for_each(|lane| cell.words[lane] = words[lane]);
            gaps.merge(&Gaps { lanes: cell.gaps.lanes & !lanes, cause: cell.gaps.cause.take() });
        }
        cell.gaps = if gaps.lanes == 0 { Gaps::default() } else { gaps };
        Ok(())
    }
}
