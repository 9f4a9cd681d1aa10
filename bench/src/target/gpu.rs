//! The CUDA kernels on a card, by device events.

use dsconform_conformance::{Architecture, Backend, Case, Op};
use dsconform_kernels::device::{Device, GpuDevice};
use dsconform_kernels::{KernelError, cuda};
use dsconform_tensor::Call;

use super::{Target, Timer};

/// The CUDA kernels on the first GPU.
pub(crate) struct Gpu {
    device: GpuDevice,
    asked: Option<Architecture>,
}

impl Gpu {
    /// With the default kernels, or with those for an architecture alone.
    pub fn open(asked: Option<Architecture>) -> Result<Self, KernelError> {
        Ok(Self { device: GpuDevice::open()?, asked })
    }

    pub fn is_hopper(&self) -> bool {
        self.device.properties().is_hopper
    }

    fn kernel(&self, op: &str) -> Option<&'static cuda::CudaKernel> {
        let preferred = cuda::kernels_for(op, self.device.properties(), self.asked).next();
        preferred.filter(|kernel| self.asked.is_none_or(|asked| asked == kernel.architecture))
    }
}

impl Target for Gpu {
    fn backend(&self) -> Backend {
        Backend::Gpu
    }

    fn hardware(&self) -> String {
        self.device.name()
    }

    fn architecture(&self) -> Option<Architecture> {
        self.asked
    }

    fn benchmarks(&self, op: &dyn Op) -> Vec<Case> {
        let cases = op.benchmarks().into_iter().chain(op.card_benchmarks());
        cases.filter(|_| self.kernel(op.name()).is_some()).collect()
    }

    fn timer(&mut self, op: &'static str, call: Call) -> Result<Timer<'_>, KernelError> {
        let kernel = self.kernel(op);
        let kernel =
            kernel.ok_or_else(|| KernelError::Unsupported(format!("there is no kernel for {op}")))?;
        let mut prepared = kernel.prepare(&mut self.device, &call)?;
        Ok(Box::new(move |calls| (0..calls).map(|_| prepared.time()).sum()))
    }
}
