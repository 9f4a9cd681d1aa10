//! Atomics on global memory whose results are dropped.
//!
//! Clusters that run side by side each start from the same old value. Their updates are therefore made again when their
//! lines are merged, which gives the bits of running them in order.

use crate::kernel::{Kernel, Op, Pc};
use crate::memory::{Lines, StaleBytes};
use crate::registers::little_endian;
use crate::syntax::Space;

/// The update of one element.
pub(super) struct Reduction {
    pub address: u64,
    pub operands: [u64; 2],
    pub pc: Pc,
    pub size: u8,
    /// Which of a bulk copy's updates it is.
    pub choice: u8,
}

impl Reduction {
    pub fn repeat(&self, kernel: &Kernel, lines: &mut Lines, stale: &StaleBytes) {
        let update = match &kernel.steps[self.pc as usize].op {
            Op::Atomic(atomic) => &atomic.update,
            Op::BulkCopy(copy) => &copy.updates[usize::from(self.choice)].1,
            _ => return,
        };
        if let Some(bytes) = lines.stale_element(stale, self.address, self.size.into()) {
            let updated = update(little_endian(bytes), self.operands, Space::Global);
            bytes.copy_from_slice(&updated.to_le_bytes()[..self.size.into()]);
        }
    }
}
