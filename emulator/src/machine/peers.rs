//! The cluster barrier, and the lifetime of distributed shared memory.

use super::warp::Warp;
use crate::HazardKind;
use crate::kernel::Scope;
use crate::memory::{Agent, Order, Stamp, VectorClock};
use crate::registers::Mask;

#[derive(Default)]
pub(super) struct Peers {
    /// What the arrivals at the barrier's current phase have released, and those of the last one.
    arriving: VectorClock,
    completed: Option<VectorClock>,
    /// For each block that has not exited, the last access to its memory by each agent that could outlive it.
    visits: Vec<Option<Vec<Stamp>>>,
    /// By warp, the first wait at the barrier that it has passed.
    first_waits: Vec<Option<Stamp>>,
    /// The arrivals at the barrier's current phase, those at the last one, and the waits that have seen that one end.
    arrivals: Vec<Stamp>,
    last_arrivals: Vec<Stamp>,
    last_waits: Vec<Stamp>,
}

impl Peers {
    pub fn new(blocks: usize) -> Self {
        Self { visits: vec![Some(Vec::new()); blocks], ..Self::default() }
    }

    /// Ends the barrier's phase if every thread has arrived or exited, and says whether it did.
    pub fn release(&mut self, warps: &mut [Warp]) -> bool {
        let is_complete = warps.iter().all(|warp| warp.flow.live & !warp.at_cluster_barrier == 0)
            && warps.iter().any(|warp| warp.at_cluster_barrier != 0);
        if is_complete {
            warps.iter_mut().for_each(|warp| warp.at_cluster_barrier = 0);
            self.completed = Some(std::mem::take(&mut self.arriving));
            self.last_arrivals = std::mem::take(&mut self.arrivals);
            self.last_waits.clear();
            self.visits.iter_mut().flatten().for_each(|visits| visits.retain(Stamp::is_asynchronous));
        }
        is_complete
    }

    /// Whether `warp` knows that every block runs: it has waited at the barrier, or follows a warp that has.
    pub fn have_started(&self, warp: usize, order: &Order) -> bool {
        matches!(self.first_waits.get(warp), Some(Some(_)))
            || self.first_waits.iter().flatten().any(|wait| order.follows(warp, wait))
    }

    /// What the arrivals at the barrier's current phase hand on.
    pub fn arriving(&mut self) -> &mut VectorClock {
        &mut self.arriving
    }

    /// Notes an access that the block `rank` must wait for before it exits.
    pub fn note(&mut self, rank: usize, stamp: Stamp) {
        if let Some(Some(visits)) = self.visits.get_mut(rank) {
            visits.retain(|visit| visit.agent != stamp.agent);
            visits.push(stamp);
        }
    }

    /// Records that a block has exited and its shared memory is gone. Returns the accesses that might have come later.
    pub fn leave(&mut self, block: &[Warp], order: &Order) -> Vec<(HazardKind, Stamp)> {
        let rank = block[0].rank;
        let is_over = |visit: &Stamp| block.iter().any(|warp| order.follows(warp.index, visit));
        let is_committed_store = |visit: &Stamp, warp: &Warp| {
            order.is_component(Agent::BulkReads(visit.thread()), visit.agent)
                && warp.copies.bulk_groups[visit.lane()] > visit.time
        };
        let kind = |visit: &Stamp| match block.iter().find(|warp| warp.index == usize::from(visit.warp)) {
            Some(warp) if is_committed_store(visit, warp) => HazardKind::ExitDuringStore,
            Some(_) => HazardKind::ExitDuringCopy,
            None => HazardKind::PeerExited,
        };
        let visits = self.visits[rank].take().into_iter().flatten();
        visits.filter(|visit| !is_over(visit)).map(|visit| (kind(&visit), visit)).collect()
    }

    /// Whether `lanes` may arrive. Under another schedule they would arrive twice at one phase, unless they know that
    /// the last one has ended: they have waited for it, or follow a warp that has, or follow all of its arrivals.
    pub fn may_arrive(&self, warp: &Warp, order: &Order, lanes: Mask) -> bool {
        let follows =
            |stamp: &Stamp| usize::from(stamp.warp) == warp.index || order.follows(warp.index, stamp);
        let knows_the_end = || self.last_waits.iter().any(follows) || self.last_arrivals.iter().all(follows);
        warp.at_cluster_barrier & lanes == 0 && knows_the_end()
    }

    pub fn arrive(&mut self, warp: &mut Warp, order: &mut Order, releases: bool, lanes: Mask, stamp: Stamp) {
        self.arrivals.push(stamp);
        // As at a block's barrier, the lanes that have exited count as having arrived.
        let threads = warp.threads(lanes | !warp.flow.live);
        if releases {
            order.release(threads, &mut self.arriving);
        } else {
            order.release_fenced(threads, Scope::Block, &mut self.arriving);
        }
        warp.at_cluster_barrier |= lanes;
    }

    pub fn wait(&mut self, warp: &Warp, order: &mut Order, lanes: Mask, stamp: Stamp) -> bool {
        let Some(clock) = self.completed.as_ref().filter(|_| warp.at_cluster_barrier & lanes == 0) else {
            return false;
        };
        order.acquire(warp.threads(lanes), clock);
        self.first_waits.resize(self.first_waits.len().max(warp.index + 1), None);
        self.first_waits[warp.index].get_or_insert(stamp);
        self.last_waits.retain(|wait| wait.warp != stamp.warp);
        self.last_waits.push(stamp);
        true
    }

    /// Notes an access to the shared memory of the other block `rank`, and returns its hazard if it has one.
    pub fn visit(&mut self, warp: usize, rank: usize, stamp: Stamp, order: &Order) -> Option<HazardKind> {
        self.note(rank, stamp);
        // A rank that does not exist is for the access itself to report.
        match self.visits.get(rank)? {
            None => Some(HazardKind::PeerExited),
            Some(_) => (!self.have_started(warp, order)).then_some(HazardKind::PeerNotStarted),
        }
    }
}

/// What an access did that has a hazard with the lifetime of the block `rank`.
pub(super) fn describe_lifetime(kind: HazardKind, rank: usize) -> String {
    match kind {
        HazardKind::PeerExited => {
            format!("uses the shared memory of rank {rank}, which exits without waiting for that")
        }
        HazardKind::PeerNotStarted => {
            format!(
                "uses the shared memory of rank {rank} before a cluster barrier shows that it has started"
            )
        }
        _ => "may still be using shared memory when its block exits, since nothing waits for it".into(),
    }
}
