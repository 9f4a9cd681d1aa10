//! What the floating-point formats share: `W[i, j] = code[i, j] · scale[i / height, j / width] · factor`.

use std::f64::consts::{LN_2, TAU};
use std::ops::Range;

use dsconform_tensor::{DType, FloatFormat, Generator, QuantizedMatrix};
use memmap2::Mmap;
use pulp::Arch;

use super::minifloat::{Codes, scale};
use super::parts::Parts;
use crate::declared::{PER_CHANNEL, PER_TENSOR, describe_block};
use crate::error::Result;
use crate::matrix::{Decoder, Matrix, Nearest, Plane, Usual};
use crate::store::Located;

/// A floating-point format.
pub(super) struct ScaledFloats {
    pub codes: Codes,
    /// The rows and columns that share a scale, and the type of that scale.
    pub scales: Option<([usize; 2], DType)>,
    pub nearest: Option<Nearest>,
    pub usual: Usual,
    /// See [`Matrix::underflow`]. The global factor multiplies it.
    pub underflow: f64,
    /// The magnitude of the codes of a block whose scale has underflowed.
    pub saturated: f64,
}

impl ScaledFloats {
    pub fn check(&self, parts: &Parts) -> Result<()> {
        // MLX packs its codes into words.
        let width = self.codes.bytes(parts.columns()).div_ceil(parts.values.entry.dtype.size());
        let source = match self.codes {
            Codes::E2M1 => "the config, at two codes per byte, gives",
            Codes::Of(_) => "the config gives",
        };
        parts.require_shape(parts.values, &parts.with_width(width), source)?;
        if let Some((scales, (block, _))) = parts.scales.zip(self.scales)
            && !fits(parts, scales, block)
        {
            let source = match block {
                PER_TENSOR | PER_CHANNEL => format!("{} scales need", describe_block(block)),
                _ => format!("blocks of {} need", describe_block(block)),
            };
            parts.require_shape(scales, &scale_shapes(parts, block)[0], &source)?;
        }
        parts.check_global()
    }

    pub fn open(self, parts: &Parts, rows: Range<usize>) -> Result<Matrix> {
        let factor = parts.global_factor()?;
        let grid = parts.scales.zip(self.scales).map(|(tensor, (block @ [height, width], dtype))| {
            let per_row = parts.columns().div_ceil(width);
            let above = parts.slice() * parts.stored_rows().div_ceil(height);
            let [first, last] = [rows.start, rows.end].map(|row| parts.placement.first_row.index + row);
            let [start, end] =
                [first / height, last.div_ceil(height)].map(|row| (above + row) * per_row * dtype.size());
            let factor = factor.to_le_bytes();
            Result::Ok(Grid {
                bytes: tensor.map(start..end)?,
                dtype,
                block,
                per_row,
                first_row: first % height,
                factor,
            })
        });
        let mapped = Mapped {
            shape: [rows.len(), parts.columns()],
            codes: parts.values.map(parts.bytes_of(parts.values, rows.clone()))?,
            row_bytes: parts.values.entry.row_bytes(),
            grid: grid.transpose()?,
            format: self,
        };
        Ok(Matrix {
            rows: rows.len(),
            columns: parts.columns(),
            nearest: mapped.format.nearest.filter(|own| own.group.is_none() || !parts.declared.moves_weights),
            underflow: mapped.format.underflow * factor.abs(),
            decoder: Box::new(mapped),
        })
    }
}

/// Whether `scales` have a shape that some quantiser gives to those of such blocks.
pub(super) fn fits(parts: &Parts, scales: Located, block: [usize; 2]) -> bool {
    scale_shapes(parts, block).iter().any(|shape| parts.has_shape(scales, shape))
}

/// The plainest comes first.
fn scale_shapes(parts: &Parts, block @ [height, width]: [usize; 2]) -> Vec<Vec<usize>> {
    let rows = parts.stored_rows().div_ceil(height);
    let columns = parts.columns().div_ceil(width);
    let shapes: &[&[usize]] = match block {
        PER_TENSOR => &[&[], &[1]],
        PER_CHANNEL => &[&[rows, 1], &[rows]],
        // ModelOpt keeps the two axes of a block.
        _ if height > 1 => &[&[rows, columns], &[rows, 1, columns, 1]],
        _ => return vec![parts.with_width(columns)],
    };
    shapes.iter().map(|shape| parts.stacked(shape)).collect()
}

/// The error is uniform within a step of ε, and the mean of 1/m² over a log-uniform mantissa is 3/(8 ln 2).
pub(super) fn error_of(codes: FloatFormat) -> f64 {
    codes.epsilon() / (32.0 * LN_2).sqrt()
}

