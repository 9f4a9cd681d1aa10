//! The cluster barrier, and the lifetime of distributed shared memory.

use super::warp::Warp;
use crate::FaultKind;
use crate::kernel::Scope;
use crate::memory::{Checked, Order, Stamp, VectorClock, Violation, rank_of, violation};
use crate::registers::Mask;

pub(super) struct Peers {
    /// What the arrivals at the barrier's current phase have released, and those of the last one.
    arriving: VectorClock,
    completed: Option<VectorClock>,
    /// For each block that has not exited, the last access to its memory by each agent that could outlive it.
    visits: Vec<Option<Vec<Stamp>>>,
}

impl Peers {
    pub fn new(blocks: usize) -> Self {
        Self { arriving: VectorClock::default(), completed: None, visits: vec![Some(Vec::new()); blocks] }
    }

    /// Ends the barrier's phase if every thread has arrived or exited, and says whether it did.
    pub fn release(&mut self, warps: &mut [Warp]) -> bool {
        let is_complete = warps.iter().all(|warp| warp.flow.live & !warp.at_cluster_barrier == 0)
            && warps.iter().any(|warp| warp.at_cluster_barrier != 0);
        if is_complete {
            warps.iter_mut().for_each(|warp| warp.at_cluster_barrier = 0);
            self.completed = Some(std::mem::take(&mut self.arriving));
            self.visits.iter_mut().flatten().for_each(|visits| visits.retain(Stamp::is_asynchronous));
        }
        is_complete
    }

    /// Notes an access that the block `rank` must wait for before it exits.
    pub fn note(&mut self, rank: usize, stamp: Stamp) {
        if let Some(Some(visits)) = self.visits.get_mut(rank) {
            visits.retain(|visit| visit.agent != stamp.agent);
            visits.push(stamp);
        }
    }

    /// Records that a block has exited and its shared memory is gone. Fails with an access that might have come later.
    pub fn leave(&mut self, block: &[Warp], order: &Order) -> Result<(), (Stamp, Violation)> {
        let rank = block[0].rank;
        let is_over =
            |visit: &Stamp| block.iter().any(|warp| order.knows(warp.index, visit.agent, visit.time));
        match self.visits[rank].take().into_iter().flatten().find(|visit| !is_over(visit)) {
            Some(visit) => {
                let detail = match usize::from(visit.warp) / block.len() == rank {
                    true => {
                        "may still be using shared memory when its block exits, since nothing waits for it"
                            .into()
                    }
                    false => outlives(rank),
                };
                let violation =
                    Violation { kind: FaultKind::Race, lane: visit.lane(), detail, conflicting: None };
                Err((visit, violation))
            }
            None => Ok(()),
        }
    }

    pub fn arrive(&mut self, warp: &mut Warp, order: &mut Order, releases: bool, lanes: Mask) {
        if releases {
            order.release(warp.index, &mut self.arriving);
        } else {
            order.release_fenced(warp.index, Scope::Cluster, &mut self.arriving);
        }
        warp.at_cluster_barrier |= lanes;
    }

    pub fn wait(&self, warp: &Warp, order: &mut Order, lanes: Mask) -> bool {
        let clock = self.completed.as_ref().filter(|_| warp.at_cluster_barrier & lanes == 0);
        clock.inspect(|clock| order.acquire(warp.index, clock)).is_some()
    }

    /// Notes an access to shared memory, if that is another block's.
    #[inline(always)]
    pub fn visit(&mut self, warp: &Warp, stamp: Stamp, address: u64) -> Checked {
        match rank_of(address) {
            Some(rank) if rank != warp.rank => self.visit_peer(stamp, rank),
            _ => Ok(()),
        }
    }

    fn visit_peer(&mut self, stamp: Stamp, rank: usize) -> Checked {
        let fault = |kind, detail| violation(kind, stamp.lane(), detail);
        match self.visits.get(rank) {
            Some(None) => fault(FaultKind::Race, outlives(rank)),
            Some(_) if self.completed.is_none() => {
                let detail = format!(
                    "uses the shared memory of rank {rank} before a cluster barrier shows that it has started"
                );
                fault(FaultKind::Race, detail)
            }
            // A rank that does not exist is for the access itself to report.
            _ => {
                self.note(rank, stamp);
                Ok(())
            }
        }
    }
}

fn outlives(rank: usize) -> String {
    format!("uses the shared memory of rank {rank}, which exits without waiting for that")
}
