//! Runs a candidate in a process of its own. A crash or a hang costs one case, and the next case gets a new process.

mod binding;
mod call_file;
mod child;
mod credit;
mod emulation;
mod pool;
mod program;
mod protocol;
mod reference;
mod session;
mod timing;

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use anyhow::Result;
use dsconform_emulator::ChosenBlocks;
use dsconform_kernels::KernelError;
use dsconform_kernels::device::{Card, Clock};
use dsconform_tensor::{Call, Generator};

use crate::runner::{Earlier, Plan, Runner};
use crate::{Conditions, Device, Launched, Manifest, Ran, Site, Timer, Tunings};
pub(crate) use binding::{Binding, Expression};
use credit::Tracer;
use pool::{MOST_PROCESSES, Pool};
pub(crate) use program::Program;
use protocol::{Ability, Opening, PROTOCOL, Request, Turn};
pub use reference::Reference;
use session::{Answer, Session};
use timing::TimedProcess;

/// The warp instructions that one call may spend on further autotuner configurations. They take a few seconds.
const TUNING_BUDGET: u64 = 40_000_000;
/// Far above any real autotuner.
const MOST_TUNINGS: usize = 4096;
/// What a call costs apart from its launches, in the same unit: this much, and one for every few bytes.
const CALL_COST: u64 = 200_000;
const BYTES_PER_INSTRUCTION: u64 = 32;

/// Keeps a process alive, or several for Triton on the emulator, which spends most of its time compiling on one core.
pub(crate) struct Supervisor {
    site: Site,
    seed: u64,
    /// The outputs that are not judged.
    omits: Vec<String>,
    pool: Pool,
    has_begun: AtomicBool,
}

impl Supervisor {
    /// Starts `program` for an operation whose calls have these names.
    pub fn start(
        program: &Program,
        manifest: &Manifest,
        op: &'static str,
        names: &[&str],
        Conditions { card, seed, is_timed }: Conditions,
    ) -> Result<Self> {
        // Triton has no E4M3 on an A100.
        let card = card.unwrap_or(Card::H100);
        let names = names.iter().map(|&name| name.to_owned()).collect();
        let opening = Opening {
            protocol: PROTOCOL,
            op,
            names,
            device: manifest.device,
            card,
            gpu: card.into(),
            seed,
            is_timed,
        };
        let since = Instant::now();
        let (session, mut site) = Session::start(program, opening)?;
        if site.device == Device::Emulator {
            site.hardware = Some(format!("an emulated {}", card.to_string().to_uppercase()));
        }
        let processes = if program.is_python && site.device == Device::Emulator { MOST_PROCESSES } else { 1 };
        let spare = (1..processes).map(|_| session.twin()).collect::<Result<_>>()?;
        let pool = Pool::new(session, spare, since.elapsed());
        Ok(Self { site, seed, omits: manifest.allowances().omits, pool, has_begun: AtomicBool::new(false) })
    }

    /// Skips a call that needs an ability which the program has not declared.
    fn admit(&self, session: &Session, earlier: &Earlier, call: &Call) -> Result<(), KernelError> {
        let lacks = |ability: &str, use_: &str| {
            Err(KernelError::Unsupported(format!("{use_} needs the ability `{ability}` of the protocol")))
        };
        if call_file::has_shape_only(call) && !session.has(Ability::ShapeOnly) {
            return lacks("hollow", "a tensor of serving size");
        }
        // On a CPU there is nothing to capture, so the calls are simply made.
        if earlier.is_graph && self.site.device != Device::Cpu && !session.has(Ability::Graphs) {
            return lacks("graphs", "a CUDA graph replay");
        }
        Ok(())
    }

    fn run_in(
        &self,
        session: &mut Session,
        earlier: Earlier,
        plan: Plan,
        call: &mut Call,
    ) -> Result<Ran, KernelError> {
        self.admit(session, &earlier, call)?;
        let threads = call.settings.count("threads").ok().filter(|_| self.site.device == Device::Cpu);
        session.begin(threads);
        let is_first = !self.has_begun.swap(true, Ordering::Relaxed);
        let calls = earlier.calls.len() + 1;
        let tuning = Some(tuning(self.seed, call));
        let turn = |index: usize| Turn { follows: index > 0, graph: earlier.is_graph, tuning, timed: false };
        for (index, (plan, call)) in earlier.calls.iter().enumerate() {
            let description = session.describe(plan, call, turn(index))?;
            session.ask(&Request::Run(&description), call, None).map_err(|error| match error {
                KernelError::Fault(fault) => {
                    KernelError::Fault(format!("in call {} of {calls}: {fault}", index + 1))
                }
                other => other,
            })?;
        }
        let is_emulated = self.site.device == Device::Emulator;
        let mut tracer = (is_emulated && !session.has(Ability::DataFlow)).then(|| Tracer::of(call));
        let description = session.describe(&plan, call, turn(calls - 1))?;
        let Answer { launched, done } = session.ask(&Request::Run(&description), call, tracer.as_mut())?;
        let finished = call_file::read(&description, call)?;
        // Most outputs of a sample are never written, and none is judged.
        if is_emulated && !matches!(ChosenBlocks::of(&call.settings), Some(ChosenBlocks::Sample { .. })) {
            credit::require((&launched, &done), tracer.as_ref(), [call, &finished], &self.omits)?;
        }
        *call = finished;

        // The first call may be its only one, as in the replay of a failure, so it tries every configuration.
        let most = if is_first { MOST_TUNINGS } else { affordable_tunings(calls, call, &launched) };
        let tunings = Tunings { count: done.tunings.min(most), ran: done.tuning };
        Ok(Ran { launched, converted: done.converted, tunings, ..Ran::default() })
    }
}

/// The autotuner configuration for `call`. Calls start at different ones, since a large call cannot try them all.
fn tuning(seed: u64, call: &Call) -> u64 {
    let settings = Vec::from_iter(call_file::own_settings(call));
    let first = Generator::new(seed, &format!("{:?}{settings:?}", call.inputs)).word() >> 32;
    first + Tunings::asked(&call.settings) as u64
}

/// How many configurations a run of `calls` calls like `call` can afford to try.
fn affordable_tunings(calls: usize, call: &Call, launched: &[Launched]) -> usize {
    let instructions = launched.iter().map(|own| own.counters.warp_instructions).sum::<u64>();
    let cost = CALL_COST + instructions + call_file::held_bytes(call) as u64 / BYTES_PER_INSTRUCTION;
    1 + (TUNING_BUDGET / cost) as usize / calls
}

impl Runner for Supervisor {
    fn site(&self) -> Site {
        self.site.clone()
    }

    fn run(&self, earlier: Earlier, plan: Plan, call: &mut Call) -> Result<Ran, KernelError> {
        let mut session = self.pool.lease();
        session.emulation.note_hazards(&plan.waivers);
        let result = self.run_in(&mut session, earlier, plan, call);
        Ran::with_hazards(result, session.emulation.take_hazards())
    }

    fn timer(&mut self, plan: Plan, call: Call, clock: Clock) -> Result<Timer<'_>, KernelError> {
        Ok(Box::new(TimedProcess::load(self.pool.exclusive(), self.site.device, (plan, call), clock)?))
    }
}
