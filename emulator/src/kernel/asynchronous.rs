//! Mbarriers, and the bulk copies that signal them.

use super::{Address, Allocation, Update};
use crate::im2col::Mode;
use crate::registers::{Place, Slot};
use crate::syntax::Type;

pub(crate) enum Signal {
    Init {
        count: Slot,
    },
    Invalidate,
    ExpectBytes(Slot),
    CompleteBytes(Slot),
    Arrive {
        count: Slot,
        expected_bytes: Option<Slot>,
        drops: bool,
        releases: bool,
        state: Place,
    },
    /// `cp.async.mbarrier.arrive`. Unless it `counts` as an arrival, it only delays the phase.
    AfterCopies {
        counts: bool,
    },
}

/// An instruction that holds its lanes until something has happened elsewhere.
pub(crate) enum Wait {
    /// `test_wait` and `try_wait`. Bit 0 of `phase`, a parity or a state, names the phase.
    Mbarrier {
        address: Address,
        phase: Slot,
        result: Place,
    },
    /// For all but this many groups of `wgmma`.
    Wgmma(u32),
    Cluster,
    TensorMemory(Allocation),
}

/// One end of a bulk copy.
pub(crate) enum End {
    Linear(Address),
    /// With the coordinates of each box: one, or the four rows of a gather or a scatter.
    Tensor {
        map: Address,
        corners: Vec<Vec<Slot>>,
        /// With its operands of 16 bits.
        im2col: Option<(Mode, Vec<Slot>)>,
    },
}

pub(crate) struct BulkCopy {
    /// In shared memory: the source of a store, or else the destination.
    pub near: Address,
    pub far: End,
    pub stores: bool,
    /// In bytes, for a linear copy.
    pub size: Option<Slot>,
    /// Without one, the copy joins its thread's bulk group.
    pub mbarrier: Option<Address>,
    /// `.cta_group::2`: the mbarrier may be in the other block of the destination's pair.
    pub signals_pair: bool,
    /// `.cp_mask`: the bytes of every 16 that a store writes, one bit each.
    pub byte_mask: Option<Slot>,
    /// The ranks that a load goes to, one bit each.
    pub multicast: Option<Slot>,
    /// For a reduction, the update of each type that it can meet.
    pub updates: Vec<(Type, Update)>,
}
