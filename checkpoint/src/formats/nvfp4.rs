//! e2m1 codes, with an e4m3 scale for each group of a row's inputs and a float32 scale for the matrix.

use std::fmt;
use std::ops::Range;
use std::sync::LazyLock;

use dsconform_tensor::{DType, FloatFormat, QuantizedMatrix};

use super::format::{Activations, Calibrated, Format};
use super::minifloat::Codes;
use super::parts::Parts;
use super::scaled_floats::{ScaledFloats, error_of, fits, simulated_error};
use crate::declared::Scheme;
use crate::error::Result;
use crate::matrix::{Matrix, Nearest, Usual};

/// NVFP4 weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Nvfp4 {
    /// The inputs of a group: 16, or 32 in ModelOpt's W4A8, whose activations are FP8.
    pub(crate) group: usize,
    /// Whether the matrix has a calibrated input scale, so that engines quantise its input too.
    pub(crate) activations: bool,
}

impl Nvfp4 {
    pub(super) fn recognize(parts: &Parts) -> Result<Option<Self>> {
        let Some(scales) = parts.scales else { return Ok(None) };
        let has_groups_of = |group| fits(parts, scales, [1, group]);
        let of_group = |group| Ok(Some(Self { group, activations: parts.input_scale.is_some() }));
        match (parts.values.entry.dtype, scales.entry.dtype) {
            // MLX stores the scales as bytes, and needs no global one.
            (DType::U32, DType::U8) if has_groups_of(16) => of_group(16),
            (DType::I8 | DType::U8, DType::F8E4M3) if parts.global.is_none() => Err(parts.values.defect(
                "is NVFP4, but its global scale (`weight_scale_2` or `weight_global_scale`) is missing",
            )),
            (DType::I8 | DType::U8, DType::F8E4M3) => {
                match parts
                    .declared
                    .group
                    .filter(|&group| group > 0 && has_groups_of(group) && !has_groups_of(16))
                {
                    _ if parts.declared.has_w4a8_nvfp4 && has_groups_of(32) => of_group(32),
                    Some(group) => Err(parts.refuse(&format!("NVFP4 in groups of {group}"))),
                    None => of_group(16),
                }
            }
            _ => Ok(None),
        }
    }

    fn floats(&self) -> ScaledFloats {
        let codes = FloatFormat::E2M1;
        ScaledFloats {
            codes: Codes::E2M1,
            scales: Some(([1, self.group], DType::F8E4M3)),
            // Some quantisers map the amax to 4.
            nearest: Some(Nearest { codes, group: Some(self.group), least_top_code: 4.0, clips: false }),
            usual: self.usual(),
            // The block scale is itself rounded, at worst to zero. The division by it then saturates every code.
            underflow: codes.largest() * FloatFormat::E4M3.ulp(0.0) / 2.0,
            saturated: codes.largest(),
        }
    }
}

impl Format for Nvfp4 {
    fn check(&self, parts: &Parts) -> Result<()> {
        self.floats().check(parts)
    }

    fn open(&self, parts: &Parts, rows: Range<usize>) -> Result<Matrix> {
        self.floats().open(parts, rows)
    }

    fn usual(&self) -> Usual {
        static ERRORS: LazyLock<[f64; 2]> = LazyLock::new(|| {
            [16, 32].map(|group| {
                simulated_error(|values, columns| QuantizedMatrix::nvfp4(values, columns, group))
            })
        });
        Usual { error: ERRORS[usize::from(self.group == 32)], group: self.group }
    }

    fn codes(&self) -> Option<FloatFormat> {
        Some(FloatFormat::E2M1)
    }

    fn reach(&self) -> Option<f64> {
        Some(FloatFormat::E2M1.largest())
    }

    fn scheme(&self) -> Option<Scheme> {
        Some(Scheme::Nvfp4)
    }

    fn contradicts(&self, Parts { declared, .. }: &Parts) -> Option<String> {
        let size = declared.group.filter(|&size| declared.schemes.len() == 1 && size != self.group)?;
        Some(format!("`group_size` is {size}"))
    }

    fn activations(&self) -> Option<Activations> {
        self.calibrated().map(|kind| match kind {
            Calibrated::Fp8 => Activations::Float(error_of(FloatFormat::E4M3)),
            Calibrated::Nvfp4 => Activations::Float(self.usual().error),
        })
    }

    fn calibrated(&self) -> Option<Calibrated> {
        self.activations.then_some(if self.group == 32 { Calibrated::Fp8 } else { Calibrated::Nvfp4 })
    }
}

impl fmt::Display for Nvfp4 {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let size = if self.group == 16 { String::new() } else { format!(" 1x{}", self.group) };
        write!(formatter, "NVFP4{size}{}", if self.activations { "" } else { " weight-only" })
    }
}
