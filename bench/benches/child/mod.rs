//! Runs a task in a child process, so that its memory is its own. Memory is read from Linux's `/proc`.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

const FLAG: &str = "--child";

/// The folder and the task that [`measure`] gave this process, if it is a child.
pub fn task() -> Option<(PathBuf, String)> {
    let [flag, folder, task] = <[String; 3]>::try_from(Vec::from_iter(std::env::args().skip(1))).ok()?;
    (flag == FLAG).then(|| (folder.into(), task))
}

/// Seconds, and the peak of anonymous memory in GB. Mapped weights are the page cache's, and do not count.
pub fn measure(folder: &Path, task: &str) -> Result<(f64, f64)> {
    let start = Instant::now();
    let mut peak_kb = 0.0f64;
    let mut child = Command::new(std::env::current_exe()?).arg(FLAG).arg(folder).arg(task).spawn()?;
    let status = loop {
        let text = std::fs::read_to_string(format!("/proc/{}/status", child.id()))
            .context("memory is read from /proc")?;
        let anonymous = text
            .lines()
            .find_map(|line| line.strip_prefix("RssAnon:")?.trim().trim_end_matches(" kB").parse().ok());
        peak_kb = peak_kb.max(anonymous.unwrap_or(0.0));
        match child.try_wait()? {
            Some(status) => break status,
            None => std::thread::sleep(Duration::from_millis(10)),
        }
    };
    ensure!(status.success(), "`{task}` did not pass");
    Ok((start.elapsed().as_secs_f64(), peak_kb * 1.024e-6))
}
