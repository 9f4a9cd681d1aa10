//! A build that serves in a process of its own.

use std::io::{BufRead, BufReader, Read, Write};
use std::path::Path;
use std::process::{Child, ChildStdin, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, sync_channel};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use dsconform_reports::Revision;
use dsconform_tensor::Cleanup;
use serde::de::DeserializeOwned;

use super::protocol::{Greeting, PROTOCOL, Request};
use crate::job::{Job, ask_to_end, spawn};
use crate::refusal::Refusal;

const GREETING_TIMEOUT: Duration = Duration::from_secs(30);
/// Far above the longest step, which is counting every kernel in a debug build.
const TIMEOUT: Duration = Duration::from_secs(1800);
const MAX_LINE_BYTES: u64 = 16 << 20;

pub(super) struct Worker {
    /// The program, for messages.
    pub name: String,
    pub revision: Revision,
    child: Child,
    input: ChildStdin,
    lines: Receiver<String>,
    _cleanup: Cleanup,
}

impl Worker {
    pub fn start(program: &Path) -> Result<Self> {
        let name = program.display().to_string();
        let mut command = match program.extension() {
            Some(extension) if extension == "toml" => {
                Job::ServeCandidate(program.to_owned()).command(&std::env::current_exe()?)?
            }
            // A bare name would be looked up on the path, and not here.
            _ => Job::Serve.command(&std::path::absolute(program)?)?,
        };
        let spawned = spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()));
        let (mut child, _cleanup) = spawned.with_context(|| {
            format!("cannot run {name}; `--paired` takes two dsconform programs, or two candidates")
        })?;
        let (input, output) =
            child.stdin.take().zip(child.stdout.take()).context("the child has no pipes")?;
        let (sender, lines) = sync_channel(1);
        std::thread::spawn(move || {
            let mut output = BufReader::new(output);
            let next_line = || {
                let mut line = String::new();
                let length = output.by_ref().take(MAX_LINE_BYTES).read_line(&mut line).ok()?;
                (length > 0).then_some(line)
            };
            std::iter::from_fn(next_line).try_for_each(|line| sender.send(line))
        });
        let mut worker =
            Self { name: name.clone(), revision: Revision::default(), child, input, lines, _cleanup };
        let greeting: Greeting = worker
            .read(GREETING_TIMEOUT)
            .with_context(|| format!("{name} is not a dsconform that has `bench`"))?;
        ensure!(
            greeting.protocol == PROTOCOL,
            "{name} speaks `{}`, but this release speaks `{PROTOCOL}`",
            greeting.protocol.escape_debug()
        );
        worker.revision = greeting.revision;
        Ok(worker)
    }

    pub fn send(&mut self, request: &Request) -> Result<()> {
        let line = serde_json::to_string(request)? + "\n";
        self.input.write_all(line.as_bytes()).with_context(|| format!("{} has ended", self.name))
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<Result<T, Refusal>> {
        self.read(TIMEOUT).with_context(|| self.name.clone())
    }

    fn read<T: DeserializeOwned>(&mut self, timeout: Duration) -> Result<T> {
        match self.lines.recv_timeout(timeout) {
            Ok(line) => serde_json::from_str(&line).context("its answer cannot be read"),
            Err(RecvTimeoutError::Timeout) => bail!("it gave no answer in {} s", timeout.as_secs()),
            Err(RecvTimeoutError::Disconnected) => bail!("it ended without an answer"),
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        ask_to_end(self.child.id());
        // These fail only if it is gone already.
        #[cfg(not(unix))]
        let _ = self.child.kill();
        _ = self.child.wait();
    }
}
