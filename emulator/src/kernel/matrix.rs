//! Operations on matrices that are spread over all 32 lanes.

use super::Address;
use crate::registers::{Place, Slot};
use crate::syntax::Type;

pub(crate) enum Matrix {
    /// `ldmatrix` and `stmatrix`.
    Move {
        address: Address,
        fragments: Vec<Slot>,
        transposed: bool,
        stores: bool,
    },
    Transpose {
        result: Slot,
        source: Slot,
    },
    /// `wmma.load` and `wmma.store`.
    Fragment(Fragment),
    /// `mma` and `wmma.mma`.
    MultiplyAdd {
        mma: Mma,
        a: Vec<Slot>,
        b: Vec<Slot>,
    },
    Wgmma(Wgmma),
    WgmmaFence,
    WgmmaCommit,
    /// `tensormap.cp_fenceproxy`.
    CopyTensorMap {
        destination: Address,
        source: Address,
    },
}

/// One warp's `d = a * b + c`.
///
/// M is cut into tiles of 16 rows, or is one tile of 8. The accumulator registers hold one M tile after another, each
/// in tiles of 8 columns.
pub(crate) struct Mma {
    pub rows: usize,
    pub columns: usize,
    pub k: usize,
    pub inputs: [Type; 2],
    pub accumulator: Type,
    /// `.satfinite` on integers.
    pub saturates: bool,
    pub d: Vec<Slot>,
    pub c: Vec<Slot>,
}

/// A `wgmma` operand in shared memory.
#[derive(Clone, Copy)]
pub(crate) struct SharedOperand {
    pub descriptor: Place,
    /// Whether it is MN-major rather than K-major.
    pub transposed: bool,
}

pub(crate) enum OperandA {
    Registers(Vec<Slot>),
    Shared(SharedOperand),
}

pub(crate) struct Wgmma {
    pub mma: Mma,
    pub a: OperandA,
    pub b: SharedOperand,
    /// The predicate `scale-d`: whether the accumulator's current value is added.
    pub accumulates: Place,
    pub negates: bool,
}

pub(crate) struct Fragment {
    pub address: Address,
    /// In elements.
    pub stride: Slot,
    pub element: Type,
    pub stores: bool,
    /// Whether a step from one group of four lanes to the next is a stride in memory.
    pub groups_are_strided: bool,
    /// How many neighbouring elements a lane holds.
    pub run: usize,
    /// For each element of lane 0, in the registers' order: where it lies, across the groups and along them.
    pub elements: Vec<[usize; 2]>,
    pub registers: Vec<Place>,
}
