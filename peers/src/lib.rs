//! The CPU operations in libtorch, candle and ggml. They are independent candidates, and the baselines for benchmarks.
//!
//! Internal to `dsconform`: this API may change in any release.

mod array;
mod candle;
mod form;
#[cfg(feature = "ggml")]
mod ggml;
mod ops;
#[cfg(feature = "torch")]
mod torch;

use dsconform_kernels::{KernelError, cpu};
use dsconform_tensor::{Call, DType};

pub use form::{Form, Storage};
pub use ops::Prepared;

/// A tensor library.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Library {
    /// libtorch, through tch.
    Torch,
    /// candle, with candle-nn's fused operators.
    Candle,
    /// ggml, as llama.cpp bundles it.
    Ggml,
}

impl Library {
    /// Whether this build has it.
    pub fn require(self) -> Result<Self, KernelError> {
        let (name, feature) = match self {
            Self::Torch if !cfg!(feature = "torch") => ("libtorch", "torch"),
            Self::Ggml if !cfg!(feature = "ggml") => ("ggml", "ggml"),
            _ => return Ok(self),
        };
        Err(KernelError::Unavailable(format!(
            "this build has no {name}: build it with `--features {feature}`"
        )))
    }

    /// Whether `op` is written in it.
    pub fn has(self, op: &str) -> bool {
        match self {
            Self::Torch | Self::Candle => cpu::kernel(op).is_ok(),
            Self::Ggml => ["mla/decode", "moe/matmul", "indexer/scores"].contains(&op),
        }
    }

    /// The forms of `op` that a benchmark tries, to find the fastest. Most are less exact than the contract asks.
    pub fn timed_forms(self, op: &str) -> Vec<Form> {
        let mut forms = Vec::from_iter(Form::timed());
        match (self, op) {
            (Self::Ggml, "mla/decode") => forms.extend(
                Form::timed()
                    .filter(|form| !form.is_alternative)
                    .map(|form| Form { storage: Storage::TransposedValues, ..form }),
            ),
            (Self::Ggml, "moe/matmul") => forms.extend(
                Form::timed()
                    .filter(|form| form.dtype == DType::F32)
                    .map(|form| Form { storage: Storage::Q8_0, ..form }),
            ),
            _ => {}
        }
        forms
    }

    /// The widest SIMD instructions that it may use, if those were fixed when it was compiled.
    pub fn instruction_set(self) -> Option<&'static str> {
        match self {
            #[cfg(feature = "ggml")]
            Self::Ggml => Some(ggml::instruction_set()),
            _ => None,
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
            #[cfg(feature = "ggml")]
            Self::Ggml => ops::graphs::prepare(op, call, form),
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
