//! A cluster's view of global memory: what earlier clusters left there, under its own writes.
//!
//! Clusters therefore run in parallel without seeing each other. Their lines are merged in order afterwards,
//! which is when races between them are found.

use std::collections::{BTreeMap, HashMap};

use super::shadow::{PAGE, Page};
use super::traffic::Footprint;
use super::{Access, Checked, GlobalMemory, Order, Stamp, Usage, bad_access};
use crate::touched::extend_by_mask;
use crate::{FaultKind, Touched};

/// A page of a watched buffer. The masks have a bit for each byte.
struct Line {
    address: u64,
    bytes: [u8; PAGE],
    initialized: u128,
    written: u128,
    shadow: Page,
}

#[inline(always)]
fn byte_mask(start: usize, size: usize) -> u128 {
    u128::MAX >> (PAGE - size) << start
}

/// Accesses by two clusters that nothing orders. Each stamp's time is its cluster.
pub(crate) struct GridRace {
    pub address: u64,
    pub size: usize,
    pub earlier: Stamp,
    pub later: Stamp,
}

/// The lines that one cluster, or all clusters so far, have touched.
#[derive(Default)]
pub(crate) struct Lines {
    lines: Vec<Line>,
    /// By address. The standard hasher would take longer than the access.
    index: HashMap<u64, usize, foldhash::fast::FixedState>,
}

impl Lines {
    fn push(&mut self, line: Line) -> usize {
        self.index.insert(line.address, self.lines.len());
        self.lines.push(line);
        self.lines.len() - 1
    }

    /// Merges the lines of the next cluster.
    pub fn absorb(&mut self, later: Self) -> Result<(), GridRace> {
        for added in later.lines {
            let Some(&known) = self.index.get(&added.address) else {
                self.push(added);
                continue;
            };
            let Line { address, bytes, initialized, written, shadow } = &mut self.lines[known];
            shadow
                .absorb(added.shadow, *written & added.written == 0, |range| {
                    bytes[range.clone()] == added.bytes[range]
                })
                .map_err(|collision| GridRace {
                    address: *address + collision.bytes.start as u64,
                    size: collision.bytes.len(),
                    earlier: collision.earlier,
                    later: collision.later,
                })?;
            let masks = added.written.to_le_bytes();
            for (index, (byte, new)) in bytes.iter_mut().zip(added.bytes).enumerate() {
                *byte = if masks[index / 8] >> (index % 8) & 1 == 1 { new } else { *byte };
            }
            *initialized |= added.written;
            *written |= added.written;
        }
        Ok(())
    }

    pub fn written_footprint(&self) -> Footprint {
        Footprint::of(self.lines.iter().flat_map(|line| [line.written as u64, (line.written >> 64) as u64]))
    }

    pub fn written_ranges(&self) -> Touched {
        let mut touched = Touched::default();
        for line in &self.lines {
            let strong = line.shadow.strong_bytes();
            extend_by_mask(&mut touched.written, line.address, line.written & !strong);
            extend_by_mask(&mut touched.strong, line.address, line.written & strong);
        }
        touched
    }

    /// The distinct bytes that were written, by the label of their buffer.
    pub fn written_by_buffer(&self, memory: &GlobalMemory) -> BTreeMap<String, u64> {
        let mut by_index = vec![0; memory.buffer_count()];
        let mut by_label = BTreeMap::new();
        for line in &self.lines {
            by_index[memory.index_of(line.address)] += u64::from(line.written.count_ones());
        }
        for (index, bytes) in by_index.into_iter().enumerate().filter(|own| own.1 > 0) {
            *by_label.entry(memory.label(index).unwrap_or_default().to_owned()).or_default() += bytes;
        }
        by_label
    }

    pub fn commit(self, memory: &mut GlobalMemory) {
        for line in self.lines.into_iter().filter(|line| line.written != 0) {
            let buffer = memory.buffer_mut(memory.index_of(line.address));
            let (range, offset) = buffer.part_of_page(line.address);
            buffer.bytes[range.clone()].copy_from_slice(&line.bytes[offset..][..range.len()]);
            let flags = buffer.flags_mut(range);
            match line.initialized {
                u128::MAX => flags.fill(true),
                some => flags.iter_mut().enumerate().for_each(|(byte, flag)| *flag = some >> byte & 1 == 1),
            }
        }
    }
}

pub(crate) struct Overlay<'a> {
    pub memory: &'a GlobalMemory,
    pub usage: &'a Usage,
    earlier: &'a Lines,
    own: Lines,
    /// The address and index of the latest line: neighbouring lanes mostly share one.
    recent: (u64, usize),
}

impl<'a> Overlay<'a> {
    pub fn new(memory: &'a GlobalMemory, usage: &'a Usage, earlier: &'a Lines) -> Self {
        Self { memory, usage, earlier, own: Lines::default(), recent: (0, 0) }
    }

    /// The lines of the cluster `index`, which has ended.
    pub fn seal(mut self, order: &Order, index: u64) -> Lines {
        self.own.lines.iter_mut().for_each(|line| line.shadow.seal(order, index));
        self.own
    }

