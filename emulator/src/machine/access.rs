//! Loads, stores and atomics in every state space.

use super::reductions::Reduction;
use super::targets::{Targets, run_length};
use super::turn::Turn;
use crate::kernel::{Address, Atomic, Proxy, Scope, Semantics, Transfer};
use crate::memory::{Access, Checked, PAGE, Stamp, bad_access, traffic, violation};
use crate::registers::{LANES, Mask, each, lanes_where, little_endian, members, span};
use crate::syntax::Space;
use crate::{FaultKind, HazardKind, simd};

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

/// The steps that all accesses share.
impl Turn<'_, '_> {
    /// An access of the current step, by lane 0.
    #[inline(always)]
    pub fn access(&self, semantics: Semantics) -> Access {
        let order = &self.cluster.order;
        let warp = self.warp.index;
        let flag = |holds: bool, flag: u8| if holds { flag } else { 0 };
        let flags = flag(semantics.strong, Stamp::STRONG)
            | flag(semantics.strong && semantics.scope < Scope::Grid, Stamp::NARROW);
        let (time, origin) = order.now(warp);
        let stamp =
            Stamp { time, origin, lanes: 1, pc: self.warp.pc, agent: warp as u16, warp: warp as u8, flags };
        Access { stamp, proxy: None }
    }

    #[inline(always)]
    fn local(&mut self, lane: usize, address: u64, size: usize) -> Option<&mut [u8]> {
        let frame = self.warp.local.len() / LANES;
        self.warp.local[lane * frame..][..frame].get_mut(address as usize..address as usize + size)
    }

    #[cold]
    fn outside(&self, space: Space, lane: usize, verb: &str, address: u64, size: usize) -> Checked {
        bad_access(FaultKind::OutOfBounds, lane, verb, size, &self.cluster.describe(space, address))
    }

    /// Takes what shadow memory has just found besides a fault, such as a missing proxy fence.
    #[inline(always)]
    pub fn check_proxy(&mut self, access: &Access, verb: &str, (space, address): (Space, u64), size: usize) {
        self.note_excused(address, size);
        if access.proxy.is_some()
            && let Some(write) = self.cluster.order.unfenced.take()
        {
            let fence = if access.proxy == Some(Proxy::TensorMap) { "tensormap" } else { "async" };
            self.cluster.hazard(HazardKind::MissingProxyFence, access.stamp, |cluster| {
                let place = cluster.describe(space, address);
                let detail =
                    format!("{verb} {size} bytes at {place}, with no `fence.proxy.{fence}` after the write");
                (detail, Some(write))
            });
        }
    }

    /// Keeps the races that shadow memory has just excused, if it has.
    #[inline(always)]
    fn note_excused(&mut self, address: u64, size: usize) {
        let cluster = &mut *self.cluster;
        if !cluster.order.excused.get_mut().is_empty() {
            for (read, write) in
                cluster.order.excused.take().into_iter().filter(|_| cluster.known_racy.is_none())
            {
                cluster.racy_loads.add(read, write, address..address + size as u64);
            }
        }
    }

    #[inline(always)]
    pub fn read(&mut self, space: Space, access: &Access, address: u64, bytes: &mut [u8]) -> Checked {
        let cluster = &mut *self.cluster;
        let lane = access.stamp.lane();
        let size = bytes.len();
        let source = match space {
            Space::Shared => {
                self.cluster.visit(self.warp, access.stamp, address);
                let read = self.cluster.shared.read::<true>(&self.cluster.order, access, address, bytes);
                self.check_proxy(access, "reads", (space, address), size);
                return read.or_else(|violation| self.cluster.suspect(access.stamp, violation));
            }
            Space::Local => self.local(lane, address, size).map(|source| &*source),
            Space::Param => cluster.grid.parameters.get(address as usize..address as usize + size),
            _ => {
                let read = cluster.global.read(&cluster.order, access, address, bytes);
                self.check_proxy(access, "reads", (space, address), size);
                return read.or_else(|violation| self.cluster.suspect(access.stamp, violation));
            }
        };
        let Some(source) = source else { return self.outside(space, lane, "reads", address, size) };
        bytes.copy_from_slice(source);
        Ok(())
    }

