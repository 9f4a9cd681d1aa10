//! Integer codes, with a scale for each group of a row's inputs: `W = (code − zero point) · scale + offset`.
//!
//! | Writer | Codes | Scales | Zero points |
//! | --- | --- | --- | --- |
//! | compressed-tensors | `[out, in]`, packed along, or signed bytes | `[out, groups]` | `[out, groups]`, packed down, or the middle code |
//! | MLX | `[out, in]`, packed along | `[out, groups]` | None: it has offsets, as many as scales |
//! | GPTQ | `[in, out]`, packed down | `[groups, out]` | `[groups, out]`, packed along. The first format stores one less. |
//! | AWQ | `[in, out]`, interleaved | `[groups, out]` | `[groups, out]`, interleaved |

use std::fmt;
use std::ops::Range;

use dsconform_tensor::{DType, FloatFormat};
use memmap2::Mmap;

use super::format::{Activations, Format};
use super::minifloat::scale;
use super::packed::{Packed, Packing};
use super::parts::Parts;
use super::scaled_floats::error_of;
use crate::declared::{IntegerScheme, Scheme};
use crate::error::Result;
use crate::matrix::{Decoder, Matrix, Plane, Usual, WHOLE};
use crate::store::Located;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Writer {
    Bytes,
    Compressed,
    Mlx,
    Gptq,
    Awq,
}

/// Integer weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Integer {
    writer: Writer,
    scheme: IntegerScheme,
}

impl Integer {
    pub(super) fn recognize(parts: &Parts) -> Result<Option<Self>> {
        let Some(scales) = parts.scales.filter(|scales| scales.entry.dtype.size() > 1) else {
            return Ok(None);
        };
        let is_awq = parts.declared.method.as_deref().is_some_and(|method| method.contains("awq"));
        let writer = match parts.values.entry.dtype {
            DType::I32 if !parts.values.name.ends_with("qweight") => Writer::Compressed,
            DType::I32
                if is_awq
                    || (parts.group_index.is_none()
                        && parts.values.entry.shape.first() == Some(&parts.columns())) =>
            {
                Writer::Awq
            }
            DType::I32 => Writer::Gptq,
            DType::U32 => Writer::Mlx,
            DType::I8 if parts.values.entry.shape.last() == Some(&parts.columns()) => Writer::Bytes,
            _ => return Ok(None),
        };
        // The config comes first, so that a tensor of the wrong shape is named. The scales alone cannot tell every group size.
        let declared = parts.declared.integer_schemes(parts.values.name);
        let candidates = declared.iter().map(|&scheme| Self { writer, scheme });
        let fitting = candidates.clone().find(|format| format.check_shapes(parts, scales).is_ok());
        let format =
            fitting.or(candidates.clone().next()).or_else(|| Self::undeclared(writer, parts, scales));
        match format {
            Some(_) if parts.input_scale.is_some() => Err(parts.refuse("integer weights' static activation")),
            Some(_) if writer == Writer::Bytes && parts.zero_points.is_some() => {
                Err(parts.refuse("unpacked asymmetric INT8"))
            }
            Some(Self { scheme: IntegerScheme { bits: 5..=7, .. }, .. }) if writer == Writer::Gptq => {
                Err(parts.refuse("planar GPTQ"))
            }
            Some(Self { scheme, .. }) if writer == Writer::Awq && scheme.bits != 4 => {
                Err(parts.refuse(&format!("{}-bit AWQ", scheme.bits)))
            }
            format => Ok(format),
        }
    }

    fn undeclared(writer: Writer, parts: &Parts, scales: Located) -> Option<Self> {
        let groups = (4..=10).map(|power| 1 << power).chain([WHOLE]);
        let schemes = groups.flat_map(|group| (1..=8).map(move |bits| IntegerScheme::new(bits, group)));
        schemes
            .map(|scheme| Self { writer, scheme })
            .find(|format| format.check_shapes(parts, scales).is_ok())
    }

    /// Whether the stored matrices have a row for each input, and not for each output.
    fn is_transposed(self) -> bool {
        matches!(self.writer, Writer::Gptq | Writer::Awq)
    }

