//! Times the SIMD kernels, by the wall clock.

use std::hint::black_box;
use std::process::Command;
use std::time::{Duration, Instant};

use dsconform_conformance::{Backend, Candidate, Case, Op};
use dsconform_kernels::{KernelError, cpu};
use dsconform_reports::Platform;
use dsconform_tensor::Call;

use crate::shuffle::shuffle_inputs;
use crate::target::{Target, Timed, Timer, platform_of};

/// The CPU kernels on rayon's global pool.
pub(crate) struct Cpu(pub Box<dyn Candidate + Send>);

impl Target for Cpu {
    fn backend(&self) -> Backend {
        Backend::Cpu
    }

    fn platform(&self) -> Platform {
        let hardware = format!("{}, {}", processor(), cpu::instruction_set());
        Platform { threads: Some(rayon::current_num_threads()), ..platform_of(self.backend(), hardware) }
    }

    fn benchmarks(&self, op: &dyn Op) -> Vec<Case> {
        if cpu::kernel(op.name()).is_ok() { op.benchmarks() } else { Vec::new() }
    }

    fn timer(&mut self, op: &'static dyn Op, call: Call) -> Result<Timer<'_>, KernelError> {
        Ok(Box::new(TimedKernel { kernels: &mut *self.0, op: op.name(), call }))
    }
}

struct TimedKernel<'a> {
    kernels: &'a mut (dyn Candidate + Send),
    op: &'static str,
    call: Call,
}

impl Timed for TimedKernel<'_> {
    fn time(&mut self, calls: u64) -> Result<Duration, KernelError> {
        shuffle_inputs(&mut self.call);
        // Inside the pool the caller works too, where outside it each call would wait for a hand-over.
        rayon::scope(|_| {
            let start = Instant::now();
            for _ in 0..calls {
                self.kernels.run(self.op, black_box(&mut self.call))?;
            }
            Ok(start.elapsed())
        })
    }

    fn finish(&mut self, call: &mut Call) -> Result<(), KernelError> {
        for (own, given) in self.call.inputs.values_mut().zip(call.inputs.values()) {
            own.storage_mut().copy_from_slice(given.storage());
        }
        self.kernels.run(self.op, &mut self.call)?;
        call.clone_from(&self.call);
        Ok(())
    }
}

/// The CPU's model, or its architecture where the system does not say.
pub(super) fn processor() -> String {
    let model = if cfg!(target_os = "macos") {
        let output = Command::new("sysctl").args(["-n", "machdep.cpu.brand_string"]).output().ok();
        output.map(|output| String::from_utf8_lossy(&output.stdout).trim().to_owned())
    } else {
        std::fs::read_to_string("/proc/cpuinfo").ok().and_then(|info| model_name(&info))
    };
    model.filter(|model| !model.is_empty()).unwrap_or_else(|| std::env::consts::ARCH.to_owned())
}

/// Clouds give several generations one name, which the family and the model tell apart.
fn model_name(cpuinfo: &str) -> Option<String> {
    let field = |name: &str| {
        let mut fields = cpuinfo.lines().filter_map(|line| line.split_once(':'));
        fields.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim())
    };
    let numbers = |keys: [&str; 2]| Some(format!("({}/{})", field(keys[0])?, field(keys[1])?));
    let numbers = numbers(["cpu family", "model"]).or_else(|| numbers(["CPU implementer", "CPU part"]))?;
    Some(format!("{} {numbers}", field("model name").unwrap_or(std::env::consts::ARCH)))
}
