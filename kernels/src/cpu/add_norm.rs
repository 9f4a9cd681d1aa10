//! `fp16/add_norm`: bound by memory.
//!
//! A row is read from memory once. The second sweep forms the unrounded sum again from the cached inputs, which
//! is cheaper than keeping it in float32, and prefetches the next row.

use dsconform_tensor::{Call, DType};
use rayon::prelude::*;

use super::bf16::Bf16Unit;
use super::parallel::{for_each, items_per_task, par_rows};
use super::simd::{Element, Isa, Vector, for_vectors, vectorized};
use super::{Kernel, norm_factor};
use crate::KernelError;
use crate::contract::AddNorm;

/// Squares are summed in blocks of this many vectors. After an outlier, one long sum would lose all later terms.
const BLOCK_VECTORS: usize = 64;

impl Kernel for AddNorm {
    fn prepare(call: &Call) -> Result<(Self, DType), KernelError> {
        Ok(Self::check(call).map(|op| (op, op.dtype))?)
    }

    fn compute<S: Isa, T: Element>(
        &self,
        isa: S,
        _: Option<&dyn Bf16Unit>,
        call: &mut Call,
    ) -> Result<(), KernelError> {
        let x: &[T] = call.inputs.require("x")?.elements();
        let residual: &[T] = call.inputs.require("residual")?.elements();
        let weight: &[T] = call.inputs.require("weight")?.elements();
        let [out, residual_out] = call.outputs.require_mut(["out", "residual_out"])?;
        let rows = par_rows(out, self.tokens, self.out_stride).zip(par_rows(
            residual_out,
            self.tokens,
            self.residual_out_stride,
        ));
        for_each(rows, items_per_task(2 * self.hidden), &|token, (out, residual_out)| {
            let inputs = [&x[token * self.x_stride..], &residual[token * self.residual_stride..], weight];
            vectorized!(isa, add_norm_row(isa, *self, inputs, [out, residual_out]));
        });
        Ok(())
    }
}

#[inline(always)]
fn add_norm_row<S: Isa, T: Element>(isa: S, op: AddNorm, inputs: [&[T]; 3], outputs: [&mut [T]; 2]) {
    let [x, residual, weight] = inputs.map(|row| &row[..op.hidden]);
    let next_rows = [&inputs[0][op.x_stride..], &inputs[1][op.residual_stride..]];
    let [out, residual_out] = outputs.map(|row| &mut row[..op.hidden]);
    let mut squares = isa.splat(0.0);
    for start in (0..op.hidden).step_by(BLOCK_VECTORS * S::LANES) {
        let block = start..op.hidden.min(start + BLOCK_VECTORS * S::LANES);
        let x = &x[block.clone()];
        let residual = &residual[block.clone()];
        let out = &out[block.clone()];
        let residual_out = &mut residual_out[block];
        let mut block_squares = isa.splat(0.0);
        for_vectors!(lanes in x.len(), {
            let sum = scaled_sum(isa, &op, &x[lanes()], &residual[lanes()]);
            sum.store(&mut residual_out[lanes()]);
            block_squares = sum.mul_add(sum, block_squares);
            isa.prefetch_line(out[lanes()].as_ptr().cast());
        });
        squares = squares + block_squares;
    }
    let factor = norm_factor(squares.sum(), op.hidden, op.epsilon);
    for_vectors!(lanes in op.hidden, {
        let sum = scaled_sum(isa, &op, &x[lanes()], &residual[lanes()]);
        for row in next_rows {
            isa.prefetch_line(row.as_ptr().wrapping_add(lanes().start).cast());
        }
        (sum * factor * isa.load(&weight[lanes()])).store(&mut out[lanes()]);
    });
}

#[inline(always)]
fn scaled_sum<S: Isa, T: Element>(isa: S, op: &AddNorm, x: &[T], residual: &[T]) -> Vector<S> {
    isa.load(x).mul_add(isa.splat(op.x_scale), isa.load(residual) * op.residual_scale)
}
