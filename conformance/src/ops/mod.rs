//! The operations that kernels compute. `docs/ops.md` has their contracts.
//!
//! One module states an operation's domain, its chosen cases, its reference call and its work. The same module drives checks,
//! property tests and benchmarks, so a new kernel needs no new test code.

mod add_norm;
mod attention;
mod builder;
mod case;
mod compressor;
mod fp8_cache;
mod fp8_quantize;
mod hadamard;
mod hyper;
mod indexer_scores;
mod indexer_topk;
mod layer;
mod listed_attention;
mod matmul;
mod matrices;
mod mla_decode;
mod mla_merge;
mod mla_prefill;
mod model_call;
mod model_parts;
mod moe_combine;
mod moe_dispatch;
mod paging;
mod reading;
mod rope_append;
mod rope_heads;
mod rotation;
mod routing;
pub(crate) mod slices;
mod slot_lists;
mod store;

use std::ops::Range;

use anyhow::Result;
use dsconform_reference::ModelSettings;
use dsconform_reports::Work;
use dsconform_tensor::Call;

pub(crate) use builder::GUARD;
pub use case::{Case, Draw};
pub(crate) use indexer_scores::PAGE_SIZE as INDEXER_PAGE_SIZE;
pub(crate) use layer::{LAYER, forward_calls};
pub(crate) use model_call::{WEIGHT_PREFIX, model_settings};
pub(crate) use reading::first_page;
pub(crate) use rotation::{rotary, set_rotary};
pub(crate) use routing::router;
pub(crate) use store::write_rows;

use crate::Picker;
use crate::domain::{Domain, Point};
use dsconform_faults::Fault;
use dsconform_judge::{Accumulator, Computation, Evidence, Precision};

/// The operations that kernels compute, alone or together.
pub const OPS: &[&dyn Op] = &[
    &mla_decode::MlaDecode,
    &mla_prefill::Prefill,
    &mla_merge::Merge,
    &listed_attention::Listed::Sparse,
    &rope_append::RopeAppend,
    &rope_heads::RopeHeads,
    &add_norm::AddNorm,
    &routing::TopK,
    &hyper::Step::Pre,
    &hyper::Step::Post,
    &hyper::Step::PostPre,
    &hyper::Step::Head,
    &fp8_quantize::Quantize,
    &fp8_cache::CacheWrite,
    &matmul::Matmul::Fp8,
    &moe_dispatch::Dispatch,
    &matmul::Matmul::Grouped,
    &moe_combine::Combine,
    &hadamard::Hadamard,
    &indexer_scores::Scores,
    &indexer_topk::TopK,
    &compressor::Compress,
    &listed_attention::Listed::V4,
    &matmul::Matmul::Linear,
    &layer::Layers,
];

/// The operation called `name`.
pub fn op_named(name: &str) -> Option<&'static dyn Op> {
    OPS.iter().copied().find(|op| op.name() == name)
}

/// The work of a call that touches each of its tensors once, and `extra_bytes` in those that it touches in part.
fn streaming_work(call: &Call, partial: &[&str], extra_bytes: usize, flops: usize, tokens: usize) -> Work {
    let whole =
        call.inputs.iter().chain(call.outputs.iter()).filter(|(name, _)| !partial.contains(&name.as_str()));
    let bytes: usize = whole.map(|(_, tensor)| tensor.element_count() * tensor.dtype().size()).sum();
    Work { flops: flops as u64, bytes: (bytes + extra_bytes) as u64, tokens: tokens as u64 }
}

/// A case on which a CUDA kernel's use of memory is counted. It has a published model's widths, and few enough
/// multiprocessors that each block has a long run of work, as it has at full size.
pub struct Profile {
    /// The case.
    pub case: Case,
    /// Whether bandwidth bounds the kernel there, so that it must waste none.
    pub is_memory_bound: bool,
}

impl Profile {
    fn memory_bound(case: Case) -> Self {
        Self { case, is_memory_bound: true }
    }

    fn compute_bound(case: Case) -> Self {
        Self { case, is_memory_bound: false }
    }
}

/// How products of FP8 operands may be summed. Only a kernel that declares it gets the coarse FP8 tensor cores.
fn fp8_accumulator(call: &Call) -> Accumulator {
    if call.settings.flag("fp8_sums").unwrap_or(false) {
        Accumulator::Fp8TensorCore
    } else {
        Accumulator::TensorCore
    }
}

/// The elements of these `rows` of `output`.
fn whole_rows(call: &Call, output: &str, rows: impl IntoIterator<Item = usize>) -> Result<Vec<Range<usize>>> {
    let width = call.outputs.require(output)?.row_len();
    Ok(rows.into_iter().map(|row| row * width..(row + 1) * width).collect())
}

fn all_rows(call: &Call, output: &str) -> Result<Vec<Range<usize>>> {
    whole_rows(call, output, 0..call.outputs.require(output)?.row_ranges().count())
}

/// An operation.
pub trait Op: Sync {
    /// `AREA/NAME`.
    fn name(&self) -> &'static str;

    /// Its tensors, and the sizes and features that serving reaches. `check` generates cases from it.
    fn domain(&self) -> Domain;

    /// The case at a point of the domain, unless its values make no valid call together.
    fn case_at(&self, _point: &Point) -> Option<Case> {
        None
    }

    /// The cases that need insight, such as near-ties and peaked logits, and those that reach each path of our kernels.
    fn cases(&self) -> Vec<Case>;

    /// The cases for a user's `model`: its sizes and settings, with the inputs that expose most.
    fn model_cases(&self, _model: &ModelSettings) -> Vec<Case> {
        Vec::new()
    }

    /// Ways to make a failing `call` smaller, besides cutting it along its dimensions.
    fn simpler(&self, _call: &Call) -> Result<Vec<Call>> {
        Ok(Vec::new())
    }

    /// The cases that are timed, at published shapes.
    fn benchmarks(&self) -> Vec<Case> {
        Vec::new()
    }

    /// More of them, which are too large for a CPU.
    fn card_benchmarks(&self) -> Vec<Case> {
        Vec::new()
    }

    /// A call of its own that is a small part of `call`, outputs included.
    fn excerpt(&self, call: &Call, picker: &Picker) -> Result<Call> {
        Ok(picker.independent_parts(call))
    }

    /// The cases that are counted on the emulator.
    fn profiles(&self) -> Vec<Profile> {
        Vec::new()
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

    /// The runs of elements of `output` that the operation writes, each within one row.
    fn written(&self, call: &Call, output: &str) -> Result<Vec<Range<usize>>> {
        all_rows(call, output)
    }

    /// The least work of `call`.
    fn work(&self, _call: &Call) -> Result<Work> {
        anyhow::bail!("{} is not timed", self.name())
    }
}
