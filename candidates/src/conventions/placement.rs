//! Where a kernel needs its tensors: aligned, and with some outputs in the memory of inputs.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use dsconform_kernels::KernelError;
use dsconform_tensor::{Call, Tensor};
use itertools::Itertools;

use crate::Signature;
use crate::shape_only::{lengthened, tail_of};
use crate::signature::first_page;
use crate::syntax::unknown;

/// Every tensor has the first. CUDA promises no more than the second of an allocation.
const ALIGNMENTS: std::ops::RangeInclusive<usize> = 16..=256;

/// What a runner has to arrange for the tensors of a call.
#[derive(Clone, Debug, Default)]
pub(crate) struct Placement {
    /// For some outputs, the input whose memory they share. The two have the same layout and content.
    pub in_place: BTreeMap<String, String>,
    /// Each tensor's offset in its storage is a multiple of this many bytes, and so must the storage's address be.
    pub alignment: Option<usize>,
}

impl Placement {
    pub fn verify(&self, signature: &Signature) -> Result<()> {
        if let Some(bytes) = self.alignment {
            ensure!(
                bytes.is_power_of_two() && ALIGNMENTS.contains(&bytes),
                "`alignment` is 16, 32, 64, 128 or 256 bytes"
            );
        }
        let known = signature.tensors.iter().map(|own| own.name).unique().collect_vec();
        let named = || self.in_place.keys().chain(self.in_place.values());
        for name in named() {
            ensure!(signature.has_tensor(name), "`in_place`: {}", unknown("tensor", name, &known));
        }
        ensure!(named().all_unique(), "`in_place` may name each tensor once");
        Ok(())
    }

    /// The input whose memory the output `name` of `call` shares, if there is one.
    pub fn input_under(&self, call: &Call, name: &str) -> Option<&str> {
        let input = self.in_place.get(name)?;
        (call.outputs.contains_key(name) && call.inputs.contains_key(input)).then_some(input)
    }

    /// Whether the kernel may overwrite the input `name` of `call`.
    pub fn overwrites(&self, call: &Call, name: &str) -> bool {
        self.in_place.keys().any(|output| self.input_under(call, output) == Some(name))
    }

    /// Lays the tensors of `call` out so.
    pub fn apply(&self, call: &mut Call) -> Result<(), KernelError> {
        if let Some(bytes) = self.alignment {
            for (name, pool) in call.inputs.iter().chain(call.outputs.iter()) {
                let page_bytes = pool.strides().first().unwrap_or(&0) * pool.dtype().size();
                if !(first_page(call, name) * page_bytes).is_multiple_of(bytes) {
                    return Err(KernelError::Unsupported(format!(
                        "these far pages do not start at {bytes} bytes"
                    )));
                }
            }
            for tensor in call.inputs.values_mut().chain(call.outputs.values_mut()) {
                *tensor = aligned(tensor, bytes)?;
            }
        }
        for (name, input_name) in &self.in_place {
            if call.inputs.contains_key(name) || call.outputs.contains_key(input_name) {
                let flaw =
                    format!("`in_place` has `{name} = \"{input_name}\"`, but takes `OUTPUT = \"INPUT\"`");
                return Err(KernelError::Unavailable(flaw));
            }
            let (Some(output), Some(input)) = (call.outputs.get_mut(name), call.inputs.get(input_name))
            else {
                continue;
            };
            if (output.dtype(), output.shape(), output.tail()) != (input.dtype(), input.shape(), input.tail())
            {
                let reason =
                    format!("`{name}` can be in place of `{input_name}` only if it has its dtype and shape");
                return Err(KernelError::Unsupported(reason));
            }
            output.clone_from(input);
        }
        Ok(())
    }

    /// A clause for each, for the report.
    pub fn in_words(&self) -> Vec<String> {
        let pairs =
            self.in_place.iter().map(|(output, input)| format!("`{output}` over `{input}`")).join(" and ");
        let in_place = (!pairs.is_empty()).then(|| format!("it writes {pairs} in place"));
        let aligned = self.alignment.map(|bytes| format!("it needs its tensors aligned to {bytes} bytes"));
        in_place.into_iter().chain(aligned).collect()
    }
}

/// `tensor` with wider guard bands and gaps, so that it starts at a multiple of `bytes`, as does each row after a gap.
fn aligned(tensor: &Tensor, bytes: usize) -> Result<Tensor, KernelError> {
    let size = tensor.dtype().size();
    let width = tensor.row_len();
    let guard = tensor.byte_offset().next_multiple_of(bytes) / size;
    let gap = match tensor.row_gap() {
        0 => 0,
        gap => (width + gap).next_multiple_of(bytes / size) - width,
    };
    match tensor.tail() {
        _ if (gap, guard * size) == (tensor.row_gap(), tensor.byte_offset()) => Ok(tensor.clone()),
        Some((axis, _)) => lengthened(&tail_of(tensor).padded(gap, 0), axis, tensor.shape()[axis]),
        None => Ok(tensor.padded(gap, guard)),
    }
}
