//! The CUDA kernels on a card, by device events.

use dsconform_conformance::Backend;
use dsconform_kernels::device::{Device, GpuDevice};
use dsconform_kernels::{KernelError, cuda};
use dsconform_tensor::Call;

use super::{Target, Timer};

/// The CUDA kernels on the first GPU.
pub(crate) struct Gpu(GpuDevice);

impl Gpu {
    pub fn open() -> Result<Self, KernelError> {
        GpuDevice::open().map(Self)
    }
}

impl Target for Gpu {
    fn backend(&self) -> Backend {
        Backend::Gpu
    }

    fn hardware(&self) -> String {
        self.0.name()
    }

    fn timer(&mut self, op: &'static str, call: Call) -> Result<Timer<'_>, KernelError> {
        let kernel = cuda::KERNELS.iter().find(|kernel| kernel.op == op);
        let kernel =
            kernel.ok_or_else(|| KernelError::Unsupported(format!("there is no kernel for {op}")))?;
        let mut prepared = kernel.prepare(&mut self.0, &call)?;
        Ok(Box::new(move |calls| (0..calls).map(|_| prepared.time()).sum()))
    }
}
