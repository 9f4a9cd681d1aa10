//! Shadow memory: the record of past accesses from which races are found, in shared and global memory alike.
//!
//! A cell keeps the last write, and each thread's last read since. A conflicting access must be ordered after them, so a
//! race is found however the warps happened to be scheduled.

use std::iter::repeat_n;
use std::ops::Range;

use smallvec::SmallVec;

use super::{Checked, Order, Stamp, Violation};
use crate::FaultKind;
use crate::kernel::Proxy;
use crate::registers::Mask;

/// Bytes that share one cell size. A page's cells are as large as its smallest access so far.
pub(crate) const PAGE: usize = 128;

/// An access by one thread, or by several that read one address or store one value there.
#[derive(Clone, Copy)]
pub(crate) struct Access {
    pub stamp: Stamp,
    /// The proxy that it goes through, unless that is the generic one.
    pub proxy: Option<Proxy>,
}

impl Access {
    #[inline(always)]
    pub fn by(self, lane: usize) -> Self {
        self.by_all(1 << lane)
    }

    #[inline(always)]
    pub fn by_all(self, lanes: Mask) -> Self {
        Self { stamp: Stamp { lanes, ..self.stamp }, ..self }
    }

    /// The same access, made by the component `agent` at its time `time`.
    pub fn on(self, agent: u16, time: u32) -> Self {
        Self { stamp: Stamp { agent, time, ..self.stamp }, ..self }
    }

    #[inline(always)]
    fn lacks_proxy_fence(&self, order: &Order, write: &Stamp) -> bool {
        self.proxy
            .is_some_and(|proxy| !write.is_asynchronous() && !order.is_proxied(write, proxy, &self.stamp))
    }
}

/// An earlier access that the current one races with.
pub(super) struct Conflict(Stamp);

impl Conflict {
    #[cold]
    pub fn report<T>(self, access: &Access, verb: &str, size: usize, place: &str) -> Checked<T> {
        let Self(conflicting) = self;
        let is_pending = conflicting.is_asynchronous() || conflicting.has(Stamp::IN_FLIGHT);
        let relation = match (is_pending, conflicting.has(Stamp::WRITE)) {
            (true, true) => "before the wait for the asynchronous copy",
            (true, false) => "before the wait for the asynchronous read",
            (false, true) => "with no barrier after the write",
            (false, false) => "with no barrier after the read",
        };
        let detail = format!("{verb} {size} bytes at {place}, {relation}");
        let lane = access.stamp.lane();
        let conflicting = Some((conflicting.thread(), conflicting.pc));
        Err(Box::new(Violation { kind: FaultKind::Race, lane, detail, conflicting }))
    }
}

#[derive(Clone, Default)]
pub(super) struct Cell(SmallVec<[Stamp; 2]>);

impl Cell {
    #[inline(always)]
    fn record(&mut self, order: &Order, new: Stamp) {
        let replaces = |old: &Stamp| {
            old.lanes & !new.lanes == 0 || old.is_asynchronous() || order.concurrent(old, &new) == 0
        };
        match self.0.iter_mut().rfind(|old| old.agent == new.agent && old.flags == new.flags) {
            Some(old) if old.time > new.time => {}
            Some(old) if old.origin != new.origin => self.record_beside(order, new),
            Some(old) if old.time == new.time => *old = Stamp { lanes: old.lanes | new.lanes, ..new },
            Some(old) if replaces(old) => *old = new,
            Some(_) => self.record_beside(order, new),
            None => self.0.push(new),
        }
    }

    /// Keeps those accesses of the same kind by the same agent that `new` does not stand for. They are those of other
    /// lanes that it does not follow, and the first if that knew less of other clusters.
    #[inline(never)]
    fn record_beside(&mut self, order: &Order, new: Stamp) {
        let mut is_first = true;
        self.0.retain(|old| {
            let is_alike = old.agent == new.agent && old.flags == new.flags;
            if is_alike && !(std::mem::take(&mut is_first) && old.origin != new.origin) {
                old.lanes = if old.is_asynchronous() { 0 } else { order.concurrent(old, &new) & !new.lanes };
            }
            old.lanes != 0
        });
        self.0.push(new);
    }

