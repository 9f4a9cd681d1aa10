//! Times the CUDA kernels on a GPU, by CUDA events or in a CUDA graph.

use std::time::Duration;

use dsconform_conformance::{Architecture, Backend, Case, Op};
use dsconform_kernels::cuda::RooflinePeak;
use dsconform_kernels::device::{Clock, Device, GpuDevice, Monitor, Reading};
use dsconform_kernels::{KernelError, cuda};
use dsconform_reports::{Peaks, Platform, Timing, Work};
use dsconform_tensor::Call;

use crate::statistics::median;
use crate::target::{Target, Timed, Timer, platform_of};

/// A call with less work than this takes an H100 about 10 µs at most. The choice of a clock must not depend on a
/// measurement, or two runs could differ in it.
const TINY: Work = Work { bytes: 16 << 20, flops: 4_000_000_000, tokens: 0 };
/// The copy then moves 2 GB on an H100, far beyond its L2 cache.
const PEAK_ROUNDS: usize = 1000;
const PEAK_TRIALS: usize = 5;
/// A kernel may exceed the measured peaks by this factor: L2 is that much faster than HBM, and 4-bit MMAs than 16-bit ones.
const BEYOND_PEAKS: f64 = 4.0;

pub(super) fn clock_for(op: &dyn Op, call: &Call) -> Clock {
    let is_tiny = op.work(call).is_ok_and(|work| work.bytes < TINY.bytes && work.flops < TINY.flops);
    if is_tiny { Clock::Graph } else { Clock::Events }
}

/// The CUDA kernels on the first GPU.
pub(crate) struct Gpu {
    device: GpuDevice,
    monitor: Option<Monitor>,
    asked: Option<Architecture>,
    /// The latest timer's clock, and the GPU's state after each of its batches.
    clock: Clock,
    readings: Vec<Reading>,
    /// Each roofline peak is measured once; `None` if that failed.
    peaks: Vec<(RooflinePeak, Option<f64>)>,
}

impl Gpu {
    /// With the default kernels, or with those for an architecture alone.
    pub fn open(asked: Option<Architecture>) -> Result<Self, KernelError> {
        let device = GpuDevice::open()?;
        let readings = Vec::new();
        let peaks = Vec::new();
        Ok(Self { monitor: device.monitor(), device, asked, clock: Clock::Events, readings, peaks })
    }

    /// The default kernels, and on a Hopper GPU also those for `sm_90a`.
    pub fn open_all() -> Result<Vec<Self>, KernelError> {
        let default = Self::open(None)?;
        let hopper = default.device.properties().is_hopper.then(|| Self::open(Some(Architecture::Sm90a)));
        [Ok(default)].into_iter().chain(hopper).collect()
    }

    fn driver(&self) -> String {
        let cuda = self.device.cuda_version();
        let release = self.monitor.as_ref().and_then(Monitor::driver_release);
        release.map_or(format!("for {cuda}"), |release| format!("{release} for {cuda}"))
    }

    fn kernel(&self, op: &str) -> Option<&'static cuda::CudaKernel> {
        let preferred = cuda::kernels_for(op, self.asked).next();
        preferred.filter(|kernel| self.asked.is_none_or(|asked| asked == kernel.architecture))
    }

    /// A roofline peak, in bytes or FLOPs per second.
    fn peak(&mut self, peak: RooflinePeak) -> Option<f64> {
        if let Some(&(_, rate)) = self.peaks.iter().find(|(own, _)| *own == peak) {
            return rate;
        }
        let mut best = || {
            let (mut prepared, work) = peak.prepare(&mut self.device, usize::MAX, PEAK_ROUNDS).ok()?;
            let times =
                (0..PEAK_TRIALS).map(|_| prepared.time(Clock::Events, 1).ok()).collect::<Option<Vec<_>>>()?;
            Some(work as f64 / times.into_iter().min()?.as_secs_f64())
        };
        let rate = best();
        self.peaks.push((peak, rate));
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

    fn platform(&self) -> Platform {
        Platform { driver: Some(self.driver()), ..platform_of(self.backend(), self.device.name()) }
    }

    fn architecture(&self) -> Option<Architecture> {
        self.asked
    }

    fn benchmarks(&self, op: &dyn Op) -> Vec<Case> {
        let cases = op.benchmarks().into_iter().chain(op.gpu_benchmarks());
        cases.filter(|_| self.kernel(op.name()).is_some()).collect()
    }

    fn timer(&mut self, op: &'static dyn Op, call: Call) -> Result<Timer<'_>, KernelError> {
        let missing = || KernelError::Unsupported(format!("there is no kernel for {}", op.name()));
        let kernel = self.kernel(op.name()).ok_or_else(missing)?;
        self.clock = clock_for(op, &call);
        self.readings.clear();
        let Self { device, monitor, clock, readings, .. } = self;
        let prepared = kernel.prepare(device, &call)?;
        let monitor = monitor.as_ref();
        Ok(Box::new(TimedKernel { kernel, prepared, clock: *clock, monitor, readings }))
    }

    fn limits(&mut self) -> Option<Peaks> {
        let (memory, tensor_cores) =
            self.peak(RooflinePeak::Memory).zip(self.peak(RooflinePeak::Tensor16))?;
        Some(Peaks { bytes_per_second: BEYOND_PEAKS * memory, flops_per_second: BEYOND_PEAKS * tensor_cores })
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
        let rates = self.peak(RooflinePeak::Memory).zip(self.peak(op.domain().arithmetic));
        timing.peaks =
            rates.map(|(bytes_per_second, flops_per_second)| Peaks { bytes_per_second, flops_per_second });
    }
}
