//! What every weight format provides.

use std::fmt::Display;
use std::ops::Range;

use dsconform_tensor::FloatFormat;

use super::parts::Parts;
use crate::declared::Scheme;
use crate::error::Result;
use crate::matrix::{Matrix, Usual};

/// Quantisers may divide in bfloat16, and store the scale in it: two roundings of up to 2^-8.
pub(crate) const QUANTIZER_ARITHMETIC: f64 = 1.0 / 128.0;

/// How an engine rounds the input of a GEMM. Of ggml's ways, the greater is the coarser.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Activations {
    /// To a floating-point format with this relative error.
    Float(f64),
    /// To 8-bit integers, with a scale for each group of so many channels of a token.
    Int8(usize),
}

/// What a calibrated `input_scale` is the scale of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Calibrated {
    /// FP8 codes.
    Fp8,
    /// NVFP4's block scales.
    Nvfp4,
}

/// A way to store a weight. Each format also has a function that recognises it, in [`super::RECOGNIZERS`].
pub(crate) trait Format: Display {
    /// Whether `parts` have the shapes and types that this format needs.
    fn check(&self, parts: &Parts) -> Result<()>;

    /// Maps some `rows` of the weight in `parts`, which have passed the check.
    fn open(&self, parts: &Parts, rows: Range<usize>) -> Result<Matrix>;

    /// Its usual error.
    fn usual(&self) -> Usual;

    /// The format of a code, if that is a floating-point one.
    fn codes(&self) -> Option<FloatFormat> {
        None
    }

    /// The largest magnitude under a scale of 1, if the stored numbers do not show it.
    fn reach(&self) -> Option<f64> {
        None
    }

    /// What a config calls it, if a config must declare it.
    fn scheme(&self) -> Option<Scheme> {
        None
    }

    /// What the config says that is not true of this format, beyond its scheme.
    fn contradicts(&self, _parts: &Parts) -> Option<String> {
        None
    }

    /// How the engines that are made for it round the inputs of its GEMMs.
    fn activations(&self) -> Option<Activations> {
        None
    }

    /// What those engines do with a stored input scale.
    fn calibrated(&self) -> Option<Calibrated> {
        None
    }
}
