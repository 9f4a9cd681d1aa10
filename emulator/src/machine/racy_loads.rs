//! The loads of a Triton kernel that race with a store.
//!
//! Triton gives a small tensor's elements to several threads, which all load them, and only one of which stores. The
//! others drop what they load. A launch that has such loads runs again, with their results undefined.

use std::collections::HashMap;
use std::ops::Range;

use crate::memory::Stamp;
use crate::registers::Mask;

/// No load is wider, or straddles such a boundary.
const BLOCK: u64 = 32;

struct RacyLoad {
    lanes: Mask,
    bytes: Range<u64>,
    write: Stamp,
}

/// One cluster's, by their warp, time and block of memory. All three are the same when the launch runs again.
#[derive(Default)]
pub(super) struct RacyLoads(HashMap<(u8, u32, u64), Vec<RacyLoad>, foldhash::fast::FixedState>);

impl RacyLoads {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn add(&mut self, read: Stamp, write: Stamp, bytes: Range<u64>) {
        let known = self.0.entry((read.warp, read.time, bytes.start / BLOCK)).or_default();
        match known.iter_mut().find(|own| own.bytes == bytes) {
            Some(own) => own.lanes |= read.lanes,
            None => known.push(RacyLoad { lanes: read.lanes, bytes, write }),
        }
    }

    /// The write that races with this `read` of `bytes`.
    pub fn find(&self, read: &Stamp, bytes: Range<u64>) -> Option<Stamp> {
        let known = self.0.get(&(read.warp, read.time, bytes.start / BLOCK))?;
        let meets = |own: &&RacyLoad| own.bytes.start < bytes.end && bytes.start < own.bytes.end;
        known.iter().filter(meets).find(|own| own.lanes & read.lanes != 0).map(|own| own.write)
    }
}
