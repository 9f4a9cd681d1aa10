//! Each operation, written once for any [`Array`] as a user of the library would write it.
//!
//! ggml builds a graph ahead of time instead, so `graphs` has its operations.

mod attention;
mod experts;
#[cfg(feature = "ggml")]
pub(crate) mod graphs;
mod hyper;
mod indexer;
mod norms;
mod operands;
mod plan;
mod routing;
mod tensors;

use anyhow::{Result, bail};
use dsconform_tensor::Call;

use crate::Form;
use crate::array::Array;
use plan::Plan;
pub use plan::Prepared;

pub(crate) fn prepare<A: Array>(op: &str, call: &Call, form: Form) -> Result<Box<dyn Prepared>> {
    let plan: fn(&Call, Form) -> Result<Plan<A>> = match op {
        "mla/decode" => attention::decode,
        "rope/append" => norms::rope_append,
        "fp16/add_norm" => norms::add_norm,
        "routing/topk" => routing::top_k,
        "hc/pre" | "hc/head" => hyper::read,
        "hc/post" => hyper::post,
        "moe/matmul" => experts::matmul,
        "indexer/scores" => indexer::scores,
        "indexer/topk" => indexer::top_k,
        _ => bail!("{op} has no peer"),
    };
    Ok(Box::new(plan(call, form)?))
}
