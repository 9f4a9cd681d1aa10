//! What is being judged: the backends of `check`, and the candidates that compute operations.

use std::str::FromStr;

pub use dsconform_kernels::device::Card;
use dsconform_kernels::device::{Device, EmulatedDevice, GpuDevice};
use dsconform_kernels::{KernelError, cpu, cuda};
use dsconform_tensor::Call;

/// Anything that computes operations.
pub trait Candidate {
    /// Fills the outputs of `call`, or says that it does not support it.
    fn run(&mut self, op: &str, call: &mut Call) -> Result<(), KernelError>;
}

impl<F: FnMut(&str, &mut Call) -> Result<(), KernelError>> Candidate for F {
    fn run(&mut self, op: &str, call: &mut Call) -> Result<(), KernelError> {
        self(op, call)
    }
}

fn no_kernel(op: &str) -> KernelError {
    KernelError::Unsupported(format!("there is no kernel for {op}"))
}

/// The SIMD kernels.
pub struct CpuKernels;

impl Candidate for CpuKernels {
    fn run(&mut self, op: &str, call: &mut Call) -> Result<(), KernelError> {
        (cpu::KERNELS.iter().find(|kernel| kernel.op == op).ok_or_else(|| no_kernel(op))?.run)(call)
    }
}

/// The CUDA kernels on one device.
pub struct CudaKernels(Box<dyn Device>);

impl CudaKernels {
    /// On the emulator, with `card`'s tensor-core arithmetic and a warp order from `seed`.
    pub fn emulated(card: Option<Card>, seed: u64) -> Self {
        Self(Box::new(EmulatedDevice::new(card, seed)))
    }

    /// On the first GPU.
    pub fn on_gpu() -> Result<Self, KernelError> {
        Ok(Self(Box::new(GpuDevice::open()?)))
    }
}

impl Candidate for CudaKernels {
    fn run(&mut self, op: &str, call: &mut Call) -> Result<(), KernelError> {
        cuda::KERNELS
            .iter()
            .find(|kernel| kernel.op == op)
            .ok_or_else(|| no_kernel(op))?
            .run(&mut *self.0, call)
    }
}

/// A column of `check`'s table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// The reference against traces of upstream engines.
    Golden,
    /// The reference against laws that it must obey.
    Reference,
    /// The CUDA kernels on a GPU.
    Gpu,
    /// The CUDA kernels' PTX on the emulator.
    Emulator,
    /// The SIMD kernels.
    Cpu,
}

impl Backend {
    pub(crate) const ALL: [Self; 5] = [Self::Golden, Self::Reference, Self::Gpu, Self::Emulator, Self::Cpu];

    /// The name on the command line and in reports.
    pub fn name(self) -> &'static str {
        ["golden", "reference", "gpu", "emulator", "cpu"][self as usize]
    }

    /// The kernels of this backend, if it has any.
    pub(crate) fn candidate(self, card: Option<Card>, seed: u64) -> Result<Box<dyn Candidate>, KernelError> {
        Ok(match self {
            Self::Gpu => Box::new(CudaKernels::on_gpu()?),
            Self::Emulator => Box::new(CudaKernels::emulated(card, seed)),
            Self::Cpu => Box::new(CpuKernels),
            Self::Golden | Self::Reference => {
                return Err(KernelError::Unavailable(format!("{self} has no kernels")));
            }
        })
    }
}

impl std::fmt::Display for Backend {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.pad(self.name())
    }
}

impl FromStr for Backend {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        (Self::ALL.into_iter().find(|backend| backend.name().eq_ignore_ascii_case(text))).ok_or_else(|| {
            format!("this build has no backend `{text}`; it has {}", Self::ALL.map(Self::name).join(", "))
        })
    }
}
