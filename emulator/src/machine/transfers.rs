//! Loads, stores and atomics.

use super::coalescing::{Direction, from_words, to_words};
use super::reductions::Reduction;
use super::targets::Targets;
use super::turn::Turn;
use crate::kernel::{Address, Atomic, Transfer};
use crate::memory::{Access, Checked, Stamp};
use crate::registers::{LANES, Mask, each, little_endian, members};
use crate::simd::{self, Aligned};
use crate::syntax::Space;

/// Calls a method whose const parameters are an access size that is known only at run time, in bytes and in words. Only
/// a method that takes `$wider` bytes is compiled for more than 16.
macro_rules! by_size {
    ($size:expr, $turn:ident.$method:ident $arguments:tt $(, $wider:literal)?) => {
        match $size {
            1 => $turn.$method::<1, 1> $arguments,
            2 => $turn.$method::<2, 1> $arguments,
            4 => $turn.$method::<4, 1> $arguments,
            8 => $turn.$method::<8, 2> $arguments,
            $($wider => $turn.$method::<$wider, { $wider / 4 }> $arguments,)?
            _ => $turn.$method::<16, 4> $arguments,
        }
    };
}

fn size(transfer: &Transfer) -> usize {
    transfer.values.len() * transfer.values[0].element.bytes() as usize
}

impl Turn<'_, '_> {
    pub fn load(&mut self, transfer: &Transfer, lanes: Mask) -> Checked {
        by_size!(size(transfer), self.load_sized(transfer, lanes), 32)
    }

    pub fn store(&mut self, transfer: &Transfer, lanes: Mask) -> Checked {
        by_size!(size(transfer), self.store_sized(transfer, lanes), 32)
    }

    fn load_sized<const SIZE: usize, const WORDS: usize>(
        &mut self,
        transfer: &Transfer,
        lanes: Mask,
    ) -> Checked {
        simd::widest!(simd => {
            let targets = &self.aim(simd, transfer.address, lanes);
            self.check_targets(simd, targets, transfer.address, SIZE, "reads")?;
            let mut access = self.access(transfer.semantics);
            if transfer.semantics.strong {
                self.before_strong_read(targets, SIZE);
            } else if self.cluster.order.replicates_values {
                access.stamp.flags |= Stamp::DROPS;
            }
            let Aligned(data) = &mut Aligned([[0; SIZE]; LANES]);
            self.gather(simd, targets, &access, data)?;
            let Aligned(words) = &Aligned(to_words::<SIZE, WORDS>(simd, data));
            self.warp.registers.unpack(&transfer.values, words, lanes);
            let lacks_local = |lane: usize| self.warp.written_local(lane, targets.address(lane), SIZE).contains(&false);
            let local = targets.lanes_in(Space::Local);
            if self.cluster.has_loaded_undefined || self.cluster.known_racy.is_some() || local != 0 && members(local).any(lacks_local) {
                self.note_undefined(transfer, targets, access, lanes);
            }
            if transfer.semantics.strong {
                self.after_strong_read(targets, transfer.semantics, data);
            }
            Ok(())
        })
    }

    fn store_sized<const SIZE: usize, const WORDS: usize>(
        &mut self,
        transfer: &Transfer,
        lanes: Mask,
    ) -> Checked {
        simd::widest!(simd => {
            let targets = &self.aim(simd, transfer.address, lanes);
            self.check_targets(simd, targets, transfer.address, SIZE, "writes")?;
            let Aligned(words) = Aligned(self.warp.registers.pack::<WORDS>(&transfer.values));
            let Aligned(data) = &Aligned(from_words::<SIZE, WORDS>(simd, words));
            if transfer.semantics.strong {
                self.before_strong_write(targets, transfer.semantics, SIZE, true);
            }
            let access = self.access(transfer.semantics);
            if transfer.mbarrier.is_some() {
                return self.store_asynchronously(targets, access, transfer.mbarrier, data.as_flattened());
            }
            self.scatter(simd, targets, &access, data)?;
            if !self.warp.undefined.is_empty() && transfer.address.space == Space::Shared {
                self.spoil_stored(transfer, targets, lanes);
            }
            Ok(())
        })
    }

