//! Loads, stores and atomics in every state space.

use std::array::from_fn;

use super::warp::Turn;
use crate::FaultKind;
use crate::kernel::{Address, Atomic, Semantics, Transfer};
use crate::memory::{Access, Checked, Manner, bad_access, traffic, violation};
use crate::registers::{LANES, Mask, members};
use crate::syntax::Space;

/// Calls a method whose const parameter is an access size that is known only at run time.
macro_rules! by_size {
    ($size:expr, $turn:ident.$method:ident($($argument:expr),*)) => {
        match $size {
            1 => $turn.$method::<1>($($argument),*),
            2 => $turn.$method::<2>($($argument),*),
            4 => $turn.$method::<4>($($argument),*),
            8 => $turn.$method::<8>($($argument),*),
            _ => $turn.$method::<16>($($argument),*),
        }
    };
}

/// Where each lane of one instruction points.
pub(super) struct Targets {
    /// Each within its lane's space.
    pub addresses: [u64; LANES],
    /// The lanes in each space; only a generic address can give more than one.
    pub spaces: [(Space, Mask); 4],
}

impl Targets {
    pub fn lanes_in(&self, space: Space) -> Mask {
        self.spaces.iter().find(|(other, _)| *other == space).map_or(0, |&(_, lanes)| lanes)
    }
}

fn manner(semantics: Semantics) -> Manner {
    if semantics.strong { Manner::Strong } else { Manner::Plain }
}

/// Up to eight bytes as a number.
#[inline(always)]
fn little_endian(bytes: &[u8]) -> u64 {
    let mut padded = [0; 8];
    padded[..bytes.len()].copy_from_slice(bytes);
    u64::from_le_bytes(padded)
}

/// The steps that all accesses share.
impl Turn<'_, '_> {
    /// Resolves an address for `lanes`, and checks that it is a multiple of `size`.
    pub fn targets(&self, address: Address, lanes: Mask, size: usize, verb: &str) -> Checked<Targets> {
        let mut addresses = self.warp.registers.read(address.base);
        let mut spaces = [Space::Global, Space::Shared, Space::Local, Space::Param].map(|space| (space, 0));
        let mut add = |space, lanes| {
            spaces.iter_mut().filter(|entry| entry.0 == space).for_each(|entry| entry.1 |= lanes)
        };
        addresses.iter_mut().for_each(|base| *base = base.wrapping_add_signed(address.offset));
        if address.space == Space::Generic {
            for lane in members(lanes) {
                let space;
                (space, addresses[lane]) = Space::Generic.resolve(addresses[lane]);
                add(space, 1 << lane);
            }
        } else {
            let (space, all_bits) = address.space.resolve(u64::MAX);
            addresses.iter_mut().for_each(|address| *address &= all_bits);
            add(space, lanes);
        }

        let is_misaligned = |address: u64| address & (size as u64 - 1) != 0;
        if is_misaligned(addresses.iter().fold(0, |bits, address| bits | address)) {
            for (space, lanes) in spaces {
                if let Some(lane) = members(lanes).find(|&lane| is_misaligned(addresses[lane])) {
                    return bad_access(
                        FaultKind::Misaligned,
                        lane,
                        verb,
                        size,
                        &self.describe(space, addresses[lane]),
                    );
                }
            }
        }
        Ok(Targets { addresses, spaces })
    }

    #[cold]
    fn describe(&self, space: Space, address: u64) -> String {
        let kernel = self.block.grid.kernel;
        match space {
            Space::Shared => self.block.shared.describe(address),
            Space::Local => {
                format!("offset {} of local memory ({} bytes)", address as i32, kernel.local_bytes)
            }
            Space::Param => {
                format!("offset {} of the parameters ({} bytes)", address as i32, kernel.parameter_bytes)
            }
            _ => self.block.global.describe(address),
        }
    }

    #[inline(always)]
    pub fn access(&self, lane: usize, manner: Manner) -> Access {
        Access { warp: self.warp.index, lane, pc: self.warp.pc, manner }
    }

