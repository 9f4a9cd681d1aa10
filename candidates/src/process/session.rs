//! One program's process, and the exchange of one request with it.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use dsconform_kernels::KernelError;
use dsconform_kernels::device::ChosenBlocks;
use dsconform_tensor::{Call, Scratch};

use super::child::{Child, Silence};
use super::credit::Witness;
use super::emulation::Emulation;
use super::protocol::{Ability, Description, Done, Effects, Opening, PROTOCOL, Reply, Request};
use super::{Program, call_file};
use crate::runner::Plan;
use crate::{Launched, Site, Tunings};

/// Importing an engine from a cold disk takes minutes.
const LEAST_TO_START: Duration = Duration::from_secs(300);
/// After this many hangs in a row, calls get a share of their time, until one is answered.
const HANGS: usize = 3;
const SHARE_AFTER_HANGS: u32 = 10;
/// A call gets its time once more for every so many bytes or rows, up to a limit that a hollow call always gets.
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
    /// What the process's environment says, if it cannot change its threads by itself.
    threads: Option<usize>,
    emulation: Emulation,
    hangs: usize,
    /// Last, since the process may still be using it.
    scratch: Scratch,
}

/// What came of a request.
pub(super) struct Answer {
    /// But for those that prepare the call.
    pub launched: Vec<Launched>,
    pub done: Done,
}

/// How many times as long as a small call `call` may take.
fn length(call: &Call) -> u32 {
    let rows = call.outputs.values().filter_map(|output| output.shape().first()).max().unwrap_or(&0);
    let by_size = 1 + call_file::held_bytes(call) / BYTES_PER_TIMEOUT + rows / ROWS_PER_TIMEOUT;
    (if call_file::has_hollow(call) { MOST_TIMEOUTS } else { by_size.min(MOST_TIMEOUTS) }) as u32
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

    /// Another for the same program and device.
    pub fn twin(&self) -> Result<Self> {
        Self::new(&self.program, self.opening.clone(), self.abilities.clone())
    }

    pub fn start(program: &Program, opening: Opening) -> Result<(Self, Site)> {
        let mut session = Self::new(program, opening, Vec::new())?;
        let (child, site, abilities) = session.open()?;
        // A later process must not move to another device unseen.
        (session.child, session.opening.device, session.abilities) =
            (Some(child), Some(site.device), abilities);
        Ok((session, site))
    }

    pub fn has(&self, ability: Ability) -> bool {
        self.abilities.contains(&ability)
    }

    /// Gets ready for a run of calls on so many `threads`.
    pub fn begin(&mut self, threads: Option<usize>) {
        if !self.has(Ability::Threads) && self.threads != threads {
            (self.child, self.threads) = (None, threads);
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
        let limit = program.timeout.max(LEAST_TO_START);
        match child.ask(&Request::Open(&self.opening), &mut limit.clone()) {
            Ok(Reply::Ready { protocol, site, abilities }) => {
                ensure!(
                    protocol == PROTOCOL,
                    "it speaks `{}`, and this release `{PROTOCOL}`",
                    protocol.escape_debug()
                );
                if let Some(asked) = self.opening.device.filter(|&asked| asked != site.device) {
                    bail!("it runs on the {}, and not on the {asked}", site.device);
                }
                Ok((child, site, abilities))
            }
            Ok(Reply::Error { message, .. } | Reply::Unsupported { message, .. }) => {
                bail!("it cannot start: {message}")
            }
            Ok(_) => bail!("its first reply is not `ready`"),
            Err(Silence::Hung) => {
                bail!(child.quoting(&format!("it was not ready after {} s", limit.as_secs())))
            }
            Err(Silence::Broken(cause)) => match child.quoting(&cause) {
                said if program.is_python
                    && said.contains("No module named")
                    && said.contains("dsconform") =>
                {
                    bail!(
                        "{program} lacks the package dsconform: run `pip install ./python` in a clone, or name another Python in DSCONFORM_PYTHON"
                    )
                }
                said => Err(anyhow!(said)),
            },
        }
    }

    /// Writes the file of `call`.
    pub fn describe(&self, plan: &Plan, call: &Call) -> Result<Description, KernelError> {
        let path = self.scratch.path().join("call");
        call_file::write(&path, plan, call)
            .map_err(|error| KernelError::Unavailable(format!("{}: {error}", path.display())))
    }

    /// Runs the launches that `request`, which is about `call`, leads to, until it is done. The emulator's time does
    /// not count against the process.
    pub fn ask(
        &mut self,
        request: &Request,
        call: &Call,
        mut witness: Option<&mut Witness>,
    ) -> Result<Answer, KernelError> {
        let mut child = match self.child.take() {
            Some(child) => child,
            None => self.open().map_err(|error| KernelError::Unavailable(format!("{error:#}")))?.0,
        };
        let is_hurried = self.hangs >= HANGS;
        let patience = self.program.timeout * length(call) * request.length();
        let limit = if is_hurried { patience / SHARE_AFTER_HANGS } else { patience };
        let mut left = limit;
        let mut launched = Vec::new();
        let mut failure = None;
        let mut reply = child.ask(request, &mut left);
        while let Ok(Reply::Launch(order)) = &reply {
            let extent = (ChosenBlocks::of(&call.settings), length(call));
            let (error, effects) = match self.emulation.launch(order, extent, witness.as_deref_mut()) {
                Ok((own, effects)) => {
                    launched.extend(Some(own).filter(|_| !order.preparing));
                    (None, effects)
                }
                Err(error) => (Some(failure.get_or_insert(error).to_string()), Effects::default()),
            };
            reply = child.ask(&Request::Launched { error, effects }, &mut left);
        }
        self.hangs = if matches!(reply, Err(Silence::Hung)) { self.hangs + 1 } else { 0 };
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
            Err(Silence::Broken(cause)) => Err(KernelError::Fault(child.quoting(&cause))),
            Err(Silence::Hung) if is_hurried => Err(KernelError::Unavailable(format!(
                "it gave no answer in the {seconds} s that a call gets after {HANGS} hangs in a row"
            ))),
            // A busy machine looks the same as a kernel that hangs.
            Err(Silence::Hung) => Err(KernelError::Unavailable(
                child.quoting(&format!("it gave no answer in {seconds} s; `timeout` sets that")),
            )),
        };
        self.child = is_alive.then_some(child);
        // Whatever the process made of a failed launch, the launch is the cause.
        let blame = Tunings { count: 0, ran: tuning }.blame();
        failure.map_or(result, Err).map_err(|error| match (error, blame) {
            (KernelError::Fault(fault), Some(blame)) => KernelError::Fault(format!("{fault}\n{blame}")),
            (error, _) => error,
        })
    }
}
