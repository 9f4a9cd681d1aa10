//! The record of one memory access.

use super::clock::VectorClock;
use crate::kernel::Pc;
use crate::registers::{LANES, Mask};

/// Who made an access, when and how.
#[derive(Clone, Copy)]
pub(crate) struct Stamp {
    /// On the agent's clock.
    pub time: u32,
    /// What its warp knew of other clusters, as an index. Once its line is merged, the index of its own cluster.
    pub origin: u32,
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
    /// Its thread may drop what it reads: a load of a Triton kernel, or an atomic without a result.
    pub const DROPS: u8 = 32;
    /// Published to other clusters, or made by a cluster that may still do so.
    pub const RELEASED: u8 = 64;
    /// Other clusters have it on record already.
    pub const MERGED: u8 = 128;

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

    /// The lanes whose access `clock` holds, in a cluster of so many `warps`.
    #[inline(always)]
    pub fn lanes_known_to(&self, clock: &VectorClock, warps: usize) -> Mask {
        let is_plain_read = !self.has(Self::WRITE) && !self.is_asynchronous();
        let is_over = is_plain_read && self.time < clock.get(warps + usize::from(self.warp));
        if is_over { Mask::MAX } else { clock.lanes_past(self.agent.into(), self.time) }
    }

    /// The first of its threads, counted through the cluster.
    pub fn thread(&self) -> usize {
        usize::from(self.warp) * LANES + self.lane()
    }

    pub fn verb(&self) -> &'static str {
        if self.has(Self::WRITE) { "writes" } else { "reads" }
    }
}