    /// The line of a valid address, and the offset in it.
    #[inline(always)]
    fn line(&mut self, address: u64) -> (&mut Line, usize) {
        let start = address as usize % PAGE;
        let address = address - start as u64;
        if self.recent.0 != address {
            self.recent =
                (address, self.own.index.get(&address).copied().unwrap_or_else(|| self.fetch(address)));
        }
        (&mut self.own.lines[self.recent.1], start)
    }

    fn fetch(&mut self, address: u64) -> usize {
        let mut line =
            Line { address, bytes: [0; PAGE], initialized: 0, written: 0, shadow: Page::default() };
        if let Some(&index) = self.earlier.index.get(&address) {
            let earlier = &self.earlier.lines[index];
            (line.bytes, line.initialized) = (earlier.bytes, earlier.initialized);
        } else if let Some(buffer) = self.memory.buffer(self.memory.index_of(address)) {
            let (range, offset) = buffer.part_of_page(address);
            line.bytes[offset..][..range.len()].copy_from_slice(&buffer.bytes[range.clone()]);
            let flags = buffer.flags(range);
            line.initialized = match flags.iter().map(|&flag| u8::from(flag)).fold(0, u8::wrapping_add) {
                _ if flags.is_empty() => u128::MAX,
                0 => 0,
                128 => u128::MAX,
                _ => flags.iter().rfold(0, |mask, &flag| mask << 1 | u128::from(flag)),
            };
        }
        self.own.push(line)
    }

    /// Reads any number of bytes, if they are valid and need no watching.
    #[inline(always)]
    pub fn read_unwatched(&self, address: u64, bytes: &mut [u8]) -> bool {
        let Some((index, buffer, range)) = self.memory.find(address, bytes.len()) else { return false };
        let is_plain = self.usage.is_read_only(index)
            && buffer.flags(range.clone()).iter().fold(true, |all, flag| all & flag);
        if is_plain {
            self.usage.note_read(index, buffer.bytes.len(), range.start, range.end);
            bytes.copy_from_slice(&buffer.bytes[range]);
        }
        is_plain
    }

    /// Reads bytes that lie within one line.
    #[inline(always)]
    pub fn read(&mut self, order: &Order, access: &Access, address: u64, bytes: &mut [u8]) -> Checked {
        if self.read_unwatched(address, bytes) {
            return Ok(());
        }
        let memory = self.memory;
        let size = bytes.len();
        let fault = |kind| bad_access(kind, access.stamp.lane(), "reads", size, &memory.describe(address));
        let Some((index, buffer, range)) = memory.find(address, size) else {
            return fault(FaultKind::OutOfBounds);
        };
        self.usage.watch(index);
        self.usage.note_read(index, buffer.bytes.len(), range.start, range.end);
        let (line, start) = self.line(address);
        bytes.copy_from_slice(&line.bytes[start..][..size]);
        for cell in line.shadow.cells(start, size) {
            if let Err(conflict) = cell.read(order, access) {
                return conflict.report(access, "reads", size, &memory.describe(address));
            }
        }
        if byte_mask(start, size) & !line.initialized == 0 { Ok(()) } else { fault(FaultKind::Uninitialized) }
    }

    /// Writes bytes that lie within one line.
    #[inline(always)]
    pub fn write(&mut self, order: &Order, access: &Access, address: u64, bytes: &[u8]) -> Checked {
        let memory = self.memory;
        let size = bytes.len();
        let Some((index, ..)) = memory.find(address, size) else {
            let place = memory.describe(address);
            return bad_access(FaultKind::OutOfBounds, access.stamp.lane(), "writes", size, &place);
        };
        self.usage.watch(index);
        let (line, start) = self.line(address);
        let content = &mut line.bytes[start..][..size];
        let same_value = content == bytes;
        content.copy_from_slice(bytes);
        line.initialized |= byte_mask(start, size);
        line.written |= byte_mask(start, size);
        for cell in line.shadow.cells(start, size) {
            if let Err(conflict) = cell.write::<true>(order, access, same_value) {
                return conflict.report(access, "writes", size, &memory.describe(address));
            }
        }
        Ok(())
    }

    /// Writes `size` bytes each for neighbouring lanes within a line, if they are the first to touch them.
    #[inline(always)]
    pub fn write_fresh(&mut self, access: &Access, address: u64, size: usize, bytes: &[u8]) -> bool {
        let Some((index, ..)) = self.memory.find(address, bytes.len()) else { return false };
        self.usage.watch(index);
        let (line, start) = self.line(address);
        let mask = byte_mask(start, bytes.len());
        let is_fresh = line.shadow.is_simple() && line.written & mask == 0;
        if is_fresh {
            line.bytes[start..][..bytes.len()].copy_from_slice(bytes);
            line.initialized |= mask;
            line.written |= mask;
            line.shadow.add_run(access, start, size, bytes.len() / size);
        }
        is_fresh
    }

    /// An atomic returns what it has just read here, so its thread may go on to reset a counter, say.
    pub fn follow_strong_accesses(&mut self, address: u64, size: usize) {
        self.usage.watch(self.memory.index_of(address));
        let (line, start) = self.line(address);
        line.shadow.cells(start, size).iter_mut().for_each(|cell| cell.forget_strong());
    }
}