    /// Checks a read without recording it, and says whether anything has written the cell.
    #[inline(always)]
    pub fn inspect(&self, order: &Order, access: &Access) -> Result<bool, Conflict> {
        // Several plain writers wrote the same value, so it is enough to follow one of them.
        let mut is_written = false;
        let mut follows_one = false;
        let mut is_fenced = false;
        let mut conflict = None;
        let mut unfenced = None;
        for old in self.0.iter().filter(|old| old.has(Stamp::WRITE)) {
            is_written = true;
            if old.has(Stamp::STRONG) && access.stamp.has(Stamp::STRONG) {
                continue;
            }
            let lanes = order.concurrent(old, &access.stamp);
            if old.has(Stamp::IN_FLIGHT) {
                return Err(Conflict(*old));
            } else if old.has(Stamp::STRONG) && lanes != 0 {
                return Err(Conflict(Stamp { lanes, ..*old }));
            } else if lanes == old.lanes {
                conflict = Some(Conflict(*old));
            } else if access.lacks_proxy_fence(order, old) {
                unfenced = Some(*old);
                follows_one |= !old.has(Stamp::STRONG);
                is_fenced &= !old.has(Stamp::STRONG);
            } else {
                follows_one |= !old.has(Stamp::STRONG);
                is_fenced |= !old.has(Stamp::STRONG);
            }
        }
        if unfenced.is_some() && !is_fenced {
            order.unfenced.set(unfenced);
        }
        // Lanes that read together are tried one by one after a conflict.
        let is_excused = |Conflict(write): &Conflict| {
            access.stamp.lanes.is_power_of_two() && order.excuse(access.stamp, write)
        };
        conflict.filter(|own| !follows_one && !is_excused(own)).map_or(Ok(is_written), Err)
    }

    #[inline(always)]
    pub fn read(&mut self, order: &Order, access: &Access) -> Result<bool, Conflict> {
        let is_written = self.inspect(order, access)?;
        self.record(order, access.stamp);
        Ok(is_written)
    }

    /// Checks a write against the earlier ones, and says whether it merely repeats a concurrent one.
    #[inline(always)]
    fn repeats(&self, order: &Order, access: &Access, same_value: bool) -> Result<bool, Conflict> {
        let new = &access.stamp;
        let mut repeats = false;
        for old in self.0.iter().filter(|old| old.has(Stamp::WRITE) && !old.has(new.flags & Stamp::STRONG)) {
            let lanes = if old.has(Stamp::IN_FLIGHT) { old.lanes } else { order.concurrent(old, new) };
            if lanes == 0 && access.lacks_proxy_fence(order, old) {
                order.unfenced.set(Some(*old));
            }
            let are_alike = !(old.has(Stamp::STRONG) || new.has(Stamp::STRONG))
                && old.is_asynchronous() == new.is_asynchronous()
                && (new.has(Stamp::IN_FLIGHT) || !old.has(Stamp::IN_FLIGHT));
            if lanes != 0 && !(same_value && are_alike) {
                return Err(Conflict(Stamp { lanes, ..*old }));
            }
            repeats |= lanes != 0;
        }
        Ok(repeats)
    }

    /// In `GLOBAL` memory, a warp's own reads are over by the time that it writes.
    #[inline(always)]
    pub fn write<const GLOBAL: bool>(
        &mut self,
        order: &Order,
        access: &Access,
        same_value: bool,
    ) -> Result<(), Conflict> {
        let mut new = Stamp { flags: access.stamp.flags | Stamp::WRITE, ..access.stamp };
        if self.0.is_empty() {
            self.0.push(new);
            return Ok(());
        }
        // The other lanes merely repeat the first one's write.
        let access = &access.by(new.lane());
        let is_copy = || self.0.iter().filter(|old| old.has(Stamp::WRITE)).all(|old| old.pc == new.pc);
        if self.repeats(order, access, same_value || (!GLOBAL && order.replicates_values && is_copy()))? {
            if !new.has(Stamp::IN_FLIGHT) {
                self.record(order, new);
            }
            return Ok(());
        }
        for old in self.0.iter().filter(|old| !old.has(Stamp::WRITE | new.flags & Stamp::STRONG)) {
            let lanes = order.concurrent(old, &access.stamp);
            let is_over = GLOBAL && old.agent == u16::from(new.warp);
            if lanes != 0 && !is_over && !order.excuse(Stamp { lanes, ..*old }, &new) {
                return Err(Conflict(Stamp { lanes, ..*old }));
            }
        }
        if new.has(Stamp::STRONG) {
            self.record(order, new);
            return Ok(());
        }
        if GLOBAL {
            let is_first = !self.0.iter().any(|old| old.has(Stamp::WRITE));
            if is_first || self.0.iter().any(|old| old.has(Stamp::UPDATE)) {
                new.flags |= Stamp::UPDATE;
            }
            // An access from before the cluster took a lock may still race with another cluster. It stays as a read.
            let unlocked =
                self.0.iter().find(|old| old.origin != new.origin && !old.has(Stamp::MERGED | Stamp::STRONG));
            let unlocked = unlocked.map(|old| Stamp { flags: 0, ..*old });
            self.0.clear();
            self.0.extend(unlocked);
        } else {
            self.0.clear();
        }
        self.0.push(new);
        Ok(())
    }

