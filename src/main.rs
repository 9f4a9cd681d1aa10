//! The `dsconform` command: it parses, calls and prints.

mod cli;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use cli::output::{print_answer, print_error};

/// Numerical conformance and benchmarking for DeepSeek model blocks and their kernels.
#[derive(Parser)]
#[command(
    version,
    after_help = "Examples:
  dsconform check
  dsconform new routing/topk && dsconform check --candidate routing_topk.toml
  dsconform validate ./model --golden trace.safetensors
  dsconform bench --against main

Exit codes: 0 everything passed, 1 a check failed, 2 unusable input or no verdict."
)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Print one JSON object on standard output
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    Check(Box<cli::check::Check>),
    Emulate(cli::emulate::Emulate),
    List(cli::list::List),
    New(cli::new::New),
    Faults(cli::faults::Faults),
    Inspect(cli::inspect::Inspect),
    Record(cli::record::Record),
    Validate(cli::validate::Validate),
    Import(cli::import::Import),
    Diff(cli::diff::Diff),
    Bench(Box<cli::bench::Bench>),
    Selftest(cli::selftest::Selftest),
    Report(cli::report::Merge),
    /// Build or mutate the kernels' PTX, or run any PTX on the emulator
    #[command(subcommand)]
    Ptx(cli::ptx::Ptx),
    Completions(cli::completions::Completions),
    #[command(hide = true)]
    Judge(cli::judge::Judge),
}

impl Command {
    fn run(self, json: bool) -> anyhow::Result<ExitCode> {
        let answer = match self {
            Self::Emulate(emulate) => return emulate.run(json),
            Self::Check(check) => check.run(),
            Self::List(list) => list.run(),
            Self::New(new) => new.run(),
            Self::Faults(faults) => faults.run(),
            Self::Inspect(inspect) => inspect.run(),
            Self::Record(record) => record.run(),
            Self::Validate(validate) => validate.run(json),
            Self::Import(import) => import.run(),
            Self::Diff(diff) => diff.run(),
            Self::Bench(bench) => bench.run(),
            Self::Selftest(selftest) => selftest.run(),
            Self::Report(report) => report.run(),
            Self::Judge(judge) => judge.run(),
            Self::Ptx(ptx) => ptx.run(),
            Self::Completions(completions) => completions.run(Arguments::command()),
        };
        Ok(print_answer(&answer?, json).exit_code().into())
    }
}

/// Unless told these counts, candle reads `/proc/cpuinfo` for every matmul and keeps threads of its own
/// spinning beside ours, which doubles the time of small models.
#[allow(unsafe_code)]
fn fix_thread_counts() {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    for (name, count) in [("RAYON_NUM_THREADS", cores), ("CANDLE_NUM_THREADS", 1)] {
        if std::env::var_os(name).is_none() {
            // SAFETY: `main` calls this first, while it is the only thread.
            unsafe { std::env::set_var(name, count.to_string()) };
        }
    }
}

/// Tells the processes of Python candidates where the emulated GPU's library is.
#[allow(unsafe_code)]
fn name_runtime() {
    #[cfg(target_os = "linux")]
    if let Some(library) = dsconform_runtime::find_library() {
        // SAFETY: `main` calls this while it is the only thread.
        unsafe { std::env::set_var(dsconform_runtime::LIBRARY_VARIABLE, library) };
    }
}

fn main() -> ExitCode {
    fix_thread_counts();
    name_runtime();
    // This process may be a child that another `dsconform` has started for one job.
    let job = dsconform::serve_gpu_if_asked().map(|served| Ok(served?)).or_else(|| {
        cli::interrupt::clean_up_on_signals();
        dsconform_bench::work_if_asked()
    });
    match job {
        Some(Ok(())) => return ExitCode::SUCCESS,
        Some(Err(error)) => return print_error(&format!("{error:#}"), false).exit_code().into(),
        None => {}
    }
    let verdict = match Arguments::try_parse() {
        Ok(Arguments { command, json }) => match command.run(json) {
            Ok(code) => return code,
            Err(error) => print_error(&format!("{error:#}"), json),
        },
        Err(usage) if usage.use_stderr() => {
            let words = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned());
            let words = Vec::from_iter(words);
            cli::results::withdraw_report(&words);
            if !words.iter().any(|word| word == "--json") {
                usage.exit();
            }
            print_error(usage.to_string().trim_start_matches("error: ").trim_end(), true)
        }
        Err(help) => help.exit(),
    };
    verdict.exit_code().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Those lines of `text` that start with the program, each up to a comment or a word of the shell's.
    fn assert_commands_parse(text: &str) -> usize {
        let lines = text.lines().flat_map(|line| line.split("&& ")).map(str::trim);
        let commands =
            Vec::from_iter(lines.filter(|line| line.starts_with("dsconform ") && !line.contains('[')));
        for command in &commands {
            let words = shlex::split(command).unwrap().into_iter();
            let parsed = Arguments::try_parse_from(words.take_while(|word| word != ">" && word != "|"));
            assert!(parsed.is_ok(), "{command}: {}", parsed.err().unwrap());
        }
        commands.len()
    }

    #[test]
    fn every_command_has_examples_that_parse() {
        fn visit(command: &clap::Command) {
            let examples = command.get_after_help().map(ToString::to_string).unwrap_or_default();
            assert!(
                assert_commands_parse(&examples) > 0 || command.is_subcommand_required_set(),
                "{command}"
            );
            command.get_subcommands().for_each(visit);
        }
        visit(&Arguments::command());
    }

    #[test]
    fn every_command_of_the_manual_parses() {
        let root = std::path::Path::new(env!("CARGO_MANIFEST_DIR"));
        let pages = root.join("docs").read_dir().unwrap().map(|page| page.unwrap().path());
        let texts = pages.chain([root.join("README.md")]).map(|page| std::fs::read_to_string(page).unwrap());
        let count = |text: String| {
            let blocks = text.split("```sh").skip(1).filter_map(|rest| rest.split("```").next());
            let indented = text.lines().filter(|line| line.starts_with("    dsconform"));
            blocks.chain(indented).map(assert_commands_parse).sum::<usize>()
        };
        assert!(texts.map(count).sum::<usize>() > 30);
    }
}
