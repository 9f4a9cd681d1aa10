//! Bulk copies, of plain ranges and of a tensor's boxes (TMA), and the tensor maps that kernels build.

use dsconform_tensor::Tensor;

use super::cluster::Cluster;
use super::reductions::Reduction;
use super::turn::Turn;
use crate::FaultKind;
use crate::kernel::{Address, BulkCopy, End, Proxy, Scope, Semantics, Update};
use crate::memory::traffic::{SECTOR_BYTES, Spread};
use crate::memory::{Access, Agent, Checked, Stamp, Threads, in_block, rank_of, violation};
use crate::numeric::{Format, Rounding};
use crate::registers::{LANES, Mask, Place, lanes_where, little_endian, members, span};
use crate::simd::{self, Aligned};
use crate::syntax::{Space, Type};
use crate::tensor_map::{self, CHUNK, NAN_FILL, Tiling};
use crate::tensor_map_fields::{self, Field};

/// The alignment of a box in shared memory.
const BOX_ALIGNMENT: usize = 128;
/// The 12 bytes of a chunk of FP6 may cross a line of global memory, which pieces of this size do not.
const FP6_PIECE: usize = 4;

/// The side of one thread's copy that is not in its own block's shared memory.
enum Far {
    Range(Space, u64),
    /// With the coordinates of each box.
    Boxes(Tiling, Vec<Vec<i64>>),
}

/// One thread's copy.
struct Route {
    near: u64,
    far: Far,
    /// In shared memory.
    chunks: u64,
}

impl Route {
    /// For each chunk: its near address, its far address, and how many of its bytes the far end has.
    fn chunks(&self) -> impl Iterator<Item = (u64, u64, usize)> {
        let per_box = self.tiling().map_or(1, Tiling::box_chunks);
        (0..self.chunks).zip((0..).step_by(CHUNK)).map(move |(index, offset)| match &self.far {
            Far::Range(_, start) => (self.near + offset, start.wrapping_add(offset), CHUNK),
            Far::Boxes(tiling, corners) => {
                let (address, length) = tiling.chunk(&corners[(index / per_box) as usize], index % per_box);
                (tiling.place(self.near, index), address, length)
            }
        })
    }

    fn tiling(&self) -> Option<&Tiling> {
        match &self.far {
            Far::Range(..) => None,
            Far::Boxes(tiling, _) => Some(tiling),
        }
    }

    /// The bytes of a chunk that the far end stores.
    fn payload(&self) -> usize {
        self.tiling().map_or(CHUNK, Tiling::payload)
    }

    /// What an mbarrier counts. Padding is no part of it.
    fn bytes(&self) -> usize {
        self.chunks as usize * self.payload()
    }

    /// The most bytes of the far end that one access may take.
    fn piece(&self) -> usize {
        if self.payload().is_power_of_two() { CHUNK } else { FP6_PIECE }
    }
}

/// The bytes and sectors of the far end of a route's `chunks`.
fn traffic(chunks: impl Iterator<Item = (u64, u64, usize)>) -> (u64, u64) {
    let mut bytes = 0;
    let mut sectors = 0;
    let mut last = None;
    for (_, address, length) in chunks.filter(|&(.., length)| length > 0) {
        bytes += length as u64;
        sectors += u64::from(last.replace(address / SECTOR_BYTES) != Some(address / SECTOR_BYTES));
    }
    (bytes, sectors)
}

impl Turn<'_, '_> {
    pub fn bulk_copy(&mut self, copy: &BulkCopy, lanes: Mask) -> Checked {
        for lane in members(lanes) {
            let route = self.route(copy, lane)?;
            let mbarrier = copy.mbarrier.map(|address| self.mbarrier_addresses(address, 1 << lane));
            match mbarrier.transpose()?.map(|addresses| addresses[lane]) {
                Some(mbarrier) if !copy.stores => self.bulk_load(copy, &route, mbarrier, lane)?,
                mbarrier => self.bulk_store(copy, &route, mbarrier, lane)?,
            }
        }
        Ok(())
    }

    fn record_route(&mut self, route: &Route, writes: bool) {
        let addresses = || route.chunks().filter(|&(.., length)| length > 0).map(|(_, far, _)| far);
        self.cluster.record(|recorder| recorder.access(self.warp.index, writes, addresses()));
    }

    fn through(&self, proxy: Proxy, lane: usize) -> Access {
        Access { proxy: Some(proxy), ..self.access(Semantics::default()).by(lane) }
    }

