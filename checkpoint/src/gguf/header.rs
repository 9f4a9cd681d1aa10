//! The header of a GGUF file: typed keys, and then a record for each tensor. Its bytes are untrusted.

use std::io::{self, Read};

use dsconform_tensor::DType;
use serde_json::Value;

use crate::ggml::BlockType;
use crate::store::{Entries, Entry, Metadata};

/// V3's header takes 6 MB, nearly all of it for the tokenizer.
const MAX_BYTES: u64 = 256 << 20;
const MAX_KEYS: u64 = 1 << 16;
/// V3 has 1,086.
const MAX_TENSORS: u64 = 1 << 18;
/// In all arrays together. The largest tokenizers need about a million.
const MAX_ITEMS: u64 = 1 << 22;
const MAX_AXES: u32 = 4;
const MAX_NAME_BYTES: u64 = 1 << 10;
pub(crate) const USUAL_ALIGNMENT: u64 = 32;

const STRING: u32 = 8;
const ARRAY: u32 = 9;

/// ggml's numbers for the types that are not in blocks.
pub(crate) const PLAIN_TYPES: [(u32, DType); 8] = [
    (0, DType::F32),
    (1, DType::F16),
    (24, DType::I8),
    (25, DType::I16),
    (26, DType::I32),
    (27, DType::I64),
    (28, DType::F64),
    (30, DType::BF16),
];

/// Why a header cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum GgufError {
    /// The file is damaged, or is not GGUF.
    #[error("{0}")]
    Malformed(String),
    /// The file may be correct.
    #[error("{0}")]
    Unsupported(String),
    /// Reading failed.
    #[error(transparent)]
    Io(io::Error),
}

use GgufError::{Malformed, Unsupported};

type Result<T> = std::result::Result<T, GgufError>;

/// A header that could be read to its end.
pub(crate) struct Parsed {
    pub metadata: Metadata,
    pub entries: Result<Entries>,
}

/// A tensor's record.
struct Record {
    name: String,
    /// The innermost axis comes first.
    extents: Vec<u64>,
    type_id: u32,
    offset: u64,
}

/// Reads the start of a file of `file_bytes` bytes.
pub(crate) fn parse(file: impl Read, file_bytes: u64) -> Result<Parsed> {
    let mut reader = Reader { file, position: 0, file_bytes, items: 0 };
    reader.check_start()?;
    let tensor_count = reader.count("tensors", MAX_TENSORS)?;
    let mut metadata = Metadata::new();
    for _ in 0..reader.count("keys", MAX_KEYS)? {
        let key = reader.string(MAX_NAME_BYTES)?;
        let kind = reader.word()?;
        if metadata.insert(key.clone(), reader.value(kind)?).is_some() {
            return Err(Malformed(format!("the key `{key}` is stored twice")));
        }
    }
    let records = (0..tensor_count).map(|_| reader.record()).collect::<Result<Vec<_>>>()?;
    let alignment = match metadata.get("general.alignment") {
        Some(stated) => (stated.as_u64().filter(|&bytes| bytes.is_power_of_two() && bytes <= MAX_BYTES))
            .ok_or_else(|| Malformed("`general.alignment` is not a power of two".to_owned()))?,
        None => USUAL_ALIGNMENT,
    };
    Ok(Parsed {
        metadata,
        entries: place(records, reader.position.next_multiple_of(alignment), alignment, file_bytes),
    })
}

/// The tensors must follow each other from `data_start` on, as llama.cpp requires.
fn place(records: Vec<Record>, data_start: u64, alignment: u64, file_bytes: u64) -> Result<Entries> {
    let mut entries = Entries::new();
    let mut next = 0;
    for Record { name, extents, type_id, offset } in records {
        let wrong = |cause: String| Malformed(format!("tensor `{name}` {cause}"));
        let plain = PLAIN_TYPES.iter().find(|(id, _)| *id == type_id).map(|&(_, dtype)| dtype);
        let blocks = BlockType::all().find(|kind| kind.id == type_id);
        let (values, bytes) = match (plain, blocks) {
            (Some(dtype), _) => (1, dtype.size() as u64),
            (_, Some(kind)) => (kind.values as u64, kind.bytes as u64),
            _ => {
                let origin = if type_id >= 128 { " of ik_llama.cpp or another fork" } else { "" };
                return Err(Unsupported(format!(
                    "tensor `{name}` has the type {type_id}{origin}, which is not supported"
                )));
            }
        };
        let width = extents.first().copied().unwrap_or(1);
        if !width.is_multiple_of(values) {
            return Err(wrong(format!("has rows of {width}, which are not whole blocks of {values}")));
        }
        if offset != next {
            return Err(wrong(format!("starts at byte {offset} of the data, but should at {next}")));
        }
        // An empty tensor's other axes must not overflow either.
        let count = extents.iter().try_fold(1u64, |count, &extent| count.checked_mul(extent.max(1)));
        let count = count
            .filter(|&count| count < 1 << 48)
            .ok_or_else(|| wrong(format!("has the impossible shape {extents:?}")))?;
        let size = if extents.contains(&0) { 0 } else { count / values * bytes };
        let start = data_start + offset;
        if start + size > file_bytes {
            let end = start + size;
            return Err(Malformed(format!(
                "the file is truncated: it has {file_bytes} bytes, but tensor `{name}` ends at {end}"
            )));
        }
        next = (offset + size).next_multiple_of(alignment);
        let shape = extents.iter().rev().map(|&extent| extent as usize).collect();
        let entry = Entry { dtype: plain.unwrap_or(DType::U8), blocks, shape, bytes: start..start + size };
        if entries.insert(name.clone(), entry).is_some() {
            return Err(wrong("is stored twice".to_owned()));
        }
    }
    Ok(entries)
}

