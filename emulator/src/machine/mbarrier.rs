//! The mbarrier instructions. A phase completes when its pending count and its transaction count are both zero.
//!
//! A copy counts its bytes as soon as it starts, but stamps them with the phase, so only those who have seen
//! that phase complete may touch them.

use super::mbarrier_state::Mbarrier;
use super::recorder::Recorder;
use super::turn::Turn;
use crate::kernel::{Address, Scope, Semantics, Signal};
use crate::memory::{Access, Agent, Checked, Stamp, in_block, rank_of, violation};
use crate::registers::{LANES, Mask, Place, Slot, each, lanes_where, members};
use crate::trace::Effect;
use crate::{FaultKind, HazardKind};

const MAX_COUNT: i64 = (1 << 20) - 1;
/// What an mbarrier's eight bytes hold, so that overwriting them shows.
const MARK: [u8; 8] = *b"mbarrier";
const STRONG: Semantics = Semantics { strong: true, release: false, scope: Scope::Cluster };

impl Turn<'_, '_> {
    pub fn mbarrier_addresses(&self, address: Address, lanes: Mask) -> Checked<[u64; LANES]> {
        Ok(self.shared_targets(address, lanes, MARK.len(), "uses")?.addresses())
    }

    /// Checks that `address` holds an mbarrier whose `init` precedes this use.
    fn check_mbarrier<const RECORDS: bool>(&mut self, address: u64, lane: usize) -> Checked {
        let access = self.access(STRONG).by(lane);
        let mut content = [0; MARK.len()];
        let cluster = &mut *self.cluster;
        cluster.shared.read::<RECORDS>(&cluster.order, &access, address, &mut content)?;
        if content != MARK || cluster.mbarriers.at(address).count.is_none() {
            let detail = format!("finds no valid mbarrier at {}", cluster.shared.describe(address));
            return violation(FaultKind::Uninitialized, lane, detail);
        }
        if RECORDS {
            self.cluster.visit(self.warp, access.stamp, address);
        }
        Ok(())
    }

    /// The phase needs what this warp now brings, so it cannot end before the waits that the warp follows. One warp
    /// may arrive for a warpgroup that runs `wgmma`, since none of the four finishes a group before all have issued it.
    fn close_waits(&mut self, address: u64) {
        let mut waits = std::mem::take(&mut self.cluster.mbarriers.at(address).open_waits);
        let party = |wait: &Stamp| match usize::from(wait.warp) {
            warp if self.cluster.wgmma_groups[warp] > 0 => self.warpgroup_of(warp),
            warp => warp,
        };
        while let Some(closed) =
            waits.iter().find(|wait| self.cluster.order.follows_a_lane(self.warp.index, wait))
        {
            let closed = party(closed);
            waits.retain(|wait| party(wait) != closed);
        }
        self.cluster.mbarriers.at(address).open_waits = waits;
    }

    /// Counts arrivals and bytes, which may complete the phase.
    fn advance(&mut self, address: u64, lane: usize, arrivals: i64, bytes: i64) -> Checked {
        self.close_waits(address);
        let mbarrier = self.cluster.mbarriers.at(address);
        if let Some(recorder) = &mut self.cluster.recorder {
            recorder.note(self.warp.index, Effect::Arrive(Recorder::mbarrier(address, mbarrier.phases + 1)));
        }
        mbarrier.pending -= arrivals;
        mbarrier.pending_bytes -= bytes;
        if mbarrier.pending < 0 || mbarrier.pending_bytes.abs() > MAX_COUNT {
            let place = self.cluster.shared.describe(address);
            let detail =
                format!("brings more arrivals or bytes than the phase of the mbarrier at {place} can take");
            return violation(FaultKind::Race, lane, detail);
        }
        if (mbarrier.pending, mbarrier.pending_bytes) == (0, 0) {
            mbarrier.pending = mbarrier.count.unwrap_or(0);
            mbarrier.phases += 1;
            mbarrier.completed.0.join(&mbarrier.gathering.0);
            mbarrier.completed.1 = std::mem::take(&mut mbarrier.gathering.1);
            self.cluster.may_unblock = true;
            for wait in std::mem::take(&mut mbarrier.open_waits) {
                let last = self.access(STRONG).by(lane).stamp;
                self.cluster.hazard(HazardKind::MissedPhase, wait, |cluster| {
                    let place = cluster.shared.describe(address);
                    let detail =
                        format!("waits at {place}, whose next phase may end first and hide this one");
                    (detail, Some(last))
                });
            }
        }
        Ok(())
    }

