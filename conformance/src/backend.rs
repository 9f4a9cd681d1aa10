//! The backends of `check`, and the candidates that each one runs.

use std::str::FromStr;

use dsconform_kernels::cuda::CudaKernel;
use dsconform_kernels::device::EmulatedDevice;
use dsconform_kernels::{KernelError, cpu, cuda};
use dsconform_peers::{Form, Library};
use dsconform_tensor::Call;

use crate::candidate::Unanimous;
use crate::ops::LAYER;
use crate::{Architecture, Candidate, Card, CpuKernels, CudaKernels};

/// How a backend's kernels are run.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Conditions {
    pub(crate) card: Option<Card>,
    pub(crate) seed: u64,
    pub(crate) architecture: Option<Architecture>,
    /// How often a CUDA kernel runs each call. The emulator schedules its warps in a different order each time.
    pub(crate) runs: u64,
}

/// The name of a case on a kernel: one that is not the default has its architecture ahead of the label.
pub fn with_architecture(case: &str, architecture: Option<Architecture>) -> String {
    match architecture.zip(case.rsplit_once('/')) {
        Some((architecture, (op, label))) => format!("{op}/{}/{label}", architecture.name()),
        None => case.to_owned(),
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
    /// The same operations in libtorch, on the CPU. It needs the cargo feature `torch`.
    Torch,
    /// The same operations in candle, on the CPU.
    Candle,
    /// Attention, the experts' GEMM and the indexer's scores in ggml, on the CPU. It needs the cargo feature `ggml`.
    Ggml,
    /// The kernels of your own that are named in `CheckOptions::candidates`.
    Candidate,
}

impl Backend {
    pub(crate) const ALL: [Self; 9] = [
        Self::Golden,
        Self::Reference,
        Self::Gpu,
        Self::Emulator,
        Self::Cpu,
        Self::Torch,
        Self::Candle,
        Self::Ggml,
        Self::Candidate,
    ];

    /// The name on the command line and in reports.
    pub fn name(self) -> &'static str {
        ["golden", "reference", "gpu", "emulator", "cpu", "torch", "candle", "ggml", "candidate"]
            [self as usize]
    }

    pub(crate) fn runs_cuda(self) -> bool {
        matches!(self, Self::Gpu | Self::Emulator)
    }

    /// Whether it is another library, which runs only when it is named.
    #[doc(hidden)]
    pub fn is_peer(self) -> bool {
        self.library().is_some()
    }

    fn library(self) -> Option<Library> {
        match self {
            Self::Torch => Some(Library::Torch),
            Self::Candle => Some(Library::Candle),
            Self::Ggml => Some(Library::Ggml),
            _ => None,
        }
    }

    /// The kernels that it has for `op`: `None` for the default one, and the others by their architecture.
    pub(crate) fn kernels_of(self, op: &str) -> Vec<Option<Architecture>> {
        match self {
            Self::Golden | Self::Reference | Self::Candidate => Vec::new(),
            Self::Gpu | Self::Emulator => {
                let has_hopper = |kernel: &CudaKernel| {
                    kernel.architecture == Architecture::Sm90a && (kernel.op == op || op == LAYER)
                };
                [None]
                    .into_iter()
                    .chain(cuda::KERNELS.iter().any(has_hopper).then_some(Some(Architecture::Sm90a)))
                    .collect()
            }
            Self::Cpu => Vec::from_iter(cpu::kernel(op).is_ok().then_some(None)),
            Self::Torch | Self::Candle | Self::Ggml => {
                Vec::from_iter(self.library().filter(|library| library.has(op)).map(|_| None))
            }
        }
    }

    /// The kernels of this backend, if it has any.
    pub(crate) fn candidate(self, conditions: Conditions) -> Result<Box<dyn Candidate>, KernelError> {
        let Conditions { card, seed, architecture, runs } = conditions;
        let cuda = |order| {
            let emulated =
                || EmulatedDevice::in_order(card.or(architecture.map(Architecture::card)), seed, order);
            let kernels =
                if self == Self::Gpu { CudaKernels::on_gpu()? } else { CudaKernels::on(emulated()) };
            Ok(kernels.asking_for(architecture))
        };
        Ok(match self {
            Self::Gpu | Self::Emulator => {
                Box::new(Unanimous((0..runs).map(cuda).collect::<Result<_, KernelError>>()?))
            }
            Self::Cpu => Box::new(CpuKernels),
            _ => {
                let library = self
                    .library()
                    .ok_or_else(|| KernelError::Unavailable(format!("{self} has no kernels")))?;
                library.require()?;
                Box::new(move |op: &str, call: &mut Call| library.run(op, call, Form::CHECKED))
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
