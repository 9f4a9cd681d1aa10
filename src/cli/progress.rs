//! Progress on standard error. A terminal shows all of it, and a log gets a line every few seconds at most.

use std::io::{IsTerminal, Write, stderr};
use std::sync::{LazyLock, Mutex, PoisonError};
use std::time::{Duration, Instant};

const PAUSE: Duration = Duration::from_secs(5);

/// When a log last got a line of progress.
struct Pace(Option<Instant>);

impl Pace {
    /// Whether a line is due at `now`. If so, it counts as written.
    fn admits(&mut self, now: Instant) -> bool {
        let is_due = self.0.is_none_or(|last| now.duration_since(last) >= PAUSE);
        if is_due {
            self.0 = Some(now);
        }
        is_due
    }
}

/// Says what a job is doing now.
pub fn log_progress(line: &str) {
    static PACE: Mutex<Pace> = Mutex::new(Pace(None));
    if stderr().is_terminal() || PACE.lock().unwrap_or_else(PoisonError::into_inner).admits(Instant::now()) {
        let _ = writeln!(stderr(), "{line}");
    }
}

/// Keeps a count on the terminal's last line, and clears it at the end. A log gets nothing of a short job.
pub fn show_progress(done: usize, total: usize) {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    let elapsed = START.elapsed();
    if stderr().is_terminal() {
        let line = if done < total { format!("{done}/{total}") } else { String::new() };
        let _ = write!(stderr(), "\r{line:16}\r");
    } else if elapsed >= PAUSE {
        log_progress(&format!("Step {done} of {total} after {} s", elapsed.as_secs()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_gets_one_line_in_each_pause() {
        let start = Instant::now();
        let mut pace = Pace(None);
        let admitted = (0..120).filter(|&tenths| pace.admits(start + Duration::from_millis(100 * tenths)));
        assert_eq!(Vec::from_iter(admitted), [0, 50, 100]);
    }
}
