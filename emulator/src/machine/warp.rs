//! The state of one warp.

use std::collections::BTreeMap;
use std::rc::Rc;

use dsconform_tensor::Tensor;

use super::flow::Flow;
use super::in_flight::{Copies, Pipeline};
use super::tensor_state::TensorWork;
use crate::kernel::{Kernel, Pc};
use crate::memory::{Stamp, Violation};
use crate::registers::{LANES, Mask, Registers};

/// A register that comes from a read of shared bytes that nothing had written, or that were being written.
#[derive(Clone)]
pub(super) struct Undefined {
    pub lanes: Mask,
    pub read: Stamp,
    /// What that read did wrong, if the register is used.
    pub violation: Rc<Violation>,
}

pub(super) struct Warp {
    /// Its index in the cluster.
    pub index: usize,
    /// Its block's rank in the cluster.
    pub rank: usize,
    pub registers: Registers,
    /// Each lane's local memory in turn.
    pub local: Vec<u8>,
    /// By slot.
    pub undefined: BTreeMap<u32, Undefined>,
    /// Set once a `wgmma` has found no data in this warp's rows of A. Its later results are undefined too.
    pub spare_rows: Option<Undefined>,
    pub flow: Flow,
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
            undefined: BTreeMap::new(),
            spare_rows: None,
            flow: Flow::new(lanes),
            copies: Copies::default(),
            wgmma: Pipeline::default(),
            tensor: TensorWork::default(),
            at_cluster_barrier: 0,
            times_out: false,
            pc: 0,
        }
    }
}