    /// Makes `access` asynchronous: it ends with the current phase of the mbarrier at `address`.
    pub fn signalling(&mut self, access: Access, address: u64, destination: u64) -> Checked<Access> {
        if rank_of(address) != rank_of(destination) {
            let detail = "signals an mbarrier outside the block that it writes to".into();
            return violation(FaultKind::OutOfBounds, access.stamp.lane(), detail);
        }
        self.check_mbarrier::<false>(address, access.stamp.lane())?;
        self.cluster.mbarriers.excuse_waits_before(self.warp.index, &self.cluster.order);
        let mbarrier = self.cluster.mbarriers.at(address);
        mbarrier.gathering.1 = true;
        let agent = self.cluster.order.component(Agent::Mbarrier(address));
        let access = access.on(agent, mbarrier.phases);
        self.cluster.visit(self.warp, access.stamp, address);
        Ok(access)
    }

    /// The arrival of `tcgen05.commit`. Whoever sees it knows that the thread's work on the tensor core is complete.
    pub fn arrive_after_tensor_work(&mut self, address: u64, lane: usize) -> Checked {
        self.check_mbarrier::<true>(address, lane)?;
        let (clock, is_asynchronous) = &mut self.cluster.mbarriers.at(address).gathering;
        self.cluster.order.release(self.warp.threads(1 << lane), clock);
        self.warp.tensor.uncommitted.get(&lane).inspect(|work| clock.join(work));
        *is_asynchronous = true;
        self.advance(address, lane, 1, 0)
    }

    pub fn complete_bytes(&mut self, address: u64, lane: usize, bytes: usize) -> Checked {
        self.advance(address, lane, 0, bytes as i64)
    }

    pub fn signal(&mut self, address: Address, signal: &Signal, lanes: Mask) -> Checked {
        let addresses = self.mbarrier_addresses(address, lanes)?;
        if !matches!(signal, Signal::Init { .. }) {
            members(lanes).try_for_each(|lane| self.check_mbarrier::<true>(addresses[lane], lane))?;
        }
        let mut rest = lanes;
        while let (&Signal::Arrive { releases, .. }, Some(first)) = (signal, members(rest).next()) {
            let group = rest & lanes_where(|lane| addresses[lane] == addresses[first]);
            rest &= !group;
            let cluster = &mut *self.cluster;
            let clock = &mut cluster.mbarriers.at(addresses[first]).gathering.0;
            if releases {
                cluster.order.release(self.warp.threads(group), clock);
            } else {
                cluster.order.release_fenced(self.warp.threads(group), Scope::Block, clock);
                cluster.tensor.release(&mut cluster.order, self.warp.index, clock);
                cluster.mbarriers.excuse_waits_before(self.warp.index, &cluster.order);
            }
        }
        members(lanes).try_for_each(|lane| self.signal_by(addresses[lane], signal, lane))
    }

