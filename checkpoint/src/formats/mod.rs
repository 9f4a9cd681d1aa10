//! The formats that weights are stored in. Each is a file that implements [`Format`], and a row of [`RECOGNIZERS`].

mod blocks;
mod format;
mod fp8;
mod integer;
mod minifloat;
mod mxfp4;
mod nvfp4;
mod packed;
mod parts;
mod plain;
mod scaled_floats;

use std::fmt;

use dsconform_reference::Role;
use dsconform_tensor::DType;

use crate::declared::USUAL_BLOCK;
use crate::error::{CheckpointError, Result};
use crate::ggml::BlockType;
pub use format::{Activations, Calibrated};
pub(crate) use format::{Format, QUANTIZER_ARITHMETIC};
pub(crate) use fp8::Fp8;
use integer::Integer;
use mxfp4::Mxfp4;
pub(crate) use nvfp4::Nvfp4;
pub(crate) use parts::Parts;

/// How a weight is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum WeightFormat {
    /// Unquantised values.
    Plain(DType),
    /// FP8 with a scale for each block, channel or tensor.
    Fp8(Fp8),
    /// MXFP4 in safetensors. V4's experts use it.
    Mxfp4,
    /// NVFP4 in safetensors.
    Nvfp4(Nvfp4),
    /// The integers of compressed-tensors, MLX, GPTQ or AWQ.
    Integer(Integer),
    /// One of ggml's quantised types.
    Blocks(BlockType),
}

/// Gives the format of a weight's tensors, if it is its own. An error says that they are its own, but unusable.
type Recognizer = fn(&Parts) -> Result<Option<WeightFormat>>;

/// The first that gives a format applies.
const RECOGNIZERS: &[Recognizer] = &[
    |parts| Ok(parts.values.entry.blocks.map(WeightFormat::Blocks)),
    |parts| Ok(plain::recognize(parts)?.map(WeightFormat::Plain)),
    |parts| Ok(Fp8::recognize(parts)?.map(WeightFormat::Fp8)),
    |parts| Ok(Nvfp4::recognize(parts)?.map(WeightFormat::Nvfp4)),
    |parts| Ok(Mxfp4::recognize(parts).then_some(WeightFormat::Mxfp4)),
    |parts| Ok(Integer::recognize(parts)?.map(WeightFormat::Integer)),
];

impl WeightFormat {
    /// The side of a block that spans any matrix.
    pub const WHOLE: usize = crate::matrix::WHOLE;
    /// bfloat16.
    pub const BF16: Self = Self::Plain(DType::BF16);
    /// FP8 as V3 publishes it.
    pub const FP8: Self = Self::fp8(USUAL_BLOCK, false);
    /// FP8 with a power-of-two scale for each 32 inputs of a row. V4.1's Engram tables use it.
    pub const MXFP8: Self = Self::Fp8(Fp8::MX);
    /// NVFP4 for both weights and activations.
    pub const NVFP4: Self = Self::nvfp4(16, true);

    /// FP8 in blocks of so many rows and columns, whose scales may be powers of two.
    pub const fn fp8(block: [usize; 2], power_of_two: bool) -> Self {
        Self::Fp8(Fp8 { block, power_of_two })
    }

    /// NVFP4 in groups of so many inputs, with or without calibrated input scales.
    pub const fn nvfp4(group: usize, activations: bool) -> Self {
        Self::Nvfp4(Nvfp4 { group, activations })
    }

    pub(crate) fn kind(&self) -> &dyn Format {
        match self {
            Self::Plain(dtype) => dtype,
            Self::Fp8(format) => format,
            Self::Mxfp4 => &Mxfp4,
            Self::Nvfp4(format) => format,
            Self::Integer(format) => format,
            Self::Blocks(format) => format,
        }
    }

    /// The format of `parts`, whose shapes then fit it.
    pub(crate) fn of(parts: &Parts) -> Result<Self> {
        let found = RECOGNIZERS.iter().find_map(|recognize| recognize(parts).transpose());
        let format = found.unwrap_or_else(|| Err(unrecognized(parts)))?;
        let of_integers = [parts.zero_points, parts.offsets, parts.group_index].into_iter().flatten().next();
        if of_integers.is_some() && !matches!(format, Self::Integer(_)) {
            return Err(parts.refuse(&format!("asymmetric or reordered {format}")));
        }
        format.kind().check(parts).map(|()| format)
    }

    /// Whether it is anything but plain values.
    pub fn is_quantized(self) -> bool {
        !matches!(self, Self::Plain(_))
    }

    /// The root-mean-square error of rounding normal weights to this format, over their root mean square.
    pub fn relative_error(self) -> f64 {
        self.kind().usual().error
    }

    /// How the engines that are made for this format round the inputs of its GEMMs, if they do.
    pub fn activations(self) -> Option<Activations> {
        self.kind().activations()
    }

    /// The same in ggml, for a weight that is in this format or was converted from it.
    pub fn activations_in_ggml(self) -> Option<Activations> {
        match self {
            Self::Plain(DType::BF16 | DType::F16) => Some(Activations::Float(self.relative_error())),
            Self::Plain(_) => None,
            Self::Blocks(_) => self.activations(),
            // The converter makes Q8_0, bfloat16 or ggml's own FP4 of these.
            _ => Some(Activations::Int8(32)),
        }
    }
}

/// Why tensors that are in no format cannot be read. Only those that can be in none at all are a defect.
fn unrecognized(parts: &Parts) -> CheckpointError {
    let (values, dtype) = (parts.values, parts.values.entry.dtype);
    let is_matrix = matches!(parts.spec.role, Role::Matrix | Role::Table);
    match (dtype, parts.scales) {
        (DType::F8E5M2, _) => parts.refuse("FP8 e5m2"),
        (DType::F8E4M3 | DType::I8 | DType::U8 | DType::I32 | DType::U32, None) if is_matrix => {
            values.defect(format_args!("holds {dtype} codes, but its scale tensor is missing"))
        }
        (_, None) => {
            values.defect(format_args!("has the type {dtype}, but should hold floating-point values"))
        }
        (_, Some(scales)) => match parts.require_float(scales) {
            Err(error) if scales.entry.dtype != DType::U8 => error,
            _ => parts.refuse(&format!("packed {dtype} with {} scales", scales.scale_type())),
        },
    }
}

impl fmt::Display for WeightFormat {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.kind().fmt(formatter)
    }
}
