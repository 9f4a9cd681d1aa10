//! The CPU operations in libtorch and in candle. They are independent candidates, and the baselines for benchmarks.
//!
//! Internal to `dsconform`: this API may change in any release.

mod array;
mod candle;
mod form;
mod ops;
#[cfg(feature = "torch")]
mod torch;

use dsconform_kernels::{KernelError, cpu};
use dsconform_tensor::Call;

pub use form::Form;
pub use ops::Prepared;

/// A tensor library.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Library {
    /// libtorch, through tch.
    Torch,
    /// candle, with candle-nn's fused operators.
    Candle,
}

impl Library {
    /// Whether this build has it.
    pub fn require(self) -> Result<Self, KernelError> {
        match self == Self::Torch && !cfg!(feature = "torch") {
            true => Err(KernelError::Unavailable(
                "this build has no libtorch: build it with `--features torch`".into(),
            )),
            false => Ok(self),
        }
    }

    /// Prepares to compute `call` in `form`, on as many threads as the SIMD kernels have.
    pub fn prepare(self, op: &str, call: &Call, form: Form) -> Result<Box<dyn Prepared>, KernelError> {
        (cpu::kernel(op)?.check)(call)?;
        let prepared = match self.require()? {
            #[cfg(feature = "torch")]
            Self::Torch => {
                tch::set_num_threads(rayon::current_num_threads() as i32);
                ops::prepare::<tch::Tensor>(op, call, form)
            }
            _ => ops::prepare::<candle_core::Tensor>(op, call, form),
        };
        prepared.map_err(|error| KernelError::Unavailable(format!("{error:#}")))
    }

    /// Fills the outputs of `call`.
    pub fn run(self, op: &str, call: &mut Call, form: Form) -> Result<(), KernelError> {
        let mut prepared = self.prepare(op, call, form)?;
        prepared
            .compute()
            .and_then(|()| prepared.store(call))
            .map_err(|error| KernelError::Fault(format!("{error:#}")))
    }
}
