//! The record of one memory access.

use crate::kernel::Pc;
use crate::registers::{LANES, Mask};

/// Who made an access, when and how.
#[derive(Clone, Copy)]
pub(crate) struct Stamp {
    /// On the agent's clock. Once the cluster has ended, the cluster's index.
    pub time: u32,
    pub lanes: Mask,
    pub pc: Pc,
    /// A component of [`Order`](super::Order): the warp's own, unless the access is asynchronous.
    pub agent: u16,
    pub warp: u8,
    pub flags: u8,
}

impl Stamp {
    pub const WRITE: u8 = 1;
    /// Atomic or volatile: no race with another such access.
    pub const STRONG: u8 = 2;
    /// Strong only within its cluster.
    pub const NARROW: u8 = 4;
    /// The start of a `cp.async`. Nothing may touch the bytes until it is completed.
    pub const IN_FLIGHT: u8 = 8;
    /// A write that followed a read of what the cluster found there.
    pub const UPDATE: u8 = 16;
    /// Ordered after what earlier clusters published.
    pub const ACQUIRED: u8 = 32;
    /// Published to later clusters.
    pub const RELEASED: u8 = 64;

    #[inline(always)]
    pub fn has(&self, flags: u8) -> bool {
        self.flags & flags != 0
    }

    #[inline(always)]
    pub fn is_asynchronous(&self) -> bool {
        self.agent != u16::from(self.warp)
    }

    #[inline(always)]
    pub fn lane(&self) -> usize {
        self.lanes.trailing_zeros() as usize % LANES
    }

    /// The first of its threads, counted through the cluster.
    pub fn thread(&self) -> usize {
        usize::from(self.warp) * LANES + self.lane()
    }

    pub fn verb(&self) -> &'static str {
        if self.has(Self::WRITE) { "writes" } else { "reads" }
    }
}
