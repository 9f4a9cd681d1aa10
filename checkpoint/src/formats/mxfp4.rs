//! e2m1 codes, with a power-of-two scale for each 32 inputs of a row.

use std::fmt;
use std::ops::Range;
use std::sync::LazyLock;

use dsconform_tensor::{DType, FloatFormat, QuantizedMatrix, Quantizer};

use super::format::{Activations, Format};
use super::minifloat::Codes;
use super::parts::Parts;
use super::scaled_floats::{ScaledFloats, error_of, simulated_error};
use crate::declared::Scheme;
use crate::error::Result;
use crate::matrix::{Matrix, Nearest, Usual};

const GROUP: usize = 32;

pub(super) struct Mxfp4;

impl Mxfp4 {
    pub fn recognize(parts: &Parts) -> bool {
        matches!(parts.values.entry.dtype, DType::I8 | DType::U8 | DType::U32)
            && parts.scales.is_some_and(|scales| scales.scale_type() == DType::F8E8M0)
    }

    fn floats(&self) -> ScaledFloats {
        ScaledFloats {
            codes: Codes::E2M1,
            scales: Some(([1, GROUP], DType::F8E8M0)),
            // The scale may be twice too large, as it is a power of two.
            nearest: Some(Nearest {
                codes: FloatFormat::E2M1,
                group: Some(GROUP),
                least_top_code: 3.0,
                clips: true,
            }),
            usual: self.usual(),
            underflow: f32::MIN_POSITIVE.into(),
            saturated: 0.0,
        }
    }
}

impl Format for Mxfp4 {
    fn check(&self, parts: &Parts) -> Result<()> {
        match parts.global {
            Some((global, _)) => {
                Err(global.defect(format_args!("is a global scale, but its matrix is {self}")))
            }
            None => self.floats().check(parts),
        }
    }

    fn open(&self, parts: &Parts, rows: Range<usize>) -> Result<Matrix> {
        self.floats().open(parts, rows)
    }

    fn usual(&self) -> Usual {
        static ERROR: LazyLock<f64> = LazyLock::new(|| {
            simulated_error(|values, columns| QuantizedMatrix::new(values, columns, Quantizer::fp4(), 1))
        });
        Usual { error: *ERROR, group: GROUP }
    }

    fn codes(&self) -> Option<FloatFormat> {
        Some(FloatFormat::E2M1)
    }

    fn reach(&self) -> Option<f64> {
        Some(FloatFormat::E2M1.largest())
    }

    fn scheme(&self) -> Option<Scheme> {
        Some(Scheme::Mxfp4)
    }

    fn activations(&self) -> Option<Activations> {
        Some(Activations::Float(error_of(FloatFormat::E4M3)))
    }
}

impl fmt::Display for Mxfp4 {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("MXFP4")
    }
}
