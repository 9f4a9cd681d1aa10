//! A candidate in a process of its own. A crash or a hang costs one case, and the next gets a new process.

mod call_file;
mod child;
mod emulation;
mod program;
mod protocol;

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use dsconform_kernels::KernelError;
use dsconform_kernels::device::{Card, Clock};
use dsconform_tensor::{Call, Scratch};

use crate::runner::{Earlier, Plan, Runner};
use crate::{Conditions, Device, Launched, Ran, Site, Timer};
use child::{Child, Silence};
use emulation::Emulation;
pub(crate) use program::Program;
use protocol::{Description, Opening, PROTOCOL, Reply, Request};

/// Importing an engine from a cold disk takes minutes.
const LEAST_TO_START: Duration = Duration::from_secs(300);
/// After this many hangs in a row, calls get a share of their time, until one is answered.
const HANGS: usize = 3;
const SHARE_AFTER_HANGS: u32 = 10;

/// Keeps one process alive, which takes one call at a time.
pub(crate) struct Supervisor {
    site: Site,
    session: Mutex<Session>,
}

struct Session {
    program: Program,
    opening: Opening,
    child: Option<Child>,
    emulation: Emulation,
    hangs: usize,
    /// Last, since the process may still be using it.
    scratch: Scratch,
}

impl Supervisor {
    /// Starts `program` for an operation whose calls have these names.
    pub fn start(
        program: &Program,
        (op, names): (&'static str, &[&str]),
        device: Option<Device>,
        Conditions { card, seed }: Conditions,
    ) -> Result<Self> {
        // Triton has FP8 only from Hopper on.
        let (card, names) = (card.unwrap_or(Card::H100), names.iter().map(|&name| name.to_owned()).collect());
        let mut session = Session {
            program: program.clone(),
            opening: Opening { protocol: PROTOCOL, op, names, device, card, seed },
            child: None,
            emulation: Emulation::new(card, seed),
            hangs: 0,
            scratch: Scratch::new().context("cannot make a temporary folder")?,
        };
        let (child, mut site) = session.open()?;
        if site.device == Device::Emulator {
            site.hardware = Some(format!("an emulated {}", card.to_string().to_uppercase()));
        }
        // A later process must not move to another device unseen.
        (session.child, session.opening.device) = (Some(child), Some(site.device));
        Ok(Self { site, session: Mutex::new(session) })
    }
}

impl Session {
    fn open(&self) -> Result<(Child, Site)> {
        let (program, mut command) = (&self.program, self.program.command());
        command.env("DSCONFORM_SCRATCH", self.scratch.path());
        let mut child = Child::spawn(command).with_context(|| format!("cannot start {program}"))?;
        let limit = program.timeout.max(LEAST_TO_START);
        match child.ask(&Request::Open(&self.opening), &mut limit.clone()) {
            Ok(Reply::Ready { protocol, site }) => {
                ensure!(
                    protocol == PROTOCOL,
                    "it speaks `{}`, and this release `{PROTOCOL}`",
                    protocol.escape_debug()
                );
                if let Some(asked) = self.opening.device.filter(|&asked| asked != site.device) {
                    bail!("it runs on the {}, and not on the {asked}", site.device);
                }
                Ok((child, site))
            }
            Ok(Reply::Error { message, .. } | Reply::Unsupported { message }) => {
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

    fn describe(&self, plan: Plan, call: &Call) -> Result<Description, KernelError> {
        let path = self.scratch.path().join("call");
        call_file::write(&path, plan, call)
            .map_err(|error| KernelError::Unavailable(format!("{}: {error}", path.display())))
    }

    /// Runs the launches that `request` leads to, until it is done. Gives those, and the seconds that it states.
    /// The process has `patience`; the emulator's time is not counted.
    fn ask(
        &mut self,
        request: &Request,
        patience: Duration,
    ) -> Result<(Vec<Launched>, Option<f64>), KernelError> {
        let mut child = match self.child.take() {
            Some(child) => child,
            None => self.open().map_err(|error| KernelError::Unavailable(format!("{error:#}")))?.0,
        };
        let is_hurried = self.hangs >= HANGS;
        let limit = if is_hurried { patience / SHARE_AFTER_HANGS } else { patience };
        let (mut left, mut launched, mut failure) = (limit, Vec::new(), None);
        let mut reply = child.ask(request, &mut left);
        while let Ok(Reply::Launch(order)) = &reply {
            let result = self
                .emulation
                .launch(order)
                .map(|own| launched.extend(Some(own).filter(|_| !order.preparing)));
            let error = result.as_ref().err().map(ToString::to_string);
            failure = failure.or(result.err());
            reply = child.ask(&Request::Launched { error }, &mut left);
        }
        self.hangs = if matches!(reply, Err(Silence::Hung)) { self.hangs + 1 } else { 0 };
        let is_alive = matches!(
            reply,
            Ok(Reply::Done { .. } | Reply::Unsupported { .. } | Reply::Error { fatal: false, .. })
        );
        let seconds = limit.as_secs_f64();
        let result = match reply {
            Ok(Reply::Done { seconds }) => Ok((launched, seconds)),
            Ok(Reply::Unsupported { message }) => Err(KernelError::Unsupported(message)),
            Ok(Reply::Error { message, .. }) => Err(KernelError::Fault(message)),
            Ok(_) => Err(KernelError::Fault("its reply came out of turn".into())),
            Err(Silence::Broken(cause)) => Err(KernelError::Fault(child.quoting(&cause))),
            Err(Silence::Hung) if is_hurried => Err(KernelError::Unavailable(format!(
                "it gave no answer in the {seconds} s that a call gets after {HANGS} hangs in a row"
            ))),
            Err(Silence::Hung) => Err(KernelError::Fault(
                child.quoting(&format!("it gave no answer in {seconds} s; `timeout` sets that")),
            )),
        };
        self.child = is_alive.then_some(child);
        // Whatever the process made of a failed launch, the launch is the cause.
        failure.map_or(result, Err)
    }
}

impl Runner for Supervisor {
    fn site(&self) -> Site {
        self.site.clone()
    }

    fn run(&self, earlier: Earlier, plan: Plan, call: &mut Call) -> Result<Ran, KernelError> {
        let mut session = self.session.lock().unwrap_or_else(PoisonError::into_inner);
        for (plan, call) in earlier.calls {
            let (description, timeout) = (session.describe(plan, &call)?, session.program.timeout);
            session.ask(&Request::Run(&description), timeout)?;
        }
        let (description, timeout) = (session.describe(plan, call)?, session.program.timeout);
        let (launched, _) = session.ask(&Request::Run(&description), timeout)?;
        if self.site.device == Device::Emulator && launched.is_empty() {
            // A wrapper that finds no GPU may fall back to other code, which must not pass for the kernel.
            return Err(KernelError::Unavailable("it launched no kernel, so none was judged".into()));
        }
        call_file::read(&description, call)
            .map_err(|error| KernelError::Fault(format!("it has spoilt the file of the call: {error}")))?;
        Ok(Ran { launched, converted: Vec::new() })
    }

    fn timer(&mut self, plan: Plan, call: Call, _: Clock) -> Result<Timer<'_>, KernelError> {
        let session = self.session.get_mut().unwrap_or_else(PoisonError::into_inner);
        let (description, timeout) = (session.describe(plan, &call)?, session.program.timeout);
        session.ask(&Request::Load(&description), timeout)?;
        Ok(Box::new(move |calls| {
            // A batch of several calls is one that should take a second or two.
            let (_, seconds) = session.ask(&Request::Time { calls }, timeout * calls.min(4) as u32)?;
            let time = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
            time.filter(|time| !time.is_zero()).ok_or_else(|| KernelError::Fault("it stated no time".into()))
        }))
    }
}
