//! Starts this program as its own child, with an environment variable that names the job. criterion needs a process of
//! its own, since it reads the process's arguments and prints to its standard output.

use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use anyhow::Result;
use dsconform_tensor::Cleanup;
use serde::{Deserialize, Serialize};

use crate::selftest::Step;
use crate::{Registers, Selection};

pub(crate) const VARIABLE: &str = "DSCONFORM_BENCH_JOB";

/// `Serve` is asked of other releases too, so its spelling must stay.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Job {
    Suite { selection: Selection, is_full: bool, registers: Registers, result: PathBuf },
    Serve,
    ServeCandidate(PathBuf),
    SelftestStep { step: Step, folder: PathBuf },
}

impl Job {
    pub fn command(&self, program: &Path) -> Result<Command> {
        let mut command = Command::new(program);
        command.env(VARIABLE, serde_json::to_string(self)?);
        Ok(command)
    }
}

/// Sends SIGTERM, which lets the child clean up after itself.
pub(crate) fn ask_to_end(id: u32) {
    #[cfg(unix)]
    if let Some(child) = rustix::process::Pid::from_raw(id as i32) {
        // It may be gone already.
        _ = rustix::process::kill_process(child, rustix::process::Signal::TERM);
    }
    #[cfg(not(unix))]
    let _ = id;
}

/// Starts a child that is ended if this process is interrupted.
pub(crate) fn spawn(command: &mut Command) -> std::io::Result<(Child, Cleanup)> {
    Cleanup::after(
        || command.spawn(),
        |child| {
            let id = child.id();
            move || ask_to_end(id)
        },
    )
}
