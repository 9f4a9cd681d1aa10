//! The `dsconform` command: it parses, calls and prints.

mod cli;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use cli::output::{Answer, print_answer, print_error};

/// Numerical conformance and benchmarking for DeepSeek model blocks and their kernels.
#[derive(Parser)]
#[command(version, after_help = "Exit codes: 0 all held, 1 a check failed, 2 unusable input or no verdict.")]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Print one JSON object on standard output
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    Check(cli::check::Check),
    Inspect(cli::inspect::Inspect),
    Record(cli::record::Record),
    Validate(cli::validate::Validate),
    Diff(cli::diff::Diff),
    /// Build the kernels' PTX, or run any PTX on the emulator
    #[command(subcommand)]
    Ptx(cli::ptx::Ptx),
}

impl Command {
    fn run(self) -> anyhow::Result<Answer> {
        match self {
            Self::Check(check) => check.run(),
            Self::Inspect(inspect) => inspect.run(),
            Self::Record(record) => record.run(),
            Self::Validate(validate) => validate.run(),
            Self::Diff(diff) => diff.run(),
            Self::Ptx(ptx) => ptx.run(),
        }
    }
}

fn main() -> ExitCode {
    let verdict = match Arguments::try_parse() {
        Ok(Arguments { command, json }) => match command.run() {
            Ok(answer) => print_answer(&answer, json),
            Err(error) => print_error(&format!("{error:#}"), json),
        },
        Err(usage) if usage.use_stderr() && std::env::args_os().any(|argument| argument == "--json") => {
            print_error(usage.to_string().trim_start_matches("error: ").trim_end(), true)
        }
        Err(usage) => usage.exit(),
    };
    verdict.exit_code().into()
}
