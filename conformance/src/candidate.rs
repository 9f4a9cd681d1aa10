//! What is being judged: the backends of `check`, and the candidates that compute operations.

use std::str::FromStr;

use dsconform_kernels::{KernelError, cpu};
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

/// The name of a card.
pub type Card = u8;

/// The CUDA kernels, which have no device yet.
pub struct CudaKernels;

impl CudaKernels {
    /// Always an error.
    pub fn on_gpu() -> Result<Self, KernelError> {
        Err(KernelError::Unavailable("there is no CUDA device yet".to_owned()))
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
    pub(crate) fn candidate(
        self,
        _card: Option<Card>,
        _seed: u64,
    ) -> Result<Box<dyn Candidate>, KernelError> {
        Ok(match self {
            Self::Cpu => Box::new(CpuKernels),
            _ => return Err(KernelError::Unavailable(format!("{self} has no kernels"))),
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
