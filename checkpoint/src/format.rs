//! The formats that weights are stored in, and the quantisation error of each.

use std::f64::consts::{LN_2, TAU};
use std::fmt;
use std::sync::LazyLock;

use dsconform_tensor::{DType, FloatFormat, Generator, QuantizedMatrix, Quantizer, ScaleRule};

/// Quantisers may divide in bfloat16, and store the scale in it: two roundings of up to 2^-8.
pub(crate) const QUANTIZER_ARITHMETIC: f64 = 1.0 / 128.0;
pub(crate) const PER_TENSOR: [usize; 2] = [WeightFormat::WHOLE; 2];
pub(crate) const PER_CHANNEL: [usize; 2] = [1, WeightFormat::WHOLE];
pub(crate) const USUAL_BLOCK: [usize; 2] = [128, 128];

/// How a weight is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum WeightFormat {
    /// Unquantised values.
    Plain(DType),
    /// e4m3 codes, with a scale for each block.
    Fp8 {
        /// The rows and columns of a block. Either may be [`WeightFormat::WHOLE`].
        block: [usize; 2],
        /// Whether the scales are powers of two (ue8m0).
        power_of_two: bool,
    },
    /// e2m1 codes, with a power-of-two scale for each 32 inputs of a row. V4's experts use it.
    Mxfp4,
    /// e2m1 codes, with an e4m3 scale for each group of a row's inputs and a float32 scale for the matrix.
    Nvfp4 {
        /// The inputs of a group: 16, or 32 in ModelOpt's W4A8, whose activations are FP8.
        group: usize,
        /// Whether the matrix has a calibrated input scale, so that engines quantise its input too.
        activations: bool,
    },
}

impl WeightFormat {
    /// The side of a block that spans any matrix.
    pub const WHOLE: usize = 1 << 30;
    /// bfloat16.
    pub const BF16: Self = Self::Plain(DType::BF16);
    /// FP8 as V3 publishes it.
    pub const FP8: Self = Self::Fp8 { block: USUAL_BLOCK, power_of_two: false };
    /// FP8 with a power-of-two scale for each 32 inputs of a row. V4.1's Engram tables use it.
    pub const MXFP8: Self = Self::Fp8 { block: [1, 32], power_of_two: true };
    /// NVFP4 for both weights and activations.
    pub const NVFP4: Self = Self::Nvfp4 { group: 16, activations: true };

    /// The root-mean-square error of rounding normal weights to this format, over their root mean square.
    pub fn relative_error(self) -> f64 {
        static MXFP4: LazyLock<f64> = LazyLock::new(|| WeightFormat::Mxfp4.simulated_error());
        static NVFP4: LazyLock<f64> = LazyLock::new(|| WeightFormat::NVFP4.simulated_error());
        static NVFP4_BY_32: LazyLock<f64> =
            LazyLock::new(|| WeightFormat::Nvfp4 { group: 32, activations: true }.simulated_error());
        match self {
            Self::Mxfp4 => *MXFP4,
            Self::Nvfp4 { group: 32, .. } => *NVFP4_BY_32,
            Self::Nvfp4 { .. } => *NVFP4,
            // The error is uniform within a step of ε, and the mean of 1/m² over a log-uniform mantissa is 3/(8 ln 2).
            _ => self.code_format().map_or(0.0, |codes| codes.epsilon() / (32.0 * LN_2).sqrt()),
        }
    }

    /// The format that engines quantise the GEMM's activations to, if they do.
    pub fn activation_format(self) -> Option<Self> {
        match self {
            Self::Plain(_) | Self::Nvfp4 { activations: false, .. } => None,
            Self::Fp8 { block: [_, group], power_of_two } => {
                Some(Self::Fp8 { block: [1, group], power_of_two })
            }
            Self::Mxfp4 => Some(Self::Fp8 { block: [1, 128], power_of_two: true }),
            Self::Nvfp4 { group: 32, .. } => Some(Self::Fp8 { block: PER_TENSOR, power_of_two: false }),
            Self::Nvfp4 { .. } => Some(self),
        }
    }

    /// The format of one element, unless that is exact in float64.
    pub(crate) fn code_format(self) -> Option<FloatFormat> {
        match self {
            Self::Plain(dtype) => dtype.float_format(),
            Self::Fp8 { .. } => Some(FloatFormat::E4M3),
            Self::Mxfp4 | Self::Nvfp4 { .. } => Some(FloatFormat::E2M1),
        }
    }

