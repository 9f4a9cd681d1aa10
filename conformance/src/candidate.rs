//! What is being judged: the candidates that compute operations.

pub use dsconform_kernels::cuda::Architecture;
use dsconform_kernels::cuda::{CudaKernel, kernels_for};
pub use dsconform_kernels::device::Card;
use dsconform_kernels::device::{Device, EmulatedDevice, GpuDevice};
use dsconform_kernels::{KernelError, cpu};
use dsconform_tensor::Call;

use crate::assembly;
use crate::ops::LAYER;
use crate::same_bytes::have_same_bytes;

/// Anything that computes operations.
pub trait Candidate {
    /// Fills the outputs of `call`, or says that it does not support it.
    fn run(&mut self, op: &str, call: &mut Call) -> Result<(), KernelError>;

    /// Runs the `earlier` calls and then `call`, keeping whatever state they leave. With `is_graph`, all have the same
    /// layout and settings, and the launches of the first are replayed for the others, as in a CUDA graph.
    fn follow(
        &mut self,
        op: &str,
        earlier: &[Call],
        _is_graph: bool,
        call: &mut Call,
    ) -> Result<(), KernelError> {
        earlier.iter().try_for_each(|own| self.run(op, &mut own.clone()))?;
        self.run(op, call)
    }
}

impl<F: FnMut(&str, &mut Call) -> Result<(), KernelError>> Candidate for F {
    fn run(&mut self, op: &str, call: &mut Call) -> Result<(), KernelError> {
        self(op, call)
    }
}

pub(crate) fn no_kernel(op: &str) -> KernelError {
    KernelError::Unsupported(format!("there is no kernel for {op}"))
}

/// Recovers the [`KernelError`] that caused `error`, keeping the context that was added to it.
pub(crate) fn kernel_error(error: anyhow::Error) -> KernelError {
    let message = format!("{error:#}");
    let is_bare = error.chain().count() == 1;
    match error.downcast() {
        Ok(own) if is_bare => own,
        Ok(KernelError::Unsupported(reason)) => KernelError::Unsupported(reason),
        Ok(KernelError::Fault(_)) => KernelError::Fault(message),
        _ => KernelError::Unavailable(message),
    }
}

/// The SIMD kernels.
pub struct CpuKernels;

impl Candidate for CpuKernels {
    fn run(&mut self, op: &str, call: &mut Call) -> Result<(), KernelError> {
        let run = cpu::kernel(op)?.run;
        let Ok(threads) = call.settings.count("threads") else { return run(call) };
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build();
        pool.map_err(|error| KernelError::Unavailable(error.to_string()))?.install(|| run(call))
    }
}

/// The CUDA kernels on one device.
pub struct CudaKernels {
    device: Box<dyn Device>,
    asked: Option<Architecture>,
    /// Whether the default kernel takes a call that the one asked for does not support.
    falls_back: bool,
}

impl CudaKernels {
    /// On the emulator, with `card`'s tensor-core arithmetic and a warp order from `seed`.
    pub fn emulated(card: Option<Card>, seed: u64) -> Self {
        Self::on(EmulatedDevice::new(card, seed))
    }

    /// On the first GPU.
    pub fn on_gpu() -> Result<Self, KernelError> {
        Ok(Self::on(GpuDevice::open()?))
    }

    pub(crate) fn on(device: impl Device + 'static) -> Self {
        Self { device: Box::new(device), asked: None, falls_back: true }
    }

    /// With the kernels for `architecture` in place of the default ones, wherever an operation has one.
    pub fn asking_for(self, architecture: Option<Architecture>) -> Self {
        Self { asked: architecture, falls_back: architecture.is_none(), ..self }
    }

    fn with_kernel(
        &mut self,
        op: &str,
        mut work: impl FnMut(&CudaKernel, &mut dyn Device) -> Result<(), KernelError>,
    ) -> Result<(), KernelError> {
        let mut result = Err(no_kernel(op));
        for kernel in kernels_for(op, self.asked) {
            result = work(kernel, &mut *self.device);
            if !(self.falls_back && matches!(result, Err(KernelError::Unsupported(_)))) {
                break;
            }
        }
        result
    }
}

impl Candidate for CudaKernels {
    fn run(&mut self, op: &str, call: &mut Call) -> Result<(), KernelError> {
        if op != LAYER {
            return self.with_kernel(op, |kernel, device| kernel.run(device, call));
        }
        if self.asked == Some(Architecture::Sm90a) && !self.device.properties().is_hopper {
            return Err(KernelError::Unsupported("the GPU is not a Hopper".into()));
        }
        let fell_back = std::mem::replace(&mut self.falls_back, true);
        let result = assembly::forward(&mut |op, step| self.run(op, step), call);
        self.falls_back = fell_back;
        result.map_err(kernel_error)
    }

    fn follow(
        &mut self,
        op: &str,
        earlier: &[Call],
        is_graph: bool,
        call: &mut Call,
    ) -> Result<(), KernelError> {
        let Some((captured, replayed)) = earlier.split_first().filter(|_| is_graph) else {
            earlier.iter().try_for_each(|own| self.run(op, &mut own.clone()))?;
            return self.run(op, call);
        };
        self.with_kernel(op, |kernel, device| {
            let mut prepared = kernel.prepare(device, captured)?;
            prepared.run()?;
            for next in replayed.iter().chain([&*call]) {
                prepared.refill(next)?;
                prepared.run()?;
            }
            kernel.declare(call);
            prepared.download(call)
        })
    }
}

/// The same kernels under several warp orders, which must give bitwise identical results.
pub(crate) struct Unanimous(pub(crate) Vec<CudaKernels>);

impl Candidate for Unanimous {
    fn run(&mut self, op: &str, call: &mut Call) -> Result<(), KernelError> {
        let untouched = call.clone();
        let (first, others) = self.0.split_first_mut().ok_or_else(|| no_kernel(op))?;
        first.run(op, call)?;
        for other in others {
            let mut again = untouched.clone();
            other.run(op, &mut again)?;
            if !have_same_bytes(call, &again) {
                return Err(KernelError::Fault(
                    "its results differ from run to run, with the order of the warps".into(),
                ));
            }
        }
        Ok(())
    }

    fn follow(
        &mut self,
        op: &str,
        earlier: &[Call],
        is_graph: bool,
        call: &mut Call,
    ) -> Result<(), KernelError> {
        self.0.first_mut().ok_or_else(|| no_kernel(op))?.follow(op, earlier, is_graph, call)
    }
}
