//! The calls that are not inlined: those of a recursive function, and those through a pointer.

use super::Pc;
use crate::registers::{Place, Slot};

/// A function with steps and registers of its own. Each call of it has a frame on the thread's stack.
#[derive(Default)]
pub(crate) struct Routine {
    pub start: Pc,
    /// Its registers, which an outer call of it needs back.
    pub slots: Vec<Slot>,
    /// Those of them that hold an address in its frame, each with its offset there.
    pub addresses: Vec<(Place, u64)>,
    /// The offset and the size of each of its results, and then of each parameter.
    pub formals: Vec<(u32, u32)>,
    pub results: usize,
    pub frame_bytes: u32,
    pub frame_alignment: u32,
}

pub(crate) struct Call {
    pub callee: Callee,
    /// The local addresses of its results, and then of its arguments.
    pub actuals: Vec<Slot>,
}

/// A routine is an index into [`Kernel::routines`](super::Kernel::routines).
pub(crate) enum Callee {
    Direct(usize),
    Indirect {
        pointer: Place,
        /// The address of each function that it may call, with the routine.
        targets: Vec<(u64, usize)>,
        /// The address and the name of each other function of the module whose address is taken.
        misfits: Vec<(u64, String)>,
    },
}
