//! What a cluster and its warps keep of their work on tensor memory.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::kernel::Pc;
use crate::memory::tensor::{BadRead, Mark, TensorMemory, Worker};
use crate::memory::{Agent, Order, Threads, VectorClock};

/// Where a block is in an allocation or a deallocation that its pair makes together.
#[derive(Clone, Copy, Default)]
pub(super) enum Meeting {
    #[default]
    Absent,
    /// A warp waits for the other block, to allocate or to free so many columns.
    Waiting { allocates: bool, columns: usize },
    /// The other block has come. For an allocation, it has made that from this column on.
    Met(Option<(usize, Mark)>),
}

#[derive(Default)]
pub(super) struct TensorState {
    /// These two go by rank.
    pub memories: Vec<TensorMemory>,
    pub meetings: Vec<Meeting>,
    /// For the component of each [`Worker::Issues`] that has used the tensor core, that of its [`Worker::Core`].
    pub queues: BTreeMap<u16, u16>,
    /// The components of every [`Worker`] so far.
    components: Vec<u16>,
}

impl TensorState {
    pub fn new(blocks: usize) -> Self {
        let memories = (0..blocks).map(|_| TensorMemory::default()).collect();
        Self { memories, meetings: vec![Meeting::Absent; blocks], ..Self::default() }
    }

    pub fn component(&mut self, order: &mut Order, worker: Worker) -> u16 {
        let component = order.component(Agent::Tensor(worker));
        if !self.components.contains(&component) {
            self.components.push(component);
        }
        component
    }

    /// The completion of all that `warp` knows to have been issued. The tensor core finishes that before its next work.
    pub fn queued_before(&self, order: &mut Order, warp: usize) -> VectorClock {
        let mut known = VectorClock::default();
        order.release(Threads::all(warp), &mut known);
        let mut completed = VectorClock::default();
        self.queues
            .iter()
            .for_each(|(&issues, &core)| completed.raise(core.into(), known.get(issues.into())));
        completed
    }

    /// Adds what `warp` knows of work on tensor memory to `clock`. Even a relaxed arrival hands that on.
    pub fn release(&self, order: &mut Order, warp: usize, clock: &mut VectorClock) {
        if !self.components.is_empty() {
            let mut all = VectorClock::default();
            order.release(Threads::all(warp), &mut all);
            self.components.iter().for_each(|&own| clock.raise(own.into(), all.get(own.into())));
        }
    }
}

/// A warp's own part.
#[derive(Default)]
pub(super) struct TensorWork {
    /// By lane, what is complete once its latest work on the tensor core is. A commit hands that on.
    pub uncommitted: BTreeMap<usize, VectorClock>,
    /// The times of its [`Worker`]s.
    pub issues: u32,
    pub loads: u32,
    pub store_waits: u32,
    /// How many of its loads it knows to be complete.
    pub completed_loads: u32,
    /// By slot, how many loads are complete once that register has been used.
    pub loaded: Vec<u32>,
    /// By step, operand and first line, the groups of 8 rows or columns that an MMA has found being written. Those are
    /// not its own, so it no longer reads them.
    pub spare_lines: BTreeMap<(Pc, usize, usize), Arc<BadRead>>,
}

impl TensorWork {
    #[inline(always)]
    pub fn is_loading(&self) -> bool {
        self.completed_loads < self.loads
    }
}
