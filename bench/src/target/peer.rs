//! libtorch and candle, each in the form that is fastest on the case.

use std::time::{Duration, Instant};

use dsconform_conformance::{Backend, Case, Op};
use dsconform_kernels::KernelError;
use dsconform_peers::{Form, Library, Prepared};
use dsconform_tensor::Call;

use super::cpu::processor;
use super::{Cpu, Target, Timer};

/// How long each form is tried, after its first call.
const TRIAL: Duration = Duration::from_millis(150);

/// A tensor library, on as many threads as the SIMD kernels have.
pub(crate) struct Peer {
    library: Library,
    chosen: Option<Form>,
}

impl Peer {
    pub fn open(library: Library) -> Result<Self, KernelError> {
        Ok(Self { library: library.require()?, chosen: None })
    }
}

impl Target for Peer {
    fn backend(&self) -> Backend {
        match self.library {
            Library::Torch => Backend::Torch,
            Library::Candle => Backend::Candle,
        }
    }

    fn hardware(&self) -> String {
        processor()
    }

    fn threads(&self) -> Option<usize> {
        Cpu.threads()
    }

    fn benchmarks(&self, op: &dyn Op) -> Vec<Case> {
        Cpu.benchmarks(op)
    }

    fn form(&self) -> Option<String> {
        self.chosen.map(|form| form.to_string())
    }

    fn timer(&mut self, op: &'static str, call: Call) -> Result<Timer<'_>, KernelError> {
        // A library may lack an operator in one type, as candle lacks a bf16 product.
        let tried = Form::timed().filter_map(|form| {
            let mut prepared = self.library.prepare(op, &call, form).ok()?;
            Some((shortest_call(&mut *prepared).ok()?, form, prepared))
        });
        let (_, form, mut prepared) = (tried.min_by_key(|&(elapsed, ..)| elapsed))
            .ok_or_else(|| KernelError::Unavailable("it runs in no form".into()))?;
        self.chosen = Some(form);
        Ok(Box::new(move |calls| time(&mut *prepared, calls)))
    }
}

fn time(prepared: &mut dyn Prepared, calls: u64) -> Result<Duration, KernelError> {
    let start = Instant::now();
    (0..calls)
        .try_for_each(|_| prepared.compute())
        .map_err(|error| KernelError::Fault(format!("{error:#}")))?;
    Ok(start.elapsed())
}

fn shortest_call(prepared: &mut dyn Prepared) -> Result<Duration, KernelError> {
    let (mut shortest, start) = (time(prepared, 1)?, Instant::now());
    while start.elapsed() < TRIAL {
        shortest = shortest.min(time(prepared, 1)?);
    }
    Ok(shortest)
}
