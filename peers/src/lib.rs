//! The CPU operations in libtorch and in candle: independent candidates, and the peers that speeds are held against.
//!
//! Internal to `dsconform`: this API may change in any release.

mod array;
mod candle;
mod ops;
#[cfg(feature = "torch")]
mod torch;

use dsconform_kernels::{KernelError, cpu};
use dsconform_tensor::{Call, DType};

/// A tensor library.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Library {
    /// libtorch, through tch.
    Torch,
    /// candle, with candle-nn's fused operators.
    Candle,
}

/// One way to write an operation in a library.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Form {
    /// The type of the large tensors.
    pub dtype: DType,
    /// Whether it takes the operation's second formulation: a fused operator, or products in the other order.
    pub is_alternative: bool,
    /// Whether it rounds wherever the contract makes a later value depend on that. Timed forms are spared it.
    pub rounds: bool,
}

impl Form {
    /// The form that keeps the contract.
    pub const CHECKED: Self = Self { dtype: DType::F32, is_alternative: false, rounds: true };

    /// The forms among which the fastest is sought. Those in 16 bits are less exact than the contract asks.
    pub fn timed() -> impl Iterator<Item = Self> {
        let of_type =
            |dtype| [false, true].map(|is_alternative| Self { dtype, is_alternative, rounds: false });
        [DType::F32, DType::BF16, DType::F16].into_iter().flat_map(of_type)
    }
}

impl std::fmt::Display for Form {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            formatter,
            "{}{}",
            self.dtype.short_name(),
            if self.is_alternative { ", second form" } else { "" }
        )
    }
}

/// A call whose inputs are in the library's own tensors: gathered from their pages, dequantised and converted.
pub trait Prepared {
    /// Computes the outputs, and leaves them in the library's tensors. This is all that is timed.
    fn compute(&mut self) -> anyhow::Result<()>;

    /// Writes what was last computed into the outputs of the call.
    fn store(&self, call: &mut Call) -> anyhow::Result<()>;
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

    /// Makes ready to compute `call` in `form`, on as many threads as the SIMD kernels have.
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
