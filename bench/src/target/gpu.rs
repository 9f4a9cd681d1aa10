//! The CUDA kernels on a card, by device events.

use std::time::Duration;

use dsconform_conformance::{Architecture, Backend, Case, Op};
use dsconform_kernels::cuda::Roof;
use dsconform_kernels::device::{Clock, Device, GpuDevice, Monitor, Reading};
use dsconform_kernels::{KernelError, cuda};
use dsconform_reports::{Roofs, Timing, Work};
use dsconform_tensor::Call;

use super::{Target, Timed, Timer};
use crate::statistics::median;

/// A call with less work than this takes an H100 about 10 µs at most. The choice of a clock must not depend on a
/// measurement, or two runs could differ in it.
const TINY: Work = Work { bytes: 16 << 20, flops: 4_000_000_000, tokens: 0 };
/// The copy then moves 2 GB on an H100, far beyond its L2 cache.
const ROOF_ROUNDS: usize = 1000;
const ROOF_TRIALS: usize = 5;
/// L2 over memory, whose writes it absorbs, and 4-bit tensor cores over 16-bit ones.
const BEYOND_ROOFS: f64 = 4.0;

pub(super) fn clock_for(op: &dyn Op, call: &Call) -> Clock {
    let is_tiny = op.work(call).is_ok_and(|work| work.bytes < TINY.bytes && work.flops < TINY.flops);
    if is_tiny { Clock::Graph } else { Clock::Events }
}

/// The CUDA kernels on the first GPU.
pub(crate) struct Gpu {
    device: GpuDevice,
    monitor: Option<Monitor>,
    asked: Option<Architecture>,
    /// Of the latest timer: its clock, and the card after each batch.
    clock: Clock,
    readings: Vec<Reading>,
    /// Each is measured once; `None` if that failed.
    roofs: Vec<(Roof, Option<f64>)>,
}

impl Gpu {
    /// With the default kernels, or with those for an architecture alone.
    pub fn open(asked: Option<Architecture>) -> Result<Self, KernelError> {
        let device = GpuDevice::open()?;
        let readings = Vec::new();
        let roofs = Vec::new();
        Ok(Self { monitor: device.monitor(), device, asked, clock: Clock::Events, readings, roofs })
    }

    pub fn is_hopper(&self) -> bool {
        self.device.properties().is_hopper
    }

    fn kernel(&self, op: &str) -> Option<&'static cuda::CudaKernel> {
        let preferred = cuda::kernels_for(op, self.device.properties(), self.asked).next();
        preferred.filter(|kernel| self.asked.is_none_or(|asked| asked == kernel.architecture))
    }

    /// Bytes or operations in a second.
    fn roof(&mut self, roof: Roof) -> Option<f64> {
        if let Some(&(_, rate)) = self.roofs.iter().find(|(own, _)| *own == roof) {
            return rate;
        }
        let mut best = || {
            let (mut prepared, work) = roof.prepare(&mut self.device, usize::MAX, ROOF_ROUNDS).ok()?;
            let times =
                (0..ROOF_TRIALS).map(|_| prepared.time(Clock::Events, 1).ok()).collect::<Option<Vec<_>>>()?;
            Some(work as f64 / times.into_iter().min()?.as_secs_f64())
        };
        let rate = best();
        self.roofs.push((roof, rate));
        rate
    }
}

struct TimedKernel<'a> {
    kernel: &'static cuda::CudaKernel,
    prepared: cuda::Prepared<'a>,
    clock: Clock,
    monitor: Option<&'a Monitor>,
    readings: &'a mut Vec<Reading>,
}

impl Timed for TimedKernel<'_> {
    fn time(&mut self, calls: u64) -> Result<Duration, KernelError> {
        let elapsed = self.prepared.time(self.clock, calls)?;
        self.readings.extend(self.monitor.and_then(Monitor::read));
        Ok(elapsed)
    }

    fn finish(&mut self, call: &mut Call) -> Result<(), KernelError> {
        self.prepared.refill(call)?;
        self.prepared.run()?;
        self.kernel.declare(call);
        self.prepared.download(call)
    }
}

impl Target for Gpu {
    fn backend(&self) -> Backend {
        Backend::Gpu
    }

    fn hardware(&self) -> String {
        self.device.name()
    }

    fn driver(&self) -> Option<String> {
        let cuda = self.device.cuda_version();
        let release = self.monitor.as_ref().and_then(Monitor::driver_release);
        Some(release.map_or(format!("for {cuda}"), |release| format!("{release} for {cuda}")))
    }

    fn architecture(&self) -> Option<Architecture> {
        self.asked
    }

    fn benchmarks(&self, op: &dyn Op) -> Vec<Case> {
        let cases = op.benchmarks().into_iter().chain(op.card_benchmarks());
        cases.filter(|_| self.kernel(op.name()).is_some()).collect()
    }

    fn timer(&mut self, op: &'static dyn Op, call: Call) -> Result<Timer<'_>, KernelError> {
        let kernel = self.kernel(op.name());
        let kernel = kernel
            .ok_or_else(|| KernelError::Unsupported(format!("there is no kernel for {}", op.name())))?;
        self.clock = clock_for(op, &call);
        self.readings.clear();
        let Self { device, monitor, clock, readings, .. } = self;
        let prepared = kernel.prepare(device, &call)?;
        let monitor = monitor.as_ref();
        Ok(Box::new(TimedKernel { kernel, prepared, clock: *clock, monitor, readings }))
    }

    fn limits(&mut self) -> Option<Roofs> {
        let (memory, tensor_cores) = self.roof(Roof::Memory).zip(self.roof(Roof::Tensor16))?;
        Some(Roofs { bytes_per_second: BEYOND_ROOFS * memory, flops_per_second: BEYOND_ROOFS * tensor_cores })
    }

    fn describe(&mut self, op: &dyn Op, timing: &mut Timing) {
        timing.form = Some(if self.clock == Clock::Graph { "graph" } else { "events" }.to_owned());
        // The earlier readings are of the warm-up.
        let readings = &self.readings[self.readings.len().saturating_sub(timing.samples)..];
        if !readings.is_empty() {
            let throttled = readings.iter().filter(|reading| reading.is_throttled).count();
            timing.throttled = Some(throttled as f64 / readings.len() as f64);
            timing.pace =
                vec![median(&Vec::from_iter(readings.iter().map(|reading| f64::from(reading.megahertz))))];
        }
        let rates = self.roof(Roof::Memory).zip(self.roof(op.domain().arithmetic));
        timing.roofs =
            rates.map(|(bytes_per_second, flops_per_second)| Roofs { bytes_per_second, flops_per_second });
    }
}