    /// An atomic has returned the outcome of the strong accesses so far, so its thread follows them.
    pub fn forget_strong(&mut self) {
        self.0.retain(|old| !old.has(Stamp::STRONG));
    }

    /// Ends a `cp.async`, which counts as written by `stamp`.
    #[inline(always)]
    pub fn complete(&mut self, order: &Order, stamp: Stamp) {
        let write = Stamp { flags: Stamp::WRITE, ..stamp };
        // A copy in flight is alone in its cell.
        match self.0.first_mut() {
            Some(copy) if copy.has(Stamp::IN_FLIGHT) => {
                *copy = write;
                self.0.truncate(1);
            }
            _ => self.record(order, write),
        }
    }

    /// Adds an access of another cluster. Of those that nothing can follow, one of each kind is enough.
    fn keep(&mut self, stamp: Stamp) {
        let is_poll = stamp.has(Stamp::STRONG) && !stamp.has(Stamp::WRITE);
        if (stamp.has(Stamp::RELEASED) && !is_poll) || self.0.iter().all(|known| known.flags != stamp.flags) {
            self.0.insert(if stamp.has(Stamp::WRITE) { 0 } else { self.0.len() }, stamp);
        }
    }

    /// Whether it was plainly written, with no regard to what it held.
    fn is_overwritten(&self) -> bool {
        let mut writes = self.0.iter().filter(|stamp| stamp.has(Stamp::WRITE)).peekable();
        writes.peek().is_some() && writes.all(|write| !write.has(Stamp::STRONG | Stamp::UPDATE))
    }
}

/// Accesses by two clusters to the same bytes of a page.
pub(super) struct Collision {
    pub bytes: Range<usize>,
    pub earlier: Stamp,
    pub later: Stamp,
}

/// Writes by neighbouring lanes to neighbouring bytes, from the lane of `stamp` on.
#[derive(Clone, Copy)]
struct Run {
    stamp: Stamp,
    start: u8,
    size: u8,
    count: u8,
}

#[derive(Clone, Default)]
pub(super) struct Page {
    /// The base-2 logarithm of the cell size.
    cell_bits: u32,
    cells: Vec<Cell>,
    /// Most output is written once and never read. While that holds, these stand in for the cells.
    runs: SmallVec<[Run; 1]>,
}

impl Page {
    #[cold]
    fn refine(&mut self, cell_bits: u32) {
        self.cells = if self.cells.is_empty() {
            (0..PAGE >> cell_bits).map(|_| Cell::default()).collect()
        } else {
            let parts = 1 << (self.cell_bits - cell_bits);
            self.cells.drain(..).flat_map(|cell| repeat_n(cell, parts)).collect()
        };
        self.cell_bits = cell_bits;
        for Run { stamp, start, size, count } in std::mem::take(&mut self.runs) {
            for index in 0..count {
                let stamp = Stamp { lanes: stamp.lanes << index, ..stamp };
                self.cells((start + index * size).into(), size.into())
                    .iter_mut()
                    .for_each(|cell| cell.0.push(stamp));
            }
        }
    }

    /// Whether its only accesses are first writes.
    #[inline(always)]
    pub fn is_simple(&self) -> bool {
        self.cells.is_empty()
    }

