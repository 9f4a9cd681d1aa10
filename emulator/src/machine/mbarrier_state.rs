//! The state of a cluster's mbarriers.

use std::collections::BTreeMap;

use crate::memory::{SharedMemory, VectorClock};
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

    pub fn at(&mut self, address: u64) -> &mut Mbarrier {
        self.0.entry(address).or_default()
    }
}
