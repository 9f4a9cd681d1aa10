//! Starts a candidate's process, and exchanges requests and replies with it.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use dsconform_kernels::KernelError;
use dsconform_kernels::device::ChosenBlocks;
use dsconform_tensor::{Call, Scratch};

use super::child::{Child, NoReply};
use super::credit::Tracer;
use super::emulation::Emulation;
use super::protocol::{Ability, Description, Done, Effects, Opening, PROTOCOL, Reply, Request, Turn};
use super::{Program, call_file};
use crate::runner::Plan;
use crate::{Launched, Site, Tunings};

/// Importing an engine from a cold disk takes minutes.
const STARTUP_TIMEOUT: Duration = Duration::from_secs(300);
/// After this many hangs in a row, the timeout is divided by [`SHARE_AFTER_HANGS`] until a call is answered.
const HANGS: usize = 3;
const SHARE_AFTER_HANGS: u32 = 10;
/// A call gets one more timeout for every so many bytes or rows, up to a limit. A shape-only call gets the limit.
const BYTES_PER_TIMEOUT: usize = 20 << 20;
const ROWS_PER_TIMEOUT: usize = 500;
const MOST_TIMEOUTS: usize = 10;
const THREAD_VARIABLES: [&str; 4] =
    ["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"];

pub(super) struct Session {
    program: Program,
    opening: Opening,
    abilities: Vec<Ability>,
    child: Option<Child>,
    /// The thread count in the process's environment, for a program that cannot change it while running.
    threads: Option<usize>,
    pub emulation: Emulation,
    hangs: usize,
    /// Declared last so that it is dropped last, since the process may still be using it.
    scratch: Scratch,
}

/// What came of a request.
pub(super) struct Answer {
    /// The launches, except those of `prepare`.
    pub launched: Vec<Launched>,
    pub done: Done,
}

/// How many times as long as a small call `call` may take.
fn timeout_factor(call: &Call) -> u32 {
    let rows = call.outputs.values().filter_map(|output| output.shape().first()).max().unwrap_or(&0);
    let by_size = 1 + call_file::held_bytes(call) / BYTES_PER_TIMEOUT + rows / ROWS_PER_TIMEOUT;
    (if call_file::has_shape_only(call) { MOST_TIMEOUTS } else { by_size.min(MOST_TIMEOUTS) }) as u32
}

impl Session {
    /// Its process starts with the first request.
    fn new(program: &Program, opening: Opening, abilities: Vec<Ability>) -> Result<Self> {
        Ok(Self {
            program: program.clone(),
            emulation: Emulation::new(opening.card, opening.seed),
            opening,
            abilities,
            child: None,
            threads: None,
            hangs: 0,
            scratch: Scratch::new().context("cannot make a temporary folder")?,
        })
    }

    /// Another session for the same program and device.
    pub fn twin(&self) -> Result<Self> {
        Self::new(&self.program, self.opening.clone(), self.abilities.clone())
    }

    pub fn start(program: &Program, opening: Opening) -> Result<(Self, Site)> {
        let mut session = Self::new(program, opening, Vec::new())?;
        let (child, site, abilities) = session.open()?;
        // A later process must not move to another device unseen.
        session.opening.device = Some(site.device);
        session.child = Some(child);
        session.abilities = abilities;
        Ok((session, site))
    }

    pub fn has(&self, ability: Ability) -> bool {
        self.abilities.contains(&ability)
    }

    /// Gets ready for a run of calls on so many `threads`.
    pub fn begin(&mut self, threads: Option<usize>) {
        if !self.has(Ability::Threads) && self.threads != threads {
            self.child = None;
            self.threads = threads;
        }
    }

    fn open(&self) -> Result<(Child, Site, Vec<Ability>)> {
        let program = &self.program;
        let mut command = self.program.command();
        command.env("DSCONFORM_SCRATCH", self.scratch.path());
        // Threads that spin between small operators starve beside the judge, which shares their cores.
        if !self.opening.is_timed {
            command.env("OMP_WAIT_POLICY", "PASSIVE");
        }
        if let Some(threads) = self.threads {
            command.envs(THREAD_VARIABLES.map(|name| (name, threads.to_string())));
        }
        let mut child = Child::spawn(command).with_context(|| format!("cannot start {program}"))?;
        let limit = program.timeout.max(STARTUP_TIMEOUT);
        match child.ask(&Request::Open(&self.opening), &mut limit.clone()) {
            Ok(Reply::Ready { protocol, site, abilities }) => {
                let spoken = protocol.escape_debug();
                ensure!(protocol == PROTOCOL, "it speaks `{spoken}`, but this release speaks `{PROTOCOL}`");
                if let Some(asked) = self.opening.device.filter(|&asked| asked != site.device) {
                    bail!("it runs on the {}, and not on the {asked}", site.device);
                }
                Ok((child, site, abilities))
            }
            Ok(Reply::Error { message, .. } | Reply::Unsupported { message, .. }) => {
                bail!("it cannot start: {message}")
            }
            Ok(_) => bail!("its first reply is not `ready`"),
            Err(NoReply::Hung) => {
                bail!(child.quoting(&format!("it was not ready after {} s", limit.as_secs())))
            }
            Err(NoReply::Broken(cause)) => {
                let said = child.quoting(&cause);
                ensure!(
                    !(program.is_python && said.contains("No module named") && said.contains("dsconform")),
                    "{program} lacks the package dsconform: run `pip install ./python` in a clone, or name another Python in DSCONFORM_PYTHON"
                );
                bail!(said)
            }
        }
    }

