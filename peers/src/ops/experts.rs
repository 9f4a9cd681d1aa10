//! `moe/matmul`.

use anyhow::Result;
use dsconform_tensor::Call;

use super::operands::Experts;
use super::plan::Plan;
use super::tensors::write;
use crate::Form;
use crate::array::{Array, Function};

pub(super) fn matmul<A: Array>(call: &Call, form: Form) -> Result<Plan<A>> {
    let experts = Experts::of(call)?;
    let Experts { rows, k, is_gated, limit, .. } = experts;
    let mut groups = Vec::new();
    for (x, w) in experts.groups() {
        groups.push((A::new(x, &[x.len() / k, k], form.dtype)?, A::new(w, &[rows, k], form.dtype)?));
    }
    let gemm = move |(x, w): &(A, A)| {
        let y = if form.is_alternative {
            w.matmul(&x.transposed()?)?.transposed()?
        } else {
            x.matmul(&w.transposed()?)?
        };
        if !is_gated {
            return Ok(y);
        }
        let mut gate = y.narrowed(0, rows / 2)?;
        let mut up = y.narrowed(rows / 2, rows / 2)?;
        if let Some(limit) = limit {
            (gate, up) = (gate.clamped(f64::NEG_INFINITY, limit)?, up.clamped(-limit, limit)?);
        }
        gate.apply(Function::Silu)?.times(&up)
    };
    let compute = move || groups.iter().map(gemm).collect();
    Plan::new(compute, |results, call| write(call, "out", 0.., &results.concat()))
}
