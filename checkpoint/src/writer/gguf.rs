//! GGUF files for tests and benchmarks: read whole, changed, and written again.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};

use crate::formats::WeightFormat;
use crate::gguf::{GgufError, PLAIN_TYPES, USUAL_ALIGNMENT, parse};

/// A model in memory.
#[derive(Clone, Default)]
pub struct GgufFile {
    /// The keys. Numbers are written in 32 bits if they fit.
    pub metadata: Map<String, Value>,
    /// The tensors, in the file's order.
    pub tensors: Vec<GgufTensor>,
}

/// One tensor of a [`GgufFile`].
#[derive(Clone)]
pub struct GgufTensor {
    /// llama.cpp's name.
    pub name: String,
    /// A plain type, or one of ggml's.
    pub format: WeightFormat,
    /// The outermost axis comes first.
    pub shape: Vec<usize>,
    /// Its data, which is repeated to fill it. Without any, it is a hole in a sparse file.
    pub bytes: Vec<u8>,
}

impl GgufTensor {
    /// ggml's number for its type, and the size of its data.
    fn type_and_size(&self) -> (u32, usize) {
        let count: usize = self.shape.iter().product();
        let plain = PLAIN_TYPES.iter().find(|(_, dtype)| self.format == WeightFormat::Plain(*dtype));
        match (self.format, plain) {
            (WeightFormat::Blocks(kind), _) => (kind.id, count / kind.values * kind.bytes),
            (_, Some((id, dtype))) => (*id, count * dtype.size()),
            _ => (u32::MAX, 0),
        }
    }
}

impl GgufFile {
    /// Reads the `bytes` of a whole file.
    pub fn parse(bytes: &[u8]) -> Result<Self, GgufError> {
        let parsed = parse(bytes, bytes.len() as u64)?;
        let mut entries = Vec::from_iter(parsed.entries?);
        entries.sort_by_key(|(_, entry)| entry.bytes.start);
        let tensors = entries.into_iter().map(|(name, entry)| GgufTensor {
            name,
            format: entry.blocks.map_or(WeightFormat::Plain(entry.dtype), WeightFormat::Blocks),
            shape: entry.shape,
            bytes: bytes[entry.bytes.start as usize..entry.bytes.end as usize].to_vec(),
        });
        Ok(Self { metadata: parsed.metadata, tensors: tensors.collect() })
    }

    /// Writes `STEM.gguf`, or a series of so many `splits`. Returns the first file.
    pub fn write(&self, stem: &Path, splits: usize) -> io::Result<PathBuf> {
        let path = |index: usize| {
            let number = if splits > 1 { format!("-{:05}-of-{splits:05}", index + 1) } else { String::new() };
            PathBuf::from(format!("{}{number}.gguf", stem.display()))
        };
        for index in 0..splits {
            let mut metadata = if index == 0 { self.metadata.clone() } else { Map::new() };
            let place =
                [("split.no", index), ("split.count", splits), ("split.tensors.count", self.tensors.len())];
            metadata.extend(
                place.into_iter().filter(|_| splits > 1).map(|(key, value)| (key.to_owned(), json!(value))),
            );
            let [start, end] = [index, index + 1].map(|split| split * self.tensors.len() / splits);
            write_split(&mut File::create(path(index))?, &metadata, &self.tensors[start..end])?;
        }
        Ok(path(0))
    }
}

fn write_split(file: &mut File, metadata: &Map<String, Value>, tensors: &[GgufTensor]) -> io::Result<()> {
    let aligned = |size: usize| size.next_multiple_of(USUAL_ALIGNMENT as usize);
    let mut header =
        [&b"GGUF"[..], &3u32.to_le_bytes(), &long(tensors.len()), &long(metadata.len())].concat();
    for (key, value) in metadata {
        let kind = type_of(value);
        header.extend([string(key), kind.to_le_bytes().to_vec(), encode(value, kind)].concat());
    }
    let mut offset = 0;
    for tensor in tensors {
        let (type_id, size) = tensor.type_and_size();
        header.extend(string(&tensor.name).into_iter().chain((tensor.shape.len() as u32).to_le_bytes()));
        header.extend(
            tensor
                .shape
                .iter()
                .rev()
                .flat_map(|&extent| long(extent))
                .chain(type_id.to_le_bytes())
                .chain(long(offset)),
        );
        offset += aligned(size);
    }
    header.resize(aligned(header.len()), 0);
    file.write_all(&header)?;
    for tensor in tensors {
        let size = tensor.type_and_size().1;
        let filled = if tensor.bytes.is_empty() { 0 } else { size };
        for start in (0..filled).step_by(tensor.bytes.len().max(1)) {
            file.write_all(&tensor.bytes[..tensor.bytes.len().min(size - start)])?;
        }
        file.seek_relative((aligned(size) - filled) as i64)?;
    }
    let length = file.stream_position()?;
    file.set_len(length)
}

fn long(number: usize) -> [u8; 8] {
    (number as u64).to_le_bytes()
}

fn string(text: &str) -> Vec<u8> {
    [&long(text.len())[..], text.as_bytes()].concat()
}

/// GGUF's number for the type of `value`.
fn type_of(value: &Value) -> u32 {
    match value {
        Value::Bool(_) => 7,
        Value::String(_) => 8,
        Value::Array(_) => 9,
        _ => value.as_u64().map_or(if value.is_i64() { 11 } else { 6 }, |whole| {
            if whole > u32::MAX.into() { 10 } else { 4 }
        }),
    }
}

fn encode(value: &Value, kind: u32) -> Vec<u8> {
    match (value, kind) {
        (Value::Bool(flag), _) => vec![u8::from(*flag)],
        (Value::String(text), _) => string(text),
        (Value::Array(items), _) => {
            let kind = items.iter().map(type_of).max().unwrap_or(4);
            kind.to_le_bytes()
                .into_iter()
                .chain(long(items.len()))
                .chain(items.iter().flat_map(|item| encode(item, kind)))
                .collect()
        }
        (_, 6) => (value.as_f64().unwrap_or(f64::NAN) as f32).to_le_bytes().to_vec(),
        _ => value.as_i64().unwrap_or(0).to_le_bytes()[..if kind == 4 { 4 } else { 8 }].to_vec(),
    }
}
