//! The number formats that a trace may declare for an engine's GEMM inputs and its KV cache.

use dsconform_tensor::DType;

/// A declared format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NumberFormat {
    /// The activation type, or another type of 16 bits or more.
    Unquantized,
    /// FP8 with three mantissa bits.
    E4m3,
    /// FP8 with two mantissa bits, and so twice the error.
    E5m2,
    /// FP4 with a power-of-two scale for each 32 channels.
    Mxfp4,
    /// FP4 with an e4m3 scale for each 16 channels.
    Nvfp4,
}

/// The words that name each format in vLLM, SGLang and PyTorch. The first row with a word of the name applies, so
/// `fp8_e5m2` is e5m2 and `fp8_ds_mla` is e4m3.
const WORDS: &[(NumberFormat, &[&str])] = &[
    (NumberFormat::Unquantized, &["none", "auto"]),
    (NumberFormat::E5m2, &["e5m2", "e5m2fnuz", "fp8e5m2"]),
    (NumberFormat::E4m3, &["e4m3", "e4m3fn", "e4m3fnuz", "fp8e4m3", "fp8", "mxfp8"]),
    (NumberFormat::Nvfp4, &["nvfp4"]),
    (NumberFormat::Mxfp4, &["mxfp4", "fp4", "e2m1"]),
];

impl NumberFormat {
    /// The format called `name`, in any letter case: `fp8`, `FP8-E5M2`, `torch.float8_e4m3fn`.
    pub fn named(name: &str) -> Option<Self> {
        if name.parse::<DType>().is_ok_and(|dtype| dtype.size() > 1) {
            return Some(Self::Unquantized);
        }
        let name = name.to_ascii_lowercase();
        let words = || name.split(|character: char| !character.is_ascii_alphanumeric());
        // `fp8_e3m4` must not pass for plain `fp8`. `e8m0` is the format of scales, and not of values.
        let is_unknown_encoding = |word: &str| {
            matches!(word.as_bytes(), [b'e', b'0'..=b'7', b'm', ..])
                && WORDS.iter().all(|row| !row.1.contains(&word))
        };
        let found = WORDS.iter().find(|(_, known)| words().any(|word| known.contains(&word)));
        found.filter(|_| !words().any(is_unknown_encoding)).map(|&(format, _)| format)
    }
}
