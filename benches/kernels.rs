//! `cargo bench` is `dsconform bench`, with its files in the target directory. See `docs/benchmarks.md`.

use std::path::Path;
use std::process::{Command, ExitCode};

fn main() -> std::io::Result<ExitCode> {
    // Only `cargo bench` passes this flag; `cargo test --all-targets` starts this program too.
    let (flags, arguments): (Vec<_>, Vec<_>) = std::env::args_os().skip(1).partition(|own| own == "--bench");
    if flags.is_empty() {
        return Ok(ExitCode::SUCCESS);
    }
    // Cargo names `tmp` in the target directory, however that directory was chosen.
    let target = Path::new(env!("CARGO_TARGET_TMPDIR")).parent().unwrap_or(Path::new("target"));
    let mut command = Command::new(env!("CARGO_BIN_EXE_dsconform"));
    let status = command.arg("bench").args(arguments).env("CARGO_TARGET_DIR", target).status()?;
    Ok(status.code().map_or(2, |code| code as u8).into())
}
