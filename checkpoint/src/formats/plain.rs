//! Unquantised values.

use std::ops::Range;

use dsconform_reference::Role;
use dsconform_tensor::{DType, FloatFormat};

use super::format::Format;
use super::minifloat::Codes;
use super::parts::Parts;
use super::scaled_floats::{ScaledFloats, error_of};
use crate::error::Result;
use crate::matrix::{Matrix, Nearest, Usual};

pub(super) fn recognize(parts: &Parts) -> Result<Option<DType>> {
    let dtype = parts.values.entry.dtype;
    let is_wide_float = matches!(dtype, DType::F64 | DType::F32 | DType::F16 | DType::BF16);
    match parts.scales.or(parts.global.map(|(global, _)| global)) {
        Some(scales) if is_wide_float => {
            let name = scales.name;
            let cause =
                format!("is {dtype} but still has the scale `{name}`, which may or may not be applied");
            Err(parts.values.defect(cause))
        }
        None if is_wide_float || matches!(parts.spec.role, Role::ExpertIds(_)) => Ok(Some(dtype)),
        _ => Ok(None),
    }
}

fn floats(dtype: DType) -> ScaledFloats {
    let nearest =
        dtype.float_format().map(|codes| Nearest { codes, group: None, least_top_code: 0.0, clips: false });
    ScaledFloats {
        codes: Codes::Of(dtype),
        scales: None,
        nearest,
        usual: dtype.usual(),
        underflow: 0.0,
        saturated: 0.0,
    }
}

impl Format for DType {
    fn check(&self, parts: &Parts) -> Result<()> {
        floats(*self).check(parts)
    }

    fn open(&self, parts: &Parts, rows: Range<usize>) -> Result<Matrix> {
        floats(*self).open(parts, rows)
    }

    fn usual(&self) -> Usual {
        Usual { error: self.float_format().map_or(0.0, error_of), group: 1 }
    }

    fn codes(&self) -> Option<FloatFormat> {
        self.float_format()
    }
}