    /// Of the codes, and of the zero points.
    fn packings(self) -> [Packing; 2] {
        match self.writer {
            Writer::Gptq => [Packing::Down, Packing::Along],
            Writer::Awq => [Packing::Interleaved; 2],
            Writer::Bytes | Writer::Compressed | Writer::Mlx => [Packing::Along, Packing::Down],
        }
    }

    /// The shapes of the codes, the scales and the zero points.
    fn shapes(self, parts: &Parts) -> [Vec<usize>; 3] {
        let (rows, columns, bits) = (parts.stored_rows(), parts.columns(), self.scheme.bits);
        let groups = columns.div_ceil(self.scheme.group);
        let [of_codes, of_zeros] = self.packings();
        if self.is_transposed() {
            [of_codes.shape([columns, rows], bits), [groups, rows], of_zeros.shape([groups, rows], bits)]
                .map(|shape| parts.stacked(&shape))
        } else {
            let width = if self.writer == Writer::Bytes {
                columns * 8 / bits
            } else {
                of_codes.shape([rows, columns], bits)[1]
            };
            [
                parts.with_width(width),
                parts.with_width(groups),
                parts.stacked(&of_zeros.shape([rows, groups], bits)),
            ]
        }
    }

    fn check_shapes(self, parts: &Parts, scales: Located) -> Result<()> {
        let source = format!("{self} needs");
        let [of_codes, of_scales, of_zeros] = self.shapes(parts);
        parts.require_shape(parts.values, &of_codes, &source)?;
        [Some(scales), parts.offsets]
            .into_iter()
            .flatten()
            .try_for_each(|own| parts.require_shape(own, &of_scales, &source))?;
        parts.zero_points.map_or(Ok(()), |zeros| parts.require_shape(zeros, &of_zeros, &source))?;
        parts
            .group_index
            .map_or(Ok(()), |index| parts.require_shape(index, &parts.stacked(&[parts.columns()]), &source))
    }
}

impl Format for Integer {
    fn check(&self, parts: &Parts) -> Result<()> {
        let missing = match self.writer {
            Writer::Mlx => parts.offsets.is_none().then_some("biases"),
            _ if parts.zero_points.is_some() => None,
            Writer::Gptq | Writer::Awq => Some("qzeros"),
            _ => (!self.scheme.is_symmetric).then_some("weight_zero_point"),
        };
        let missing =
            missing.or((self.scheme.is_reordered && parts.group_index.is_none()).then_some("g_idx"));
        if let Some(name) = missing {
            return Err(parts.values.defect(format_args!("is {self}, but its `{name}` is missing")));
        }
        let unused = [
            parts.global.map(|own| own.0),
            if self.writer == Writer::Mlx { parts.zero_points } else { parts.offsets },
        ];
        if let Some(tensor) = unused.into_iter().flatten().next() {
            return Err(tensor.defect(format_args!("is unexpected, since its matrix is {self}")));
        }
        let mut words = [parts.zero_points, parts.group_index].into_iter().flatten();
        if let Some(tensor) = words.find(|tensor| tensor.entry.dtype != DType::I32) {
            return Err(
                tensor.defect(format_args!("has the type {}, but {self} needs I32", tensor.entry.dtype))
            );
        }
        [parts.scales, parts.offsets]
            .into_iter()
            .flatten()
            .try_for_each(|tensor| parts.require_float(tensor))?;
        parts.scales.map_or(Ok(()), |scales| self.check_shapes(parts, scales))
    }

