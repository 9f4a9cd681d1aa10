//! The processes of one candidate. Each takes one run of calls at a time.

use std::ops::DerefMut;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::session::Session;

/// Each process imports torch and an engine, which takes a gigabyte or more.
pub(super) const MOST_PROCESSES: usize = 4;

/// A further process is started only once runs have waited for as long as starting one takes.
pub(super) struct Pool {
    state: Mutex<State>,
    returned: Condvar,
    time_to_start: Duration,
}

struct State {
    idle: Vec<Session>,
    /// The sessions whose process has yet to start.
    spare: Vec<Session>,
    waited: Duration,
}

impl Pool {
    pub fn new(first: Session, spare: Vec<Session>, time_to_start: Duration) -> Self {
        let state = State { idle: vec![first], spare, waited: Duration::ZERO };
        Self { state: Mutex::new(state), returned: Condvar::new(), time_to_start }
    }

    /// Waits for a session, which returns to the pool when it is dropped.
    pub fn lease(&self) -> impl DerefMut<Target = Session> {
        let mut state = self.state.lock();
        loop {
            let is_overdue = state.waited >= self.time_to_start;
            if let Some(session) = state.idle.pop().or_else(|| state.spare.pop_if(|_| is_overdue)) {
                return scopeguard::guard(session, |session| self.take_back(session));
            }
            let since = Instant::now();
            self.returned.wait(&mut state);
            state.waited += since.elapsed();
        }
    }

    /// Gives the first session, which stays warm for as long as it is borrowed.
    pub fn exclusive(&mut self) -> &mut Session {
        &mut self.state.get_mut().idle[0]
    }

    fn take_back(&self, session: Session) {
        self.state.lock().idle.push(session);
        self.returned.notify_all();
    }
}
