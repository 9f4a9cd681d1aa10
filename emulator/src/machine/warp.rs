//! The state of one warp.

use std::sync::Arc;

use dsconform_tensor::Tensor;

use super::flow::Flow;
use super::in_flight::{Copies, Pipeline};
use super::tensor_state::TensorWork;
use crate::kernel::{Kernel, Pc};
use crate::memory::{Stamp, Threads, Violation};
use crate::registers::{LANES, Mask, Registers, Slot};

/// Why a register is undefined. The earlier a cause, the fewer steps may take its value.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Cause {
    /// Shared or tensor memory that nothing had written, or that asynchronous work was writing.
    Memory,
    /// One of the [racy loads](super::racy_loads).
    Race,
    /// A register or local memory that nothing had written.
    Compiler,
}

/// A register that comes from a read which found no value.
#[derive(Clone)]
pub(super) struct Undefined {
    pub lanes: Mask,
    pub cause: Cause,
    pub read: Stamp,
    /// What that read did wrong, if the register is used.
    pub violation: Arc<Violation>,
}

/// By slot.
#[derive(Default)]
pub(super) struct UndefinedRegisters {
    by_slot: Vec<Option<Undefined>>,
    count: usize,
}

impl UndefinedRegisters {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    #[inline(always)]
    pub fn get(&self, slot: Slot) -> Option<&Undefined> {
        self.by_slot.get(slot.0 as usize)?.as_ref()
    }

    pub fn insert(&mut self, slot: u32, undefined: Undefined) {
        self.by_slot.resize(self.by_slot.len().max(slot as usize + 1), None);
        self.count += usize::from(self.by_slot[slot as usize].replace(undefined).is_none());
    }

    pub fn extend(&mut self, all: impl IntoIterator<Item = (u32, Undefined)>) {
        all.into_iter().for_each(|(slot, undefined)| self.insert(slot, undefined));
    }

    pub fn remove(&mut self, slot: Slot) -> Option<Undefined> {
        self.by_slot.get_mut(slot.0 as usize)?.take().inspect(|_| self.count -= 1)
    }
}

/// One lane's call of a routine, with what its return restores.
pub(super) struct Activation {
    pub routine: usize,
    pub call: Pc,
    /// The local address of its frame.
    pub frame: u32,
    pub stack_pointer: u32,
    /// What each of the routine's slots held before, if anything, and why some of them were undefined.
    pub words: Vec<Option<u32>>,
    pub undefined: Vec<(Slot, Undefined)>,
}

pub(super) struct Warp {
    /// Its index in the cluster.
    pub index: usize,
    /// Its block's rank in the cluster.
    pub rank: usize,
    pub registers: Registers,
    /// Each lane's local memory in turn.
    pub local: Vec<u8>,
    /// Whether each of those bytes has been written.
    pub local_written: Vec<bool>,
    pub undefined: UndefinedRegisters,
    /// Set once a `wgmma` has found no data in this warp's rows of A. Its later results are undefined too.
    pub spare_rows: Option<Undefined>,
    pub flow: Flow,
    /// By lane, the innermost last. It is empty until the first call of a routine.
    pub activations: Vec<Vec<Activation>>,
    pub copies: Copies,
    pub wgmma: Pipeline,
    pub tensor: TensorWork,
    /// The lanes that have arrived at the current phase of the cluster's barrier.
    pub at_cluster_barrier: Mask,
    /// Whether its next wait on an mbarrier gives up.
    pub times_out: bool,
    /// The step being executed.
    pub pc: Pc,
}

impl Warp {
    pub fn new(kernel: &Kernel, index: usize, rank: usize, lanes: Mask) -> Self {
        Self {
            index,
            rank,
            registers: Registers::new(kernel.slots),
            local: vec![Tensor::POISON; kernel.local_bytes as usize * LANES],
            local_written: vec![false; kernel.local_bytes as usize * LANES],
            undefined: UndefinedRegisters::default(),
            spare_rows: None,
            flow: Flow::new(lanes),
            activations: Vec::new(),
            copies: Copies::default(),
            wgmma: Pipeline::default(),
            tensor: TensorWork::default(),
            at_cluster_barrier: 0,
            times_out: false,
            pc: 0,
        }
    }

    #[inline(always)]
    pub fn threads(&self, lanes: Mask) -> Threads {
        Threads { warp: self.index, lanes, are_all: self.flow.live & !lanes == 0 }
    }

    /// Whether `lane` has written each of these bytes of its local memory, which are in bounds.
    #[inline(always)]
    pub fn written_local(&self, lane: usize, address: u64, size: usize) -> &[bool] {
        &self.local_written[lane * (self.local.len() / LANES) + address as usize..][..size]
    }
}
