//! `moe/matmul` in FP8. Converting the weights bounds it while an expert has few rows, and FMA throughput after that.
//!
//! Threads divide the M blocks of each expert's rows, and within each the N blocks of its weight rows. Converted
//! weights never leave the L1 cache.

mod bf16_rows;
mod few_rows;
mod many_rows;
mod operand;

use dsconform_tensor::{Call, DType};
use rayon::prelude::*;

use super::Kernel;
use super::bf16::Bf16Unit;
use super::parallel::{for_each, map};
use super::simd::{Element, Isa, vectorized};
use crate::KernelError;
use crate::contract::{GROUP, Gemm, Operand};
use bf16_rows::Bf16Rows;
use few_rows::FewRows;
use many_rows::ManyRows;
use operand::{Accumulators, BLOCK_N, Fp8Rows};

/// The most rows that are multiplied together.
const BLOCK_M: usize = 64;
/// From this many rows on, the kernel vectorises along M rather than K.
const MANY_ROWS: usize = 12;

impl Kernel for Gemm {
    fn prepare(call: &Call) -> Result<(Self, DType), KernelError> {
        let op = Self::check_grouped(call)?;
        if (op.x, op.w) != (Operand::E4m3, Operand::E4m3) {
            return Err(KernelError::Unsupported("the CPU kernel takes FP8 activations and weights".into()));
        }
        Ok((op, op.out_type))
    }

    fn compute<S: Isa, T: Element>(
        &self,
        isa: S,
        unit: Option<&dyn Bf16Unit>,
        call: &mut Call,
    ) -> Result<(), KernelError> {
        let x = call.inputs.require("x")?.elements();
        let x_scales = call.inputs.require("x_scales")?.elements();
        let w = call.inputs.require("w")?.elements();
        let w_scales = call.inputs.require("w_scales")?.elements();
        let offsets: &[i32] = &call.inputs.require("offsets")?.elements()[..=self.groups];
        let [out] = call.outputs.require_mut(["out"])?;
        let Self { k, columns, x_stride, out_stride, .. } = *self;
        let k_blocks = self.k_blocks();

        let mut blocks = Vec::new();
        let mut rest = out.elements_mut::<T>();
        for (group, ends) in offsets.windows(2).enumerate() {
            for first in (ends[0] as usize..ends[1] as usize).step_by(BLOCK_M) {
                let rows = BLOCK_M.min(ends[1] as usize - first);
                let own;
                (own, rest) = rest.split_at_mut(rows * out_stride);
                let x = Fp8Rows {
                    codes: &x[first * x_stride..],
                    stride: x_stride,
                    rows,
                    k,
                    scales: &x_scales[first * k_blocks..],
                };
                blocks.push((group, x, own));
            }
        }
        for_each(blocks.into_par_iter(), 1, &|_, (group, x, out)| {
            let w_block = |first: usize| Fp8Rows {
                codes: &w[(group * self.weight_rows() + first) * k..],
                stride: k,
                rows: BLOCK_N.min(columns - first % columns),
                k,
                scales: &w_scales[(group * self.weight_rows().div_ceil(GROUP) + first / GROUP) * k_blocks..],
            };
            let n_blocks = self.weight_rows().div_ceil(BLOCK_N);
            let acc = if x.rows < MANY_ROWS {
                let x = FewRows::new(isa, x);
                map(n_blocks, 1, &|index| x.multiply(isa, w_block(index * BLOCK_N)))
            } else if let Some(unit) = unit {
                let x = Bf16Rows::new(unit, x);
                map(n_blocks, 1, &|index| x.multiply(isa, w_block(index * BLOCK_N)))
            } else {
                let x = ManyRows::new(isa, x);
                map(n_blocks, 1, &|index| x.multiply(isa, w_block(index * BLOCK_N)))
            };
            vectorized!(isa, epilogue::<S, T>(isa, self, &acc, out));
        });
        Ok(())
    }
}

/// The epilogue: stores `acc`, which are indexed by N block and row, after SwiGLU if the call asks for it.
#[inline(always)]
fn epilogue<S: Isa, T: Element>(isa: S, op: &Gemm, acc: &[Vec<Accumulators>], out: &mut [T]) {
    for (row, out) in out.chunks_mut(op.out_stride).enumerate() {
        for (w_block, out) in out[..op.columns].chunks_mut(BLOCK_N).enumerate() {
            for at in isa.steps(out.len()) {
                let mut value = isa.load(&acc[w_block][row][at..]);
                if let Some(limit) = op.swiglu_limit {
                    let gate = value.min(isa.splat(limit));
                    let up = isa.load(&acc[op.columns / BLOCK_N + w_block][row][at..]);
                    value = gate * gate.sigmoid() * up.min(isa.splat(limit)).max(isa.splat(-limit));
                }
                value.store(&mut out[at..]);
            }
        }
    }
}
