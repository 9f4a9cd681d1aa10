//! Blackwell's `tcgen05` instructions. An address in tensor memory is `lane << 16 | column`.

use super::Address;
use crate::registers::{Place, Slot};

/// `tcgen05.alloc` and `tcgen05.dealloc`, which may block.
pub(crate) enum Allocation {
    /// It writes the address to `result`, in shared memory.
    Take {
        result: Address,
        columns: Slot,
    },
    Free {
        start: Slot,
        columns: Slot,
    },
}

/// How `tcgen05.ld` and `tcgen05.st` spread tensor memory over a warp: the shapes `.32x32b` and so on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pattern {
    Lanes32,
    Bits64,
    Bits128,
    Bits256,
    /// `.16x32bx2`, with the columns from the first half of the warp to the second.
    Halves(u32),
}

pub(crate) struct TensorTransfer {
    pub address: Address,
    pub pattern: Pattern,
    pub registers: Vec<Slot>,
    /// Whether a register has the low 16 bits of two neighbouring columns.
    pub is_packed: bool,
    pub stores: bool,
}

/// What one thread starts on the tensor core.
pub(crate) enum TensorCoreWork {
    Mma(TensorMma),
    Copy(TensorCopy),
    Shift(Address),
    /// With the ranks that it signals, one bit each.
    Commit {
        mbarrier: Address,
        multicast: Option<Slot>,
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    F16,
    Tf32,
    I8,
    /// `f8f6f4` and `mxf8f6f4`: each element takes a byte.
    F8F6F4,
    /// `mxf4` and `mxf4nvf4`.
    F4,
}

pub(crate) enum TensorOperand {
    Descriptor(Place),
    Resident(Address),
}

/// `tcgen05.mma`. Its shape and types are in its instruction descriptor.
pub(crate) struct TensorMma {
    pub kind: Kind,
    pub d: Address,
    pub a: TensorOperand,
    pub b: Place,
    /// `.sp`: where the metadata of A is.
    pub metadata: Option<Address>,
    pub instruction: Slot,
    /// The addresses of A's and B's scales, and how many a row or a column has.
    pub scales: Option<([Address; 2], usize)>,
    /// The lanes of D that keep their values, one bit each. It may be empty.
    pub disabled_lanes: Vec<Slot>,
    pub accumulates: Place,
    /// D is first divided by 2 to this power.
    pub addend_shift: u32,
    /// `.ws`
    pub is_weight_stationary: bool,
    pub zero_columns: Option<Place>,
    /// `.ashift`
    pub shifts_a: bool,
}

/// `tcgen05.cp`
pub(crate) struct TensorCopy {
    pub destination: Address,
    pub source: Place,
    /// The rows of the source, and the chunks of 16 bytes in each.
    pub rows: usize,
    pub chunks: usize,
    /// For each quarter of the lanes, the first row that it gets.
    pub first_rows: [usize; 4],
    /// Of an element in shared memory: 4 or 6 if it is unpacked to a byte, or else 8.
    pub bits: usize,
}
