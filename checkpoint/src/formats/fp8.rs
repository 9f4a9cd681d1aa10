//! e4m3 codes, with a scale for each block.

use std::fmt;
use std::ops::Range;

use dsconform_reference::Role;
use dsconform_tensor::{DType, FloatFormat};

use super::format::{Activations, Calibrated, Format};
use super::minifloat::Codes;
use super::parts::Parts;
use super::scaled_floats::{ScaledFloats, error_of, fits};
use crate::declared::{Coverage, PER_CHANNEL, PER_TENSOR, Scheme, USUAL_BLOCK, describe_block};
use crate::error::Result;
use crate::matrix::{Matrix, Nearest, Usual, WHOLE};
use crate::store::Located;

/// FP8 weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Fp8 {
    /// The rows and columns of a block. Either may be [`WHOLE`].
    pub(crate) block: [usize; 2],
    /// Whether the scales are powers of two (ue8m0).
    pub(crate) power_of_two: bool,
}

impl Fp8 {
    pub(super) const MX: Self = Self { block: [1, 32], power_of_two: true };

    pub(super) fn recognize(parts: &Parts) -> Result<Option<Self>> {
        let Some(scales) = parts.scales.filter(|scales| scales.scale_type().is_float()) else {
            return Ok(None);
        };
        let is_exponent = scales.scale_type() == DType::F8E8M0;
        Ok(match parts.values.entry.dtype {
            DType::F8E4M3 if is_exponent && parts.spec.role == Role::Table => Some(Self::MX),
            DType::F8E4M3 => Some(Self {
                block: block_of(parts, scales)?,
                power_of_two: parts.declared.power_of_two || is_exponent,
            }),
            // MLX packs its codes into words.
            DType::U32 if is_exponent && parts.values.entry.row_bytes() == parts.columns() => Some(Self::MX),
            _ => None,
        })
    }

    fn floats(&self, parts: &Parts) -> ScaledFloats {
        let codes = FloatFormat::E4M3;
        ScaledFloats {
            codes: Codes::Of(DType::F8E4M3),
            scales: parts.scales.map(|scales| (self.block, scales.scale_type())),
            nearest: Some(Nearest { codes, group: Some(self.block[1]), least_top_code: 0.0, clips: false }),
            usual: self.usual(),
            // DeepSeek's quantiser takes a block's amax to be at least 1e-4.
            underflow: 1e-4 / codes.largest() * codes.ulp(0.0),
            saturated: 0.0,
        }
    }
}

/// The block that gives `scales` their shape, among those that the config allows. If none does, the likeliest.
fn block_of(parts: &Parts, scales: Located) -> Result<[usize; 2]> {
    let declared = parts.declared;
    let mut blocks = if declared.blocks.is_empty() { vec![USUAL_BLOCK] } else { declared.blocks.clone() };
    let may_be_unnamed = declared.blocks.is_empty() || matches!(declared.coverage, Coverage::Unknown);
    if may_be_unnamed && scales.name.ends_with("weight_scale") {
        blocks.extend([PER_TENSOR, PER_CHANNEL]);
    }
    let matrices = parts.placement.expert.map_or(1, |expert| expert.count) * parts.placement.member.count;
    match blocks.iter().find(|&&block| fits(parts, scales, block)) {
        None if blocks.contains(&PER_TENSOR) && scales.entry.element_count() == matrices => {
            Err(parts.refuse("fused per-tensor FP8"))
        }
        found => Ok(*found.unwrap_or(&blocks[0])),
    }
}

impl Format for Fp8 {
    fn check(&self, parts: &Parts) -> Result<()> {
        match parts.global {
            Some((global, _)) => {
                Err(global.defect(format_args!("is a global scale, but its matrix is {self}")))
            }
            None => self.floats(parts).check(parts),
        }
    }

    fn open(&self, parts: &Parts, rows: Range<usize>) -> Result<Matrix> {
        self.floats(parts).open(parts, rows)
    }

    fn usual(&self) -> Usual {
        Usual { error: error_of(FloatFormat::E4M3), group: 1 }
    }

    fn codes(&self) -> Option<FloatFormat> {
        Some(FloatFormat::E4M3)
    }

    fn scheme(&self) -> Option<Scheme> {
        Some(Scheme::Fp8)
    }

    fn contradicts(&self, Parts { declared, .. }: &Parts) -> Option<String> {
        let method = declared.method.as_ref().filter(|_| declared.is_fp8() && declared.blocks.is_empty())?;
        (self.block != PER_TENSOR)
            .then(|| format!("`{method}` without `weight_block_size` has one scale for each tensor"))
    }

    fn activations(&self) -> Option<Activations> {
        Some(Activations::Float(self.usual().error))
    }

    /// With blocks, engines scale each token's groups as they come, whatever is stored.
    fn calibrated(&self) -> Option<Calibrated> {
        (self.block[1] == WHOLE).then_some(Calibrated::Fp8)
    }
}

impl fmt::Display for Fp8 {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "FP8 {}{}",
            describe_block(self.block),
            if self.power_of_two { " ue8m0" } else { "" }
        )
    }
}
