//! Finds which calls the built-in kernels support, by running their launchers on a device that does nothing.

use std::time::Duration;

use dsconform_kernels::cuda::kernels_for;
use dsconform_kernels::device::{Address, Clock, Device, Launch, Properties, TensorMap};
use dsconform_kernels::{KernelError, cpu};
use dsconform_tensor::Call;

use crate::{Architecture, Backend, Support};

/// The kernel of `op` on a backend: the default one, or that for `architecture`.
pub(crate) struct BuiltIn {
    pub op: &'static str,
    pub backend: Backend,
    pub architecture: Option<Architecture>,
}

impl Support for BuiltIn {
    fn objections(&self, shape_only: &Call) -> Vec<String> {
        let mut device = Planning(self.architecture.unwrap_or(Architecture::Sm80).card().into());
        let planned = match kernels_for(self.op, self.architecture).next() {
            Some(kernel) if self.backend.runs_cuda() => kernel.prepare(&mut device, shape_only).map(drop),
            _ => cpu::kernel(self.op).and_then(|kernel| (kernel.check)(shape_only)),
        };
        match planned {
            Err(KernelError::Unsupported(reason)) => vec![reason],
            Err(KernelError::Call(error)) => vec![error.0],
            _ => Vec::new(),
        }
    }
}

/// A device on which a launcher can plan, but which stores and runs nothing.
struct Planning(Properties);

impl Device for Planning {
    fn name(&self) -> String {
        "no device".to_owned()
    }

    fn properties(&self) -> Properties {
        self.0
    }

    fn allocate(&mut self, _: &str, _: usize) -> Result<Address, KernelError> {
        // This is high enough that the base address of a pool with far pages stays positive.
        Ok(1 << 40)
    }

    fn allocate_zeroed(&mut self, label: &str, bytes: usize) -> Result<Address, KernelError> {
        self.allocate(label, bytes)
    }

    fn free(&mut self, _: Address) -> Result<(), KernelError> {
        Ok(())
    }

    fn upload(&mut self, _: Address, _: &[u8]) -> Result<(), KernelError> {
        Ok(())
    }

    fn download(&mut self, _: Address, _: &mut [u8]) -> Result<(), KernelError> {
        Ok(())
    }

    fn tensor_map(&mut self, map: &TensorMap) -> Result<[u8; 128], KernelError> {
        map.encode().map_err(KernelError::Unsupported)
    }

    fn launch(&mut self, _: &[Launch]) -> Result<(), KernelError> {
        Err(KernelError::Unavailable("this device only plans".into()))
    }

    fn time(&mut self, launches: &[Launch], _: Clock, _: u64) -> Result<Duration, KernelError> {
        self.launch(launches).map(|()| Duration::ZERO)
    }
}
