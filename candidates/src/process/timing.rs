//! Times a program by its own clock, and checks that clock against the harness's.

use std::time::{Duration, Instant};

use dsconform_kernels::KernelError;
use dsconform_kernels::device::Clock;
use dsconform_tensor::Call;

use super::call_file;
use super::protocol::{Ability, Request, Turn};
use super::session::Session;
use crate::runner::Plan;
use crate::{Device, Timed};

/// The share of a batch, by our clock, that the program's must account for. The rest is for the messages.
const LEAST_ACCOUNTED: f64 = 0.9;
/// A busy machine can delay a message, so the clocks count as disagreeing only after this many long batches.
const LONG_BATCHES: usize = 3;
const LONG_BATCH_SECONDS: f64 = 0.5;
/// A program whose batch of this many calls is still shorter than that is not making the calls.
const MOST_CALLS: u64 = 1 << 32;
/// By how much two clocks may differ in their rates.
const DRIFT: f64 = 1.05;
const NO_GRAPH: &str =
    "cannot be captured in a CUDA graph, so its small calls are timed by events, launch overhead included";
const NO_TIMING: &str = "lacks the ability `timing`, so its inputs stay the same between timed calls";

pub(super) struct TimedProcess<'a> {
    session: &'a mut Session,
    device: Device,
    plan: Plan,
    call: Call,
    /// The number of calls in the latest batch.
    calls: u64,
    caveat: Option<&'static str>,
}

/// The seconds of one batch.
struct Batch {
    stated: f64,
    untimed: f64,
    by_our_clock: f64,
}

impl<'a> TimedProcess<'a> {
    pub fn load(
        session: &'a mut Session,
        device: Device,
        (plan, call): (Plan, Call),
        clock: Clock,
    ) -> Result<Self, KernelError> {
        session.begin(None);
        let has_timing = session.has(Ability::Timing);
        let mut load = |graph| {
            let turn = Turn { follows: false, graph, tuning: None, timed: false };
            let description = session.describe(&plan, &call, turn)?;
            session.ask(&Request::Load(&description), &call, None).map(drop)
        };
        let is_graph = has_timing && device == Device::Gpu && clock == Clock::Graph;
        let caveat = match load(is_graph) {
            Err(KernelError::Unsupported(_)) if is_graph => {
                load(false)?;
                Some(NO_GRAPH)
            }
            result => result.map(|()| (!has_timing).then_some(NO_TIMING))?,
        };
        Ok(Self { session, device, plan, call, calls: 1, caveat })
    }

    fn batch(&mut self, calls: u64) -> Result<Batch, KernelError> {
        let start = Instant::now();
        let done = self.session.ask(&Request::Time { calls }, &self.call, None)?.done;
        let by_our_clock = start.elapsed().as_secs_f64();
        let stated = done.seconds.filter(|&seconds| seconds > 0.0);
        let stated = stated.ok_or_else(|| KernelError::Fault("it reported no time".into()))?;
        let batch = Batch { stated, untimed: done.untimed.max(0.0), by_our_clock };
        if stated + batch.untimed > DRIFT * by_our_clock { Err(batch.disagreement()) } else { Ok(batch) }
    }

    /// Makes longer batches until its clock accounts for one.
    fn check_clock(&mut self) -> Result<(), KernelError> {
        let mut calls = self.calls;
        let mut long_batches = 0;
        loop {
            let batch = self.batch(calls)?;
            if batch.stated + batch.untimed >= LEAST_ACCOUNTED * batch.by_our_clock {
                return Ok(());
            }
            if batch.by_our_clock < LONG_BATCH_SECONDS && calls < MOST_CALLS {
                calls *= 2;
                continue;
            }
            long_batches += 1;
            if long_batches == LONG_BATCHES {
                return Err(batch.disagreement());
            }
        }
    }
}

impl Batch {
    fn disagreement(&self) -> KernelError {
        KernelError::Unavailable(format!(
            "its clock disagrees with the harness's: it accounts for {:.3e} s of a batch that took {:.3e} s",
            self.stated + self.untimed,
            self.by_our_clock
        ))
    }
}

impl Timed for TimedProcess<'_> {
    fn time(&mut self, calls: u64) -> Result<Duration, KernelError> {
        self.calls = calls;
        Ok(Duration::from_secs_f64(self.batch(calls)?.stated).max(Duration::from_nanos(1)))
    }

    fn finish(&mut self, call: &mut Call) -> Result<(), KernelError> {
        // A GPU's events leave out the L2 flushes, which only a program with this ability accounts for.
        if self.device == Device::Cpu || self.session.has(Ability::Timing) {
            self.check_clock()?;
        }
        let turn = Turn { follows: true, graph: false, tuning: None, timed: true };
        let description = self.session.describe(&self.plan, call, turn)?;
        self.session.ask(&Request::Run(&description), call, None)?;
        *call = call_file::read(&description, call)?;
        Ok(())
    }

    fn caveat(&self) -> Option<&'static str> {
        self.caveat
    }
}
