//! A block's shared memory, with a shadow that finds races and uninitialised reads.
//!
//! The shadow keeps, for each cell and warp, the last write and the last read. A conflicting access must be
//! ordered after them, so a race is found whichever way the warps happened to take turns.

use std::iter::repeat_n;
use std::ops::Range;

use super::{Checked, Order, Violation, bad_access};
use crate::FaultKind;
use crate::kernel::{Pc, SharedVariable};
use crate::registers::{LANES, Mask, members};

/// Bytes that share one cell size. A page's cells are as large as its smallest access so far.
pub(crate) const SHARED_PAGE: u32 = 256;
const PAGE: usize = SHARED_PAGE as usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Manner {
    Plain,
    /// Atomic or volatile: no race with another such access.
    Strong,
    /// The start of an asynchronous write. Nothing may touch the bytes until it is completed.
    InFlight,
}

#[derive(Clone, Copy)]
pub(crate) struct Access {
    pub warp: usize,
    pub lane: usize,
    pub pc: Pc,
    pub manner: Manner,
}

/// Which lanes of a warp made an access, and when.
#[derive(Clone, Copy, Default)]
struct Stamp {
    time: u32,
    lanes: Mask,
    pc: Pc,
}

impl Stamp {
    /// Adds an access. Its warp's bit in `warps` says whether this stamp is in use.
    #[inline(always)]
    fn record(&mut self, warps: &mut u32, access: Access, time: u32) {
        let earlier = if *warps & 1 << access.warp != 0 && self.time == time { self.lanes } else { 0 };
        *self = Self { time, lanes: earlier | 1 << access.lane, pc: access.pc };
        *warps |= 1 << access.warp;
    }
}

#[derive(Clone, Copy)]
struct Cell {
    /// The warps that wrote the content: none yet, one, or several that wrote the same value or were all strong.
    writers: u32,
    written: Manner,
    /// The warps that have read it since, and those of them that made a read that was not strong.
    readers: u32,
    weak_readers: u32,
}

#[derive(Clone, Copy, Default)]
struct History {
    write: Stamp,
    read: Stamp,
}

#[derive(Default)]
struct Page {
    /// How many bytes from its start belong to a variable.
    valid: usize,
    /// The base-2 logarithm of the cell size.
    cell_bits: u32,
    cells: Vec<Cell>,
    /// By warp, then by cell.
    histories: Vec<History>,
}

/// The warp and lanes of a conflicting access, and its step.
type Rival = (usize, Mask, Pc);

impl Page {
    #[cold]
    fn refine(&mut self, cell_bits: u32, warps: usize) {
        fn split<T: Copy>(items: &[T], parts: usize) -> Vec<T> {
            items.iter().flat_map(|&item| repeat_n(item, parts)).collect()
        }
        if self.cells.is_empty() {
            let unwritten = Cell { writers: 0, written: Manner::Plain, readers: 0, weak_readers: 0 };
            self.cells = vec![unwritten; PAGE >> cell_bits];
            self.histories = vec![History::default(); self.cells.len() * warps];
        } else {
            let parts = 1 << (self.cell_bits - cell_bits);
            (self.cells, self.histories) = (split(&self.cells, parts), split(&self.histories, parts));
        }
        self.cell_bits = cell_bits;
    }

    #[inline(always)]
    fn history(&self, cell: usize, warp: usize) -> &History {
        &self.histories[warp * self.cells.len() + cell]
    }

    #[inline(always)]
    fn entry(&mut self, cell: usize, warp: usize) -> (&mut Cell, &mut History) {
        let history = &mut self.histories[warp * self.cells.len() + cell];
        (&mut self.cells[cell], history)
    }

    /// A writer that is not ordered before `access`. With `one_suffices`, none counts if another is.
    #[inline(always)]
    fn concurrent_writer(
        &self,
        cell: usize,
        order: &Order,
        access: Access,
        one_suffices: bool,
    ) -> Option<Rival> {
        let mut rival = None;
        for warp in members(self.cells[cell].writers) {
            let Stamp { time, lanes, pc } = self.history(cell, warp).write;
            let concurrent = order.concurrent(warp, lanes, time, access.warp, access.lane);
            if one_suffices && concurrent != lanes {
                return None;
            }
            if concurrent != 0 {
                rival = Some((warp, concurrent, pc));
            }
        }
        rival
    }