    #[inline(never)]
    fn store_asynchronously(
        &mut self,
        targets: &Targets,
        access: Access,
        mbarrier: Option<Address>,
        data: &[u8],
    ) -> Checked {
        let size = data.len() / LANES;
        self.each_lane(targets, access, mbarrier, size, |turn, space, access, lane| {
            turn.write_outlined(space, access, targets.address(lane), &data[lane * size..][..size])
        })
    }

    #[inline(never)]
    fn spoil_stored(&mut self, transfer: &Transfer, targets: &Targets, lanes: Mask) {
        let size = transfer.values[0].element.bytes() as usize;
        for (offset, value) in (0..).step_by(size).zip(&transfer.values) {
            self.spoil_shared(value.slot, lanes, |lane| [(targets.address(lane) + offset, size)]);
        }
    }

    pub fn atomic(&mut self, atomic: &Atomic, lanes: Mask) -> Checked {
        let size = atomic.operands.len() * atomic.operands[0][0].element.bytes() as usize;
        by_size!(size, self.atomic_sized(atomic, lanes))
    }

    fn atomic_sized<const SIZE: usize, const WORDS: usize>(
        &mut self,
        atomic: &Atomic,
        lanes: Mask,
    ) -> Checked {
        let targets = self.targets(atomic.address, lanes, SIZE, "updates")?;
        let operands: Vec<_> = atomic
            .operands
            .iter()
            .map(|pair| pair.map(|operand| self.warp.registers.read(operand)))
            .collect();
        let drops = atomic.results.is_empty();
        self.before_strong_write(&targets, atomic.semantics, SIZE, false);
        if !drops {
            self.before_strong_read(&targets, SIZE);
        }
        let mut previous = [[0; SIZE]; LANES];
        let part = SIZE / operands.len();
        let mut access = self.access(atomic.semantics);
        access.stamp.flags |= if drops { Stamp::DROPS } else { 0 };
        self.each_lane(&targets, access, atomic.mbarrier, SIZE, |turn, space, access, lane| {
            let address = targets.address(lane);
            turn.read(space, access, address, &mut previous[lane])?;
            let mut bytes = previous[lane];
            for (element, [first, second]) in bytes.chunks_exact_mut(part).zip(&operands) {
                let updated = (atomic.update)(little_endian(element), [first[lane], second[lane]], space);
                element.copy_from_slice(&updated.to_le_bytes()[..part]);
            }
            let mut halves = previous[lane].chunks_exact(part).zip(&operands);
            if atomic.compares_whole
                && halves.any(|(old, [expected, _])| little_endian(old) != expected[lane])
            {
                bytes = previous[lane];
            }
            if space == Space::Global && drops {
                let reduction = |(address, [first, second]): (u64, &[[u64; LANES]; 2])| Reduction {
                    address,
                    operands: [first[lane], second[lane]],
                    pc: access.stamp.pc,
                    size: part as u8,
                    choice: 0,
                };
                turn.cluster.reductions.extend((address..).step_by(part).zip(&operands).map(reduction));
            } else if space == Space::Global {
                turn.cluster.global.follow_strong_accesses(address, SIZE);
            }
            turn.write(space, access, address, &bytes)
        })?;
        self.count::<SIZE>(&targets, Direction::Both);
        for (index, &result) in atomic.results.iter().enumerate() {
            let column = each(|lane| little_endian(&previous[lane][index * part..][..part]));
            self.warp.registers.write(result, &column, lanes);
        }
        if !drops {
            self.after_strong_read(&targets, atomic.semantics, &previous);
        }
        Ok(())
    }

    /// Does `work` for each lane. With an mbarrier, it is asynchronous and counts its `size` bytes there.
    fn each_lane(
        &mut self,
        targets: &Targets,
        access: Access,
        mbarrier: Option<Address>,
        size: usize,
        mut work: impl FnMut(&mut Self, Space, &Access, usize) -> Checked,
    ) -> Checked {
        for (space, lanes) in targets.by_space() {
            let mbarriers = mbarrier.map(|mbarrier| self.mbarrier_addresses(mbarrier, lanes)).transpose()?;
            for lane in members(lanes) {
                let Some(mbarrier) = mbarriers.as_ref().map(|addresses| addresses[lane]) else {
                    work(self, space, &access.by(lane), lane)?;
                    continue;
                };
                let access = self.signalling(access.by(lane), mbarrier, targets.address(lane))?;
                work(self, space, &access, lane)?;
                self.complete_bytes(mbarrier, lane, size)?;
            }
        }
        Ok(())
    }
}