    fn route(&mut self, copy: &BulkCopy, lane: usize) -> Checked<Route> {
        let (far, chunks, alignment) = match &copy.far {
            End::Linear(address) => {
                let bytes = copy.size.map_or(0, |size| self.warp.registers.get(size)[lane]);
                if !bytes.is_multiple_of(CHUNK as u32) {
                    let detail = format!("copies {bytes} bytes, no multiple of 16");
                    return violation(FaultKind::Misaligned, lane, detail);
                }
                let start = self.targets(*address, 1 << lane, CHUNK, "copies")?.address(lane);
                (Far::Range(address.space, start), u64::from(bytes) / CHUNK as u64, CHUNK)
            }
            End::Tensor { map, corners, im2col } => {
                let map = self.read_tensor_map(*map, self.through(Proxy::TensorMap, lane))?;
                if let Some(what) = tensor_map::unknown_layout(&map) {
                    return self.cluster.give_up(self.warp.pc, &format!("the emulator lacks {what}"));
                }
                let coordinate = |&slot| i64::from(self.warp.registers.get(slot)[lane] as i32);
                let corners = Vec::from_iter(
                    corners.iter().map(|corner| Vec::from_iter(corner.iter().map(coordinate))),
                );
                let operand = |&slot| i64::from(self.warp.registers.get(slot)[lane] as u16);
                let operands = Vec::from_iter(im2col.iter().flat_map(|(_, slots)| slots).map(operand));
                let im2col = im2col.as_ref().map(|&(mode, _)| (mode, &operands[..]));
                let (corners, tiling) = Tiling::read(&map)
                    .and_then(|tiling| Ok((tiling.boxes(corners, im2col, copy.stores)?, tiling)))
                    .or_else(|(kind, flaw)| violation(kind, lane, flaw))?;
                if let Some(what) = tiling.unknown_form(im2col, copy.stores) {
                    return self.cluster.give_up(self.warp.pc, &format!("the emulator lacks {what}"));
                }
                let chunks = tiling.box_chunks() * corners.len() as u64;
                (Far::Boxes(tiling, corners), chunks, BOX_ALIGNMENT)
            }
        };
        let near = self.shared_targets(copy.near, 1 << lane, alignment, "copies")?.address(lane);
        Ok(Route { near, far, chunks })
    }

    fn bulk_load(&mut self, copy: &BulkCopy, route: &Route, mbarrier: u64, lane: usize) -> Checked {
        // With a pair, the mbarrier's own rank says which of the two blocks is signalled.
        let parity = rank_of(mbarrier).unwrap_or(0) & 1;
        let signalled = |rank: usize| if copy.signals_pair { rank & !1 | parity } else { rank };
        let destinations: Vec<(u64, u64)> = match copy.multicast {
            Some(ranks) => members(self.warp.registers.get(ranks)[lane] & 0xffff)
                .map(|rank| (in_block(route.near, rank), in_block(mbarrier, signalled(rank))))
                .collect(),
            None => vec![(route.near, mbarrier)],
        };
        let fill = if route.tiling().is_some_and(|tiling| tiling.fills_with_nan) { NAN_FILL } else { 0 };
        let rounds =
            route.tiling().is_some_and(|tiling| tiling.element.and_then(Type::format) == Some(Format::TF32));
        let fill: [u8; CHUNK] = bytemuck::cast([fill; CHUNK / 2]);
        let chunks = Vec::from_iter(route.chunks());
        let payload = route.payload();
        for (start, mbarrier) in destinations {
            let block = in_block(start, signalled(rank_of(start).unwrap_or(0)));
            let writing = self.signalling(self.through(Proxy::AsyncShared, lane), mbarrier, block)?;
            let reading = Access { proxy: Some(Proxy::AsyncGlobal), ..writing };
            self.cluster.peers.note(rank_of(start).unwrap_or(self.warp.rank), writing.stamp);
            for batch in chunks.chunks(LANES) {
                let Aligned((data, targets)) = &mut Aligned(([fill; LANES], [0; LANES]));
                for ((&(near, far, length), chunk), target) in batch.iter().zip(&mut *data).zip(&mut *targets)
                {
                    self.read_chunk(route, &reading, far, &mut chunk[..length])?;
                    if route.tiling().is_some_and(|tiling| tiling.flips_at(near)) {
                        chunk.rotate_left(CHUNK / 2);
                    }
                    *target = near.wrapping_sub(route.near).wrapping_add(start) as u32;
                }
                for word in data.as_flattened_mut().as_chunks_mut::<4>().0.iter_mut().filter(|_| rounds) {
                    let code = Format::TF32
                        .encode(f64::from(f32::from_le_bytes(*word)).into(), Rounding::NearestEven);
                    *word = (code as u32).to_le_bytes();
                }
                let mut rest = span(0, batch.len());
                if let (CHUNK, Some(rank)) = (payload, rank_of(start)) {
                    self.cluster.visit(self.warp, writing.stamp, start);
                    let Cluster { shared, order, .. } = &mut *self.cluster;
                    rest = simd::widest!(simd => shared.scatter(order, &writing, rank, Spread::new(simd, targets, rest), data));
                }
                for index in members(rest) {
                    self.write_outlined(
                        Space::Shared,
                        &writing,
                        targets[index].into(),
                        &data[index][..payload],
                    )?;
                }
            }
            self.complete_bytes(mbarrier, lane, route.bytes())?;
        }
        self.record_route(route, false);
        let (bytes, sectors) = traffic(chunks.iter().copied());
        if let Some(&(_, first, _)) = chunks.iter().find(|&&(.., length)| length > 0) {
            self.cluster.counters.count_read(self.cluster.global.memory.index_of(first), bytes, sectors);
        }
        self.cluster.counters.global_bytes_wide += bytes;
        Ok(())
    }

