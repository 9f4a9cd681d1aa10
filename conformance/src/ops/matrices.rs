//! Draws 16-, 8- and 4-bit weights into a call, and dequantises them exactly.

use anyhow::Result;
use dsconform_reference::Tensor;
use dsconform_reference::math::tensor;
use dsconform_tensor::{Call, DType, FloatFormat};

use super::builder::CallBuilder;
use super::fp8_quantize::GROUP;
use super::slices::row_values;

/// The channels that share a ue8m0 scale.
pub(super) const MX_GROUP: usize = 32;

/// How a weight is stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Format {
    /// In the activation type.
    #[default]
    Plain,
    /// As e4m3, with a float32 scale for each block.
    Fp8,
    /// As e4m3, with a ue8m0 scale for each block of 32 by 32.
    Mx,
    /// As e2m1, with a ue8m0 scale for each 32 channels of a row.
    Fp4,
}

impl Format {
    /// Adds weights `[..groups, N, K]` whose outputs have the magnitude of their inputs, and their scales if they have
    /// any. `spread` is the standard deviation of the scales' base-2 logarithms.
    pub fn draw(
        self,
        call: &mut CallBuilder,
        [name, scales]: [&str; 2],
        groups: &[usize],
        [rows, k]: [usize; 2],
        spread: f64,
    ) {
        let shape = |last: [usize; 2]| [groups, &last].concat();
        let size = (k as f64).sqrt().recip();
        match self {
            Self::Plain => call.draw(name, call.dtype, &shape([rows, k]), 0, |_, z| size * z),
            Self::Fp8 => {
                call.draw(name, DType::F8E4M3, &shape([rows, k]), 0, |_, z| 100.0 * z);
                let grid = shape([rows.div_ceil(GROUP), k.div_ceil(GROUP)]);
                call.draw(scales, DType::F32, &grid, 0, |_, z| size / 100.0 * (spread * z).exp2());
            }
            Self::Mx => {
                call.draw(name, DType::F8E4M3, &shape([rows, k]), 0, |_, z| 100.0 * z);
                let grid = shape([rows.div_ceil(MX_GROUP), k / MX_GROUP]);
                call.draw(scales, DType::F8E8M0, &grid, 0, |_, z| {
                    ((size / 100.0).log2() + spread * z).round().exp2()
                });
            }
            Self::Fp4 => {
                let pairs = shape([rows, k / 2]);
                call.filled((name, DType::U8), &pairs, 0, |random| {
                    dsconform_tensor::Tensor::from_fn(DType::U8, &pairs, |_| random.below(256) as f64)
                });
                call.draw(scales, DType::F8E8M0, &shape([rows, k / MX_GROUP]), 0, |_, z| {
                    size / 4.0 * (spread * z).exp2()
                });
            }
        }
    }
}

/// Dequantises matrix `group` of the input `name` to `[N, K]`.
pub(super) fn exact_matrix(call: &Call, [name, scales]: [&str; 2], group: usize) -> Result<Tensor> {
    let stored = call.inputs.require(name)?;
    let rows = stored.shape()[stored.shape().len() - 2];
    let side = |name| call.settings.count(name).unwrap_or(GROUP);
    let (height, width) = if stored.dtype() == DType::U8 {
        (1, MX_GROUP)
    } else if call.inputs.get(scales).is_some_and(|scales| scales.dtype() == DType::F8E8M0) {
        (MX_GROUP, MX_GROUP)
    } else {
        (side("block_rows"), side("block_columns"))
    };
    let mut values = Vec::new();
    for row in 0..rows {
        let start = values.len();
        let elements = row_values(stored, group * rows + row);
        match stored.dtype() {
            DType::U8 => values.extend(
                elements
                    .flat_map(|pair| [pair as u32 & 15, pair as u32 >> 4])
                    .map(|code| FloatFormat::E2M1.decode(code)),
            ),
            _ => values.extend(elements),
        }
        if let Some(scales) = call.inputs.get(scales) {
            let runs = values[start..]
                .chunks_mut(width)
                .zip(row_values(scales, group * rows.div_ceil(height) + row / height));
            runs.for_each(|(run, scale)| run.iter_mut().for_each(|value| *value *= scale));
        }
    }
    let k = values.len() / rows;
    Ok(tensor(values, (rows, k))?)
}
