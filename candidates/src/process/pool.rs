//! The processes of one candidate. Each takes one run of calls at a time.

use std::ops::{Deref, DerefMut};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::session::Session;

/// Each holds torch and an engine, which is a gigabyte or more.
pub(super) const MOST_PROCESSES: usize = 4;

/// A further process is started only once runs have waited for as long as starting one takes.
pub(super) struct Pool {
    state: Mutex<State>,
    returned: Condvar,
    time_to_start: Duration,
}

struct State {
    idle: Vec<Session>,
    /// Those whose process has yet to start.
    spare: Vec<Session>,
    waited: Duration,
}

/// A session, which goes back to its pool.
pub(super) struct Lease<'a>(&'a Pool, Option<Session>);

impl Pool {
    pub fn new(first: Session, spare: Vec<Session>, time_to_start: Duration) -> Self {
        let state = State { idle: vec![first], spare, waited: Duration::ZERO };
        Self { state: Mutex::new(state), returned: Condvar::new(), time_to_start }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn lease(&self) -> Lease<'_> {
        let mut state = self.state();
        loop {
            let is_overdue = state.waited >= self.time_to_start;
            if let Some(session) = state.idle.pop().or_else(|| state.spare.pop_if(|_| is_overdue)) {
                return Lease(self, Some(session));
            }
            let since = Instant::now();
            state = self.returned.wait(state).unwrap_or_else(PoisonError::into_inner);
            state.waited += since.elapsed();
        }
    }

    /// One that stays warm for as long as it is borrowed.
    pub fn exclusive(&mut self) -> &mut Session {
        &mut self.state.get_mut().unwrap_or_else(PoisonError::into_inner).idle[0]
    }
}

impl Deref for Lease<'_> {
    type Target = Session;

    fn deref(&self) -> &Session {
        self.1.as_ref().expect("it is held until the lease is dropped")
    }
}

impl DerefMut for Lease<'_> {
    fn deref_mut(&mut self) -> &mut Session {
        self.1.as_mut().expect("it is held until the lease is dropped")
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        self.0.state().idle.extend(self.1.take());
        self.0.returned.notify_all();
    }
}
