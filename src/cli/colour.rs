//! Verdicts in colour, for a terminal.

use std::io::{IsTerminal, stdout};

use clap::builder::styling::AnsiColor;

const VERDICTS: [(&str, AnsiColor); 3] =
    [("pass:", AnsiColor::Green), ("FAIL", AnsiColor::Red), ("inconclusive", AnsiColor::Yellow)];

/// Whether standard output takes colour. `NO_COLOR` forbids it, and `CLICOLOR_FORCE` asks for it in a pipe.
pub fn is_wanted() -> bool {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
    let is_forced = variable("CLICOLOR_FORCE").is_some_and(|value| value != "0");
    let is_terminal = stdout().is_terminal() && variable("TERM").is_some_and(|term| term != "dumb");
    variable("NO_COLOR").is_none() && (is_forced || is_terminal)
}

/// `text`, with each verdict that starts a line in its colour.
pub fn paint(text: &str) -> String {
    let paint_line = |line: &str| {
        let painted = VERDICTS.iter().find_map(|(word, colour)| {
            let rest = line.strip_prefix(word)?;
            let style = colour.on_default().bold();
            Some(format!("{style}{word}{style:#}{rest}"))
        });
        painted.unwrap_or_else(|| line.to_owned())
    };
    text.split_inclusive('\n').map(paint_line).collect()
}
