//! `moe/matmul`, as a `mul_mat` for each expert, or in the second form as one `mul_mat_id`.
//!
//! llama.cpp uses the second, but only the first reaches the llamafile kernels. Both convert the tokens to the weights'
//! type as they run.

use anyhow::Result;
use dsconform_tensor::Call;

use super::Plan;
use crate::Form;
use crate::ggml::{Program, Type};
use crate::ops::operands::Experts;
use crate::ops::tensors::write;

pub(super) fn matmul(call: &Call, form: Form) -> Result<Plan> {
    let experts = Experts::of(call)?;
    let Experts { rows, k, is_gated, limit, .. } = experts;
    let stored = Type::of(form);
    let counts = experts.offsets.windows(2).map(|ends| ends[1] - ends[0]);
    let ids = Vec::from_iter(counts.enumerate().flat_map(|(expert, tokens)| vec![expert; tokens]));
    let program = Program::new(|graph| {
        let mut products = Vec::new();
        if form.is_alternative && !ids.is_empty() {
            let w = graph.input(&experts.w, &[experts.offsets.len() - 1, rows, k], stored)?;
            let x = graph.input(&experts.x[..ids.len() * k], &[ids.len(), 1, k], Type::F32)?;
            products.push(w.mul_mat_id(x, &ids)?);
        } else {
            for (x, w) in experts.groups() {
                let x = graph.input(x, &[x.len() / k, k], Type::F32)?;
                products.push(graph.input(w, &[rows, k], stored)?.mul_mat(x)?);
            }
        }
        products
            .into_iter()
            .map(|y| if is_gated { y.swiglu(limit.map(|own| own as f32)) } else { Ok(y) })
            .collect()
    })?;
    Ok(Plan { program, store: Box::new(|results, call| write(call, "out", 0.., &results.concat())) })
}
