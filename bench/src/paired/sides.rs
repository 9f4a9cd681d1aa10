//! Sends requests to the two builds, together or in turn.

use std::path::Path;

use anyhow::{Result, anyhow};
use serde::de::DeserializeOwned;

use super::protocol::Request;
use super::worker::Worker;
use crate::refusal::Refusal;

/// The old build's answer, and the new one's.
pub(super) type Answers<T> = [Result<T, Refusal>; 2];

/// Old, then new.
pub(super) struct Sides([Worker; 2]);

impl Sides {
    pub fn start(programs: [&Path; 2]) -> Result<Self> {
        Ok(Self([Worker::start(programs[0])?, Worker::start(programs[1])?]))
    }

    pub fn labels(&self) -> [String; 2] {
        self.0.each_ref().map(|worker| format!("{} ({})", worker.name, worker.revision))
    }

    /// Both work at once, so this is not for timing.
    pub fn ask<T: DeserializeOwned>(&mut self, request: &Request) -> Result<Answers<T>> {
        self.0.iter_mut().try_for_each(|worker| worker.send(request))?;
        Ok([self.0[0].receive()?, self.0[1].receive()?])
    }

    /// Like [`Self::ask`], but a refusal is an error.
    pub fn required<T: DeserializeOwned>(&mut self, request: &Request) -> Result<[T; 2]> {
        let [old, new] = self.ask(request)?;
        let failed = |side: usize, refusal: Refusal| anyhow!("{}: {}", self.0[side].name, refusal.reason);
        Ok([old.map_err(|refusal| failed(0, refusal))?, new.map_err(|refusal| failed(1, refusal))?])
    }

    /// The seconds of a call on each side, one after the other.
    pub fn turn(&mut self, calls: u64, old_is_first: bool) -> Result<Answers<f64>> {
        let mut time =
            |side: usize| self.0[side].send(&Request::Time(calls)).and_then(|()| self.0[side].receive());
        if old_is_first {
            return Ok([time(0)?, time(1)?]);
        }
        let new = time(1)?;
        Ok([time(0)?, new])
    }
}