    fn open(&self, parts: &Parts, rows: Range<usize>) -> Result<Matrix> {
        // Each tensor's slice for this expert. Only the pages that are read take memory.
        let map = |tensor: Located| {
            let size =
                tensor.entry.byte_count() as usize / parts.placement.expert.map_or(1, |expert| expert.count);
            tensor.map(parts.slice() * size..(parts.slice() + 1) * size)
        };
        let bits = self.scheme.bits;
        let packed = |tensor: Located, packing| {
            Result::Ok(Packed { bytes: map(tensor)?, packing, bits, stride: tensor.entry.row_bytes() / 4 })
        };
        let floats = |tensor: Located| {
            Result::Ok(Floats {
                bytes: map(tensor)?,
                dtype: tensor.entry.dtype,
                stride: tensor.entry.row_bytes() / tensor.entry.dtype.size(),
            })
        };
        let scales = parts.scales.ok_or_else(|| parts.values.defect("has no scales"))?;
        let [of_codes, of_zeros] = self.packings();
        let groups = parts.columns().div_ceil(self.scheme.group);
        let group_index =
            parts.group_index.map(|tensor| read_groups(tensor, &map(tensor)?, groups)).transpose()?;
        let in_order = || (0..parts.columns()).map(|column| (column / self.scheme.group) as u32);
        let group_index = group_index.filter(|index| !index.iter().copied().eq(in_order()));
        if let Some(tensor) = parts.group_index.filter(|_| group_index.is_some() && !self.scheme.is_reordered)
        {
            return Err(tensor.defect("reorders the groups, but the config's `desc_act` or `actorder` tells engines that they are in order"));
        }
        let mapped = Mapped {
            format: *self,
            first_row: parts.placement.first_row.index + rows.start,
            shape: [rows.len(), parts.columns()],
            codes: packed(parts.values, of_codes)?,
            scales: floats(scales)?,
            zero_points: parts.zero_points.map(|tensor| packed(tensor, of_zeros)).transpose()?,
            zero_shift: u32::from(self.writer == Writer::Gptq && !parts.declared.has_exact_zero_points),
            offsets: parts.offsets.map(floats).transpose()?,
            group_index,
        };
        // AWQ's quantisers take a group's range to be at least 1e-5, and MLX's takes its scale to be at least 1e-7.
        let least_scale = scales.entry.dtype.float_format().map_or(0.0, |format| format.ulp(0.0));
        let underflow = (1e-5 / self.levels()).max(1e-7) / 2.0 + self.levels() * least_scale / 2.0;
        Ok(Matrix {
            rows: rows.len(),
            columns: parts.columns(),
            nearest: None,
            underflow,
            decoder: Box::new(mapped),
        })
    }

    /// The error is uniform within a step. Symmetric codes span twice a group's largest magnitude, and others its range.
    fn usual(&self) -> Usual {
        // The rows of a matrix with one scale for each have about so many elements.
        const USUAL_ROW: usize = 2048;
        let IntegerScheme { group, is_symmetric, is_reordered, .. } = self.scheme;
        let tail_points =
            if is_symmetric { 2.0 } else { 1.0 } * if group == WHOLE { USUAL_ROW } else { group } as f64;
        let span = 2.0 * (2.0 * tail_points.ln() - 2.6).max(1.0).sqrt();
        Usual { error: span / self.levels() / 12f64.sqrt(), group: if is_reordered { WHOLE } else { group } }
    }

    fn reach(&self) -> Option<f64> {
        Some(self.levels())
    }

    fn scheme(&self) -> Option<Scheme> {
        Some(Scheme::Integer)
    }

    /// Engines that are told of symmetric codes ignore the tensors that say otherwise.
    fn contradicts(&self, parts: &Parts) -> Option<String> {
        let has_own_zeros = self.writer == Writer::Compressed && parts.zero_points.is_some();
        (self.scheme.is_symmetric && has_own_zeros)
            .then(|| "`symmetric` is set, which leaves out the zero points".to_owned())
    }

    fn activations(&self) -> Option<Activations> {
        self.scheme.activations.map(|scheme| match scheme {
            Scheme::Integer => Activations::Int8(WHOLE),
            _ => Activations::Float(error_of(FloatFormat::E4M3)),
        })
    }
}

impl Integer {
    /// The steps from the least code to the greatest.
    fn levels(self) -> f64 {
        f64::from((1 << self.scheme.bits) - 1)
    }
}

impl fmt::Display for Integer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let writer = match self.writer {
            Writer::Bytes | Writer::Compressed => "",
            Writer::Mlx => "MLX ",
            Writer::Gptq => "GPTQ ",
            Writer::Awq => "AWQ ",
        };
        let group = if self.scheme.group == WHOLE {
            "per-channel".to_owned()
        } else {
            format!("1x{}", self.scheme.group)
        };
        write!(formatter, "{writer}INT{} {group}", self.scheme.bits)
    }
}