    #[inline(always)]
    fn local(&mut self, lane: usize, address: u64, size: usize) -> Option<&mut [u8]> {
        let frame = self.warp.local.len() / LANES;
        self.warp.local[lane * frame..][..frame].get_mut(address as usize..address as usize + size)
    }

    #[inline(always)]
    fn read(&mut self, space: Space, access: Access, address: u64, bytes: &mut [u8]) -> Checked {
        let (block, size) = (&mut *self.block, bytes.len());
        let source = match space {
            Space::Shared => return block.shared.read(&block.order, access, address, bytes),
            Space::Local => self.local(access.lane, address, size).map(|source| &*source),
            Space::Param => block.grid.parameters.get(address as usize..address as usize + size),
            _ => return block.overlay.read(block.global, access.lane, address, bytes),
        };
        let Some(source) = source else {
            return bad_access(
                FaultKind::OutOfBounds,
                access.lane,
                "reads",
                size,
                &self.describe(space, address),
            );
        };
        bytes.copy_from_slice(source);
        Ok(())
    }

    #[inline(always)]
    fn write(&mut self, space: Space, access: Access, address: u64, bytes: &[u8]) -> Checked {
        let (block, size) = (&mut *self.block, bytes.len());
        let target = match space {
            Space::Shared => return block.shared.write(&block.order, access, address, bytes),
            Space::Local => self.local(access.lane, address, size),
            Space::Param => {
                return violation(FaultKind::Trap, access.lane, "writes to the kernel's parameters".into());
            }
            _ => return block.overlay.write(block.global, access.lane, address, bytes),
        };
        let Some(target) = target else {
            return bad_access(
                FaultKind::OutOfBounds,
                access.lane,
                "writes",
                size,
                &self.describe(space, address),
            );
        };
        target.copy_from_slice(bytes);
        Ok(())
    }

    fn count<const SIZE: usize>(&mut self, targets: &Targets, reads: bool, writes: bool) {
        let counters = &mut self.block.counters;
        let (global, shared) = (targets.lanes_in(Space::Global), targets.lanes_in(Space::Shared));
        if global != 0 {
            let bytes = u64::from(global.count_ones()) * SIZE as u64;
            let sectors = traffic::sectors(&targets.addresses, global);
            counters.global_bytes_read += bytes * u64::from(reads);
            counters.global_sectors_read += sectors * u64::from(reads);
            counters.global_bytes_written += bytes * u64::from(writes);
            counters.global_sectors_written += sectors * u64::from(writes);
        }
        if shared != 0 {
            counters.shared_bank_conflicts += traffic::bank_conflicts::<SIZE>(&targets.addresses, shared);
        }
    }

    /// Reads `SIZE` bytes for each lane.
    pub fn gather<const SIZE: usize>(
        &mut self,
        targets: &Targets,
        manner: Manner,
    ) -> Checked<[[u8; SIZE]; LANES]> {
        let mut data = [[0; SIZE]; LANES];
        for (space, lanes) in targets.spaces {
            for lane in members(lanes) {
                self.read(space, self.access(lane, manner), targets.addresses[lane], &mut data[lane])?;
            }
        }
        self.count::<SIZE>(targets, true, false);
        Ok(data)
    }

    /// Writes `SIZE` bytes for each lane.
    pub fn scatter<const SIZE: usize>(
        &mut self,
        targets: &Targets,
        manner: Manner,
        data: &[[u8; SIZE]; LANES],
    ) -> Checked {
        for (space, lanes) in targets.spaces {
            for lane in members(lanes) {
                self.write(space, self.access(lane, manner), targets.addresses[lane], &data[lane])?;
            }
        }
        self.count::<SIZE>(targets, false, true);
        Ok(())
    }

    fn before_strong_write(&mut self, semantics: Semantics) {
        if semantics.release {
            self.block.order.fence(self.warp.index);
        }
        self.block.order.publish(self.warp.index);
    }

