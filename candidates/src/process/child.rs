//! A child process that takes requests. A crash, a hang or a malformed reply becomes an error message.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel, sync_channel};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use dsconform_tensor::Cleanup;
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::protocol::MARKER;

const MAX_LINE_BYTES: u64 = 16 << 20;
/// An error message quotes this many of the process's last lines, and this many characters of each.
const QUOTED_LINES: usize = 12;
const QUOTED_CHARACTERS: usize = 300;
const POLL: Duration = Duration::from_millis(20);
/// How long the process gets to exit by itself, and its pipes to drain.
const GRACE: Duration = Duration::from_millis(500);

/// Why there is no reply.
pub(super) enum NoReply {
    Hung,
    /// The process ended, or its reply was malformed.
    Broken(String),
}

type Tail = Arc<Mutex<VecDeque<String>>>;

pub(super) struct Child {
    process: std::process::Child,
    /// A thread writes them, so that a process that does not read cannot block us.
    requests: Option<Sender<String>>,
    replies: Receiver<String>,
    readers: [JoinHandle<()>; 2],
    tail: Tail,
    _cleanup: Cleanup,
}

/// Kills the process `id` and all that it started.
fn kill_group(id: u32) {
    #[cfg(unix)]
    if let Some(group) = rustix::process::Pid::from_raw(id as i32) {
        // It may be gone already.
        _ = rustix::process::kill_process_group(group, rustix::process::Signal::KILL);
    }
    #[cfg(not(unix))]
    let _ = id;
}

/// Hands each reply in `stream` to `reply`. All else goes to our standard error, and to `tail`.
fn read_lines(
    stream: impl Read + Send + 'static,
    tail: Tail,
    reply: impl Fn(&str) + Send + 'static,
) -> JoinHandle<()> {
    thread::spawn(move || {
        let mut stream = BufReader::new(stream);
        let mut bytes = Vec::new();
        while stream.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut bytes).is_ok_and(|count| count > 0)
        {
            let line = String::from_utf8_lossy(&bytes);
            let (printed, message) =
                line.split_once(MARKER).map_or((&*line, None), |(own, rest)| (own, Some(rest)));
            if !printed.trim().is_empty() {
                _ = writeln!(io::stderr(), "{}", printed.trim_end());
                let mut tail = tail.lock();
                tail.push_back(printed.trim_end().chars().take(QUOTED_CHARACTERS).collect());
                if tail.len() > QUOTED_LINES {
                    tail.pop_front();
                }
            }
            message.into_iter().for_each(&reply);
            bytes.clear();
        }
    })
}

impl Child {
    pub fn spawn(mut command: Command) -> io::Result<Self> {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(&mut command, 0);
        let killing = |process: &std::process::Child| {
            let id = process.id();
            move || kill_group(id)
        };
        let (mut process, _cleanup) = Cleanup::after(|| command.spawn(), killing)?;
        let pipes = process.stdin.take().zip(process.stdout.take().zip(process.stderr.take()));
        let (mut input, (output, errors)) = pipes.ok_or_else(|| io::Error::other("it has no pipes"))?;
        let (requests, unsent) = channel::<String>();
        let (replied, replies) = sync_channel(1);
        let tail = Tail::default();
        thread::spawn(move || unsent.iter().try_for_each(|line| input.write_all(line.as_bytes())));
        let readers = [
            read_lines(output, tail.clone(), move |reply| _ = replied.send(reply.to_owned())),
            read_lines(errors, tail.clone(), |_| {}),
        ];
        Ok(Self { process, requests: Some(requests), replies, readers, tail, _cleanup })
    }

    /// Sends `request`, and takes the wait for its reply out of `time_left`.
    pub fn ask<Reply: DeserializeOwned>(
        &mut self,
        request: &impl Serialize,
        time_left: &mut Duration,
    ) -> Result<Reply, NoReply> {
        let line = serde_json::to_string(request).map_err(|error| NoReply::Broken(error.to_string()))?;
        self.tail.lock().clear();
        // If it has ended, the wait below says how.
        self.requests.iter().for_each(|requests| _ = requests.send(format!("{line}\n")));
        let start = Instant::now();
        let reply = loop {
            match (self.replies.recv_timeout(POLL), self.process.try_wait()) {
                (Ok(reply), _) => break reply,
                (_, Ok(Some(status))) => {
                    // Its last output may still be in the pipes.
                    wait_until(|| self.readers.iter().all(JoinHandle::is_finished));
                    let ended = |_| NoReply::Broken(format!("its process ended with {status}"));
                    break self.replies.try_recv().map_err(ended)?;
                }
                _ if start.elapsed() > *time_left => return Err(NoReply::Hung),
                _ if self.readers[0].is_finished() => thread::sleep(POLL),
                _ => {}
            }
        };
        *time_left = time_left.saturating_sub(start.elapsed());
        serde_json::from_str(&reply)
            .map_err(|error| NoReply::Broken(format!("its reply cannot be read: {error}")))
    }

    /// `message`, and what it has printed since the latest request.
    pub fn quoting(&self, message: &str) -> String {
        let tail = self.tail.lock();
        tail.iter().fold(message.to_owned(), |message, line| format!("{message}\n| {line}"))
    }
}

fn wait_until(mut is_over: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_over() && start.elapsed() < GRACE {
        thread::sleep(POLL);
    }
}

impl Drop for Child {
    /// Closing its standard input asks the process to exit.
    fn drop(&mut self) {
        self.requests = None;
        wait_until(|| self.readers[0].is_finished());
        kill_group(self.process.id());
        // These fail only if it is gone already.
        _ = self.process.kill();
        _ = self.process.wait();
    }
}
