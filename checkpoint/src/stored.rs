//! One weight as the headers describe it: its format, and tensors of the right shapes.

use std::ops::Range;

use dsconform_reference::{Role, WeightSpec};
use dsconform_tensor::DType;

use crate::declared::{Coverage, Declared, refusal};
use crate::error::{CheckpointError, Result};
use crate::format::{PER_CHANNEL, PER_TENSOR, USUAL_BLOCK, describe_block};
use crate::layout::{Layout, Placement, rows_and_columns};
use crate::matrix::{Matrix, Scales};
use crate::names::Part;
use crate::store::Located;
use crate::{WeightFormat, published_name};

pub(crate) struct StoredWeight<'a> {
    pub spec: &'a WeightSpec,
    pub placement: Placement<'a>,
    pub format: WeightFormat,
    pub values: Located<'a>,
    pub scales: Option<Located<'a>>,
    /// NVFP4's per-tensor scale, and whether it is stored as a divisor.
    pub global: Option<(Located<'a>, bool)>,
}

impl Layout {
    /// The reference's weight `name`, with its shapes and format checked.
    pub fn named(&self, name: &str) -> Result<StoredWeight<'_>> {
        let unknown = || self.store.folder.unusable("", format_args!("the model has no weight `{name}`"));
        self.weight(self.spec(name).ok_or_else(unknown)?)
    }

    pub fn weight<'a>(&'a self, spec: &'a WeightSpec) -> Result<StoredWeight<'a>> {
        let missing = || match self.spec(&spec.name) {
            Some(_) => self.store.missing(&published_name(&self.settings, &spec.name)),
            None => self.store.missing(&spec.name),
        };
        let placement = self.place(spec).ok_or_else(missing)?;
        StoredWeight::new(self, spec, placement)?.ok_or_else(missing)
    }
}

impl<'a> StoredWeight<'a> {
    /// `None` if the checkpoint has its scales but not its values.
    fn new(layout: &'a Layout, spec: &'a WeightSpec, placement: Placement<'a>) -> Result<Option<Self>> {
        let part = |part| layout.part(placement.group, part);
        for &(kind, id) in &layout.groups[placement.group] {
            if let Part::Foreign(name) = kind {
                return Err(refuse(layout.store.locate(id)?, name));
            }
        }
        let Some(values) = part(Part::Values)? else { return Ok(None) };
        let global = match (part(Part::GlobalFactor)?, part(Part::GlobalDivisor)?) {
            (Some(factor), Some(divisor)) => {
                return Err(divisor.defect(format_args!("contradicts `{}`", factor.name)));
            }
            (factor, divisor) => factor.or(divisor).map(|global| (global, divisor.is_some())),
        };
        let scales = part(Part::Scales)?;
        let activations = part(Part::InputScale)?.is_some();
        let format = WeightFormat::Plain(values.entry.dtype);
        let mut weight = Self { spec, placement, format, values, scales, global };
        weight.format = weight.detect_format(layout, activations)?;
        weight.check_shapes()?;
        Ok(Some(weight))
    }