struct Reader<R> {
    file: R,
    position: u64,
    file_bytes: u64,
    /// Those of the arrays so far.
    items: u64,
}

impl<R: Read> Reader<R> {
    /// Says that `count` more bytes are about to be read. It comes before any allocation.
    fn claim(&mut self, count: u64) -> Result<()> {
        self.position = self.position.saturating_add(count);
        if self.position > self.file_bytes {
            return Err(Malformed(format!(
                "the file is truncated: its {} bytes end within the header",
                self.file_bytes
            )));
        }
        if self.position > MAX_BYTES {
            return Err(Unsupported(format!(
                "the header is larger than the limit of {} MiB",
                MAX_BYTES >> 20
            )));
        }
        Ok(())
    }

    fn bytes<const COUNT: usize>(&mut self) -> Result<[u8; COUNT]> {
        self.claim(COUNT as u64)?;
        let mut bytes = [0; COUNT];
        self.file.read_exact(&mut bytes).map_err(GgufError::Io)?;
        Ok(bytes)
    }

    fn word(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn count(&mut self, things: &str, limit: u64) -> Result<u64> {
        match u64::from_le_bytes(self.bytes()?) {
            count if count > self.file_bytes => Err(Malformed(format!(
                "the file is truncated or damaged: its header counts {count} {things}, but it has {} bytes",
                self.file_bytes
            ))),
            count if count > limit => {
                Err(Unsupported(format!("the header counts {count} {things}, and the limit is {limit}")))
            }
            count => Ok(count),
        }
    }

    fn check_start(&mut self) -> Result<()> {
        let cause = match &self.bytes()? {
            b"GGUF" => match self.word()? {
                2 | 3 => return Ok(()),
                version if matches!(version.swap_bytes(), 2 | 3) => {
                    return Err(Unsupported("big-endian GGUF is not supported".to_owned()));
                }
                version => {
                    return Err(Unsupported(format!("GGUF version {version} is not supported; 2 and 3 are")));
                }
            },
            b"vers" => "this is a Git LFS pointer, not the file; run `git lfs pull`",
            [0, 0, 0, 0] => "it starts with zeros, so it may never have been written in full",
            _ => "this is not a GGUF file: it does not start with `GGUF`",
        };
        Err(Malformed(cause.to_owned()))
    }

    /// Some tokens are not valid UTF-8.
    fn string(&mut self, limit: u64) -> Result<String> {
        let length = self.count("bytes in a string", limit)?;
        self.claim(length)?;
        let mut bytes = vec![0; length as usize];
        self.file.read_exact(&mut bytes).map_err(GgufError::Io)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    fn value(&mut self, kind: u32) -> Result<Value> {
        Ok(match kind {
            0 => u8::from_le_bytes(self.bytes()?).into(),
            1 => i8::from_le_bytes(self.bytes()?).into(),
            2 => u16::from_le_bytes(self.bytes()?).into(),
            3 => i16::from_le_bytes(self.bytes()?).into(),
            4 => self.word()?.into(),
            5 => self.word()?.cast_signed().into(),
            // The shortest decimal that gives this float32 is what a config said, such as 1e-6.
            6 => f32::from_bits(self.word()?).to_string().parse::<f64>().map_or(Value::Null, Value::from),
            7 => (self.bytes()? != [0]).into(),
            STRING => self.string(MAX_BYTES)?.into(),
            ARRAY => {
                let kind = self.word()?;
                let count = self.count("more items of arrays", MAX_ITEMS - self.items)?;
                self.items += count;
                if kind == ARRAY {
                    return Err(Unsupported(
                        "the header has an array of arrays, which llama.cpp refuses too".to_owned(),
                    ));
                }
                (0..count).map(|_| self.value(kind)).collect::<Result<Vec<_>>>()?.into()
            }
            10 => u64::from_le_bytes(self.bytes()?).into(),
            11 => i64::from_le_bytes(self.bytes()?).into(),
            12 => f64::from_le_bytes(self.bytes()?).into(),
            _ => {
                return Err(Malformed(format!(
                    "the header is damaged: a value before byte {} has the type {kind}",
                    self.position
                )));
            }
        })
    }

    fn record(&mut self) -> Result<Record> {
        let name = self.string(MAX_NAME_BYTES)?;
        let axes = self.word()?;
        if axes > MAX_AXES {
            return Err(Malformed(format!("tensor `{name}` has {axes} axes, and GGUF allows {MAX_AXES}")));
        }
        let extents = (0..axes).map(|_| self.bytes().map(u64::from_le_bytes)).collect::<Result<_>>()?;
        Ok(Record { name, extents, type_id: self.word()?, offset: u64::from_le_bytes(self.bytes()?) })
    }
}
