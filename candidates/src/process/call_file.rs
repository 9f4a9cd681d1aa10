//! The file through which the tensors of a call reach a process, and come back.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;

use dsconform_kernels::KernelError;
use dsconform_kernels::cuda::workspace_bytes;
use dsconform_tensor::{Call, Setting, Tensor};

use super::protocol::{Description, Placed, Turn};
use crate::Role;
use crate::runner::{Plan, Workspace};
use crate::signature::{first_page, is_in_place};

/// Each storage is aligned to this, so that a mapping of the file can be used in place.
const ALIGNMENT: usize = 256;
/// In a call with shape-only tensors, a workspace of this size is shape-only too.
const SHAPE_ONLY_WORKSPACE_BYTES: usize = 256 << 20;
/// What is read back at a time.
const PIECE_BYTES: usize = 1 << 20;

fn tensors(call: &Call) -> impl Iterator<Item = &Tensor> {
    call.inputs.values().chain(call.outputs.values())
}

pub(super) fn has_shape_only(call: &Call) -> bool {
    tensors(call).any(Tensor::is_hollow)
}

pub(super) fn held_bytes(call: &Call) -> usize {
    tensors(call).flat_map(Tensor::held).map(|range| range.len()).sum()
}

/// The operation's settings. A name with a dot is internal to the harness.
pub(super) fn own_settings(call: &Call) -> impl Iterator<Item = (String, Setting)> {
    let own = call.settings.iter().filter(|(name, _)| !name.contains('.'));
    own.map(|(name, setting)| (name.to_owned(), setting.clone()))
}

fn placed(plan: &Plan, call: &Call, role: Role, (name, tensor): (&String, &Tensor)) -> Placed {
    Placed {
        in_place_of: plan.placement.input_under(call, name).map(str::to_owned),
        alignment: plan.placement.alignment,
        name: name.clone(),
        role,
        dtype: tensor.dtype().to_string(),
        shape: tensor.shape().to_vec(),
        strides: tensor.strides().to_vec(),
        start: 0,
        bytes: tensor.storage().len(),
        offset: tensor.byte_offset(),
        first_page: first_page(call, name),
        in_place: is_in_place(call, name),
        held: tensor.is_hollow().then(|| tensor.held().into_iter().map(|own| [own.start, own.end]).collect()),
        tail: tensor.tail(),
    }
}

fn placed_workspace(
    plan: &Plan,
    call: &Call,
    Workspace { name, dtype, shape, bytes, .. }: &Workspace,
) -> Placed {
    Placed {
        in_place_of: None,
        alignment: plan.placement.alignment,
        name: name.clone(),
        role: Role::Workspace,
        dtype: dtype.to_string(),
        shape: shape.clone(),
        strides: (1..=shape.len()).map(|inner| shape[inner..].iter().product()).collect(),
        start: 0,
        bytes: *bytes,
        offset: 0,
        first_page: 0,
        in_place: false,
        held: (has_shape_only(call) && *bytes >= SHAPE_ONLY_WORKSPACE_BYTES).then(Vec::new),
        tail: None,
    }
}

/// Writes every tensor's storage to a new file at `path`. What a shape-only one does not hold stays a hole.
pub(super) fn write(path: &Path, plan: &Plan, call: &Call, turn: Turn) -> io::Result<Description> {
    let inputs = call.inputs.iter().map(|own| placed(plan, call, Role::Input, own));
    let outputs = call.outputs.iter().map(|own| placed(plan, call, Role::Output, own));
    let workspaces = plan.workspaces.iter().map(|own| placed_workspace(plan, call, own));
    let mut all = Vec::from_iter(inputs.chain(outputs).chain(workspaces));
    let mut size = 0;
    for index in 0..all.len() {
        let input = all[..index].iter().find(|own| Some(&own.name) == all[index].in_place_of.as_ref());
        let shared = input.map(|input| input.start);
        all[index].start = shared.unwrap_or(size);
        size += if shared.is_some() { 0 } else { all[index].bytes.next_multiple_of(ALIGNMENT) };
    }
    // The process may still have the last call's file mapped.
    _ = std::fs::remove_file(path);
    let mut file = File::create_new(path)?;
    file.set_len(size as u64)?;
    let mut write_at = |start: usize, bytes: &[u8]| {
        file.seek(SeekFrom::Start(start as u64))?;
        file.write_all(bytes)
    };
    for (placed, tensor) in all.iter().zip(tensors(call)) {
        for range in tensor.held() {
            write_at(placed.start + range.start, &tensor.storage()[range])?;
        }
    }
    for (placed, workspace) in all[all.len() - plan.workspaces.len()..].iter().zip(&plan.workspaces) {
        if !workspace.is_zeroed && placed.held.is_none() {
            write_at(placed.start, &workspace_bytes(call, &workspace.name, workspace.bytes))?;
        }
    }
    let settings = own_settings(call).collect();
    Ok(Description {
        file: path.to_owned(),
        tensors: all,
        settings,
        dimensions: plan.dimensions.clone(),
        turn,
    })
}

/// `call` as the process left it. Inputs and padding are read too, so that any stray write shows.
pub(super) fn read(description: &Description, call: &Call) -> Result<Call, KernelError> {
    let read = || {
        let mut file = File::open(&description.file)?;
        let mut finished = call.clone();
        let mut piece = vec![0; PIECE_BYTES];
        let tensors = finished.inputs.values_mut().chain(finished.outputs.values_mut());
        for (placed, tensor) in description.tensors.iter().zip(tensors) {
            for range in tensor.held() {
                file.seek(SeekFrom::Start((placed.start + range.start) as u64))?;
                for start in range.clone().step_by(PIECE_BYTES) {
                    let place = start..range.end.min(start + PIECE_BYTES);
                    let piece = &mut piece[..place.len()];
                    file.read_exact(piece)?;
                    // A tensor that has not changed goes on sharing its storage.
                    if tensor.storage()[place.clone()] != *piece {
                        tensor.storage_mut()[place].copy_from_slice(piece);
                    }
                }
            }
        }
        io::Result::Ok(finished)
    };
    read().map_err(|error| KernelError::Fault(format!("it has corrupted the call's file: {error}")))
}
