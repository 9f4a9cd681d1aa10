//! The state spaces, and the sanitizers that watch them.

mod clock;
mod deferred;
mod global;
mod lines;
mod order;
mod overlay;
mod page;
mod releases;
mod shadow;
mod shared;
mod shared_lanes;
mod shared_page;
mod stamp;
mod summary;
pub(crate) mod tensor;
pub(crate) mod traffic;
mod usage;

pub(crate) use clock::VectorClock;
pub(crate) use global::{GlobalMemory, MULTIMEM};
pub(crate) use lines::{GridRace, Lines, Segment, StaleBytes};
pub(crate) use order::{Agent, Order, Threads};
pub(crate) use overlay::Overlay;
pub(crate) use page::PAGE;
pub(crate) use releases::{Flags, Releases};
pub(crate) use shadow::Access;
pub(crate) use shared::{SharedMemory, in_block, mapped_address, own_address, own_rank_of, rank_of, resolve};
pub(crate) use stamp::Stamp;
pub(crate) use usage::Usage;

use crate::FaultKind;
use crate::kernel::Pc;

/// A fault, before the cluster adds the block, the thread and the instruction.
#[derive(Clone)]
pub(crate) struct Violation {
    pub kind: FaultKind,
    pub lane: usize,
    pub detail: String,
    /// The thread, counted through the cluster, and the step of the other access in a race.
    pub conflicting: Option<(usize, Pc)>,
}

pub(crate) type Checked<T = ()> = Result<T, Box<Violation>>;

#[cold]
pub(crate) fn violation<T>(kind: FaultKind, lane: usize, detail: String) -> Checked<T> {
    Err(Box::new(Violation { kind, lane, detail, conflicting: None }))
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
