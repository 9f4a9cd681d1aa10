//! Runs a program with the emulated GPU.

use std::fs::File;
use std::io::{self, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use dsconform_tensor::{Cleanup, Scratch};

use crate::installation::install;
use crate::{Settings, Summary, find_library};

/// Gives the program's exit code, as a shell would, and what happened on the GPU in all of its processes.
pub fn run_emulated(mut command: Command, settings: &Settings) -> io::Result<(u8, Summary)> {
    let library = find_library().ok_or_else(|| {
        io::Error::other(
            "this program has no libdsconform_runtime.so beside it. `cargo install` leaves that out: run \
             `pip install .` in a clone",
        )
    })?;
    let folder = Scratch::new()?;
    command.envs(install(folder.path(), &library, settings)?);
    let name = command.get_program().display().to_string();
    let spawn = || command.spawn().map_err(|error| io::Error::other(format!("cannot start {name}: {error}")));
    let (mut child, _cleanup) = Cleanup::after(spawn, |child| {
        let id = child.id() as i32;
        // SAFETY: sending a signal touches no memory.
        #[allow(unsafe_code)]
        move || _ = unsafe { libc::kill(id, libc::SIGTERM) }
    })?;
    let status = child.wait()?;
    let code = status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1);
    let journal = BufReader::new(File::open(folder.path().join("journal"))?);
    Ok((code as u8, Summary::read(journal, &settings.waivers)?))
}
