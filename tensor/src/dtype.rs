//! Element types, and their conversion to and from `f64`.

use std::fmt;
use std::str::FromStr;

use crate::FloatFormat;

/// A name that is not that of a [`DType`].
#[derive(Debug, thiserror::Error)]
#[error("unknown element type `{0}`")]
pub struct UnknownDType(String);

/// An element type. Multi-byte values are little-endian.
#[allow(missing_docs, reason = "the variants are safetensors' own names")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum DType {
    F64,
    F32,
    F16,
    BF16,
    F8E4M3,
    F8E5M2,
    F8E8M0,
    I64,
    I32,
    I16,
    I8,
    U64,
    U32,
    U16,
    U8,
    Bool,
}

/// Each type, with its safetensors name, its torch name and its short name.
const NAMES: [(DType, [&str; 3]); 16] = [
    (DType::F64, ["F64", "float64", "f64"]),
    (DType::F32, ["F32", "float32", "fp32"]),
    (DType::F16, ["F16", "float16", "fp16"]),
    (DType::BF16, ["BF16", "bfloat16", "bf16"]),
    (DType::F8E4M3, ["F8_E4M3", "float8_e4m3fn", "e4m3"]),
    (DType::F8E5M2, ["F8_E5M2", "float8_e5m2", "e5m2"]),
    (DType::F8E8M0, ["F8_E8M0", "float8_e8m0fnu", "ue8m0"]),
    (DType::I64, ["I64", "int64", "i64"]),
    (DType::I32, ["I32", "int32", "i32"]),
    (DType::I16, ["I16", "int16", "i16"]),
    (DType::I8, ["I8", "int8", "i8"]),
    (DType::U64, ["U64", "uint64", "u64"]),
    (DType::U32, ["U32", "uint32", "u32"]),
    (DType::U16, ["U16", "uint16", "u16"]),
    (DType::U8, ["U8", "uint8", "u8"]),
    (DType::Bool, ["BOOL", "bool", "bool"]),
];

impl DType {
    /// Bytes per element.
    #[inline]
    pub fn size(self) -> usize {
        match self {
            Self::F64 | Self::I64 | Self::U64 => 8,
            Self::F32 | Self::I32 | Self::U32 => 4,
            Self::F16 | Self::BF16 | Self::I16 | Self::U16 => 2,
            Self::F8E4M3 | Self::F8E5M2 | Self::F8E8M0 | Self::I8 | Self::U8 | Self::Bool => 1,
        }
    }

