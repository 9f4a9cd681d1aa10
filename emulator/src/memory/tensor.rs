//! A block's tensor memory: 128 lanes by 512 columns of 32 bits, with the record from which races in it are found.
//!
//! Every instruction covers lanes in whole bands of 16, so a band of one column is the unit of that record.

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::{Stamp, Violation};

pub(crate) const LANES: usize = 128;
pub(crate) const COLUMNS: usize = 512;
pub(crate) const BAND: usize = 16;
pub(crate) const BANDS: usize = LANES / BAND;
/// What memory holds that nothing has written: a NaN in every float format.
pub(crate) const POISON: u32 = u32::MAX;

/// Who works on tensor memory, and keeps time of its own.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Worker {
    /// A warp's `mma`, `cp`, `shift` and allocations, as they are issued. The tensor core keeps that order.
    Issues(usize),
    /// The same, as they complete.
    Core(usize),
    /// It counts a warp's loads.
    Loads(usize),
    /// It counts a warp's waits for its stores.
    Stores(usize),
}

/// One access.
#[derive(Clone, Copy)]
pub(crate) struct Mark {
    /// Its agent and time say when it is complete.
    pub stamp: Stamp,
    /// For work of the tensor core, the component of its [`Worker::Issues`], which has the same time.
    pub issued: Option<u16>,
}

/// A read that found no data. It is a fault only if what came of it is used.
pub(crate) struct BadRead {
    pub read: Stamp,
    pub violation: Arc<Violation>,
}

/// Which lanes of a band hold no defined value.
#[derive(Clone, Default)]
pub(crate) struct Gaps {
    /// One bit each.
    pub lanes: u16,
    /// `None` if nothing has written them.
    pub cause: Option<Arc<BadRead>>,
}

impl Gaps {
    pub fn merge(&mut self, other: &Self) {
        if other.lanes != 0 {
            self.lanes |= other.lanes;
            self.cause = self.cause.take().or_else(|| other.cause.clone());
        }
    }
}

/// The 16 lanes of a band, in one column.
#[derive(Clone)]
pub(crate) struct Cell {
    pub words: [u32; BAND],
    pub gaps: Gaps,
    write: Mark,
    /// Each agent's last read since.
    reads: SmallVec<[Mark; 1]>,
}

/// An earlier access that the current one races with, and whether it is a write.
pub(crate) type Conflict = (Stamp, bool);

impl Cell {
    /// Records a read, if it `follows` the last write.
    #[inline]
    pub fn read(&mut self, mark: Mark, follows: impl Fn(&Mark) -> bool) -> Result<(), Conflict> {
        if !follows(&self.write) {
            return Err((self.write.stamp, true));
        }
        match self.reads.iter_mut().find(|read| read.stamp.agent == mark.stamp.agent) {
            Some(read) => *read = mark,
            None => self.reads.push(mark),
        }
        Ok(())
    }

    /// Records a write, if it `follows` every access that is on record.
    #[inline]
    pub fn write(&mut self, mark: Mark, follows: impl Fn(&Mark) -> bool) -> Result<(), Conflict> {
        if !follows(&self.write) {
            return Err((self.write.stamp, true));
        }
        if let Some(read) = self.reads.iter().find(|read| !follows(read)) {
            return Err((read.stamp, false));
        }
        self.reads.clear();
        self.write = mark;
        Ok(())
    }
}

#[derive(Default)]
pub(crate) struct TensorMemory {
    /// By column. One that is not allocated has no cells.
    columns: Vec<Vec<Cell>>,
    /// The allocations that are not freed, and who made each.
    pub allocations: Vec<(Range<usize>, Stamp)>,
    /// The columns of the latest allocation, which no later one may exceed.
    pub latest_size: Option<usize>,
    pub is_relinquished: bool,
}

impl TensorMemory {
    /// The first free range of `size` columns.
    pub fn find_room(&self, size: usize) -> Option<usize> {
        let is_free = |start: &usize| {
            self.allocations.iter().all(|(own, _)| own.end <= *start || start + size <= own.start)
        };
        (0..COLUMNS).step_by(size).find(is_free)
    }

    /// Every use must follow `mark`.
    pub fn allocate(&mut self, columns: Range<usize>, mark: Mark) {
        let gaps = Gaps { lanes: u16::MAX, cause: None };
        let cell = Cell { words: [POISON; BAND], gaps, write: mark, reads: SmallVec::new() };
        self.columns.resize(COLUMNS, Vec::new());
        self.columns[columns.clone()].fill(vec![cell; BANDS]);
        self.latest_size = Some(columns.len());
        self.allocations.push((columns, mark.stamp));
    }

    /// Takes out the cells of `columns`, by column and then by band, if they lie within one allocation.
    pub fn free(&mut self, columns: Range<usize>) -> Option<Vec<Vec<Cell>>> {
        let holds = |(own, _): &(Range<usize>, Stamp)| own.start <= columns.start && columns.end <= own.end;
        let (whole, stamp) = self.allocations.remove(self.allocations.iter().position(holds)?);
        let rest = [whole.start..columns.start, columns.end..whole.end];
        self.allocations.extend(rest.into_iter().filter(|part| !part.is_empty()).map(|part| (part, stamp)));
        Some(self.columns[columns].iter_mut().map(std::mem::take).collect())
    }

    #[inline]
    pub fn cell(&mut self, column: usize, band: usize) -> Option<&mut Cell> {
        self.columns.get_mut(column)?.get_mut(band)
    }
}