    fn detect_format(&self, layout: &Layout, activations: bool) -> Result<WeightFormat> {
        let values = self.values;
        let declared = &layout.declared;
        let dtype = self.values.entry.dtype;
        let unsupported = |name: &str| Err(refuse(values, name));
        let is_wide_float = matches!(dtype, DType::F64 | DType::F32 | DType::F16 | DType::BF16);
        let Some(scales) = self.scales else {
            return match dtype {
                _ if is_wide_float || matches!(self.spec.role, Role::ExpertIds(_)) => {
                    Ok(WeightFormat::Plain(dtype))
                }

                DType::F8E4M3 | DType::I8 | DType::U8
                    if matches!(self.spec.role, Role::Matrix | Role::Table) =>
                {
                    Err(values.defect(format_args!("holds {dtype} codes, but its scale tensor is missing")))
                }
                DType::F8E5M2 => unsupported("FP8 e5m2"),
                _ => Err(values
                    .defect(format_args!("has the type {dtype}, but should hold floating-point values"))),
            };
        };
        let columns = rows_and_columns(&self.spec.shape).1;
        let format = match (dtype, scale_type(scales)) {
            _ if is_wide_float => {
                let name = scales.name;
                let cause =
                    format!("is {dtype} but still has the scale `{name}`, which may or may not be applied");
                return Err(values.defect(cause));
            }
            (_, scale) if !scale.is_float() => {
                let cause = format!("has the type {scale}, but a scale must be floating-point");
                return Err(scales.defect(cause));
            }
            (DType::F8E4M3, DType::F8E8M0) if self.spec.role == Role::Table => WeightFormat::MXFP8,
            (DType::F8E4M3, scale) => WeightFormat::Fp8 {
                block: self.fp8_block(scales, declared)?,
                power_of_two: declared.power_of_two || scale == DType::F8E8M0,
            },
            (DType::I8 | DType::U8, DType::F8E8M0) => WeightFormat::Mxfp4,
            (DType::I8 | DType::U8, DType::F8E4M3) if self.global.is_some() => {
                let fits = |group| self.scale_shapes([1, group]).contains(&scales.entry.shape);
                match declared.group.filter(|&group| group > 0 && fits(group) && !fits(16)) {
                    _ if declared.has_w4a8_nvfp4 && fits(32) => {
                        WeightFormat::Nvfp4 { group: 32, activations }
                    }
                    Some(group) => return unsupported(&format!("NVFP4 in groups of {group}")),
                    None => WeightFormat::Nvfp4 { group: 16, activations },
                }
            }
            (DType::I8 | DType::U8, DType::F8E4M3) => {
                let cause =
                    "is NVFP4, but its global scale (`weight_scale_2` or `weight_global_scale`) is missing";
                return Err(values.defect(cause));
            }
            (DType::I8 | DType::U8, _) if values.entry.shape.last() == Some(&columns) => {
                return unsupported("INT8");
            }
            (DType::F8E5M2, _) => return unsupported("FP8 e5m2"),
            (_, scale) => return unsupported(&format!("packed {dtype} with {scale} scales")),
        };
        match self.global {
            Some((global, _)) if !matches!(format, WeightFormat::Nvfp4 { .. }) => {
                Err(global.defect(format_args!("is a global scale, but its matrix is {format}")))
            }
            _ => Ok(format),
        }
    }

    /// The block that gives `scales` their shape, among those that the config allows. If none does, the likeliest.
    fn fp8_block(&self, scales: Located, declared: &Declared) -> Result<[usize; 2]> {
        let mut blocks = if declared.blocks.is_empty() { vec![USUAL_BLOCK] } else { declared.blocks.clone() };
        let may_be_unnamed = declared.blocks.is_empty() || matches!(declared.coverage, Coverage::Unknown);
        if may_be_unnamed && scales.name.ends_with("weight_scale") {
            blocks.extend([PER_TENSOR, PER_CHANNEL]);
        }
        let Placement { expert, member, .. } = self.placement;
        let matrices = expert.map_or(1, |expert| expert.count) * member.count;
        match blocks.iter().find(|&&block| self.scale_shapes(block).contains(&scales.entry.shape)) {
            None if blocks.contains(&PER_TENSOR) && scales.entry.element_count() == matrices => {
                Err(refuse(self.values, "fused per-tensor FP8"))
            }
            found => Ok(*found.unwrap_or(&blocks[0])),
        }
    }

    /// The shapes that quantisers give to the scales of such blocks, the plainest first.
    fn scale_shapes(&self, block @ [height, width]: [usize; 2]) -> Vec<Vec<usize>> {
        let rows = self.placement.first_row.count.div_ceil(height);
        let columns = rows_and_columns(&self.spec.shape).1.div_ceil(width);
        let shapes: &[&[usize]] = match block {
            PER_TENSOR => &[&[], &[1]],
            PER_CHANNEL => &[&[rows, 1], &[rows]],
            // ModelOpt keeps the two axes of a block.
            _ if height > 1 => &[&[rows, columns], &[rows, 1, columns, 1]],
            _ => &[&[rows, columns]],
        };
        shapes.iter().map(|shape| self.stacked(shape)).collect()
    }

    fn stacked(&self, shape: &[usize]) -> Vec<usize> {
        self.placement.expert.iter().map(|expert| expert.count).chain(shape.iter().copied()).collect()
    }

