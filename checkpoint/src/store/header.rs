//! A safetensors header, checked against the size of its file.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use dsconform_tensor::{DType, Tensor};
use serde::Deserialize;
use serde::de::{self, IgnoredAny, MapAccess, Visitor};

use super::Folder;
use crate::error::{CheckpointError, Result};

/// The limit of the safetensors library. A published shard's header is under 1 MB.
const MAX_HEADER_BYTES: u64 = 100_000_000;
const LENGTH_BYTES: u64 = 8;

/// One stored tensor.
#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// Its place in the file.
    pub bytes: Range<u64>,
}

impl Entry {
    pub fn element_count(&self) -> usize {
        (self.bytes.end - self.bytes.start) as usize / self.dtype.size()
    }
}

pub(crate) type Header = BTreeMap<String, Entry>;

pub(super) fn read_header(folder: &Folder, file: &str) -> Result<Header> {
    let defect = |cause: String| CheckpointError::defect(folder.describe(file), cause);
    let (start, file_bytes) = folder.read_range(file, 0..LENGTH_BYTES)?;
    let data_start = LENGTH_BYTES + header_length(&start, file_bytes).map_err(defect)?;
    let (json, _) = folder.read_range(file, LENGTH_BYTES..data_start)?;
    let Listed(listed) =
        serde_json::from_slice(&json).map_err(|error| defect(format!("the header is not valid: {error}")))?;

    let mut header = Header::new();
    for (name, raw) in listed {
        let (dtype, shape) = raw.element_type().ok_or_else(|| {
            let cause = format!("tensor `{name}` has the type {}, which is not supported", raw.dtype);
            CheckpointError::unusable(folder.describe(file), cause)
        })?;
        let [start, end] = raw.data_offsets.map(|offset| offset.saturating_add(data_start));
        let size = Tensor::byte_size(dtype, &shape).map(|size| size as u64);
        if size.is_none() || size != end.checked_sub(start) {
            let offsets = raw.data_offsets;
            return Err(defect(format!("tensor `{name}`: offsets {offsets:?} do not fit {dtype} {shape:?}")));
        }
        if header.contains_key(&name) {
            return Err(defect(format!("the header lists tensor `{name}` twice")));
        }
        header.insert(name, Entry { dtype, shape, bytes: start..end });
    }
    check_coverage(&header, data_start, file_bytes).map_err(defect)?;
    Ok(header)
}

fn header_length(start: &[u8], file_bytes: u64) -> std::result::Result<u64, String> {
    let Ok(word) = <[u8; 8]>::try_from(start) else {
        return Err(format!("the file is truncated: it has only {file_bytes} bytes"));
    };
    let length = u64::from_le_bytes(word);
    let cause = match &word {
        b"version " => "this is a Git LFS pointer, not the data; run `git lfs pull`".to_owned(),
        b"<!DOCTYP" | b"<!doctyp" | [b'<', b'h', b't', b'm', b'l', ..] => {
            "this is a web page, not the data; download it again".to_owned()
        }
        [b'G', b'G', b'U', b'F', ..] => "this is a GGUF file, not safetensors".to_owned(),
        [b'P', b'K', 3, 4, ..] if length > file_bytes.min(MAX_HEADER_BYTES) => {
            "this is a zip archive or a PyTorch pickle, not safetensors".to_owned()
        }
        _ if length == 0 => "the header is empty, as in a download that never finished".to_owned(),
        _ if length > MAX_HEADER_BYTES => {
            format!("the header is too large: it claims {length} bytes, and the limit is {MAX_HEADER_BYTES}")
        }
        _ if LENGTH_BYTES + length > file_bytes => {
            format!("the file is truncated: it has {file_bytes} bytes, and its header alone needs {length}")
        }
        _ => return Ok(length),
    };
    Err(cause)
}

/// The tensors must fill the rest of the file exactly, or engines refuse it.
fn check_coverage(header: &Header, data_start: u64, file_bytes: u64) -> std::result::Result<(), String> {
    let mut in_order: Vec<_> = header.iter().collect();
    in_order.sort_by_key(|(_, entry)| (entry.bytes.start, entry.bytes.end));
    let mut end = data_start;
    for (name, entry) in in_order {
        if entry.bytes.start != end {
            let fault = if entry.bytes.start < end { "overlaps" } else { "leaves a gap after" };
            return Err(format!("tensor `{name}` {fault} the data before it"));
        }
        end = entry.bytes.end;
    }
    match file_bytes.cmp(&end) {
        std::cmp::Ordering::Less => {
            Err(format!("the file is truncated: it has {file_bytes} bytes, and its header describes {end}"))
        }
        std::cmp::Ordering::Greater => {
            Err(format!("{} stray bytes follow the last tensor", file_bytes - end))
        }
        std::cmp::Ordering::Equal => Ok(()),
    }
}

#[derive(Deserialize)]
struct RawEntry {
    dtype: String,
    shape: Vec<usize>,
    data_offsets: [u64; 2],
}

impl RawEntry {
    /// `F4` counts codes in its shape; it is the same data as bytes that hold two.
    fn element_type(&self) -> Option<(DType, Vec<usize>)> {
        match (self.dtype.as_str(), self.shape.split_last()) {
            ("F4", Some((columns, rest))) => Some((DType::U8, [rest, &[columns.div_ceil(2)]].concat())),
            (name, _) => Some((name.parse().ok()?, self.shape.clone())),
        }
    }
}

/// The entries as they are listed, so that a repeated name shows.
struct Listed(Vec<(String, RawEntry)>);

impl<'de> Deserialize<'de> for Listed {
    fn deserialize<D: de::Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        deserializer.deserialize_map(Listed(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Listed {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> std::result::Result<Self, A::Error> {
        while let Some(name) = map.next_key::<String>()? {
            if name == "__metadata__" {
                map.next_value::<IgnoredAny>()?;
            } else {
                self.0.push((name, map.next_value()?));
            }
        }
        Ok(self)
    }
}