    #[inline(always)]
    pub fn write(&mut self, space: Space, access: &Access, address: u64, bytes: &[u8]) -> Checked {
        let lane = access.stamp.lane();
        let size = bytes.len();
        let target = match space {
            Space::Shared => {
                self.cluster.visit(self.warp, access.stamp, address);
                self.cluster.shared.write(&self.cluster.order, access, address, bytes)?;
                self.check_proxy(access, "writes", (space, address), size);
                return Ok(());
            }
            Space::Local => {
                let start = lane * (self.warp.local.len() / LANES) + address as usize;
                self.warp.local_written.get_mut(start..start + size).unwrap_or_default().fill(true);
                self.local(lane, address, size)
            }
            Space::Param => {
                return violation(FaultKind::Trap, lane, "writes to the kernel's parameters".into());
            }
            _ => {
                self.cluster.global.write(&self.cluster.order, access, address, bytes)?;
                self.check_proxy(access, "writes", (space, address), size);
                return Ok(());
            }
        };
        let Some(target) = target else { return self.outside(space, lane, "writes", address, size) };
        target.copy_from_slice(bytes);
        Ok(())
    }

    /// One shared copy of [`Self::read`], for rare instructions.
    #[inline(never)]
    pub fn read_outlined(
        &mut self,
        space: Space,
        access: &Access,
        address: u64,
        bytes: &mut [u8],
    ) -> Checked {
        self.read(space, access, address, bytes)
    }

    /// The same for [`Self::write`].
    #[inline(never)]
    pub fn write_outlined(&mut self, space: Space, access: &Access, address: u64, bytes: &[u8]) -> Checked {
        self.write(space, access, address, bytes)
    }

    #[inline(always)]
    fn count<const SIZE: usize>(&mut self, targets: &Targets, reads: bool, writes: bool) {
        let counters = &mut self.cluster.counters;
        let global = targets.lanes_in(Space::Global);
        let shared = targets.lanes_in(Space::Shared);
        if global != 0 {
            let bytes = u64::from(global.count_ones()) * SIZE as u64;
            let sectors = traffic::sectors(&targets.addresses, global);
            if reads {
                let first = targets.addresses[global.trailing_zeros() as usize];
                counters.count_read(self.cluster.global.memory.index_of(first), bytes, sectors);
            }
            counters.global_bytes_wide += bytes * u64::from(SIZE >= 16);
            counters.global_bytes_written += bytes * u64::from(writes);
            counters.global_sectors_written += sectors * u64::from(writes);
        }
        if shared != 0 {
            counters.shared_passes += traffic::ideal_wavefronts::<SIZE>(shared);
            counters.shared_bank_conflicts += traffic::bank_conflicts::<SIZE>(&targets.addresses, shared);
        }
    }

    /// Reads `SIZE` bytes for each lane. Lanes that read the same or adjacent bytes are coalesced.
    pub fn gather<const SIZE: usize>(
        &mut self,
        targets: &Targets,
        access: Access,
    ) -> Checked<[[u8; SIZE]; LANES]> {
        let mut data = [[0; SIZE]; LANES];
        simd::widest!({
            for (space, mut lanes) in targets.spaces {
                if lanes == 0 {
                    continue;
                }
                if space == Space::Global {
                    let adjacent = targets.followers(lanes, SIZE);
                    for first in members(lanes & !adjacent & adjacent >> 1) {
                        let count = run_length(adjacent, first);
                        let run = data[first..first + count].as_flattened_mut();
                        if self.cluster.global.read_unwatched(targets.addresses[first], run) {
                            lanes &= !span(first, count);
                        }
                    }
                }
                let mut may_share = space != Space::Local;
                while let Some(first) = members(lanes).next() {
                    let group = if may_share { lanes & targets.like(first) } else { 1 << first };
                    let mut bytes = [0; SIZE];
                    may_share = group != 1 << first;
                    match self.read(space, &access.by_all(group), targets.addresses[first], &mut bytes) {
                        // The lanes retry one by one, to find the one that faults.
                        Err(_) if may_share => may_share = false,
                        Err(violation) => return Err(violation),
                        Ok(()) => {
                            members(group).for_each(|lane| data[lane] = bytes);
                            lanes &= !group;
                        }
                    }
                }
            }
            self.count::<SIZE>(targets, true, false);
            Ok(())
        })?;
        Ok(data)
    }

