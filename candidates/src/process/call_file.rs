//! The file through which the tensors of a call reach a process, and come back.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;

use dsconform_kernels::cuda::workspace_bytes;
use dsconform_tensor::{Call, Tensor};

use super::protocol::{Description, Placed};
use crate::Role;
use crate::runner::Plan;
use crate::signature::first_page;

/// Of each storage, so that a mapping of the file can be used in place.
const ALIGNMENT: usize = 256;

/// Writes the whole storage of every tensor to a new file at `path`.
pub(super) fn write(path: &Path, plan: Plan, call: &Call) -> io::Result<Description> {
    let workspaces = Vec::from_iter(plan.workspaces.into_iter().map(|workspace| {
        let mut tensor = Tensor::zeros(workspace.dtype, &workspace.shape);
        if !workspace.is_zeroed {
            tensor.storage_mut().copy_from_slice(&workspace_bytes(call, &workspace.name, workspace.bytes));
        }
        (workspace.name, tensor)
    }));
    let all = (call.inputs.iter().map(|own| (Role::Input, own)))
        .chain(call.outputs.iter().map(|own| (Role::Output, own)))
        .chain(workspaces.iter().map(|(name, tensor)| (Role::Workspace, (name, tensor))));
    // The process may still have the last call's file mapped.
    _ = std::fs::remove_file(path);
    let (mut file, mut tensors, mut start) = (File::create_new(path)?, Vec::new(), 0);
    for (role, (name, tensor)) in all {
        let bytes = tensor.storage().len();
        file.write_all(tensor.storage())?;
        file.write_all(&[0; ALIGNMENT][..bytes.next_multiple_of(ALIGNMENT) - bytes])?;
        tensors.push(Placed {
            name: name.clone(),
            role,
            dtype: tensor.dtype().to_string(),
            shape: tensor.shape().to_vec(),
            strides: tensor.strides().to_vec(),
            start,
            bytes,
            offset: tensor.byte_offset(),
            first_page: first_page(call, name),
        });
        start += bytes.next_multiple_of(ALIGNMENT);
    }
    let settings = call.settings.iter().map(|(name, setting)| (name.to_owned(), setting.clone())).collect();
    Ok(Description { file: path.to_owned(), tensors, settings, dimensions: plan.dimensions })
}

/// Reads the inputs and the outputs back, with their padding, so that any stray write shows.
pub(super) fn read(description: &Description, call: &mut Call) -> io::Result<()> {
    let mut file = File::open(&description.file)?;
    for (placed, tensor) in
        description.tensors.iter().zip(call.inputs.values_mut().chain(call.outputs.values_mut()))
    {
        file.seek(SeekFrom::Start(placed.start as u64))?;
        file.read_exact(tensor.storage_mut())?;
    }
    Ok(())
}