    #[inline(always)]
    fn read_chunk(&mut self, route: &Route, reading: &Access, far: u64, chunk: &mut [u8]) -> Checked {
        let is_plain = |whole: &mut [u8; CHUNK]| self.cluster.global.read_unwatched(far, whole);
        if chunk.is_empty() || chunk.first_chunk_mut().is_some_and(is_plain) {
            return Ok(());
        }
        // Libraries round a map's rows up to whole chunks, and so past the end of the tensor's last one.
        let held = self.cluster.global.memory.bytes_from(far).filter(|_| route.tiling().is_some());
        let (held, missing) = chunk.split_at_mut(held.map_or(chunk.len(), |held| held.min(chunk.len())));
        missing.fill(Tensor::POISON);
        for (offset, piece) in (0..).step_by(route.piece()).zip(held.chunks_mut(route.piece())) {
            self.read_outlined(Space::Global, reading, far + offset, piece)?;
        }
        Ok(())
    }

    /// Stores to another block's shared memory if it has an mbarrier, and otherwise to global memory.
    fn bulk_store(&mut self, copy: &BulkCopy, route: &Route, mbarrier: Option<u64>, lane: usize) -> Checked {
        let reduction = match route.tiling() {
            Some(tiling) => copy.updates.iter().find(|(element, _)| Some(*element) == tiling.element),
            None => copy.updates.first(),
        };
        if reduction.is_none() && !copy.updates.is_empty() {
            return violation(FaultKind::Trap, lane, "the tensor's type lacks this reduction".into());
        }
        let (space, reading, mut writing) = match (mbarrier, &route.far) {
            (Some(mbarrier), &Far::Range(space, start)) => {
                let access = self.signalling(self.through(Proxy::AsyncShared, lane), mbarrier, start)?;
                (space, access, access)
            }
            _ => {
                let thread = self.warp.index * LANES + lane;
                let group = self.warp.copies.bulk_groups[lane];
                let [reading, writing] = [
                    (Proxy::AsyncShared, Agent::BulkReads(thread)),
                    (Proxy::AsyncGlobal, Agent::BulkWrites(thread)),
                ]
                .map(|(proxy, agent)| {
                    self.through(proxy, lane).on(self.cluster.order.component(agent), group)
                });
                self.cluster.peers.note(self.warp.rank, reading.stamp);
                (Space::Global, reading, writing)
            }
        };
        writing.stamp.flags |= if reduction.is_some() { Stamp::STRONG | Stamp::DROPS } else { 0 };
        let byte_mask = copy.byte_mask.map(|slot| self.warp.registers.get(slot)[lane] & 0xffff);
        for (near, far, length) in route.chunks().filter(|&(.., length)| length > 0) {
            let mut whole = [0; CHUNK];
            if route.payload() < CHUNK {
                // Each FP6 code has a byte in shared memory.
                self.read_outlined(Space::Shared, &reading, near, &mut whole)?;
                whole =
                    whole.iter().rfold(0, |codes, &code| codes << 6 | u128::from(code & 63)).to_le_bytes();
            } else {
                self.read(Space::Shared, &reading, near, &mut whole[..length])?;
            }
            let chunk = &mut whole[..length];
            if let Some((element, update)) = reduction {
                let old = &mut [0; CHUNK][..length];
                self.read(space, &writing, far, old)?;
                if space == Space::Global {
                    let size = element.bytes() as usize;
                    let choice = copy.updates.iter().position(|own| own.0 == *element).unwrap_or(0) as u8;
                    let each =
                        (far..).step_by(size).zip(chunk.chunks_exact(size)).map(|(address, operand)| {
                            Reduction {
                                address,
                                operands: [little_endian(operand); 2],
                                pc: self.warp.pc,
                                size: size as u8,
                                choice,
                            }
                        });
                    self.cluster.reductions.extend(each);
                }
                reduce(*element, update, space, old, chunk);
            }
            let size = if byte_mask.is_some() { 1 } else { route.piece() };
            for (offset, piece) in (0..).step_by(size).zip(chunk.chunks(size)) {
                if byte_mask.is_none_or(|mask| mask >> offset & 1 == 1) {
                    self.write(space, &writing, far + offset, piece)?;
                }
            }
        }
        if let Some(mbarrier) = mbarrier {
            return self.complete_bytes(mbarrier, lane, route.bytes());
        }
        self.record_route(route, true);
        let (bytes, sectors) = traffic(route.chunks());
        self.cluster.counters.global_bytes_written += bytes;
        self.cluster.counters.global_bytes_wide += bytes;
        self.cluster.counters.global_sectors_written += sectors;
        Ok(())
    }

