//! `cargo bench`: see `docs/benchmarks.md`.

use std::path::Path;
use std::process::ExitCode;

use dsconform_reports::Verdict;

fn main() -> ExitCode {
    // Only `cargo bench` passes this flag; `cargo test --all-targets` starts this program too.
    if !std::env::args_os().any(|argument| argument == "--bench") {
        return ExitCode::SUCCESS;
    }
    // Cargo names `tmp` in the target directory, however that directory was chosen.
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("dsconform");
    let verdict = dsconform_bench::run(&folder).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        Verdict::Inconclusive
    });
    verdict.exit_code().into()
}
