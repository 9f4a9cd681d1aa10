//! The operations as ggml's graphs, with the operators that llama.cpp uses for them.

mod attention;
mod experts;
mod indexer;

use anyhow::{Result, bail};
use dsconform_tensor::Call;

use super::plan::{Prepared, Store};
use crate::Form;
use crate::ggml::Program;

struct Plan {
    program: Program,
    store: Store,
}

impl Prepared for Plan {
    fn compute(&mut self) -> Result<()> {
        self.program.compute()
    }

    fn store(&self, call: &mut Call) -> Result<()> {
        (self.store)(self.program.results()?, call)
    }
}

pub(crate) fn prepare(op: &str, call: &Call, form: Form) -> Result<Box<dyn Prepared>> {
    let plan = match op {
        "mla/decode" => attention::decode,
        "moe/matmul" => experts::matmul,
        "indexer/scores" => indexer::scores,
        _ => bail!("{op} is not written in ggml"),
    };
    Ok(Box::new(plan(call, form)?))
}
