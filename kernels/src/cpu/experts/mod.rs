//! `moe/matmul` in FP8: bound by widening the weights while an expert has few rows, and then by multiply-adds.
//!
//! Threads share out the blocks of an expert's rows, and within each the bands of its weight rows. No weight is ever
//! widened beyond the first-level cache.

mod few_rows;
mod many_rows;

use std::ops::Range;

use dsconform_tensor::{Call, DType};
use rayon::prelude::*;

use super::Kernel;
use super::simd::{Element, Isa, vectorized};
use crate::KernelError;
use crate::contract::{GROUP, Operand, Product};
use few_rows::FewRows;
use many_rows::ManyRows;

/// The most rows that are multiplied together.
const BLOCK_ROWS: usize = 64;
/// From this many rows on, a lane is a row.
const MANY_ROWS: usize = 12;
/// Weight rows that lie within one block of scales.
const BAND: usize = GROUP / 2;

/// One row's products with a band.
type BandSums = [f32; BAND];

/// Some rows of one operand.
#[derive(Clone, Copy)]
struct Codes<'a> {
    codes: &'a [u8],
    stride: usize,
    rows: usize,
    depth: usize,
    /// `[rows, slabs]` for activations, and `[slabs]` for a band of weights.
    scales: &'a [f32],
}

impl Codes<'_> {
    /// The channels of each slab.
    fn slabs(&self) -> impl Iterator<Item = (usize, Range<usize>)> + use<> {
        let depth = self.depth;
        (0..depth.div_ceil(GROUP)).map(move |slab| (slab, slab * GROUP..depth.min((slab + 1) * GROUP)))
    }
}

impl Kernel for Product {
    fn prepare(call: &Call) -> Result<(Self, DType), KernelError> {
        let op = Self::check_grouped(call)?;
        if (op.x, op.w) != (Operand::E4m3, Operand::E4m3) {
            return Err(KernelError::Unsupported("the CPU kernel takes FP8 activations and weights".into()));
        }
        Ok((op, op.out_type))
    }

    fn compute<S: Isa, T: Element>(&self, isa: S, call: &mut Call) -> Result<(), KernelError> {
        let x = call.inputs.require("x")?.elements();
        let x_scales = call.inputs.require("x_scales")?.elements();
        let w = call.inputs.require("w")?.elements();
        let w_scales = call.inputs.require("w_scales")?.elements();
        let offsets: &[i32] = &call.inputs.require("offsets")?.elements()[..=self.groups];
        let [out] = call.outputs.require_mut(["out"])?;
        let Self { depth, columns, x_stride, out_stride, .. } = *self;
        let slabs = self.slabs();

        let mut blocks = Vec::new();
        let mut rest = out.elements_mut::<T>();
        for (group, ends) in offsets.windows(2).enumerate() {
            for first in (ends[0] as usize..ends[1] as usize).step_by(BLOCK_ROWS) {
                let rows = BLOCK_ROWS.min(ends[1] as usize - first);
                let own;
                (own, rest) = rest.split_at_mut(rows * out_stride);
                let x = Codes {
                    codes: &x[first * x_stride..],
                    stride: x_stride,
                    rows,
                    depth,
                    scales: &x_scales[first * slabs..],
                };
                blocks.push((group, x, own));
            }
        }
        blocks.into_par_iter().for_each(|(group, x, out)| {
            let band = |first: usize| Codes {
                codes: &w[(group * self.weight_rows() + first) * depth..],
                stride: depth,
                rows: BAND.min(columns - first % columns),
                depth,
                scales: &w_scales[(group * self.weight_rows().div_ceil(GROUP) + first / GROUP) * slabs..],
            };
            let bands =
                (0..self.weight_rows().div_ceil(BAND)).into_par_iter().map(|index| band(index * BAND));
            let sums: Vec<_> = if x.rows < MANY_ROWS {
                let x = FewRows::new(isa, x);
                bands.map(|band| x.multiply(isa, band)).collect()
            } else {
                let x = ManyRows::new(isa, x);
                bands.map(|band| x.multiply(isa, band)).collect()
            };
            vectorized!(isa, write::<S, T>(isa, self, &sums, out));
        });
        Ok(())
    }
}

/// Stores `sums`, which are by band and row, after SwiGLU if the call asks for it.
#[inline(always)]
fn write<S: Isa, T: Element>(isa: S, op: &Product, sums: &[Vec<BandSums>], out: &mut [T]) {
    for (row, out) in out.chunks_mut(op.out_stride).enumerate() {
        for (band, out) in out[..op.columns].chunks_mut(BAND).enumerate() {
            for at in isa.steps(out.len()) {
                let mut value = isa.load(&sums[band][row][at..]);
                if let Some(limit) = op.swiglu_limit {
                    let gate = value.min(isa.splat(limit));
                    let up = isa.load(&sums[op.columns / BAND + band][row][at..]);
                    value = gate * gate.sigmoid() * up.min(isa.splat(limit)).max(isa.splat(-limit));
                }
                value.store(&mut out[at..]);
            }
        }
    }
}
