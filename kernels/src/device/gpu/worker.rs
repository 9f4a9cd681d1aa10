//! A CUDA context in a child process, which is this program again.
//!
//! CUDA makes a kernel's fault permanent for its process, and only ending the process stops a kernel that hangs. The
//! two talk over a socket that is the child's standard input, which leaves its output to a kernel's `printf`.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};
use std::{env, thread};

use rustix::process::{Signal, getpid, kill_process};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::driver::Driver;
use super::protocol::{Cause, Context, Failure, Reply, Request};

/// Holds the parent's process id.
const VARIABLE: &str = "DSCONFORM_GPU_WORKER";
const POLL: Duration = Duration::from_millis(20);
/// How long the driver may take to tear down the context of a killed process.
const TEARDOWN: Duration = Duration::from_secs(10);
/// How long a worker has to end by itself once its parent is gone.
const GRACE: Duration = Duration::from_millis(500);

/// A request, and the lengths of its input and output.
type Header = (Request, usize, usize);

/// Writes `message` as its length and its JSON, and then `data`.
fn send(mut socket: &UnixStream, message: &impl Serialize, data: &[u8]) -> io::Result<()> {
    let json = serde_json::to_vec(message)?;
    socket.write_all(&[&(json.len() as u32).to_le_bytes()[..], &json].concat())?;
    socket.write_all(data)
}

fn receive<T: DeserializeOwned>(mut socket: &UnixStream) -> io::Result<T> {
    let mut length = [0; 4];
    socket.read_exact(&mut length)?;
    let mut json = vec![0; u32::from_le_bytes(length) as usize];
    socket.read_exact(&mut json)?;
    Ok(serde_json::from_slice(&json)?)
}

/// The parent's end.
pub(super) struct Worker {
    process: Child,
    socket: UnixStream,
}

impl Worker {
    pub fn start() -> Result<Self, Failure> {
        let start = || {
            let (socket, theirs) = UnixStream::pair()?;
            let mut command = Command::new(env::current_exe()?);
            command.env(VARIABLE, std::process::id().to_string());
            let process = command.stdin(OwnedFd::from(theirs)).stdout(io::stderr()).spawn()?;
            io::Result::Ok(Self { process, socket })
        };
        start()
            .map_err(|error| Failure::new(Cause::Other, format!("cannot start the GPU's process: {error}")))
    }

    fn exchange(
        &self,
        request: &Request,
        input: &[u8],
        output: &mut [u8],
        timeout: Duration,
    ) -> io::Result<Result<Reply, Failure>> {
        self.socket.set_read_timeout(Some(timeout))?;
        self.socket.set_write_timeout(Some(timeout))?;
        send(&self.socket, &(request, input.len(), output.len()), input)?;
        let reply: Result<Reply, Failure> = receive(&self.socket)?;
        if reply.is_ok() {
            (&self.socket).read_exact(output)?;
        }
        Ok(reply)
    }

    /// How the process ended, if it does within `patience`.
    fn wait(&mut self, patience: Duration) -> Option<ExitStatus> {
        let start = Instant::now();
        loop {
            match self.process.try_wait() {
                Ok(None) if start.elapsed() < patience => thread::sleep(POLL),
                ended => return ended.ok().flatten(),
            }
        }
    }
}

impl Context for Worker {
    fn perform(
        &mut self,
        request: &Request,
        input: &[u8],
        output: &mut [u8],
        timeout: Duration,
    ) -> Result<Reply, Failure> {
        self.exchange(request, input, output, timeout).unwrap_or_else(|error| {
            if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut) {
                let message = format!("the GPU did not answer within {:.0} s", timeout.as_secs_f64().ceil());
                return Err(Failure::fatal(Cause::Timeout, message));
            }
            let ending = self.wait(GRACE).map_or(error.to_string(), |status| status.to_string());
            Err(Failure::fatal(Cause::Other, format!("the GPU's process ended: {ending}")))
        })
    }
}

impl Drop for Worker {
    /// Waits, so that the next worker finds the GPU's memory free.
    fn drop(&mut self) {
        // This fails only if it has ended already.
        _ = self.process.kill();
        self.wait(TEARDOWN);
    }
}

/// Serves the parent until it goes, if this process was started as a worker.
pub(super) fn serve_if_asked() -> Option<io::Result<()>> {
    let parent: u32 = env::var(VARIABLE).ok()?.parse().ok()?;
    // A worker that waits for a hung kernel would not see its socket close, and would keep the GPU busy for ever.
    thread::spawn(move || {
        while std::os::unix::process::parent_id() == parent {
            thread::sleep(GRACE);
        }
        thread::sleep(GRACE);
        _ = kill_process(getpid(), Signal::KILL);
    });
    let socket = io::stdin().as_fd().try_clone_to_owned().map(UnixStream::from);
    Some(socket.and_then(|socket| serve(&socket)).or_else(|error| match error.kind() {
        ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => Ok(()),
        _ => Err(error),
    }))
}

fn serve(mut socket: &UnixStream) -> io::Result<()> {
    let mut driver = Driver::open();
    let mut input = Vec::new();
    let mut output = Vec::new();
    loop {
        let (request, input_bytes, output_bytes): Header = receive(socket)?;
        input.resize(input_bytes, 0);
        output.resize(output_bytes, 0);
        socket.read_exact(&mut input)?;
        let reply = match &mut driver {
            Ok(driver) => driver.perform(&request, &input, &mut output, Duration::MAX),
            Err(failure) => Err(failure.clone()),
        };
        send(socket, &reply, if reply.is_ok() { &output } else { &[] })?;
    }
}
