//! The floating-point formats, as the writers see them.

use dsconform_tensor::{DType, QuantizedMatrix, Quantizer, ScaleRule};

use crate::formats::{Fp8, Nvfp4, WeightFormat};

/// The rows and columns that share a scale.
pub(super) fn block(format: WeightFormat) -> Option<[usize; 2]> {
    match format {
        WeightFormat::Fp8(Fp8 { block, .. }) => Some(block),
        _ => is_fp4(format).then(|| [1, format.kind().usual().group]),
    }
}

pub(super) fn is_fp4(format: WeightFormat) -> bool {
    matches!(format, WeightFormat::Mxfp4 | WeightFormat::Nvfp4(_))
}

pub(super) fn is_ue8m0_fp8(format: WeightFormat) -> bool {
    matches!(format, WeightFormat::Fp8(Fp8 { power_of_two: true, .. }))
}

pub(super) fn encode(dtype: DType, values: &[f64]) -> Vec<u8> {
    dsconform_tensor::Tensor::from_fn(dtype, &[values.len()], |index| values[index]).to_bytes()
}

/// Quantises row-major `values` as the format's own quantiser does. `None` for a format without scales.
pub(super) fn quantize(format: WeightFormat, values: &[f64], columns: usize) -> Option<QuantizedMatrix> {
    match format {
        WeightFormat::Fp8(Fp8 { block: [height, width], power_of_two }) => {
            let rule = if power_of_two { ScaleRule::PowerOfTwo } else { ScaleRule::Quotient };
            Some(QuantizedMatrix::new(values, columns, Quantizer::fp8(width, rule), height))
        }
        WeightFormat::Mxfp4 => Some(QuantizedMatrix::new(values, columns, Quantizer::fp4(), 1)),
        WeightFormat::Nvfp4(Nvfp4 { group, .. }) => Some(QuantizedMatrix::nvfp4(values, columns, group)),
        _ => None,
    }
}
