//! A block's view of global memory: what was there when it started, under its own writes.
//!
//! Blocks therefore run in parallel without seeing each other, and their writes land in block order.

use std::collections::HashMap;

use super::{Checked, GlobalMemory, bad_access};
use crate::FaultKind;

/// Accesses are aligned to their size, so none crosses a line.
const LINE: usize = 128;

struct Line {
    address: u64,
    bytes: [u8; LINE],
    written: [bool; LINE],
}

#[derive(Default)]
pub(crate) struct Overlay {
    lines: Vec<Line>,
    index: HashMap<u64, usize>,
    /// The latest look-up: neighbouring lanes mostly share a line.
    recent: (u64, Option<usize>),
    /// One bit for each written buffer, modulo 64. Reads of the others skip the look-up.
    written_buffers: u64,
}

fn buffer_bit(address: u64) -> u64 {
    1 << (GlobalMemory::split(address).0 % 64)
}

impl Overlay {
    #[inline(always)]
    fn find(&mut self, line_address: u64) -> Option<usize> {
        if self.recent.0 != line_address {
            self.recent = (line_address, self.index.get(&line_address).copied());
        }
        self.recent.1
    }

    #[inline(always)]
    pub fn read(&mut self, memory: &GlobalMemory, lane: usize, address: u64, bytes: &mut [u8]) -> Checked {
        let size = bytes.len();
        let fault = |kind, place: String| bad_access(kind, lane, "reads", size, &place);
        let (buffer, range) = match memory.locate(address, size) {
            Ok(found) => found,
            Err(place) => return fault(FaultKind::OutOfBounds, place),
        };
        bytes.copy_from_slice(&buffer.bytes[range.clone()]);
        let flags = &buffer.initialized[range][..size];
        let mut initialized = flags.iter().fold(true, |all, flag| all & flag);

        let start = address as usize % LINE;
        if self.written_buffers & buffer_bit(address) != 0
            && let Some(line) = self.find(address - start as u64)
        {
            let line = &self.lines[line];
            let (own_bytes, written) = (&line.bytes[start..][..size], &line.written[start..][..size]);
            initialized = true;
            for index in 0..size {
                bytes[index] = if written[index] { own_bytes[index] } else { bytes[index] };
                initialized &= written[index] | flags[index];
            }
        }
        if initialized { Ok(()) } else { fault(FaultKind::Uninitialized, memory.describe(address)) }
    }

    #[inline(always)]
    pub fn write(&mut self, memory: &GlobalMemory, lane: usize, address: u64, bytes: &[u8]) -> Checked {
        if let Err(place) = memory.locate(address, bytes.len()) {
            return bad_access(FaultKind::OutOfBounds, lane, "writes", bytes.len(), &place);
        }
        let start = address as usize % LINE;
        let line_address = address - start as u64;
        let line = self.find(line_address).unwrap_or_else(|| self.add_line(line_address));
        let line = &mut self.lines[line];
        line.bytes[start..][..bytes.len()].copy_from_slice(bytes);
        line.written[start..][..bytes.len()].fill(true);
        Ok(())
    }

    fn add_line(&mut self, address: u64) -> usize {
        let line = self.lines.len();
        self.lines.push(Line { address, bytes: [0; LINE], written: [false; LINE] });
        self.index.insert(address, line);
        self.recent = (address, Some(line));
        self.written_buffers |= buffer_bit(address);
        line
    }

    pub fn commit(self, memory: &mut GlobalMemory) {
        for line in self.lines {
            let (buffer, start) = memory.locate_mut(line.address, 0).expect("writes were checked");
            let targets = buffer.bytes[start.start..].iter_mut().zip(&mut buffer.initialized[start.start..]);
            for ((byte, initialized), (&new, &written)) in targets.zip(line.bytes.iter().zip(&line.written)) {
                *byte = if written { new } else { *byte };
                *initialized |= written;
            }
        }
    }
}
