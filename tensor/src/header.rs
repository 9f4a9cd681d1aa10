//! The header of a safetensors file. Checkpoints, traces, dumps and saved cases are all read through this.
//!
//! The safetensors library needs the whole file to check a header, accepts a repeated name, and does not say which
//! tensor is wrong. Shards on a hub are never in memory, and `inspect` has to name each defect.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::fmt;
use std::io::{self, Read};
use std::ops::Range;

use serde::Deserialize;
use serde::de::{self, MapAccess, Visitor};
use serde_json::{Map, Value, json};

use crate::{DType, Tensor};

/// The limit of the safetensors library. A published shard's header is under 1 MB.
const MAX_HEADER_BYTES: u64 = 100_000_000;
const METADATA_KEY: &str = "__metadata__";

/// Why a header cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum HeaderError {
    /// The file is damaged, or is not safetensors.
    #[error("{0}")]
    Malformed(String),
    /// The file may be correct, but a tensor's dtype is not a [`DType`].
    #[error("tensor `{0}` has the type {1}, which is not supported")]
    UnsupportedType(String, String),
    /// Reading failed.
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// One stored tensor.
#[derive(Clone, Debug)]
pub struct HeaderEntry {
    /// Its dtype. `F4` is given as `U8`, with two codes in each byte.
    pub dtype: DType,
    /// Its shape.
    pub shape: Vec<usize>,
    /// Its offsets from the start of the file.
    pub bytes: Range<u64>,
}

impl HeaderEntry {
    /// The size of its data.
    pub fn byte_count(&self) -> u64 {
        self.bytes.end - self.bytes.start
    }

    /// The number of its elements.
    pub fn element_count(&self) -> usize {
        self.byte_count() as usize / self.dtype.size()
    }
}

/// A header whose tensors are known to fill the rest of the file exactly.
#[derive(Clone, Debug, Default)]
pub struct Header {
    /// The tensors, by name.
    pub tensors: BTreeMap<String, HeaderEntry>,
    /// The strings in `__metadata__`.
    pub metadata: BTreeMap<String, String>,
}

impl Header {
    /// The size of the prefix that gives the length of the JSON.
    pub const PREFIX_BYTES: u64 = 8;

    /// Reads the header from the start of a file of `file_bytes` bytes.
    pub fn read(file: &mut dyn Read, file_bytes: u64) -> Result<Self, HeaderError> {
        let mut prefix = Vec::new();
        file.take(Self::PREFIX_BYTES).read_to_end(&mut prefix)?;
        let mut json = vec![0; Self::json_length(&prefix, file_bytes)? as usize];
        file.read_exact(&mut json)?;
        Self::parse(&json, file_bytes)
    }

    /// The first step of [`Self::read`]: how many bytes of JSON follow `prefix`.
    pub fn json_length(prefix: &[u8], file_bytes: u64) -> Result<u64, HeaderError> {
        json_length(prefix, file_bytes).map_err(HeaderError::Malformed)
    }

    /// The second step of [`Self::read`].
    pub fn parse(json: &[u8], file_bytes: u64) -> Result<Self, HeaderError> {
        use HeaderError::{Malformed, UnsupportedType};
        let data_start = Self::PREFIX_BYTES + json.len() as u64;
        let raw: RawHeader = serde_json::from_slice(json)
            .map_err(|error| Malformed(format!("the safetensors header is not valid: {error}")))?;
        let mut tensors = BTreeMap::new();
        for (name, raw) in raw.tensors {
            let Some((dtype, shape)) = raw.dtype_and_shape() else {
                return Err(UnsupportedType(name, raw.dtype));
            };
            let offsets = raw.data_offsets;
            let [start, end] = offsets.map(|offset| offset.saturating_add(data_start));
            let size = Tensor::byte_size(dtype, &shape).map(|size| size as u64);
            if size.is_none() || size != end.checked_sub(start) {
                let cause = format!("tensor `{name}`: offsets {offsets:?} do not fit {dtype} {shape:?}");
                return Err(Malformed(cause));
            }
            if tensors.contains_key(&name) {
                return Err(Malformed(format!("the header lists tensor `{name}` twice")));
            }
            tensors.insert(name, HeaderEntry { dtype, shape, bytes: start..end });
        }
        let text = |(key, value): (String, Value)| Some((key, value.as_str()?.to_owned()));
        let header =
            Self { tensors, metadata: raw.metadata.into_iter().flatten().filter_map(text).collect() };
        check_coverage(&header, data_start, file_bytes).map_err(Malformed)?;
        Ok(header)
    }

    /// The prefix and JSON of a file whose `tensors` will follow in this order. For files too large for memory.
    pub fn encode<'a>(
        metadata: &BTreeMap<String, String>,
        tensors: impl IntoIterator<Item = (&'a str, DType, &'a [usize])>,
    ) -> Vec<u8> {
        let mut header = json!({METADATA_KEY: metadata});
        let mut end = 0;
        for (name, dtype, shape) in tensors {
            let start = end;
            end += shape.iter().product::<usize>() * dtype.size();
            header[name] = json!({"dtype": dtype.to_string(), "shape": shape, "data_offsets": [start, end]});
        }
        // Spaces pad the JSON, so that the data is aligned.
        let mut json = header.to_string().into_bytes();
        json.resize(json.len().next_multiple_of(8), b' ');
        [&(json.len() as u64).to_le_bytes(), &json[..]].concat()
    }
}

fn json_length(prefix: &[u8], file_bytes: u64) -> Result<u64, String> {
    let Ok(word) = <[u8; 8]>::try_from(prefix) else {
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
        _ if Header::PREFIX_BYTES + length > file_bytes => {
            format!("the file is truncated: it has {file_bytes} bytes, and its header alone needs {length}")
        }
        _ => return Ok(length),
    };
    Err(cause)
}

/// The tensors must fill the rest of the file exactly, or engines refuse it.
fn check_coverage(header: &Header, data_start: u64, file_bytes: u64) -> Result<(), String> {
    let mut in_order: Vec<_> = header.tensors.iter().collect();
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
        Ordering::Less => {
            Err(format!("the file is truncated: it has {file_bytes} bytes, and its header describes {end}"))
        }
        Ordering::Greater => Err(format!("{} stray bytes follow the last tensor", file_bytes - end)),
        Ordering::Equal => Ok(()),
    }
}

#[derive(Deserialize)]
struct RawEntry {
    dtype: String,
    shape: Vec<usize>,
    data_offsets: [u64; 2],
}

impl RawEntry {
    /// The shape of an `F4` tensor counts 4-bit codes. It is read as `U8` with half as many columns.
    fn dtype_and_shape(&self) -> Option<(DType, Vec<usize>)> {
        match (self.dtype.as_str(), self.shape.split_last()) {
            ("F4", Some((columns, rest))) => Some((DType::U8, [rest, &[columns.div_ceil(2)]].concat())),
            (name, _) => Some((name.parse().ok()?, self.shape.clone())),
        }
    }
}

/// The JSON as it is written. A map would hide a repeated name.
#[derive(Default)]
struct RawHeader {
    tensors: Vec<(String, RawEntry)>,
    metadata: Option<Map<String, Value>>,
}

impl<'de> Deserialize<'de> for RawHeader {
    fn deserialize<D: de::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for RawHeader {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(name) = map.next_key::<String>()? {
            if name == METADATA_KEY {
                self.metadata = map.next_value()?;
            } else {
                self.tensors.push((name, map.next_value()?));
            }
        }
        Ok(self)
    }
}
