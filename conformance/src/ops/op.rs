//! The trait that every operation implements, and helpers for its methods.

use std::ops::Range;

use anyhow::Result;
use dsconform_faults::Fault;
use dsconform_judge::{Accumulator, Computation, Evidence, Precision};
use dsconform_reference::ModelSettings;
use dsconform_reports::Work;
use dsconform_tensor::{Call, DType};

use super::reading::observed;
use super::workloads::{Profile, Workloads};
use super::{Case, RowPicker, store};
use crate::domain::{Domain, Point};
use crate::passes::Passes;

/// An operation.
pub trait Op: Sync {
    /// `AREA/NAME`.
    fn name(&self) -> &'static str;

    /// Its tensors, and the sizes and features that serving reaches. `check` generates cases from it.
    fn domain(&self) -> Domain;

    /// The case at a point of the domain, unless its values do not make a valid call.
    fn case_at(&self, _point: &Point) -> Option<Case> {
        None
    }

    /// The fixed cases: inputs that expose bugs, such as near-ties, and shapes for each path of the built-in kernels.
    fn cases(&self) -> Vec<Case>;

    /// The cases for a user's `model`: its sizes and settings, with the inputs that expose the most bugs.
    fn model_cases(&self, _model: &ModelSettings) -> Vec<Case> {
        Vec::new()
    }

    /// Ways to make a failing `call` smaller, besides cutting it along its dimensions.
    fn simpler(&self, _call: &Call) -> Result<Vec<Call>> {
        Ok(Vec::new())
    }

    /// The cases that are timed or profiled, at published shapes.
    fn workloads(&self) -> Workloads {
        Workloads::new(self.name(), DType::BF16)
    }

    /// The workloads that are timed on any device.
    fn benchmarks(&self) -> Vec<Case> {
        self.workloads().benchmarks
    }

    /// The workloads that are timed on a GPU only, since they are too large for a CPU.
    fn gpu_benchmarks(&self) -> Vec<Case> {
        self.workloads().gpu_benchmarks
    }

    /// A smaller, self-contained call made of some rows of `call`, outputs included.
    fn excerpt(&self, call: &Call, picker: &RowPicker) -> Result<Call> {
        Ok(picker.independent_parts(call))
    }

    /// The cases that are counted on the emulator.
    fn profiles(&self) -> Vec<Profile> {
        self.workloads().profiles
    }

    /// The reference computation for the inputs of `call`, after `fault` has edited its settings.
    fn reference(&self, call: &Call, fault: &'static Fault) -> Result<Computation<'static>>;

    /// If the reference runs in a process of its own, its passes over `call`, given the outputs in `finished`.
    fn passes(&self, _call: &Call, _finished: &Call, _seed: u64) -> Option<Result<Passes>> {
        None
    }

    /// Where the contract lets a kernel round. By default, the domain's first tensor has the activation type.
    fn precision(&self, call: &Call) -> Result<Precision> {
        let domain = self.domain();
        Ok(Precision::fused(call.inputs.require(domain.tensors[0].name)?.dtype(), domain.rounded))
    }

    /// The outputs of a finished `call`, under the names that the reference probes. By default, its main outputs.
    fn evidence(&self, call: &Call) -> Result<Evidence> {
        self.domain().main_outputs.iter().map(|name| observed(call, name)).collect()
    }

    /// The inverse of [`Self::evidence`]: writes `stages` into the outputs of `call`.
    fn store(&self, call: &mut Call, stages: &Evidence) -> Result<()> {
        store::by_name(call, stages)
    }

    /// The runs of elements of `output` that the operation writes, each within one row.
    fn written(&self, call: &Call, output: &str) -> Result<Vec<Range<usize>>> {
        all_rows(call, output)
    }

    /// Those, and the padding that a kernel may fill with anything.
    fn writable(&self, call: &Call, output: &str) -> Result<Vec<Range<usize>>> {
        self.written(call, output)
    }

    /// The minimum FLOPs and bytes of `call`.
    fn work(&self, _call: &Call) -> Result<Work> {
        anyhow::bail!("{} is not timed", self.name())
    }
}

/// The work of a call that touches each tensor once, except the `partial` ones, of which it touches `extra_bytes`.
pub(super) fn streaming_work(
    call: &Call,
    partial: &[&str],
    extra_bytes: usize,
    flops: usize,
    tokens: usize,
) -> Work {
    let whole =
        call.inputs.iter().chain(call.outputs.iter()).filter(|(name, _)| !partial.contains(&name.as_str()));
    let bytes: usize = whole.map(|(_, tensor)| tensor.element_count() * tensor.dtype().size()).sum();
    Work { flops: flops as u64, bytes: (bytes + extra_bytes) as u64, tokens: tokens as u64 }
}

/// The number of bytes of `output` that `op` writes.
pub(super) fn written_bytes(op: &dyn Op, call: &Call, output: &str) -> Result<usize> {
    let elements: usize = op.written(call, output)?.iter().map(Range::len).sum();
    Ok(elements * call.outputs.require(output)?.dtype().size())
}

/// The accumulator of an FP8 GEMM. A kernel gets the budget of the less precise FP8 tensor cores only if declared.
pub(super) fn fp8_accumulator(call: &Call) -> Accumulator {
    if call.settings.flag("fp8_sums").unwrap_or(false) {
        Accumulator::Fp8TensorCore
    } else {
        Accumulator::TensorCore
    }
}

/// The elements of these `rows` of `output`.
pub(super) fn whole_rows(
    call: &Call,
    output: &str,
    rows: impl IntoIterator<Item = usize>,
) -> Result<Vec<Range<usize>>> {
    let width = call.outputs.require(output)?.run_len();
    Ok(rows.into_iter().map(|row| row * width..(row + 1) * width).collect())
}

pub(super) fn all_rows(call: &Call, output: &str) -> Result<Vec<Range<usize>>> {
    whole_rows(call, output, 0..call.outputs.require(output)?.row_ranges().count())
}