    pub fn wait_for_bulk_groups(&mut self, pending: u32, only_reads: bool, lanes: Mask) {
        let warp = self.warp.index;
        // A thread that has committed nothing has nothing to learn.
        for lane in members(lanes & lanes_where(|lane| self.warp.copies.bulk_groups[lane] > pending)) {
            let own = self.warp.threads(1 << lane);
            let thread = warp * LANES + lane;
            let done = self.warp.copies.bulk_groups[lane].saturating_sub(pending);
            self.cluster.order.await_agent(own, Agent::BulkReads(thread), done);
            if !only_reads {
                self.cluster.order.await_agent(own, Agent::BulkWrites(thread), done);
            }
        }
    }

    /// Where the tensor map of `lane` is.
    fn locate_tensor_map(&self, map: Address, lane: usize) -> Checked<(Space, u64)> {
        let targets = self.targets(map, 1 << lane, tensor_map::ALIGNMENT, "uses a tensor map: its first")?;
        Ok((targets.space_of(lane), targets.address(lane)))
    }

    fn read_tensor_map(&mut self, map: Address, access: Access) -> Checked<[u8; tensor_map_fields::BYTES]> {
        let lane = access.stamp.lane();
        let (space, start) = self.locate_tensor_map(map, lane)?;
        if access.proxy.is_some() && matches!(space, Space::Shared | Space::Local) {
            let detail = "needs its tensor map in global memory, constant memory or the parameters".into();
            return violation(FaultKind::OutOfBounds, lane, detail);
        }
        let mut bytes = [0; tensor_map_fields::BYTES];
        for (index, part) in bytes.chunks_mut(tensor_map::ALIGNMENT).enumerate() {
            self.read_outlined(space, &access, start + (index * tensor_map::ALIGNMENT) as u64, part)?;
        }
        Ok(bytes)
    }

    pub fn replace_field(
        &mut self,
        map: Address,
        field: Field,
        index: usize,
        value: Place,
        lanes: Mask,
    ) -> Checked {
        let values = self.warp.registers.read(value);
        for lane in members(lanes) {
            let (space, start) = self.locate_tensor_map(map, lane)?;
            let access = self.access(Semantics::default()).by(lane);
            for (bits, value) in field.encode(index, values[lane]) {
                let mut whole = [0; tensor_map_fields::BYTES];
                let bytes = bits.first / 8..(bits.first + bits.count).div_ceil(8);
                let address = start + bytes.start as u64;
                if bits.count < 8 * bytes.len() {
                    self.read_outlined(space, &access, address, &mut whole[bytes.clone()])?;
                }
                bits.set(&mut whole, value);
                self.write_outlined(space, &access, address, &whole[bytes])?;
            }
        }
        Ok(())
    }

    /// `tensormap.cp_fenceproxy`, which the whole warp does as one.
    pub fn copy_tensor_map(&mut self, destination: Address, source: Address) -> Checked {
        let access = self.access(Semantics::default());
        let bytes = self.read_tensor_map(source, access)?;
        let (space, start) = self.locate_tensor_map(destination, 0)?;
        for (index, part) in bytes.chunks(tensor_map::ALIGNMENT).enumerate() {
            self.write_outlined(space, &access, start + (index * tensor_map::ALIGNMENT) as u64, part)?;
        }
        self.cluster.order.synchronize(Threads::all(self.warp.index));
        self.cluster.order.fence(Threads::all(self.warp.index), Scope::Grid);
        Ok(())
    }
}

/// Replaces each of `operands` with its update of the element of `old`.
fn reduce(element: Type, update: &Update, space: Space, old: &[u8], operands: &mut [u8]) {
    let size = element.bytes() as usize;
    for (old, operand) in old.chunks_exact(size).zip(operands.chunks_exact_mut(size)) {
        let updated = update(little_endian(old), [little_endian(operand); 2], space);
        operand.copy_from_slice(&updated.to_le_bytes()[..size]);
    }
}
