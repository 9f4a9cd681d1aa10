//! Progress of work that threads share.

use std::sync::{Mutex, PoisonError};

/// A callback that receives the work done and the total.
pub type Progress<'a> = &'a (dyn Fn(usize, usize) + Sync);

pub(crate) const MEGA: u64 = 1_000_000;

pub(crate) struct Meter<'a> {
    progress: Progress<'a>,
    total: u64,
    /// The amount of work that is reported as 1.
    unit: u64,
    done: Mutex<u64>,
}

impl<'a> Meter<'a> {
    pub fn new(progress: Progress<'a>, total: u64, unit: u64) -> Self {
        Self { progress, total, unit, done: Mutex::new(0) }
    }

    /// Adds `work` to what is done, and passes its `result` on.
    pub fn count<T>(&self, work: u64, result: T) -> T {
        let mut done = self.done.lock().unwrap_or_else(PoisonError::into_inner);
        let before = done.div_ceil(self.unit);
        *done += work;
        if done.div_ceil(self.unit) > before {
            (self.progress)(done.div_ceil(self.unit) as usize, self.total.div_ceil(self.unit) as usize);
        }
        result
    }
}
