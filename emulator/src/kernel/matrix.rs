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
        product: Product,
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
/// The rows go in bands of 16, or one of 8. The sums go band by band in tiles of 8 columns.
pub(crate) struct Product {
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    pub inputs: [Type; 2],
    pub accumulator: Type,
    /// `.satfinite` on integers.
    pub saturates: bool,
    pub d: Vec<Slot>,
    pub c: Vec<Slot>,
}

/// A factor in shared memory.
#[derive(Clone, Copy)]
pub(crate) struct Described {
    pub descriptor: Place,
    /// Whether rows or columns, rather than the depth, are contiguous.
    pub transposed: bool,
}

pub(crate) enum Factor {
    Registers(Vec<Slot>),
    Shared(Described),
}

pub(crate) struct Wgmma {
    pub product: Product,
    pub a: Factor,
    pub b: Described,
    /// A predicate: whether the sums so far count.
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
