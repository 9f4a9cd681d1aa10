//! What `torch.save` writes: a zip archive of one pickle and the storages that it refers to.

use std::io::{Read, Seek};

use zip::{CompressionMethod, ZipArchive};

use super::location::{Contents, Location, MAX_AXES};
use super::pickle::{Global, Id, Pickle, Value};
use crate::cause::{Cause, bail, ensure};

/// A forward pass of the largest model has a pickle of about 1 MB.
const MAX_PICKLE_BYTES: u64 = 64 << 20;
const MAX_DEPTH: usize = 32;
/// Shared references can make a small pickle expand exponentially.
const MAX_VISITS: usize = 1 << 20;
const MAX_TEXT_BYTES: usize = 1024;

struct Walk<R> {
    archive: ZipArchive<R>,
    /// The archive's one folder, with its slash.
    folder: String,
    size: u64,
    visits: usize,
    contents: Contents,
}

pub(super) fn index(file: &mut (impl Read + Seek), size: u64) -> Result<Contents, Cause> {
    let mut start = Vec::new();
    file.by_ref().take(4).read_to_end(&mut start)?;
    match start[..] {
        [b'P', b'K', ..] => {}
        [0x80, ..] => {
            bail!("this is a bare pickle, as torch wrote before 1.6; save it again with `torch.save`")
        }
        _ => bail!("this is not a file of `torch.save`, or it is truncated"),
    }
    let archive =
        ZipArchive::new(file).map_err(|error| format!("the file is truncated or damaged: {error}"))?;
    let is_pickle = |name: &str| {
        name.strip_suffix("data.pkl").filter(|folder| folder.matches('/').count() == 1).map(str::to_owned)
    };
    let folder = archive.file_names().flatten().find_map(|name| is_pickle(&name));
    let folder = folder.ok_or("its archive has no `data.pkl`")?;
    let mut walk = Walk { archive, folder, size, visits: 0, contents: Contents::default() };
    let is_big_endian = walk.entry("byteorder").is_ok_and(|order| order != b"little");
    ensure!(!is_big_endian, "it was saved on a big-endian machine");
    let pickle = Pickle::parse(&walk.entry("data.pkl")?)?;
    walk.visit(&pickle.values, pickle.root, "", 0)?;
    Ok(walk.contents)
}

impl<R: Read + Seek> Walk<R> {
    fn entry(&mut self, name: &str) -> Result<Vec<u8>, Cause> {
        let entry = self.archive.by_name(&format!("{}{name}", self.folder))?;
        let mut bytes = Vec::new();
        match entry.take(MAX_PICKLE_BYTES + 1).read_to_end(&mut bytes) {
            Ok(length) if length as u64 <= MAX_PICKLE_BYTES => Ok(bytes),
            Ok(_) => Err(format!("its `{name}` is larger than the limit of 64 MiB").into()),
            Err(error) => Err(format!("its `{name}` is damaged: {error}").into()),
        }
    }

    fn visit(&mut self, values: &[Value], id: Id, name: &str, depth: usize) -> Result<(), Cause> {
        self.visits += 1;
        if depth > MAX_DEPTH || self.visits > MAX_VISITS || name.len() > MAX_TEXT_BYTES {
            let limits =
                format!("{MAX_DEPTH} levels, {MAX_VISITS} values or names of {MAX_TEXT_BYTES} bytes");
            bail!("it is beyond the limits of {limits}");
        }
        let mut within = |key: &dyn std::fmt::Display, id| {
            let name = if name.is_empty() { key.to_string() } else { format!("{name}.{key}") };
            self.visit(values, id, &name, depth + 1)
        };
        match &values[id] {
            Value::Sequence(items) => {
                items.iter().enumerate().try_for_each(|(index, &item)| within(&index, item))?
            }
            Value::Dictionary(items) => {
                items.as_chunks().0.iter().try_for_each(|&[key, value]| match &values[key] {
                    Value::Text(key) => within(key, value),
                    Value::Integer(key) => within(key, value),
                    _ => within(&'?', value),
                })?
            }
            Value::Tensor(arguments) => {
                let named = |cause| format!("`{}`: {cause}", name.escape_debug());
                let location = self.locate(values, *arguments).map_err(named)?;
                self.contents.tensors.push((name.to_owned(), location));
            }
            Value::Integer(number) if depth <= 2 => {
                _ = self.contents.metadata.insert(name.to_owned(), number.to_string())
            }
            _ => {}
        }
        Ok(())
    }

    fn locate(&mut self, values: &[Value], arguments: Id) -> Result<Location, Cause> {
        let items = |id: Id| if let Value::Sequence(items) = &values[id] { Some(&items[..]) } else { None };
        let count =
            |id: Id| if let Value::Integer(count) = values[id] { usize::try_from(count).ok() } else { None };
        let counts =
            |id: Id| items(id)?.iter().take(MAX_AXES + 1).map(|&id| count(id)).collect::<Option<Vec<_>>>();
        let described = || {
            let [storage, offset, shape, strides, rest @ ..] = items(arguments)? else { return None };
            let Value::Persistent(storage) = values[*storage] else { return None };
            let &[_, class, key, ..] = items(storage)? else { return None };
            let (Value::Global(Global::Storage(stored)), Value::Text(key)) = (&values[class], &values[key])
            else {
                return None;
            };
            let dtype = match rest.get(2).map(|&id| &values[id]) {
                Some(Value::Global(Global::Type(dtype))) => *dtype,
                _ => *stored,
            };
            Some((key, dtype, count(*offset)?, counts(*shape)?, counts(*strides)?))
                .filter(|_| key.len() <= MAX_TEXT_BYTES)
        };
        let (key, dtype, offset, shape, strides) = described().ok_or("the tensor is malformed")?;
        let entry = self.archive.by_name(&format!("{}data/{key}", self.folder));
        let entry = entry.map_err(|error| format!("its storage cannot be read: {error}"))?;
        let start = entry.data_start().filter(|_| entry.compression() == CompressionMethod::Stored);
        let start = start.ok_or("its storage is compressed, which `torch.save` never does")?;
        let end = start.saturating_add(entry.compressed_size()).min(self.size);
        let first = start.saturating_add((offset as u64).saturating_mul(dtype.size() as u64));
        Location::new(dtype, shape, strides, first.min(end)..end)
    }
}
