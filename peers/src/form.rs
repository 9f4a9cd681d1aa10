//! The variants in which an operation can be written.

use dsconform_tensor::DType;

/// One way to write an operation in a library.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Form {
    /// The type of the large tensors.
    pub dtype: DType,
    /// How the largest of them is stored.
    pub storage: Storage,
    /// Whether it takes the operation's second formulation: a fused operator, or a GEMM with its operands swapped.
    pub is_alternative: bool,
    /// Whether it rounds wherever the contract makes a later value depend on that. Timed forms skip those casts.
    pub rounds: bool,
}

/// How a form stores its largest tensor. Only ggml has a choice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Storage {
    /// In the form's type, a row after another.
    Plain,
    /// The experts' weights as blocks of 32 signed bytes with a scale, which is about the size of FP8.
    Q8_0,
    /// The KV cache with a transposed copy of its values, which spares attention a transpose.
    TransposedValues,
}

impl Form {
    /// The form that keeps the contract.
    pub const CHECKED: Self =
        Self { dtype: DType::F32, storage: Storage::Plain, is_alternative: false, rounds: true };

    /// The forms that a benchmark tries in every library.
    pub(crate) fn timed() -> impl Iterator<Item = Self> {
        let of_type = |dtype| {
            [false, true].map(|is_alternative| Self { dtype, is_alternative, rounds: false, ..Self::CHECKED })
        };
        [DType::F32, DType::BF16, DType::F16].into_iter().flat_map(of_type)
    }
}

impl std::fmt::Display for Form {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let variant = if self.is_alternative { ", second form" } else { "" };
        let dtype = self.dtype.short_name();
        match self.storage {
            Storage::Plain => write!(formatter, "{dtype}{variant}"),
            Storage::Q8_0 => write!(formatter, "q8_0{variant}"),
            Storage::TransposedValues => write!(formatter, "{dtype}, transposed V{variant}"),
        }
    }
}