/// FP4 has too few binades for that closed form, so this quantises a fixed normal sample.
pub(super) fn simulated_error(quantize: impl Fn(&[f64], usize) -> QuantizedMatrix) -> f64 {
    const SIDE: usize = 256;
    let mut random = Generator::new(0, "normal weights");
    let mut normal = || (-2.0 * (1.0 - random.uniform()).ln()).sqrt() * (TAU * random.uniform()).cos();
    let exact: Vec<f64> = (0..SIDE * SIDE).map(|_| normal()).collect();
    let rounded = quantize(&exact, SIDE).values();
    let error: f64 = exact.iter().zip(rounded).map(|(exact, rounded)| (exact - rounded).powi(2)).sum();
    (error / exact.iter().map(|value| value * value).sum::<f64>()).sqrt()
}

/// The rows of a grid of scales that cover one matrix.
struct Grid {
    bytes: Mmap,
    dtype: DType,
    block: [usize; 2],
    per_row: usize,
    /// The rows of the first block that belong to an earlier member of a fused matrix.
    first_row: usize,
    factor: [u8; 8],
}

impl Grid {
    /// The scale of block number `block` along `row`, without the global factor.
    #[inline(always)]
    fn stored(&self, row: usize) -> impl Fn(usize) -> f64 {
        let start = (self.first_row + row) / self.block[0] * self.per_row;
        #[inline(always)]
        move |block| scale(self.dtype, &self.bytes, start + block)
    }

    #[inline(always)]
    fn apply(&self, row: usize, first_column: usize, out: &mut [f64]) {
        let (stored, factor, width) = (self.stored(row), f64::from_le_bytes(self.factor), self.block[1]);
        let first = first_column / width;
        let (head, rest) = out.split_at_mut(out.len().min(width - first_column % width));
        scale_run(head, stored(first) * factor);
        for (block, run) in rest.chunks_mut(width).enumerate() {
            scale_run(run, stored(first + 1 + block) * factor);
        }
    }
}

#[inline(always)]
fn scale_run(run: &mut [f64], scale: f64) {
    // FP4's groups are too short for a loop of unknown length to reach its vector body.
    let (sixteens, rest) = run.as_chunks_mut::<16>();
    for sixteen in sixteens {
        for value in sixteen {
            *value *= scale;
        }
    }
    for value in rest {
        *value *= scale;
    }
}

struct Mapped {
    format: ScaledFloats,
    shape: [usize; 2],
    codes: Mmap,
    row_bytes: usize,
    grid: Option<Grid>,
}

impl Mapped {
    #[inline(always)]
    fn decode_codes(&self, row: usize, first_column: usize, out: &mut [f64]) {
        let codes = self.format.codes;
        codes.decode(
            &self.codes[row * self.row_bytes + codes.bytes(first_column)..][..codes.bytes(out.len())],
            out,
        );
    }
}

impl Decoder for Mapped {
    fn decode(&self, row: usize, first_column: usize, out: &mut [f64]) {
        Arch::new().dispatch(
            #[inline(always)]
            || {
                self.decode_codes(row, first_column, out);
                if let Some(grid) = &self.grid {
                    grid.apply(row, first_column, out);
                }
            },
        );
    }

    fn read(&self, plane: Plane, row: usize, out: &mut [f64]) {
        match plane {
            Plane::Values => self.decode(row, 0, out),
            Plane::Codes => Arch::new().dispatch(
                #[inline(always)]
                || self.decode_codes(row, 0, out),
            ),
            Plane::Scales => {
                out.fill(1.0);
                self.grid.iter().for_each(|grid| grid.apply(row, 0, out));
            }
            Plane::Errors => {
                self.decode(row, 0, out);
                self.format.usual.estimate_errors(out);
            }
        }
    }

    fn stored(&self) -> Option<(Vec<&[u8]>, usize)> {
        Some(match &self.grid {
            Some(grid) => (vec![&self.codes, &grid.bytes, &grid.factor], grid.first_row),
            None => (vec![&self.codes], 0),
        })
    }

    /// Quantisers give a scale of zero to a block of zeros. E8M0 has no zero, and its least value counts as one.
    fn erased(&self) -> Option<[usize; 2]> {
        let grid = self.grid.as_ref()?;
        let mut codes = vec![0.0; self.shape[1]];
        (0..self.shape[0]).find_map(|row| {
            self.decode_codes(row, 0, &mut codes);
            let is_erased = |(block, run): (usize, &[f64])| {
                grid.stored(row)(block).abs() < f32::MIN_POSITIVE.into()
                    && run.iter().any(|code| ![0.0, self.format.saturated].contains(&code.abs()))
            };
            Some([row, codes.chunks(grid.block[1]).enumerate().position(is_erased)? * grid.block[1]])
        })
    }
}
