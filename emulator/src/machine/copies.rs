//! `cp.async`. A copy's bytes are off limits from its start until its own thread has waited for its group.

use super::warp::Turn;
use crate::FaultKind;
use crate::kernel::{CopyAsync, Pc};
use crate::memory::{Access, Checked, Manner, traffic, violation};
use crate::registers::{LANES, Mask, members};
use crate::syntax::Type;

/// One instruction's copies.
struct InFlight {
    pc: Pc,
    lanes: Mask,
    size: usize,
    destinations: [u64; LANES],
    groups: [u32; LANES],
}

/// A warp's copies. Groups are per thread, and numbered from 0.
#[derive(Default)]
pub(super) struct Copies {
    in_flight: Vec<InFlight>,
    committed: [u32; LANES],
}

impl Copies {
    pub fn commit(&mut self, lanes: Mask) {
        members(lanes).for_each(|lane| self.committed[lane] = self.committed[lane].wrapping_add(1));
    }
}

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
        let reading = members(lanes).filter(|&lane| lengths[lane] > 0).map(|lane| 1 << lane).sum();
        let sources = self.targets(copy.source, reading, SIZE, "reads")?.addresses;
        let block = &mut *self.block;
        let mut data = [[0; SIZE]; LANES];
        for lane in members(reading) {
            match lengths[lane] as usize {
                length if length == SIZE => {
                    block.overlay.read(block.global, lane, sources[lane], &mut data[lane])?
                }
                length if length < SIZE => {
                    block.overlay.read(block.global, lane, sources[lane], &mut data[lane][..length])?
                }
                length => {
                    return violation(
                        FaultKind::Trap,
                        lane,
                        format!("asks for {length} bytes in a copy of {SIZE}"),
                    );
                }
            }
            block.counters.global_bytes_read += lengths[lane];
        }
        block.counters.global_sectors_read += traffic::sectors(&sources, reading);

        let targets = self.targets(copy.destination, lanes, SIZE, "writes")?;
        self.scatter(&targets, Manner::InFlight, &data)?;
        let (pc, copies) = (self.warp.pc, &mut self.warp.copies);
        copies.in_flight.push(InFlight {
            pc,
            lanes,
            size: SIZE,
            destinations: targets.addresses,
            groups: copies.committed,
        });
        Ok(())
    }

    /// Completes all but each lane's `pending` latest groups, and nothing more.
    pub fn wait_for_copies(&mut self, pending: Option<u32>, lanes: Mask) {
        if pending.is_none() {
            self.warp.copies.commit(lanes);
        }
        let mut in_flight = std::mem::take(&mut self.warp.copies.in_flight);
        for copy in &mut in_flight {
            for lane in members(copy.lanes & lanes) {
                if self.warp.copies.committed[lane].wrapping_sub(copy.groups[lane]) > pending.unwrap_or(0) {
                    let access = Access { pc: copy.pc, ..self.access(lane, Manner::Plain) };
                    self.block.shared.complete(&self.block.order, access, copy.destinations[lane], copy.size);
                    copy.lanes &= !(1 << lane);
                }
            }
        }
        in_flight.retain(|copy| copy.lanes != 0);
        self.warp.copies.in_flight = in_flight;
    }
}