    fn signal_by(&mut self, address: u64, signal: &Signal, lane: usize) -> Checked {
        let access = self.access(Semantics::default()).by(lane);
        let value = |slot: Slot| i64::from(self.warp.registers.get(slot)[lane]);
        let cluster = &mut *self.cluster;
        match *signal {
            Signal::Init { count } if !(1..=MAX_COUNT).contains(&value(count)) => {
                violation(FaultKind::OutOfBounds, lane, format!("the count must be from 1 to {MAX_COUNT}"))
            }
            Signal::Init { count } => {
                let mbarrier = cluster.mbarriers.at(address);
                let pending = value(count);
                let phases = mbarrier.phases;
                *mbarrier = Mbarrier {
                    count: Some(pending),
                    pending,
                    phases,
                    earlier_phases: phases,
                    ..Mbarrier::default()
                };
                cluster.shared.write(&cluster.order, &access, address, &MARK)
            }
            Signal::Invalidate => {
                cluster.mbarriers.at(address).count = None;
                Ok(())
            }
            Signal::ExpectBytes(bytes) => self.advance(address, lane, 0, -value(bytes)),
            Signal::CompleteBytes(bytes) => self.advance(address, lane, 0, value(bytes)),
            Signal::Arrive { count, expected_bytes, drops, state, .. } => {
                let mbarrier = cluster.mbarriers.at(address);
                let count = value(count);
                let bytes = expected_bytes.map_or(0, value);
                mbarrier.count = mbarrier.count.map(|each| each - if drops { count } else { 0 });
                let token = (mbarrier.pending as u64) << 32 | u64::from(mbarrier.parity());
                self.warp.registers.write(state, &[token; LANES], 1 << lane);
                self.advance(address, lane, count, -bytes)
            }
            Signal::AfterCopies { counts } => {
                let stamp = self.signalling(access, address, in_block(address, self.warp.rank))?.stamp;
                self.complete_copies(stamp, 1 << lane, 0);
                self.advance(address, lane, counts.into(), 0)
            }
        }
    }

    /// Runs `try_wait`, and says whether it has returned. It fails at first unless the warp can know that the phase is
    /// over, so a kernel has to loop. A second attempt blocks the lanes until the phase completes or the wait times
    /// out.
    pub fn wait_for_phase(
        &mut self,
        address: Address,
        phase: Slot,
        result: Place,
        lanes: Mask,
    ) -> Checked<bool> {
        let addresses = self.mbarrier_addresses(address, lanes)?;
        let warp = self.warp.index;
        let phases = *self.warp.registers.get(phase);
        let mut untried = lanes;
        let mut passed = 0;
        let mut is_new = false;
        while let Some(first) = members(untried).next() {
            let address = addresses[first];
            let parity = phases[first] & 1;
            let group =
                untried & lanes_where(|lane| (addresses[lane], phases[lane] & 1) == (address, parity));
            untried &= !group;
            let threads = self.warp.threads(group);
            self.check_mbarrier::<true>(address, first)?;
            let stamp = self.access(STRONG).by_all(group).stamp;

            let mbarrier = self.cluster.mbarriers.at(address);
            let order = &mut self.cluster.order;
            let is_over = parity != mbarrier.parity();
            let Mbarrier { phases, completed: (clock, has_copies), refused, open_waits, .. } = mbarrier;
            let refused = refused.entry(warp).or_default();
            let agent = order.component(Agent::Mbarrier(address));
            let is_certain =
                || order.covers(threads, clock) && (!*has_copies || order.knows(warp, agent, *phases - 1));
            if is_over && (*refused & group == group || is_certain()) {
                order.acquire(threads, clock);
                order.await_agent(threads, Agent::Mbarrier(address), *phases);
                if let Some(recorder) = &mut self.cluster.recorder {
                    recorder.note(warp, Effect::Await(Recorder::mbarrier(address, *phases)));
                }
                open_waits.retain(|wait| wait.warp != stamp.warp);
                open_waits.push(stamp);
                passed |= group;
                *refused &= !group;
            } else {
                is_new |= *refused & group != group;
                *refused |= group;
            }
        }
        if passed == 0 {
            self.cluster.record(|recorder| recorder.retry(warp));
        }
        let returns = std::mem::take(&mut self.warp.times_out) || passed != 0 || is_new;
        if returns {
            self.warp.registers.write(result, &each(|lane| (passed >> lane & 1).into()), lanes);
        }
        Ok(returns)
    }
}
