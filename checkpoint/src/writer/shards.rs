//! Streams planned tensors into shards, and writes their index.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Seek, Write};
use std::path::Path;

use dsconform_tensor::{Header, write_atomically};
use serde_json::json;

use super::plan::Planned;

/// `fill` gets each tensor's number in turn, and either writes its bytes or seeks past them to leave a hole.
pub(super) fn write_shards(
    folder: &Path,
    tensors: &[&Planned],
    shard_bytes: usize,
    mut fill: impl FnMut(usize, &mut File) -> io::Result<()>,
) -> io::Result<()> {
    let mut starts = vec![0];
    let mut size = 0usize;
    for (number, tensor) in tensors.iter().enumerate() {
        if size > 0 && size + tensor.byte_size() > shard_bytes {
            starts.push(number);
            size = 0;
        }
        size += tensor.byte_size();
    }
    let count = starts.len();
    starts.push(tensors.len());

    let mut weight_map = BTreeMap::new();
    for (shard, &[start, end]) in starts.array_windows().enumerate() {
        let name = match count {
            1 => "model.safetensors".to_owned(),
            _ => format!("model-{:05}-of-{count:05}.safetensors", shard + 1),
        };
        let partial = folder.join(format!(".{name}.partial"));
        let mut file = File::create(&partial)?;
        let listed = tensors[start..end].iter().map(|own| (own.name.as_str(), own.dtype, &own.shape[..]));
        file.write_all(&Header::encode(&[("format".to_owned(), "pt".to_owned())].into(), listed))?;
        for number in start..end {
            fill(number, &mut file)?;
        }
        let length = file.stream_position()?;
        file.set_len(length)?;
        std::fs::rename(partial, folder.join(&name))?;
        weight_map.extend(tensors[start..end].iter().map(|tensor| (&tensor.name, name.clone())));
    }
    if count == 1 {
        return Ok(());
    }
    let total_size: usize = tensors.iter().map(|tensor| tensor.byte_size()).sum();
    let index = json!({"metadata": {"total_size": total_size}, "weight_map": weight_map});
    write_atomically(&folder.join("model.safetensors.index.json"), format!("{index:#}\n").as_bytes())
}
