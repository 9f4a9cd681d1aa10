//! `cp.async`. Nothing may touch a copy's bytes from its start until its own thread has waited for its group.

use super::in_flight::{Copies, InFlight, commit};
use super::turn::Turn;
use crate::FaultKind;
use crate::kernel::{CopyAsync, Semantics};
use crate::memory::{Checked, Stamp, traffic, violation};
use crate::registers::{Mask, lanes_where, members};
use crate::syntax::{Space, Type};

impl Turn<'_, '_> {
    pub fn start_copies(&mut self, copy: &CopyAsync, lanes: Mask) -> Checked {
        match copy.size {
            4 => self.start_sized::<4>(copy, lanes),
            8 => self.start_sized::<8>(copy, lanes),
            _ => self.start_sized::<16>(copy, lanes),
        }
    }

    fn start_sized<const SIZE: usize>(&mut self, copy: &CopyAsync, lanes: Mask) -> Checked {
        let mut lengths = self.warp.registers.read(copy.source_size);
        if copy.source_size.element == Type::PRED {
            lengths = lengths.map(|ignored| if ignored == 1 { 0 } else { SIZE as u64 });
        }
        // A lane that reads nothing may hold any source address.
        let reading = lanes & lanes_where(|lane| lengths[lane] > 0);
        let mut sources = self.targets(copy.source, reading, SIZE, "reads")?;
        let partial = reading & lanes_where(|lane| lengths[lane] != SIZE as u64);
        sources.spaces[0].1 &= !partial;
        let mut access = self.access(Semantics::default());
        let mut data = self.gather::<SIZE>(&sources, access)?;
        for lane in members(partial) {
            let Some(bytes) = data[lane].get_mut(..lengths[lane] as usize) else {
                let detail = format!("asks for {} bytes in a copy of {SIZE}", lengths[lane]);
                return violation(FaultKind::Trap, lane, detail);
            };
            self.read_outlined(Space::Global, &access.by(lane), sources.addresses[lane], bytes)?;
        }
        if partial != 0 {
            let [all, whole] =
                [reading, reading & !partial].map(|lanes| traffic::sectors(&sources.addresses, lanes));
            let first = sources.addresses[partial.trailing_zeros() as usize];
            let bytes = members(partial).map(|lane| lengths[lane]).sum();
            self.cluster.counters.count_read(self.cluster.global.memory.index_of(first), bytes, all - whole);
        }

        let targets = self.targets(copy.destination, lanes, SIZE, "writes")?;
        access.stamp.flags |= Stamp::IN_FLIGHT;
        self.scatter(&targets, access, &data)?;
        let Copies { in_flight, groups, .. } = &mut self.warp.copies;
        let destinations = targets.addresses;
        in_flight.push(InFlight { pc: self.warp.pc, lanes, size: SIZE, destinations, groups: *groups });
        Ok(())
    }

    /// Completes all but each lane's `pending` latest groups, and nothing more.
    pub fn wait_for_copies(&mut self, pending: Option<u32>, lanes: Mask) {
        if pending.is_none() {
            commit(&mut self.warp.copies.groups, lanes);
        }
        self.complete_copies(self.access(Semantics::default()).stamp, lanes, |age| {
            age > pending.unwrap_or(0)
        });
    }

    /// Counts copies as written by `stamp`, if `old_enough` accepts the number of commits that have followed them.
    pub fn complete_copies(&mut self, stamp: Stamp, lanes: Mask, old_enough: impl Fn(u32) -> bool) {
        let Copies { in_flight, groups, .. } = &mut self.warp.copies;
        in_flight.retain_mut(|copy| {
            for lane in members(copy.lanes & lanes) {
                if old_enough(groups[lane].wrapping_sub(copy.groups[lane])) {
                    let stamp = Stamp { pc: copy.pc, lanes: 1 << lane, ..stamp };
                    self.cluster.shared.complete(
                        &self.cluster.order,
                        stamp,
                        copy.destinations[lane],
                        copy.size,
                    );
                    copy.lanes &= !(1 << lane);
                }
            }
            copy.lanes != 0
        });
    }
}
