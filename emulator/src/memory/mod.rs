//! The state spaces, and the sanitizers that watch them.

mod global;
mod order;
mod overlay;
mod shared;
pub(crate) mod traffic;

pub(crate) use global::GlobalMemory;
pub(crate) use order::{Order, VectorClock};
pub(crate) use overlay::Overlay;
pub(crate) use shared::{Access, Manner, SHARED_PAGE, SharedMemory};

use crate::FaultKind;
use crate::kernel::Pc;

/// A fault, before the block adds where it happened.
pub(crate) struct Violation {
    pub kind: FaultKind,
    pub lane: usize,
    pub detail: String,
    /// The thread and step of the other access in a race.
    pub rival: Option<(usize, Pc)>,
}

pub(crate) type Checked<T = ()> = Result<T, Box<Violation>>;

#[cold]
pub(crate) fn violation<T>(kind: FaultKind, lane: usize, detail: String) -> Checked<T> {
    Err(Box::new(Violation { kind, lane, detail, rival: None }))
}

/// A fault of one access; `verb` is `reads` or `writes`.
#[cold]
pub(crate) fn bad_access<T>(
    kind: FaultKind,
    lane: usize,
    verb: &str,
    size: usize,
    place: &str,
) -> Checked<T> {
    let flaw = match kind {
        FaultKind::OutOfBounds => "out of bounds",
        FaultKind::Misaligned => "from a misaligned start",
        _ => "that nothing has written",
    };
    violation(kind, lane, format!("{verb} {size} bytes {flaw}, at {place}"))
}
