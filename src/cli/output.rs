//! Standard output holds the answer, as text or as one JSON object. Everything else goes to standard error.

use std::io::{ErrorKind, IsTerminal, Write, stderr, stdout};
use std::ops::ControlFlow;

use dsconform::Verdict;
use dsconform_validate::Event;
use serde_json::{Value, json};

use super::colour;

/// What a command found.
pub struct Answer {
    pub verdict: Verdict,
    pub text: String,
    /// An object; the verdict is added to it.
    pub json: Value,
}

impl Answer {
    /// The answer of a command that judges nothing.
    pub fn pass(text: String, json: Value) -> Self {
        Self { verdict: Verdict::Pass, text, json }
    }

    /// The answer that is one record.
    pub fn of(
        verdict: Verdict,
        report: &(impl std::fmt::Display + serde::Serialize),
    ) -> anyhow::Result<Self> {
        Ok(Self { verdict, text: report.to_string(), json: serde_json::to_value(report)? })
    }
}

/// Prints the answer, and returns the verdict to exit with.
pub fn print_answer(answer: &Answer, as_json: bool) -> Verdict {
    let mut object = answer.json.clone();
    object["verdict"] = json!(answer.verdict);
    let text = match as_json {
        true => format!("{object:#}"),
        false if colour::is_wanted() => colour::paint(&answer.text),
        false => answer.text.clone(),
    };
    match writeln!(stdout(), "{text}") {
        // A reader that has seen enough is no failure, but a full disk loses the answer.
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            print_error(&format!("cannot write to standard output: {error}"), false).max(answer.verdict)
        }
        _ => answer.verdict,
    }
}

/// Prints why no verdict was reached.
pub fn print_error(message: &str, as_json: bool) -> Verdict {
    // If these writes fail there is nowhere left to say so, and the exit code still tells.
    let _ = writeln!(stderr(), "error: {message}");
    if as_json {
        let _ = writeln!(stdout(), "{:#}", json!({"verdict": Verdict::Inconclusive, "error": message}));
    }
    Verdict::Inconclusive
}

/// Prints a progress message on standard error.
pub fn log(line: &str) {
    let _ = writeln!(stderr(), "{line}");
}

/// Keeps a count on the terminal's last line, and clears it at the end. Logs get nothing.
pub fn show_progress(done: usize, total: usize) {
    if stderr().is_terminal() {
        let line = if done < total { format!("{done}/{total}") } else { String::new() };
        let _ = write!(stderr(), "\r{line:16}\r");
    }
}

/// Shows how a long job is going. A log gets a line for each step only once the job has run for a while.
pub fn show_event(event: Event) -> ControlFlow<()> {
    static START: std::sync::OnceLock<std::time::Instant> = std::sync::OnceLock::new();
    let elapsed = START.get_or_init(std::time::Instant::now).elapsed().as_secs();
    let _ = match event {
        Event::Estimate(time) => match time.as_secs() {
            seconds @ ..120 => writeln!(stderr(), "Estimated time: about {} s", seconds + 1),
            seconds @ ..7200 => writeln!(stderr(), "Estimated time: about {} min", seconds / 60),
            seconds => writeln!(stderr(), "Estimated time: about {:.1} h", seconds as f64 / 3600.0),
        },
        Event::Resumed(layer) => writeln!(stderr(), "Resuming an interrupted run at layer {layer}"),
        Event::Diagnosing => writeln!(stderr(), "A stage has failed; trying the known faults on it"),
        Event::Step(done, total) if elapsed >= 10 && !stderr().is_terminal() => {
            writeln!(stderr(), "Step {done} of {total} after {elapsed} s")
        }
        Event::Step(done, total) => {
            show_progress(done, total);
            Ok(())
        }
    };
    ControlFlow::Continue(())
}