    /// The spelling in case names: `bf16`, `fp16`, `fp32`.
    pub fn short_name(self) -> &'static str {
        NAMES[self as usize].1[2]
    }

    /// The format of a signed floating-point type narrower than `f64`.
    #[inline]
    pub fn float_format(self) -> Option<FloatFormat> {
        match self {
            Self::F32 => Some(FloatFormat::F32),
            Self::F16 => Some(FloatFormat::F16),
            Self::BF16 => Some(FloatFormat::BF16),
            Self::F8E4M3 => Some(FloatFormat::E4M3),
            Self::F8E5M2 => Some(FloatFormat::E5M2),
            _ => None,
        }
    }

    /// Whether the values are floating-point numbers.
    pub fn is_float(self) -> bool {
        self <= Self::F8E8M0
    }

    /// The value of one element, given as `self.size()` bytes. Integers are exact up to 2^53.
    #[inline]
    pub fn decode(self, element: &[u8]) -> f64 {
        match (self, element) {
            (Self::F32, &[a, b, c, d]) => f32::from_le_bytes([a, b, c, d]).into(),
            (Self::BF16, &[a, b]) => f32::from_le_bytes([0, 0, a, b]).into(),
            (Self::F16, &[a, b]) => FloatFormat::F16.decode(u16::from_le_bytes([a, b]).into()),
            (Self::F8E4M3, &[code]) => FloatFormat::E4M3.decode(code.into()),
            _ => self.decode_any(element),
        }
    }

    fn decode_any(self, element: &[u8]) -> f64 {
        let bits = element.iter().rev().fold(0u64, |bits, &byte| bits << 8 | u64::from(byte));
        if let Some(format) = self.float_format() {
            return format.decode(bits as u32);
        }
        let unused_bits = 64 - 8 * self.size();
        match self {
            Self::F64 => f64::from_bits(bits),
            Self::F8E8M0 if bits == 255 => f64::NAN,
            Self::F8E8M0 => 2f64.powi(bits as i32 - 127),
            Self::I64 | Self::I32 | Self::I16 | Self::I8 => {
                ((bits << unused_bits) as i64 >> unused_bits) as f64
            }
            _ => bits as f64,
        }
    }

    /// Stores `value` in one element: floats round to nearest even, `F8E8M0` rounds up, integers wrap.
    pub fn encode(self, value: f64, element: &mut [u8]) {
        self.encode_all(&[value], element);
    }

    /// Appends the value of each element of `bytes` to `values`.
    pub(crate) fn decode_all(self, bytes: &[u8], values: &mut Vec<f64>) {
        #[inline(always)]
        fn each<const SIZE: usize>(bytes: &[u8], values: &mut Vec<f64>, decode: impl Fn(&[u8]) -> f64) {
            values.extend(bytes.as_chunks::<SIZE>().0.iter().map(|element| decode(element)));
        }
        // A specialised loop for each common dtype is several times as fast.
        match self {
            Self::F32 => each::<4>(bytes, values, |element| Self::F32.decode(element)),
            Self::BF16 => each::<2>(bytes, values, |element| Self::BF16.decode(element)),
            Self::F16 => each::<2>(bytes, values, |element| Self::F16.decode(element)),
            Self::F8E4M3 => each::<1>(bytes, values, |element| Self::F8E4M3.decode(element)),
            _ => values.extend(bytes.chunks_exact(self.size()).map(|element| self.decode_any(element))),
        }
    }

    /// Stores `values` in the elements of `bytes`.
    pub(crate) fn encode_all(self, values: &[f64], bytes: &mut [u8]) {
        #[inline(always)]
        fn each<const SIZE: usize>(format: FloatFormat, values: &[f64], bytes: &mut [u8]) {
            for (element, &value) in bytes.as_chunks_mut::<SIZE>().0.iter_mut().zip(values) {
                element.copy_from_slice(&format.encode(value).to_le_bytes()[..SIZE]);
            }
        }
        match self {
            Self::F32 => each::<4>(FloatFormat::F32, values, bytes),
            Self::BF16 => each::<2>(FloatFormat::BF16, values, bytes),
            Self::F16 => each::<2>(FloatFormat::F16, values, bytes),
            Self::F8E4M3 => each::<1>(FloatFormat::E4M3, values, bytes),
            _ => {
                let elements = bytes.chunks_exact_mut(self.size()).zip(values);
                elements.for_each(|(element, &value)| self.encode_any(value, element));
            }
        }
    }

    fn encode_any(self, value: f64, element: &mut [u8]) {
        let bits = match (self.float_format(), self) {
            (Some(format), _) => format.encode(value).into(),
            (_, Self::F64) => value.to_bits(),
            (_, Self::F8E8M0) => {
                // Adding an all-ones mantissa carries into the exponent unless the value is a power of two.
                let exponent = ((value.abs().to_bits() + (1 << 52) - 1) >> 52) as i64 - 1023;
                (exponent + 127).clamp(0, 255) as u64
            }
            (_, Self::Bool) => (value != 0.0).into(),
            _ => value as i128 as u64,
        };
        element.copy_from_slice(&bits.to_le_bytes()[..self.size()]);
    }
}

/// Prints the safetensors name.
impl fmt::Display for DType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(NAMES[*self as usize].1[0])
    }
}

/// Accepts safetensors, torch and short names in any case: `BF16`, `torch.bfloat16`, `bf16`.
impl FromStr for DType {
    type Err = UnknownDType;

    fn from_str(text: &str) -> Result<Self, UnknownDType> {
        let bare = text.trim().trim_start_matches("torch.");
        let found = NAMES.iter().find(|(_, names)| names.iter().any(|name| name.eq_ignore_ascii_case(bare)));
        found.map(|&(dtype, _)| dtype).ok_or_else(|| UnknownDType(text.to_owned()))
    }
}