    #[inline(always)]
    fn concurrent_reader(&self, cell: usize, readers: u32, order: &Order, access: Access) -> Option<Rival> {
        members(readers).find_map(|warp| {
            let Stamp { time, lanes, pc } = self.history(cell, warp).read;
            let concurrent = order.concurrent(warp, lanes, time, access.warp, access.lane);
            let is_over = warp == access.warp && order.read_is_over(warp, time);
            (concurrent != 0 && !is_over).then_some((warp, concurrent, pc))
        })
    }

    fn in_flight(&self, cell: usize) -> Conflict {
        let warp = self.cells[cell].writers.trailing_zeros() as usize;
        let Stamp { lanes, pc, .. } = self.history(cell, warp).write;
        Conflict::InFlight((warp, lanes, pc))
    }

    #[inline(always)]
    fn read(&mut self, cell: usize, order: &Order, access: Access) -> Result<(), Conflict> {
        let Cell { writers, written, .. } = self.cells[cell];
        match (written, access.manner) {
            _ if writers == 0 => return Err(Conflict::Unwritten),
            (Manner::InFlight, _) => return Err(self.in_flight(cell)),
            (Manner::Strong, Manner::Strong) => {}
            _ => {
                if let Some(rival) = self.concurrent_writer(cell, order, access, written == Manner::Plain) {
                    return Err(Conflict::Write(rival));
                }
            }
        }
        let (cell, history) = self.entry(cell, access.warp);
        history.read.record(&mut cell.readers, access, order.now(access.warp));
        cell.weak_readers |= u32::from(access.manner != Manner::Strong) << access.warp;
        Ok(())
    }

    #[inline(always)]
    fn write(
        &mut self,
        cell: usize,
        order: &Order,
        access: Access,
        same_value: bool,
    ) -> Result<(), Conflict> {
        let Cell { written, readers, weak_readers, .. } = self.cells[cell];
        let is_strong = access.manner == Manner::Strong;
        if written == Manner::InFlight {
            let is_duplicate = same_value && access.manner == Manner::InFlight;
            return if is_duplicate { Ok(()) } else { Err(self.in_flight(cell)) };
        }
        let joins_writers = is_strong && written == Manner::Strong;
        if !joins_writers && let Some(rival) = self.concurrent_writer(cell, order, access, false) {
            // Threads that store the same value do not race: each of them may count on it afterwards.
            if !same_value || is_strong || written == Manner::Strong {
                return Err(Conflict::Write(rival));
            }
            if access.manner == Manner::Plain {
                self.add_writer(cell, order, access);
            }
            return Ok(());
        }
        let conflicting = if is_strong { weak_readers } else { readers };
        if let Some(rival) = self.concurrent_reader(cell, conflicting, order, access) {
            return Err(Conflict::Read(rival));
        }
        let writers = if joins_writers { self.cells[cell].writers } else { 0 };
        self.cells[cell] =
            Cell { writers, written: access.manner, readers: readers & !conflicting, weak_readers: 0 };
        self.add_writer(cell, order, access);
        Ok(())
    }

    #[inline(always)]
    fn add_writer(&mut self, cell: usize, order: &Order, access: Access) {
        let (cell, history) = self.entry(cell, access.warp);
        history.write.record(&mut cell.writers, access, order.now(access.warp));
    }
}

enum Conflict {
    Outside,
    Unwritten,
    Write(Rival),
    Read(Rival),
    InFlight(Rival),
}

pub(crate) struct SharedMemory<'a> {
    variables: &'a [SharedVariable],
    warps: usize,
    bytes: Vec<u8>,
    pages: Vec<Page>,
}

impl<'a> SharedMemory<'a> {
    /// `variables` are in address order, and each starts a page.
    pub fn new(variables: &'a [SharedVariable], warps: usize) -> Self {
        let end = variables.last().map_or(0, |last| (last.start + last.size) as usize);
        let mut pages: Vec<Page> = (0..end.div_ceil(PAGE)).map(|_| Page::default()).collect();
        for variable in variables {
            let (start, size) = (variable.start as usize, variable.size as usize);
            for offset in (0..size).step_by(PAGE) {
                pages[(start + offset) / PAGE].valid = PAGE.min(size - offset);
            }
        }
        Self { variables, warps, bytes: vec![0; end], pages }
    }