    /// Writes `SIZE` bytes for each lane. Lanes that fill untouched output, or store the same value, are coalesced.
    pub fn scatter<const SIZE: usize>(
        &mut self,
        targets: &Targets,
        access: Access,
        data: &[[u8; SIZE]; LANES],
    ) -> Checked {
        simd::widest!({
            for (space, mut lanes) in targets.spaces {
                if space == Space::Global && lanes != 0 {
                    let starting_lines =
                        lanes_where(|lane| targets.addresses[lane].is_multiple_of(PAGE as u64));
                    let adjacent = targets.followers(lanes, SIZE) & !starting_lines;
                    for first in members(lanes & !adjacent) {
                        let address = targets.addresses[first];
                        let count = run_length(adjacent, first);
                        let run = data[first..first + count].as_flattened();
                        if self.cluster.global.write_fresh(&access.by(first), address, SIZE, run) {
                            lanes &= !span(first, count);
                        }
                    }
                }
                let mut may_share = space == Space::Shared && access.stamp.flags & Stamp::STRONG == 0;
                while let Some(first) = members(lanes).next() {
                    let mut group = if may_share { lanes & targets.like(first) } else { 1 << first };
                    may_share = group != 1 << first && members(group).all(|lane| data[lane] == data[first]);
                    if !may_share {
                        group = 1 << first;
                    }
                    self.write(space, &access.by_all(group), targets.addresses[first], &data[first])?;
                    lanes &= !group;
                }
            }
            self.count::<SIZE>(targets, false, true);
            Ok(())
        })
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
        for (space, lanes) in targets.spaces.into_iter().filter(|&(_, lanes)| lanes != 0) {
            let mbarriers = mbarrier.map(|mbarrier| self.mbarrier_addresses(mbarrier, lanes)).transpose()?;
            for lane in members(lanes) {
                let Some(mbarrier) = mbarriers.as_ref().map(|addresses| addresses[lane]) else {
                    work(self, space, &access.by(lane), lane)?;
                    continue;
                };
                let access = self.signalling(access.by(lane), mbarrier, targets.addresses[lane])?;
                work(self, space, &access, lane)?;
                self.complete_bytes(mbarrier, lane, size)?;
            }
        }
        Ok(())
    }
}

fn size(transfer: &Transfer) -> usize {
    transfer.values.len() * transfer.values[0].element.bytes() as usize
}

/// The instructions.
impl Turn<'_, '_> {
    pub fn load(&mut self, transfer: &Transfer, lanes: Mask) -> Checked {
        match size(transfer) {
            32 => self.load_sized::<32>(transfer, lanes),
            size => by_size!(size, self.load_sized(transfer, lanes)),
        }
    }