/// The group of each column.
fn read_groups(tensor: Located, bytes: &[u8], groups: usize) -> Result<Vec<u32>> {
    let index = Vec::from_iter(bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)));
    match index.iter().find(|&&group| group as usize >= groups) {
        Some(group) => {
            Err(tensor
                .defect(format_args!("names the group {}, but there are {groups}", group.cast_signed())))
        }
        None => Ok(index),
    }
}

struct Floats {
    bytes: Mmap,
    dtype: DType,
    stride: usize,
}

impl Floats {
    #[inline(always)]
    fn at(&self, row: usize, column: usize) -> f64 {
        scale(self.dtype, &self.bytes, row * self.stride + column)
    }
}

struct Mapped {
    format: Integer,
    first_row: usize,
    shape: [usize; 2],
    codes: Packed,
    scales: Floats,
    zero_points: Option<Packed>,
    /// What a stored zero point lacks.
    zero_shift: u32,
    offsets: Option<Floats>,
    /// The group of each column, unless they are in order.
    group_index: Option<Vec<u32>>,
}

impl Mapped {
    /// The place in a stored matrix of a row of the weight, and of one of its columns or groups.
    #[inline(always)]
    fn place(&self, row: usize, column: usize) -> (usize, usize) {
        if self.format.is_transposed() {
            (column, self.first_row + row)
        } else {
            (self.first_row + row, column)
        }
    }

    #[inline(always)]
    fn code(&self, row: usize, column: usize) -> f64 {
        let (row, column) = self.place(row, column);
        match self.format.writer {
            Writer::Bytes => f64::from(self.codes.bytes[row * self.shape[1] + column] ^ 0x80),
            _ => self.codes.at(row, column).into(),
        }
    }

    /// The zero point, the scale and the offset.
    #[inline(always)]
    fn group(&self, row: usize, group: usize) -> [f64; 3] {
        let (row, column) = self.place(row, group);
        let count = 1 << self.format.scheme.bits;
        let zero_point = match &self.zero_points {
            Some(stored) => (stored.at(row, column) + self.zero_shift) % count,
            None if self.offsets.is_some() => 0,
            None => count / 2,
        };
        [
            zero_point.into(),
            self.scales.at(row, column),
            self.offsets.as_ref().map_or(0.0, |offsets| offsets.at(row, column)),
        ]
    }

    fn group_of(&self, column: usize) -> usize {
        self.group_index.as_ref().map_or(column / self.format.scheme.group, |index| index[column] as usize)
    }
}

impl Decoder for Mapped {
    fn decode(&self, row: usize, first_column: usize, mut out: &mut [f64]) {
        let size = if self.group_index.is_some() { 1 } else { self.format.scheme.group };
        let mut start = first_column;
        while !out.is_empty() {
            let (run, rest) = out.split_at_mut(out.len().min(size - start % size));
            let [zero_point, scale, offset] = self.group(row, self.group_of(start));
            for (column, value) in (start..).zip(run.iter_mut()) {
                *value = (self.code(row, column) - zero_point) * scale + offset;
            }
            (start, out) = (start + run.len(), rest);
        }
    }

    fn read(&self, plane: Plane, row: usize, out: &mut [f64]) {
        self.decode(row, 0, out);
        if plane == Plane::Errors {
            self.format.usual().estimate_errors(out);
        }
    }

    fn stored(&self) -> Option<(Vec<&[u8]>, usize)> {
        let mut bytes: Vec<&[u8]> =
            vec![&self.codes.bytes, &self.scales.bytes, bytemuck::bytes_of(&self.zero_shift)];
        bytes.extend(self.zero_points.iter().map(|own| &own.bytes[..]));
        bytes.extend(self.offsets.iter().map(|own| &own.bytes[..]));
        bytes.extend(self.group_index.iter().map(|index| bytemuck::cast_slice::<_, u8>(index)));
        Some((bytes, self.first_row))
    }

    /// A group of equal values has no range, and so may have no scale.
    fn erased(&self) -> Option<[usize; 2]> {
        let [rows, columns] = self.shape;
        let is_erased = |&[row, column]: &[usize; 2]| {
            let group = self.group_of(column);
            group == self.group_of(column - 1)
                && self.group(row, group)[1] == 0.0
                && self.code(row, column) != self.code(row, column - 1)
        };
        (0..rows).flat_map(|row| (1..columns).map(move |column| [row, column])).find(is_erased)
    }
}