    fn after_strong_read(&mut self) {
        self.block.order.observe(self.warp.index);
        self.polls += 1;
    }
}

fn size(transfer: &Transfer) -> usize {
    transfer.values.len() * transfer.values[0].element.bytes() as usize
}

/// The instructions.
impl Turn<'_, '_> {
    pub fn load(&mut self, transfer: &Transfer, lanes: Mask) -> Checked {
        by_size!(size(transfer), self.load_sized(transfer, lanes))
    }

    fn load_sized<const SIZE: usize>(&mut self, transfer: &Transfer, lanes: Mask) -> Checked {
        let targets = self.targets(transfer.address, lanes, SIZE, "reads")?;
        let data = self.gather::<SIZE>(&targets, manner(transfer.semantics))?;
        for (index, &value) in transfer.values.iter().enumerate() {
            let start = index * value.element.bytes() as usize;
            let (word, shift) = (start / 8 * 8, start % 8 * 8);
            let column = from_fn(|lane| little_endian(&data[lane][word..][..SIZE.min(8)]) >> shift);
            self.warp.registers.write(value, &column, lanes);
        }
        if transfer.semantics.strong {
            self.after_strong_read();
        }
        Ok(())
    }

    pub fn store(&mut self, transfer: &Transfer, lanes: Mask) -> Checked {
        by_size!(size(transfer), self.store_sized(transfer, lanes))
    }

    fn store_sized<const SIZE: usize>(&mut self, transfer: &Transfer, lanes: Mask) -> Checked {
        let targets = self.targets(transfer.address, lanes, SIZE, "writes")?;
        let mut words = [[0; LANES]; 2];
        for (index, &value) in transfer.values.iter().enumerate() {
            let (start, used) = (index * value.element.bits as usize, u64::MAX >> (64 - value.element.bits));
            let column = self.warp.registers.read(value);
            words[start / 64]
                .iter_mut()
                .zip(&column)
                .for_each(|(word, bits)| *word |= (bits & used) << (start % 64));
        }
        let mut data = [[0; SIZE]; LANES];
        for (lane, bytes) in data.iter_mut().enumerate() {
            bytes.copy_from_slice(
                &(u128::from(words[1][lane]) << 64 | u128::from(words[0][lane])).to_le_bytes()[..SIZE],
            );
        }
        if transfer.semantics.strong {
            self.before_strong_write(transfer.semantics);
        }
        self.scatter(&targets, manner(transfer.semantics), &data)
    }

    pub fn atomic(&mut self, atomic: &Atomic, lanes: Mask) -> Checked {
        match atomic.operands[0].element.bytes() {
            2 => self.atomic_sized::<2>(atomic, lanes),
            4 => self.atomic_sized::<4>(atomic, lanes),
            _ => self.atomic_sized::<8>(atomic, lanes),
        }
    }

    fn atomic_sized<const SIZE: usize>(&mut self, atomic: &Atomic, lanes: Mask) -> Checked {
        let targets = self.targets(atomic.address, lanes, SIZE, "updates")?;
        let [first, second] = atomic.operands.map(|operand| self.warp.registers.read(operand));
        self.before_strong_write(atomic.semantics);
        let mut previous = [0; LANES];
        for (space, lanes) in targets.spaces {
            for lane in members(lanes) {
                let (access, address) = (self.access(lane, Manner::Strong), targets.addresses[lane]);
                let mut bytes = [0; SIZE];
                self.read(space, access, address, &mut bytes)?;
                previous[lane] = little_endian(&bytes);
                let updated = (atomic.update)(previous[lane], [first[lane], second[lane]], space);
                self.write(space, access, address, &updated.to_le_bytes()[..SIZE])?;
            }
        }
        self.count::<SIZE>(&targets, true, true);
        if let Some(result) = atomic.result {
            self.warp.registers.write(result, &previous, lanes);
            self.after_strong_read();
        }
        Ok(())
    }
}
