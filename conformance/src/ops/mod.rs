//! The operations that kernels compute. `docs/ops.md` has their contracts.
//!
//! One module states an operation's cases, its reference call and its work. The same module drives checks,
//! property tests and benchmarks, so a new kernel needs no new test code.

mod add_norm;
mod case;
mod fp8;
mod hyper;
mod indexer;
mod mla_decode;
mod mla_merge;
mod mla_sparse;
mod model;
mod rope_append;
mod routing;
pub(crate) mod slices;
mod store;

use anyhow::Result;
use dsconform_tensor::Call;

pub use case::{Case, Draw};
pub(crate) use case::{GUARD, first_page};
pub(crate) use model::model_settings;
pub(crate) use rope_append::rotary;
pub(crate) use routing::router;

use crate::Fault;
use crate::judge::{Computation, Evidence, Precision};

/// The operations that have kernels.
pub const OPS: &[&dyn Op] = &[
    &mla_decode::MlaDecode,
    &rope_append::RopeAppend,
    &add_norm::AddNorm,
    &routing::TopK,
    &hyper::Step::Pre,
    &hyper::Step::Post,
    &hyper::Step::Head,
];

/// The operations that have none. Only `faults` runs their cases.
const WITHOUT_KERNELS: &[&dyn Op] = &[
    &mla_merge::Merge,
    &mla_sparse::Sparse,
    &fp8::Quantize,
    &fp8::Matmul,
    &indexer::Scores,
    &indexer::TopK,
    &model::Forward,
];

/// The operation called `name`.
pub fn op_named(name: &str) -> Option<&'static dyn Op> {
    OPS.iter().chain(WITHOUT_KERNELS).copied().find(|op| op.name() == name)
}

/// The tensors that share one dimension, each with its axis. Those that a call lacks are ignored.
pub type Axis = &'static [(&'static str, usize)];

/// What one call costs at least.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Work {
    /// Floating-point operations; a multiply-add counts as two.
    pub flops: u64,
    /// Bytes that must be read or written, each counted once.
    pub bytes: u64,
    /// Tokens produced.
    pub tokens: u64,
}

impl Work {
    /// The work of a call that touches each of its tensors once, and `extra_bytes` in those that it touches in part.
    fn streaming(call: &Call, partial: &[&str], extra_bytes: usize, flops: usize, tokens: usize) -> Self {
        let whole = call
            .inputs
            .iter()
            .chain(call.outputs.iter())
            .filter(|(name, _)| !partial.contains(&name.as_str()));
        let bytes: usize = whole.map(|(_, tensor)| tensor.element_count() * tensor.dtype().size()).sum();
        Self { flops: flops as u64, bytes: (bytes + extra_bytes) as u64, tokens: tokens as u64 }
    }
}

/// An operation.
pub trait Op: Sync {
    /// `AREA/NAME`.
    fn name(&self) -> &'static str;

    /// The cases that `check` runs: published widths, few tokens, and inputs chosen to expose known faults.
    fn cases(&self) -> Vec<Case>;

    /// The labels of the cases that have a published model's shape and settings.
    fn published(&self) -> &'static [&'static str];

    /// The dimensions along which a failing call can be cut down.
    fn axes(&self) -> &'static [Axis] {
        &[]
    }

    /// Other ways to make `call` smaller.
    fn simpler(&self, _call: &Call) -> Result<Vec<Call>> {
        Ok(Vec::new())
    }

    /// The cases that are timed, at published shapes.
    fn benchmarks(&self) -> Vec<Case> {
        Vec::new()
    }

    /// A small case of any valid shape, for property tests.
    fn sample(&self, draw: &mut Draw) -> Case {
        let mut cases = self.cases();
        cases.swap_remove(draw.within(0..=cases.len() - 1))
    }

    /// The reference for the inputs of `call`, with its settings as `fault` leaves them.
    fn reference(&self, call: &Call, fault: &'static Fault) -> Result<Computation<'static>>;

    /// Where the contract lets a kernel round.
    fn precision(&self, call: &Call) -> Result<Precision>;

    /// The outputs of a finished `call`, under the names of the reference's probe.
    fn evidence(&self, call: &Call) -> Result<Evidence>;

    /// The inverse of [`Self::evidence`]: writes `stages` into the outputs of `call`.
    fn store(&self, call: &mut Call, stages: &Evidence) -> Result<()> {
        store::by_name(call, stages)
    }

    /// The rows of `output` that the operation writes, if it does not write them all.
    fn written_rows(&self, _call: &Call, _output: &str) -> Result<Option<Vec<usize>>> {
        Ok(None)
    }

    /// The least work of `call`.
    fn work(&self, _call: &Call) -> Result<Work> {
        anyhow::bail!("{} is not timed", self.name())
    }
}