    fn load_sized<const SIZE: usize>(&mut self, transfer: &Transfer, lanes: Mask) -> Checked {
        let targets = self.targets(transfer.address, lanes, SIZE, "reads")?;
        let mut access = self.access(transfer.semantics);
        if transfer.semantics.strong {
            self.before_strong_read(&targets, SIZE);
        } else if self.cluster.order.replicates_values {
            access.stamp.flags |= Stamp::DROPS;
        }
        let data = self.gather::<SIZE>(&targets, access)?;
        simd::widest!({
            for (index, &value) in transfer.values.iter().enumerate() {
                let start = index * value.element.bytes() as usize;
                if value.element.bits == 32 && !value.wide {
                    let start = start.min(SIZE - SIZE.min(4));
                    let words = each(|lane| little_endian(&data[lane][start..][..SIZE.min(4)]) as u32);
                    self.warp.registers.set(value.slot, &words, lanes);
                } else {
                    let word = start / 8 * 8 % SIZE;
                    let shift = start % 8 * 8;
                    let column = each(|lane| little_endian(&data[lane][word..][..SIZE.min(8)]) >> shift);
                    self.warp.registers.write(value, &column, lanes);
                }
            }
        });
        let lacks_local =
            |lane: usize| self.warp.written_local(lane, targets.addresses[lane], SIZE).contains(&false);
        if self.cluster.has_loaded_undefined
            || self.cluster.known_racy.is_some()
            || members(targets.lanes_in(Space::Local)).any(lacks_local)
        {
            self.note_undefined(transfer, &targets, access, lanes);
        }
        if transfer.semantics.strong {
            self.after_strong_read(&targets, transfer.semantics, &data);
        }
        Ok(())
    }

    pub fn store(&mut self, transfer: &Transfer, lanes: Mask) -> Checked {
        match size(transfer) {
            32 => self.store_sized::<32>(transfer, lanes),
            size => by_size!(size, self.store_sized(transfer, lanes)),
        }
    }

    fn store_sized<const SIZE: usize>(&mut self, transfer: &Transfer, lanes: Mask) -> Checked {
        let targets = self.targets(transfer.address, lanes, SIZE, "writes")?;
        let mut data = [[0; SIZE]; LANES];
        simd::widest!({
            let registers = &self.warp.registers;
            let words: &[[u32; LANES]] = if SIZE > 16 {
                &registers.pack::<8>(&transfer.values)
            } else {
                &registers.pack::<4>(&transfer.values)
            };
            for (lane, bytes) in data.iter_mut().enumerate() {
                for (part, words) in bytes.chunks_mut(4).zip(words) {
                    part.copy_from_slice(&words[lane].to_le_bytes()[..SIZE.min(4)]);
                }
            }
        });
        if transfer.semantics.strong {
            self.before_strong_write(&targets, transfer.semantics, SIZE, true);
        }
        let access = self.access(transfer.semantics);
        if transfer.mbarrier.is_none() {
            self.scatter(&targets, access, &data)?;
            if !self.warp.undefined.is_empty() && transfer.address.space == Space::Shared {
                let size = SIZE / transfer.values.len();
                for (offset, value) in (0..).step_by(size).zip(&transfer.values) {
                    self.spoil_shared(value.slot, lanes, |lane| [(targets.addresses[lane] + offset, size)]);
                }
            }
            return Ok(());
        }
        self.each_lane(&targets, access, transfer.mbarrier, SIZE, |turn, space, access, lane| {
            turn.write_outlined(space, access, targets.addresses[lane], &data[lane])
        })
    }

    pub fn atomic(&mut self, atomic: &Atomic, lanes: Mask) -> Checked {
        let size = atomic.operands.len() * atomic.operands[0][0].element.bytes() as usize;
        by_size!(size, self.atomic_sized(atomic, lanes))
    }

    fn atomic_sized<const SIZE: usize>(&mut self, atomic: &Atomic, lanes: Mask) -> Checked {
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
            let address = targets.addresses[lane];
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
        self.count::<SIZE>(&targets, true, true);
        for (index, &result) in atomic.results.iter().enumerate() {
            let column = each(|lane| little_endian(&previous[lane][index * part..][..part]));
            self.warp.registers.write(result, &column, lanes);
        }
        if !drops {
            self.after_strong_read(&targets, atomic.semantics, &previous);
        }
        Ok(())
    }
}
