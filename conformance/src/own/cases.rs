//! The cases that a user's `inputs` yields, and those that call the kernel twice.

use std::collections::HashSet;
use std::path::PathBuf;

use anyhow::Result;
use dsconform_candidates::{Reference, Signature, is_in_place};
use dsconform_tensor::{Call, Tensor};
use serde::Deserialize;
use serde_json::json;

use crate::same_bytes::have_same_bytes;
use crate::{Case, case_file};

/// This many cases, spread over all, are also run after other values.
const REPEATED: usize = 4;

/// What `inputs` yielded for one seed.
pub(super) struct Drawn {
    /// Each with its label.
    pub calls: Vec<(String, Call)>,
    /// Every name that a case has, including those that are always `None`.
    pub names: Vec<String>,
    pub notes: Vec<String>,
}

/// A case whose call follows another one in the same process.
pub(crate) struct SecondCall {
    pub earlier: Case,
    pub case: Case,
    /// Whether it replays the launches of the earlier call.
    pub is_graph: bool,
}

/// Runs `inputs(seed)`, and keeps all of its cases or those with these `indices`.
pub(super) fn draw(reference: &mut Reference, seed: u64, indices: Option<&[usize]>) -> Result<Drawn> {
    #[derive(Deserialize)]
    struct Reply {
        files: Vec<PathBuf>,
        names: Vec<String>,
        notes: Vec<String>,
    }
    let request = json!({"type": "cases", "seed": seed, "indices": indices, "folder": reference.folder()});
    let Reply { files, names, notes } = reference.ask(&request)?;
    let take = |file: &PathBuf| {
        let case = case_file::read(file)?;
        std::fs::remove_file(file)?;
        anyhow::Ok(case)
    };
    Ok(Drawn { calls: files.iter().map(take).collect::<Result<_>>()?, names, notes })
}

pub(super) fn named(signature: &Signature, label: &str, call: Call) -> Case {
    Case::fixed("", signature.dtype(&call), call).named(signature.op, label)
}

/// A case's name has its label and its type. If an earlier case has both, the label gets the case's index too.
pub(super) fn number_repeated_labels(drawn: &mut Drawn, signature: &Signature) {
    let mut seen = HashSet::new();
    for (index, (label, call)) in drawn.calls.iter_mut().enumerate() {
        while !seen.insert((label.clone(), signature.dtype(call))) {
            *label = format!("{label}-{index}");
        }
    }
}

fn tensors(call: &Call) -> impl Iterator<Item = (&String, &Tensor)> {
    call.inputs.iter().chain(call.outputs.iter())
}

/// Whether a CUDA graph of one call could serve the other.
fn have_same_layout(a: &Call, b: &Call) -> bool {
    let layout = |call| {
        Vec::from_iter(tensors(call).map(|(name, own)| (name, own.dtype(), own.shape(), own.strides())))
    };
    let settings =
        |call: &Call| json!(Vec::from_iter(call.settings.iter().filter(|(name, _)| !name.contains('.'))));
    layout(a) == layout(b) && settings(a) == settings(b)
}

/// `call` with half of each float that the kernel reads, which keeps signs, masks and ranges valid.
fn halved(call: &Call) -> Call {
    let mut halved = call.clone();
    let in_place = halved.outputs.iter_mut().filter(|(name, _)| is_in_place(call, name));
    for (_, tensor) in halved.inputs.iter_mut().chain(in_place).filter(|(_, own)| own.dtype().is_float()) {
        tensor.rewrite(|_, value| value / 2.0);
    }
    halved
}

/// Repeats some cases after a call with other values on the same buffers, and after a call of another size.
pub(super) fn second_calls(
    reference: &mut Reference,
    signature: &Signature,
    Drawn { calls, .. }: &Drawn,
    has_graphs: bool,
    seed: u64,
) -> Result<Vec<SecondCall>> {
    let written = |call: &Call| call.outputs.values().map(Tensor::element_count).sum::<usize>();
    let size = |call: &Call| tensors(call).map(|(_, own)| own.element_count()).sum::<usize>();
    let working = Vec::from_iter((0..calls.len()).filter(|&index| written(&calls[index].1) > 0));
    let indices = Vec::from_iter(working.iter().copied().step_by(working.len().div_ceil(REPEATED).max(1)));
    let others = draw(reference, seed.wrapping_add(1), Some(&indices))?.calls;

    let mut seconds = Vec::new();
    let mut add = |earlier: &Call, index: usize, kind: &str, is_graph| {
        let (label, call) = &calls[index];
        let case = named(signature, &format!("{label}-{kind}"), call.clone());
        seconds.push(SecondCall { earlier: named(signature, label, earlier.clone()), case, is_graph });
    };
    for (turn, &index) in indices.iter().enumerate() {
        let call = &calls[index].1;
        // `inputs` may ignore its seed, or draw its shapes too.
        let other = others.get(turn).map(|(_, other)| other);
        let other = other.filter(|other| have_same_layout(other, call) && !have_same_bytes(other, call));
        let earlier = other.cloned().unwrap_or_else(|| halved(call));
        add(&earlier, index, "after-other-values", false);
        if has_graphs {
            add(&earlier, index, "graph-on-other-values", true);
        }
    }
    let size_of = |index: &&usize| size(&calls[**index].1);
    let ends = working.iter().min_by_key(size_of).zip(working.iter().max_by_key(size_of));
    if let Some((&smallest, &largest)) =
        ends.filter(|(smallest, largest)| size_of(smallest) < size_of(largest))
    {
        add(&calls[largest].1, smallest, "after-a-larger-call", false);
        add(&calls[smallest].1, largest, "after-a-smaller-call", false);
    }
    Ok(seconds)
}
