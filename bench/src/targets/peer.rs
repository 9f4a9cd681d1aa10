//! Times libtorch, candle and ggml, each in the dtype and formulation that is fastest on the case.

use std::time::{Duration, Instant};

use dsconform_conformance::{Backend, Case, Op, Tier};
use dsconform_kernels::KernelError;
use dsconform_peers::{Form, Library, Prepared};
use dsconform_reports::{Platform, Timing};
use dsconform_tensor::{Call, DType};

use super::cpu;
use crate::target::{Target, Timed, Timer, platform_of};

/// How long each form is tried, after its first call.
const TRIAL: Duration = Duration::from_millis(100);

/// A tensor library, on as many threads as the SIMD kernels have.
pub(crate) struct Peer {
    library: Library,
    tries_all_types: bool,
    chosen: Option<Form>,
}

impl Peer {
    pub fn open(library: Library, tier: Tier) -> Result<Self, KernelError> {
        // On x86 candle's 16-bit forms are its slowest, and trying them would take a third of the quick tier.
        let tries_all_types = tier != Tier::Quick || library != Library::Candle;
        Ok(Self { library: library.require()?, tries_all_types, chosen: None })
    }
}

impl Target for Peer {
    fn backend(&self) -> Backend {
        match self.library {
            Library::Torch => Backend::Torch,
            Library::Candle => Backend::Candle,
            Library::Ggml => Backend::Ggml,
        }
    }

    fn platform(&self) -> Platform {
        let mut hardware = cpu::processor();
        hardware.extend(self.library.instruction_set().map(|name| format!(", {name}")));
        Platform { threads: Some(rayon::current_num_threads()), ..platform_of(self.backend(), hardware) }
    }

    fn benchmarks(&self, op: &dyn Op) -> Vec<Case> {
        if self.library.has(op.name()) { op.benchmarks() } else { Vec::new() }
    }

    fn describe(&mut self, _: &dyn Op, timing: &mut Timing) {
        timing.form = self.chosen.map(|form| form.to_string());
    }

    fn timer(&mut self, op: &'static dyn Op, call: Call) -> Result<Timer<'_>, KernelError> {
        let mut forms = self.library.timed_forms(op.name());
        forms.retain(|form| self.tries_all_types || form.dtype == DType::F32);
        // A library may lack an operator in one type, as candle lacks a bf16 matmul.
        let tried = forms.into_iter().filter_map(|form| {
            let mut prepared = self.library.prepare(op.name(), &call, form).ok()?;
            Some((shortest_call(&mut *prepared).ok()?, form, prepared))
        });
        let (_, form, prepared) = (tried.min_by_key(|&(elapsed, ..)| elapsed))
            .ok_or_else(|| KernelError::Unavailable("it runs in no form".into()))?;
        self.chosen = Some(form);
        Ok(Box::new(TimedPeer(prepared)))
    }
}

struct TimedPeer(Box<dyn Prepared>);

impl Timed for TimedPeer {
    fn time(&mut self, calls: u64) -> Result<Duration, KernelError> {
        time(&mut *self.0, calls)
    }

    fn finish(&mut self, _: &mut Call) -> Result<(), KernelError> {
        Err(KernelError::Unsupported("a peer is timed in forms that are not judged".into()))
    }
}

fn time(prepared: &mut dyn Prepared, calls: u64) -> Result<Duration, KernelError> {
    let start = Instant::now();
    for _ in 0..calls {
        prepared.compute().map_err(|error| KernelError::Fault(format!("{error:#}")))?;
    }
    Ok(start.elapsed())
}

fn shortest_call(prepared: &mut dyn Prepared) -> Result<Duration, KernelError> {
    let mut shortest = time(prepared, 1)?;
    let start = Instant::now();
    while start.elapsed() < TRIAL {
        shortest = shortest.min(time(prepared, 1)?);
    }
    Ok(shortest)
}
