//! How a launch uses each buffer: which bytes it reads, and whether its reads need watching for races.
//!
//! Most reads go to buffers that the launch never writes, and cannot race. A buffer is taken for one of those
//! from its first read. If it is written after all, the launch starts again with that buffer watched.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};

use super::traffic::Footprint;

const UNTOUCHED: u8 = 0;
const READ_ONLY: u8 = 1;
const WATCHED: u8 = 2;
/// The footprint leaves out larger buffers, whose bits would outweigh the few pages that are touched.
const MAX_NOTED_BYTES: usize = 1 << 30;

#[derive(Default)]
struct Use {
    state: AtomicU8,
    /// One bit for each byte that has been read.
    read: OnceLock<Vec<AtomicU64>>,
}

pub(crate) struct Usage {
    buffers: Vec<Use>,
    must_restart: AtomicBool,
}

impl Usage {
    pub fn new(buffers: usize) -> Self {
        Self { buffers: (0..buffers).map(|_| Use::default()).collect(), must_restart: false.into() }
    }

    pub fn must_restart(&self) -> bool {
        self.must_restart.load(Relaxed)
    }

    /// Forgets all but which buffers are watched.
    pub fn restart(&mut self) {
        self.must_restart = false.into();
        self.buffers.iter_mut().for_each(|buffer| drop(buffer.read.take()));
    }

    /// Whether a read of `buffer` may go unwatched.
    #[inline(always)]
    pub(super) fn is_read_only(&self, buffer: usize) -> bool {
        let state = &self.buffers[buffer].state;
        match state.load(Relaxed) {
            UNTOUCHED => state.fetch_max(READ_ONLY, Relaxed) != WATCHED,
            known => known == READ_ONLY,
        }
    }

    #[inline(always)]
    pub(super) fn watch(&self, buffer: usize) {
        let state = &self.buffers[buffer].state;
        if state.load(Relaxed) != WATCHED && state.swap(WATCHED, Relaxed) == READ_ONLY {
            self.must_restart.store(true, Relaxed);
        }
    }

    /// Notes a read of the bytes `start..end` of a buffer of `size` bytes.
    #[inline(always)]
    pub(super) fn note_read(&self, buffer: usize, size: usize, mut start: usize, end: usize) {
        if size > MAX_NOTED_BYTES {
            return;
        }
        let fresh = || (0..size.div_ceil(64)).map(|_| AtomicU64::new(0)).collect();
        let words = self.buffers[buffer].read.get_or_init(fresh);
        while start < end {
            let count = (end - start).min(64 - start % 64);
            let word = &words[start / 64];
            let bits = u64::MAX >> (64 - count) << (start % 64);
            if word.load(Relaxed) & bits != bits {
                word.fetch_or(bits, Relaxed);
            }
            start += count;
        }
    }

    pub fn read_footprint(&self) -> Footprint {
        let words = self.buffers.iter().filter_map(|buffer| buffer.read.get()).flatten();
        Footprint::of(words.map(|word| word.load(Relaxed)))
    }
}
