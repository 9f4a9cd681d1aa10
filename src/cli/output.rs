//! Standard output holds the answer, as text or as one JSON object. Everything else goes to standard error.

use std::io::{ErrorKind, IsTerminal, Write, stderr, stdout};

use dsconform::Verdict;
use serde_json::{Value, json};

/// What a command found.
pub struct Answer {
    pub verdict: Verdict,
    pub text: String,
    /// An object; the verdict is added to it.
    pub json: Value,
}

/// Prints the answer, and returns the verdict to exit with.
pub fn print_answer(answer: &Answer, as_json: bool) -> Verdict {
    let mut object = answer.json.clone();
    object["verdict"] = json!(answer.verdict);
    match if as_json { writeln!(stdout(), "{object:#}") } else { writeln!(stdout(), "{}", answer.text) } {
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

/// Keeps a count on the terminal's last line, and clears it at the end. Logs get nothing.
pub fn show_progress(done: usize, total: usize) {
    if stderr().is_terminal() {
        let line = if done < total { format!("{done}/{total}") } else { String::new() };
        let _ = write!(stderr(), "\r{line:16}\r");
    }
}