    /// The absolute error that underflow allows, whatever a block's scale. `factor` is NVFP4's global scale.
    pub(crate) fn underflow(self, factor: f64) -> f64 {
        let least_e4m3 = FloatFormat::E4M3.ulp(0.0);
        match self {
            Self::Plain(_) => 0.0,
            // The block scale is itself rounded, at worst to zero.
            Self::Nvfp4 { .. } => FloatFormat::E2M1.largest() * least_e4m3 / 2.0 * factor.abs(),
            Self::Mxfp4 => f32::MIN_POSITIVE.into(),
            // DeepSeek's quantiser takes a block's amax to be at least 1e-4.
            Self::Fp8 { .. } => 1e-4 / FloatFormat::E4M3.largest() * least_e4m3,
        }
    }

    /// The rows and columns that share a scale.
    pub(crate) fn block(self) -> Option<[usize; 2]> {
        match self {
            Self::Plain(_) => None,
            Self::Fp8 { block, .. } => Some(block),
            Self::Mxfp4 => Some([1, 32]),
            Self::Nvfp4 { group, .. } => Some([1, group]),
        }
    }

    /// Whether a byte holds two codes, the earlier in its low half.
    pub(crate) fn is_packed(self) -> bool {
        matches!(self, Self::Mxfp4 | Self::Nvfp4 { .. })
    }

    /// The bytes that `columns` elements of a row take.
    pub(crate) fn row_bytes(self, columns: usize) -> usize {
        match self {
            Self::Plain(dtype) => columns * dtype.size(),
            Self::Fp8 { .. } => columns,
            Self::Mxfp4 | Self::Nvfp4 { .. } => columns.div_ceil(2),
        }
    }

    /// Quantises row-major `values` as this format's own quantiser does. `None` for a format without scales.
    pub(crate) fn quantize(self, values: &[f64], columns: usize) -> Option<QuantizedMatrix> {
        match self {
            Self::Plain(_) => None,
            Self::Fp8 { block: [height, width], power_of_two } => {
                let rule = if power_of_two { ScaleRule::PowerOfTwo } else { ScaleRule::Quotient };
                Some(QuantizedMatrix::new(values, columns, Quantizer::fp8(width, rule), height))
            }
            Self::Mxfp4 => Some(QuantizedMatrix::new(values, columns, Quantizer::fp4(), 1)),
            Self::Nvfp4 { group, .. } => Some(QuantizedMatrix::nvfp4(values, columns, group)),
        }
    }

    /// FP4 has too few binades for a closed form, so this quantises a fixed normal sample.
    fn simulated_error(self) -> f64 {
        const SIDE: usize = 256;
        let mut random = Generator::new(0, "normal weights");
        let mut normal = || (-2.0 * (1.0 - random.uniform()).ln()).sqrt() * (TAU * random.uniform()).cos();
        let exact: Vec<f64> = (0..SIDE * SIDE).map(|_| normal()).collect();
        let rounded = self.quantize(&exact, SIDE).map_or_else(|| exact.clone(), |matrix| matrix.values());
        let error: f64 = exact.iter().zip(rounded).map(|(exact, rounded)| (exact - rounded).powi(2)).sum();
        (error / exact.iter().map(|value| value * value).sum::<f64>()).sqrt()
    }
}

impl fmt::Display for WeightFormat {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Plain(dtype) => write!(formatter, "{dtype}"),
            Self::Fp8 { block, power_of_two } => {
                write!(formatter, "FP8 {}{}", describe_block(block), if power_of_two { " ue8m0" } else { "" })
            }
            Self::Mxfp4 => write!(formatter, "MXFP4"),
            Self::Nvfp4 { group, activations } => {
                let size = if group == 16 { String::new() } else { format!(" 1x{group}") };
                write!(formatter, "NVFP4{size}{}", if activations { "" } else { " weight-only" })
            }
        }
    }
}

/// What shares a scale, in a word.
pub(crate) fn describe_block(block: [usize; 2]) -> String {
    match block {
        PER_TENSOR => "per-tensor".to_owned(),
        PER_CHANNEL => "per-channel".to_owned(),
        [rows, columns] => format!("{rows}x{columns}"),
    }
}
