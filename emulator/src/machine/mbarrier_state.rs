//! The state of a cluster's mbarriers.

use std::collections::BTreeMap;

use crate::memory::{Order, SharedMemory, Stamp, VectorClock};
use crate::registers::Mask;

#[derive(Default)]
pub(super) struct Mbarrier {
    /// The arrivals of each phase; `None` once it is invalidated.
    pub count: Option<i64>,
    pub pending: i64,
    pub pending_bytes: i64,
    /// Phases completed at this address, and how many of them before the latest `init`.
    pub phases: u32,
    pub earlier_phases: u32,
    /// What the current phase's arrivals have released, and whether copies take part in it; and the same of the last
    /// phase.
    pub gathering: (VectorClock, bool),
    pub completed: (VectorClock, bool),
    /// By warp, the lanes whose last wait returned false.
    pub refused: BTreeMap<usize, Mask>,
    /// Each warp's wait for the last phase, until something that the current phase needs is known to follow it. A wait
    /// sees only a parity, so one that came after the current phase's end would miss its own.
    pub open_waits: Vec<Stamp>,
}

impl Mbarrier {
    pub fn parity(&self) -> u32 {
        (self.phases - self.earlier_phases) & 1
    }
}

#[derive(Default)]
pub(super) struct Mbarriers(BTreeMap<u64, Mbarrier>);

impl Mbarriers {
    /// What each mbarrier that threads are waiting for still lacks.
    pub fn awaited(&self, shared: &SharedMemory) -> impl Iterator<Item = String> {
        let awaited =
            self.0.iter().filter(|(_, mbarrier)| mbarrier.refused.values().any(|&lanes| lanes != 0));
        awaited.map(|(&address, mbarrier @ Mbarrier { pending, pending_bytes, .. })| {
            let place = shared.describe(address);
            let parity = mbarrier.parity();
            format!("the mbarrier at {place} lacks {pending} arrivals and {pending_bytes} bytes for parity {parity}")
        })
    }

    /// `warp` sends a signal that hands on no clock, such as a copy's bytes or a relaxed arrival. Any phase may come
    /// after it unseen, so the waits that it follows are no longer held to one.
    pub fn excuse_waits_before(&mut self, warp: usize, order: &Order) {
        for mbarrier in self.0.values_mut() {
            mbarrier.open_waits.retain(|wait| !order.follows_a_lane(warp, wait));
        }
    }

    pub fn at(&mut self, address: u64) -> &mut Mbarrier {
        self.0.entry(address).or_default()
    }
}