    /// Writes the file of `call`.
    pub fn describe(&self, plan: &Plan, call: &Call, turn: Turn) -> Result<Description, KernelError> {
        let path = self.scratch.path().join("call");
        call_file::write(&path, plan, call, turn)
            .map_err(|error| KernelError::Unavailable(format!("{}: {error}", path.display())))
    }

    /// Runs the launches that `request`, which is about `call`, leads to, until it is done. The emulator's time does
    /// not count against the process.
    pub fn ask(
        &mut self,
        request: &Request,
        call: &Call,
        mut tracer: Option<&mut Tracer>,
    ) -> Result<Answer, KernelError> {
        let mut child = match self.child.take() {
            Some(child) => child,
            None => self.open().map_err(|error| KernelError::Unavailable(format!("{error:#}")))?.0,
        };
        let is_shortened = self.hangs >= HANGS;
        let timeout = self.program.timeout * timeout_factor(call) * request.timeout_factor();
        let limit = if is_shortened { timeout / SHARE_AFTER_HANGS } else { timeout };
        let mut left = limit;
        let mut launched = Vec::new();
        let mut failure = None;
        let extent = (ChosenBlocks::of(&call.settings), timeout_factor(call));
        let mut reply = child.ask(request, &mut left);
        let reply = loop {
            reply = match reply {
                Ok(Reply::Launch(order)) => {
                    let (error, effects) = match self.emulation.launch(&order, extent, tracer.as_deref_mut())
                    {
                        Ok((own, effects)) => {
                            launched.extend(Some(own).filter(|_| !order.preparing));
                            (None, effects)
                        }
                        Err(error) => (Some(failure.get_or_insert(error).to_string()), Effects::default()),
                    };
                    child.ask(&Request::Launched { error, effects }, &mut left)
                }
                // The step limit bounds a launch.
                Ok(Reply::Emulating) => child.ask(
                    &Request::Emulate { settings: self.emulation.settings(extent) },
                    &mut Duration::MAX.clone(),
                ),
                Ok(Reply::Emulated { event, preparing }) => {
                    match self.emulation.judge(event) {
                        Ok(own) => launched.extend(Some(own).filter(|_| !preparing)),
                        Err(error) => _ = failure.get_or_insert(error),
                    }
                    child.ask(&Request::Noted, &mut left)
                }
                other => break other,
            };
        };
        self.hangs = if matches!(reply, Err(NoReply::Hung)) { self.hangs + 1 } else { 0 };
        let (is_alive, tuning) = match &reply {
            Ok(Reply::Done(done)) => (true, done.tuning.clone()),
            Ok(Reply::Unsupported { fatal, .. }) => (!fatal, None),
            Ok(Reply::Error { fatal, tuning, .. }) => (!fatal, tuning.clone()),
            _ => (false, None),
        };
        let seconds = limit.as_secs_f64();
        let result = match reply {
            Ok(Reply::Done(done)) => Ok(Answer { launched, done }),
            Ok(Reply::Unsupported { message, .. }) => Err(KernelError::Unsupported(message)),
            Ok(Reply::Error { message, .. }) => Err(KernelError::Fault(message)),
            Ok(_) => Err(KernelError::Fault("its reply came out of turn".into())),
            Err(NoReply::Broken(cause)) => Err(KernelError::Fault(child.quoting(&cause))),
            Err(NoReply::Hung) if is_shortened => Err(KernelError::Unavailable(format!(
                "it gave no answer in the {seconds} s that a call gets after {HANGS} hangs in a row"
            ))),
            // A busy machine looks the same as a kernel that hangs.
            Err(NoReply::Hung) => Err(KernelError::Unavailable(child.quoting(&format!(
                "it gave no answer in {seconds} s; `timeout` in the manifest sets this limit"
            )))),
        };
        self.child = is_alive.then_some(child);
        // A failed launch is the cause, whatever error the process then reported.
        let blame = Tunings { count: 0, ran: tuning }.blame();
        failure.map_or(result, Err).map_err(|error| match (error, blame) {
            (KernelError::Fault(fault), Some(blame)) => KernelError::Fault(format!("{fault}\n{blame}")),
            (error, _) => error,
        })
    }
}
