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

/// Each format's names in vLLM, SGLang and PyTorch, without separators.
const NAMES: &[(NumberFormat, &[&str])] = &[
    (NumberFormat::Unquantized, &["none", "auto"]),
    (
        NumberFormat::E4m3,
        &[
            "fp8",
            "e4m3",
            "e4m3fn",
            "fp8e4m3",
            "fp8e4m3fn",
            "fp8e4m3fnuz",
            "f8e4m3",
            "float8e4m3",
            "float8e4m3fn",
            "float8e4m3fnuz",
            "fp8dsmla",
            "fp8inc",
            "fp8pertokenhead",
            "mxfp8",
        ],
    ),
    (NumberFormat::E5m2, &["e5m2", "fp8e5m2", "f8e5m2", "float8e5m2", "float8e5m2fnuz"]),
    (NumberFormat::Mxfp4, &["mxfp4", "fp4", "fp4e2m1"]),
    (NumberFormat::Nvfp4, &["nvfp4"]),
];

impl NumberFormat {
    /// The format called `name`, in any letter case: `fp8`, `FP8-E5M2`, `torch.float8_e4m3fn`.
    pub fn named(name: &str) -> Option<Self> {
        if name.parse::<DType>().is_ok_and(|dtype| dtype.size() > 1) {
            return Some(Self::Unquantized);
        }
        let bare = name.trim().trim_start_matches("torch.").replace(['_', '-'], "").to_ascii_lowercase();
        NAMES.iter().find(|(_, names)| names.contains(&bare.as_str())).map(|&(format, _)| format)
    }
}
