//! What every kind of weight file provides: names, shapes, byte ranges and metadata.

use std::collections::BTreeMap;
use std::ops::Range;

use dsconform_reference::ModelSettings;
use dsconform_tensor::DType;
use serde_json::{Map, Value};

use super::folder::Folder;
use crate::error::Result;
use crate::ggml::BlockType;
use crate::names::Part;

pub(crate) type Metadata = Map<String, Value>;
pub(crate) type Entries = BTreeMap<String, Entry>;

/// One stored tensor.
#[derive(Clone, Debug)]
pub(crate) struct Entry {
    /// `U8` for one that is in `blocks`.
    pub dtype: DType,
    pub blocks: Option<BlockType>,
    /// The outermost axis comes first.
    pub shape: Vec<usize>,
    /// Its offsets from the start of the file.
    pub bytes: Range<u64>,
}

impl Entry {
    pub fn byte_count(&self) -> u64 {
        self.bytes.end - self.bytes.start
    }

    pub fn element_count(&self) -> usize {
        self.byte_count() as usize / self.dtype.size()
    }

    /// The size of its last axis.
    pub fn row_bytes(&self) -> usize {
        let width = self.shape.last().copied().unwrap_or(1);
        self.blocks.map_or(width * self.dtype.size(), |blocks| width / blocks.values * blocks.bytes)
    }
}

/// What a file says of itself.
pub(crate) struct Header {
    pub metadata: Metadata,
    /// A file whose data is cut off can still have its metadata.
    pub entries: Result<Entries>,
}

/// The files of a checkpoint.
pub(crate) enum Listing {
    /// The index file, and the shard of each tensor.
    Indexed(String, BTreeMap<String, String>),
    /// Files whose headers must be read to learn what they hold.
    Loose(Vec<String>),
}

/// How the writers of a container lay out a model.
#[derive(Clone, Copy, Default)]
pub(crate) struct Conventions {
    /// Whether the files hold the settings, the tokenizer and each tensor's format, so that there is no config.
    pub is_self_contained: bool,
    /// Whether leading axes of one element may be left out.
    pub drops_unit_axes: bool,
    /// Whether the rows of multi-head attention's queries and keys are reordered, so that RoPE turns neighbours.
    pub pairs_rotary_rows: bool,
}

/// A kind of weight file.
pub(crate) trait Container: Send + Sync {
    /// Whether the name of `file` says that it is one of these, or their index.
    fn holds_weights(&self, file: &str) -> bool;

    /// The files of the checkpoint in `folder`. `chosen` is the one that the user named, if any.
    fn list(&self, folder: &Folder, chosen: Option<&str>) -> Result<Listing>;

    /// The folder's files that some engines would load too, though they belong to no checkpoint.
    fn strays(&self, _folder: &Folder, _shards: &[&str]) -> Vec<String> {
        Vec::new()
    }

    /// Takes only ranged reads, so that a file on the hub is not downloaded.
    fn read_header(&self, folder: &Folder, file: &str) -> Result<Header>;

    /// The weight that a stored tensor belongs to, and which part of it the tensor is.
    fn parse_name(&self, stored: &str, main_layers: usize) -> (String, Part);

    /// The name that its writers give to the weight `name`.
    fn usual_name(&self, settings: &ModelSettings, name: &str) -> String;

    fn conventions(&self) -> Conventions {
        Conventions::default()
    }
}

/// Every file of the series that a name such as `model-00002-of-00163.safetensors` belongs to.
pub(crate) fn series(shard: &str) -> Option<Vec<String>> {
    let (name, ending) = shard.rsplit_once('.')?;
    let (numbered, total) = name.rsplit_once("-of-")?;
    let (stem, number) = numbered.rsplit_once('-')?;
    let count = total.parse::<u16>().ok()?;
    let digits = number.len();
    let files: Vec<_> =
        (1..=count).map(|index| format!("{stem}-{index:0digits$}-of-{total}.{ending}")).collect();
    files.iter().any(|file| file == shard).then_some(files)
}