    /// A bit for each byte that has had an atomic or volatile write.
    pub fn strong_bytes(&self) -> u128 {
        let is_strong = |stamp: &Stamp| stamp.has(Stamp::STRONG) && stamp.has(Stamp::WRITE);
        let bytes = |start: usize, size: usize| u128::MAX >> (PAGE - size) << start;
        let cells = self.cells.iter().enumerate().filter(|(_, cell)| cell.0.iter().any(is_strong));
        let cells = cells.map(|(index, _)| bytes(index << self.cell_bits, 1 << self.cell_bits));
        let runs = self.runs.iter().filter(|run| is_strong(&run.stamp));
        let runs = runs.map(|run| bytes(run.start.into(), usize::from(run.size) * usize::from(run.count)));
        cells.chain(runs).fold(0, |all, own| all | own)
    }

    /// Records `count` lanes' writes of `size` bytes, to bytes of a simple page that nothing has written.
    #[inline(always)]
    pub fn add_run(&mut self, access: &Access, start: usize, size: usize, count: usize) {
        let stamp = Stamp { flags: access.stamp.flags | Stamp::WRITE, ..access.stamp };
        self.runs.push(Run { stamp, start: start as u8, size: size as u8, count: count as u8 });
    }

    /// The cells of `size` bytes from `start`, which lie within the page.
    #[inline(always)]
    pub fn cells(&mut self, start: usize, size: usize) -> &mut [Cell] {
        let cell_bits = (start | size).trailing_zeros();
        if self.cells.is_empty() || cell_bits < self.cell_bits {
            self.refine(cell_bits);
        }
        &mut self.cells[start >> self.cell_bits..(start + size) >> self.cell_bits]
    }

    pub fn stamps(&mut self) -> impl Iterator<Item = &mut Stamp> {
        let runs = self.runs.iter_mut().map(|run| &mut run.stamp);
        self.cells.iter_mut().flat_map(|cell| &mut cell.0).chain(runs)
    }

    /// Drops the stamps that have all of `flags` and none of `unless`.
    pub fn drop_stamps(&mut self, flags: u8, unless: u8) {
        let is_kept = |stamp: &Stamp| stamp.flags & (flags | unless) != flags;
        self.cells.iter_mut().for_each(|cell| cell.0.retain(|stamp| is_kept(stamp)));
        self.runs.retain(|run| is_kept(&run.stamp));
    }

    /// Merges the sealed page of another cluster. The two `are_disjoint` if no byte was written by both. `agree` says
    /// whether both left the same value in a range, and `precedes` whether an earlier access to a range precedes a
    /// later one. The later ones get the origin `cluster`.
    pub fn absorb(
        &mut self,
        mut later: Self,
        cluster: u32,
        are_disjoint: bool,
        agree: impl Fn(Range<usize>) -> bool,
        precedes: impl Fn(&Range<usize>, &Stamp, &Stamp) -> bool,
    ) -> Result<(), Collision> {
        if are_disjoint && self.is_simple() && later.is_simple() {
            later.stamps().for_each(|stamp| stamp.origin = cluster);
            self.runs.extend(later.runs);
            return Ok(());
        }
        let size = PAGE / self.cells(0, PAGE).len().max(later.cells(0, PAGE).len());
        self.cells(0, size);
        later.cells(0, size);
        for (index, (cell, added)) in self.cells.iter_mut().zip(later.cells).enumerate() {
            let bytes = index * size..(index + 1) * size;
            if !(added.is_overwritten() && cell.is_overwritten() && agree(bytes.clone())) {
                for later in &added.0 {
                    let is_racy = |earlier: &&Stamp| {
                        !(earlier.has(Stamp::STRONG) && later.has(Stamp::STRONG))
                            && !precedes(&bytes, earlier, later)
                    };
                    // The writes come first.
                    let mut rivals =
                        cell.0.iter().take_while(|own| own.has(Stamp::WRITE) || later.has(Stamp::WRITE));
                    if let Some(&earlier) = rivals.find(is_racy) {
                        return Err(Collision { bytes, earlier, later: Stamp { origin: cluster, ..*later } });
                    }
                }
                // What follows a plain write follows all that the write does.
                if added.0.iter().any(|own| own.has(Stamp::WRITE) && !own.has(Stamp::STRONG)) {
                    cell.0.clear();
                }
            }
            added.0.into_iter().for_each(|stamp| cell.keep(Stamp { origin: cluster, ..stamp }));
        }
        Ok(())
    }

    /// Orders each cell as [`Self::absorb`] needs it.
    pub fn put_writes_first(&mut self) {
        self.cells.iter_mut().for_each(|cell| cell.0.sort_by_key(|stamp| !stamp.has(Stamp::WRITE)));
    }
}
