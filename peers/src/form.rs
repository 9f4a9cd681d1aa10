//! The variants in which an operation can be written.

use dsconform_tensor::DType;

/// One way to write an operation in a library.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Form {
    /// The type of the large tensors.
    pub dtype: DType,
    /// Whether it takes the operation's second formulation: a fused operator, or a GEMM with its operands swapped.
    pub is_alternative: bool,
    /// Whether it rounds wherever the contract makes a later value depend on that. Timed forms skip those casts.
    pub rounds: bool,
}

impl Form {
    /// The form that keeps the contract.
    pub const CHECKED: Self = Self { dtype: DType::F32, is_alternative: false, rounds: true };

    /// The forms that a benchmark tries, to find the fastest. Those in 16 bits are less exact than the contract asks.
    pub fn timed() -> impl Iterator<Item = Self> {
        let of_type =
            |dtype| [false, true].map(|is_alternative| Self { dtype, is_alternative, rounds: false });
        [DType::F32, DType::BF16, DType::F16].into_iter().flat_map(of_type)
    }
}

impl std::fmt::Display for Form {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let variant = if self.is_alternative { ", second form" } else { "" };
        write!(formatter, "{}{variant}", self.dtype.short_name())
    }
}
