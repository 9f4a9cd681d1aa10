//! Standard output holds the answer, as text or as one JSON object. Everything else goes to standard error.

use std::io::{ErrorKind, Write, stderr, stdout};
use std::ops::ControlFlow;

use dsconform::Verdict;
use dsconform_validate::Event;
use serde_json::{Value, json};

use super::colour;
pub use super::progress::{log_progress, show_progress};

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

/// Prints a remark on standard error.
pub fn log(line: &str) {
    let _ = writeln!(stderr(), "{line}");
}

/// Shows how a long job is going.
pub fn show_event(event: Event) -> ControlFlow<()> {
    let _ = match event {
        Event::Estimate(time) => match time.as_secs() {
            seconds @ ..120 => writeln!(stderr(), "Estimated time: about {} s", seconds + 1),
            seconds @ ..7200 => writeln!(stderr(), "Estimated time: about {} min", seconds / 60),
            seconds => writeln!(stderr(), "Estimated time: about {:.1} h", seconds as f64 / 3600.0),
        },
        Event::Resumed(layer) => writeln!(stderr(), "Resuming an interrupted run at layer {layer}"),
        Event::Diagnosing => writeln!(stderr(), "A stage has failed; trying the known faults on it"),
        Event::Step(done, total) => {
            show_progress(done, total);
            Ok(())
        }
    };
    ControlFlow::Continue(())
}