    /// The page and cells of an access that is aligned to its size.
    #[inline(always)]
    fn cells(
        pages: &mut [Page],
        warps: usize,
        address: usize,
        size: usize,
    ) -> Result<(&mut Page, Range<usize>), Conflict> {
        let start = address % PAGE;
        let page = pages
            .get_mut(address / PAGE)
            .filter(|page| start + size <= page.valid)
            .ok_or(Conflict::Outside)?;
        if page.cells.is_empty() || size.ilog2() < page.cell_bits {
            page.refine(size.ilog2(), warps);
        }
        let cells = start >> page.cell_bits..(start + size) >> page.cell_bits;
        Ok((page, cells))
    }

    #[inline(always)]
    pub fn read(&mut self, order: &Order, access: Access, address: u64, bytes: &mut [u8]) -> Checked {
        let (start, size) = (address as usize, bytes.len());
        let (page, cells) = match Self::cells(&mut self.pages, self.warps, start, size) {
            Ok(found) => found,
            Err(conflict) => return self.report(conflict, access, "reads", address, size),
        };
        for cell in cells {
            if let Err(conflict) = page.read(cell, order, access) {
                return self.report(conflict, access, "reads", address, size);
            }
        }
        bytes.copy_from_slice(&self.bytes[start..start + size]);
        Ok(())
    }

    #[inline(always)]
    pub fn write(&mut self, order: &Order, access: Access, address: u64, bytes: &[u8]) -> Checked {
        let (start, size) = (address as usize, bytes.len());
        let (page, cells) = match Self::cells(&mut self.pages, self.warps, start, size) {
            Ok(found) => found,
            Err(conflict) => return self.report(conflict, access, "writes", address, size),
        };
        let content = &mut self.bytes[start..start + size];
        let same_value = content == bytes;
        content.copy_from_slice(bytes);
        for cell in cells {
            if let Err(conflict) = page.write(cell, order, access, same_value) {
                return self.report(conflict, access, "writes", address, size);
            }
        }
        Ok(())
    }

    /// Ends an asynchronous write. It counts as made by `access`, at this moment.
    pub fn complete(&mut self, order: &Order, access: Access, address: u64, size: usize) {
        let Ok((page, cells)) = Self::cells(&mut self.pages, self.warps, address as usize, size) else {
            return;
        };
        for index in cells {
            let cell = &mut page.cells[index];
            if cell.written == Manner::InFlight {
                (cell.written, cell.writers) = (Manner::Plain, 0);
            }
            page.add_writer(index, order, access);
        }
    }

    #[cold]
    pub fn describe(&self, address: u64) -> String {
        let offset = |variable: &SharedVariable| i64::from(address as i32) - i64::from(variable.start);
        let distance =
            |variable: &&SharedVariable| (-offset(variable)).max(offset(variable) - i64::from(variable.size));
        match self.variables.iter().min_by_key(distance) {
            Some(nearest) => {
                format!("offset {} of shared `{}` ({} bytes)", offset(nearest), nearest.name, nearest.size)
            }
            None => format!("shared address {address:#x}, but the block has no shared memory"),
        }
    }

    #[cold]
    fn report(&self, conflict: Conflict, access: Access, verb: &str, address: u64, size: usize) -> Checked {
        let (place, lane) = (self.describe(address), access.lane);
        let (relation, (warp, lanes, pc)) = match conflict {
            Conflict::Outside => return bad_access(FaultKind::OutOfBounds, lane, verb, size, &place),
            Conflict::Unwritten => return bad_access(FaultKind::Uninitialized, lane, verb, size, &place),
            Conflict::Write(rival) => ("with no barrier after the write", rival),
            Conflict::Read(rival) => ("with no barrier after the read", rival),
            Conflict::InFlight(rival) => ("before the wait for the asynchronous copy", rival),
        };
        let detail = format!("{verb} {size} bytes at {place}, {relation}");
        let rival = Some((warp * LANES + lanes.trailing_zeros() as usize, pc));
        Err(Box::new(Violation { kind: FaultKind::Race, lane, detail, rival }))
    }
}