    fn check_shapes(&self) -> Result<()> {
        let Placement { expert, member, first_row, .. } = self.placement;
        let check = |tensor: Located, expected: Vec<usize>, source: &str| match &tensor.entry.shape {
            shape if *shape == expected => Ok(()),
            shape => Err(tensor.defect(format_args!("has shape {shape:?}, but {source} {expected:?}"))),
        };
        let rows = first_row.count;
        let columns = rows_and_columns(&self.spec.shape).1;
        if self.format.is_packed() {
            let packed = self.stacked(&[rows, columns.div_ceil(2)]);
            check(self.values, packed, "the config, at two codes per byte, gives")?;
        } else if self.spec.shape.len() == 2 {
            check(self.values, self.stacked(&[rows, columns]), "the config gives")?;
        } else {
            check(self.values, self.spec.shape.clone(), "the config gives")?;
        }
        if let (Some(scales), Some(block)) = (self.scales, self.format.block()) {
            let mut shapes = self.scale_shapes(block);
            if !shapes.contains(&scales.entry.shape) {
                let source = match block {
                    PER_TENSOR | PER_CHANNEL => format!("{} scales need", describe_block(block)),
                    _ => format!("blocks of {} need", describe_block(block)),
                };
                check(scales, shapes.swap_remove(0), &source)?;
            }
        }
        let experts = expert.map_or(1, |expert| expert.count);
        if let Some((global, _)) = self.global
            && ![experts, experts * member.count].contains(&global.entry.element_count())
        {
            let shape = &global.entry.shape;
            let cause = format!("has shape {shape:?}, but should hold one scale per matrix");
            return Err(global.defect(cause));
        }
        Ok(())
    }

    /// Where the weight's own rows lie within its tensor.
    pub fn code_bytes(&self) -> Range<usize> {
        let Placement { expert, first_row, .. } = self.placement;
        let (rows, columns) = rows_and_columns(&self.spec.shape);
        let start = expert.map_or(0, |expert| expert.index) * first_row.count + first_row.index;
        let row_bytes = self.format.row_bytes(columns);
        start * row_bytes..(start + rows) * row_bytes
    }

    /// Maps the weight's own rows, and their scales.
    pub fn matrix(&self) -> Result<Matrix> {
        self.slab(0..rows_and_columns(&self.spec.shape).0)
    }

    /// Maps some of those rows, as a matrix of their own.
    pub fn slab(&self, rows: Range<usize>) -> Result<Matrix> {
        let Placement { expert, mut first_row, .. } = self.placement;
        let columns = rows_and_columns(&self.spec.shape).1;
        let slice = expert.map_or(0, |expert| expert.index);
        let [start, end] =
            [rows.start, rows.end].map(|row| self.code_bytes().start + row * self.format.row_bytes(columns));
        let codes = self.values.map(start..end)?;
        first_row.index += rows.start;
        let rows = rows.len();
        let scales = self.scales.zip(self.format.block()).map(|(tensor, block @ [height, width])| {
            let dtype = scale_type(tensor);
            let per_row = columns.div_ceil(width);
            let above = slice * first_row.count.div_ceil(height);
            let [start, end] = [first_row.index / height, (first_row.index + rows).div_ceil(height)];
            let bytes = tensor
                .map((above + start) * per_row * dtype.size()..(above + end) * per_row * dtype.size())?;
            let first_row = first_row.index % height;
            let factor = self.global_factor()?;
            Result::Ok(Scales { bytes, dtype, block, per_row, first_row, factor })
        });
        Ok(Matrix { rows, columns, format: self.format, codes, scales: scales.transpose()? })
    }

    pub fn global_factor(&self) -> Result<f64> {
        let Some((tensor, divides)) = self.global else { return Ok(1.0) };
        let value = self.own_element(tensor)?;
        Ok(if divides { value.recip() } else { value })
    }

    /// This weight's element of a `tensor` that has one for each matrix, one for each expert, or one for all.
    pub fn own_element(&self, tensor: Located) -> Result<f64> {
        let Placement { expert, member, .. } = self.placement;
        let count = tensor.entry.element_count();
        let experts = expert.map_or(1, |expert| expert.count);
        if ![1, experts, experts * member.count].contains(&count) {
            let shape = &tensor.entry.shape;
            return Err(
                tensor.defect(format_args!("has shape {shape:?}, but should hold one scale per matrix"))
            );
        }
        let each = (count / experts).max(1);
        let index = (expert.map_or(0, |expert| expert.index) * each + member.index % each) % count;
        let dtype = tensor.entry.dtype;
        Ok(dtype.decode(&tensor.map(index * dtype.size()..(index + 1) * dtype.size())?))
    }
}

/// Writers that predate the E8M0 type store its exponents as bytes.
pub(crate) fn scale_type(scales: Located) -> DType {
    if scales.entry.dtype == DType::U8 { DType::F8E8M0 } else { scales.entry.dtype }
}

fn refuse(tensor: Located, name: &str) -> CheckpointError {
    let cause = format!("tensor `{}`: {}", tensor.name, refusal(name));
    CheckpointError::unusable(tensor.shard.describe(), cause)
}
