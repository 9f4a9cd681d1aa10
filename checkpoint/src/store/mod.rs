//! A checkpoint's files, as a set of named tensors. A shard is touched only when one of its tensors is needed.

mod fingerprints;
mod folder;
mod listing;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use dsconform_tensor::{Header, HeaderEntry, HeaderError};
use memmap2::{Mmap, MmapOptions};
use rayon::prelude::*;

use crate::error::{CheckpointError, Result};
use fingerprints::{listing_fingerprint, shard_fingerprint};
pub(crate) use folder::Folder;
pub(crate) use listing::{GGUF_REFUSAL, INDEX_ENDING, SHARD_ENDING};
use listing::{Listing, list_shards, read_index};

/// The tensors that a header lists.
type Entries = BTreeMap<String, HeaderEntry>;

/// One safetensors file.
pub(crate) struct Shard {
    pub file: String,
    folder: Arc<Folder>,
    header: OnceLock<Result<Entries>>,
}

impl Shard {
    fn new(folder: &Arc<Folder>, file: String) -> Self {
        Self { file, folder: folder.clone(), header: OnceLock::new() }
    }

    pub fn header(&self) -> Result<&Entries> {
        self.header.get_or_init(|| self.read_header()).as_ref().map_err(Clone::clone)
    }

    /// Takes two ranged reads, so a shard on the hub is not downloaded.
    fn read_header(&self) -> Result<Entries> {
        let in_file = |error| match error {
            HeaderError::Malformed(_) => CheckpointError::defect(self.describe(), error),
            _ => CheckpointError::unusable(self.describe(), error),
        };
        let (prefix, file_bytes) = self.folder.read_range(&self.file, 0..Header::PREFIX_BYTES)?;
        let end = Header::PREFIX_BYTES + Header::json_length(&prefix, file_bytes).map_err(in_file)?;
        let (json, _) = self.folder.read_range(&self.file, Header::PREFIX_BYTES..end)?;
        Ok(Header::parse(&json, file_bytes).map_err(in_file)?.tensors)
    }

    pub fn describe(&self) -> String {
        self.folder.describe(&self.file)
    }
}

/// A stored tensor whose header has been read.
#[derive(Clone, Copy)]
pub(crate) struct Located<'a> {
    pub name: &'a str,
    pub entry: &'a HeaderEntry,
    pub shard: &'a Shard,
}

impl Located<'_> {
    /// An error that names the file and the tensor; `cause` completes the sentence.
    pub fn defect(&self, cause: impl std::fmt::Display) -> CheckpointError {
        CheckpointError::defect(self.shard.describe(), format_args!("tensor `{}` {cause}", self.name))
    }

    pub fn unreadable(&self, error: io::Error) -> CheckpointError {
        self.shard.folder.unreadable(&self.shard.file, error)
    }

    /// Opens the tensor's file, `offset` bytes into the tensor.
    pub fn open(&self, offset: u64) -> Result<File> {
        self.shard.folder.open(&self.shard.file, self.entry.bytes.start + offset)
    }

    pub fn map_all(&self) -> Result<Mmap> {
        self.map(0..self.entry.byte_count() as usize)
    }

    /// Maps some of the tensor's bytes. Each use has its own map, so that pages do not pile up in the process.
    #[allow(unsafe_code, reason = "mapping a file")]
    pub fn map(&self, bytes: Range<usize>) -> Result<Mmap> {
        let opened = self.open(0)?;
        if opened.metadata().is_ok_and(|metadata| metadata.len() < self.entry.bytes.end) {
            return Err(self.defect("is cut off: the file shrank after its header was read"));
        }
        let start = self.entry.bytes.start + bytes.start as u64;
        // SAFETY: the map is read-only, lies within the file and is read as plain bytes. As for every reader of
        // mapped weights, the file must not be rewritten in place while it is in use.
        let map = unsafe { MmapOptions::new().offset(start).len(bytes.len()).map(&opened) };
        map.map_err(|error| self.unreadable(error))
    }
}

/// The tensors of a checkpoint.
pub(crate) struct Store {
    pub folder: Arc<Folder>,
    /// The index file, if there is one.
    pub index: Option<String>,
    is_chosen: bool,
    pub shards: Vec<Shard>,
    /// The name of each tensor, and the number of its shard. Without an index a name can repeat.
    pub tensors: Vec<(String, usize)>,
}

impl Store {
    /// Reads the index, or else every header. `chosen` is the shard or index that the user named.
    pub fn open(folder: &Arc<Folder>, chosen: Option<&str>) -> Result<Self> {
        let mut shards = Vec::new();
        let mut tensors = Vec::new();
        let index = match list_shards(folder, chosen)? {
            Listing::Indexed(index, shard_of) => {
                let files = Vec::from_iter(BTreeSet::from_iter(shard_of.values()));
                shards.extend(files.iter().map(|&file| Shard::new(folder, file.clone())));
                let number = |file: &String| files.partition_point(|&other| other < file);
                tensors.extend(shard_of.iter().map(|(name, file)| (name.clone(), number(file))));
                Some(index)
            }
            Listing::Loose(files) => {
                shards.extend(files.into_iter().map(|file| Shard::new(folder, file)));
                for (number, shard) in shards.iter().enumerate() {
                    let names = shard.header().into_iter().flat_map(Entries::keys);
                    tensors.extend(names.map(|name| (name.clone(), number)));
                }
                None
            }
        };
        Ok(Self { folder: folder.clone(), index, is_chosen: chosen.is_some(), shards, tensors })
    }

    /// The folder's safetensors files that belong neither to this checkpoint nor to another layout of it. There
    /// are none if the user named a single file.
    pub fn unlisted_shards(&self) -> Vec<Shard> {
        let files = if self.is_chosen && self.index.is_none() { Vec::new() } else { self.folder.list() };
        let other_indexes =
            files.iter().filter(|&file| file.ends_with(INDEX_ENDING) && Some(file) != self.index.as_ref());
        let mut known: HashSet<String> = self.shards.iter().map(|shard| shard.file.clone()).collect();
        known.extend(
            other_indexes.flat_map(|index| read_index(&self.folder, index).unwrap_or_default().into_values()),
        );
        // Mistral publishes its own layout beside the hub's.
        let is_unlisted = |file: &String| {
            file.ends_with(SHARD_ENDING) && !known.contains(file) && !file.starts_with("consolidated")
        };
        files.into_iter().filter(is_unlisted).map(|file| Shard::new(&self.folder, file)).collect()
    }

    /// See [`crate::CheckpointWeights::file_fingerprints`].
    pub fn fingerprints(&self, cache: &Path) -> BTreeMap<String, String> {
        let of_shard = |shard: &Shard| shard_fingerprint(&self.folder.open(&shard.file, 0).ok()?, cache).ok();
        let entry = |shard: &Shard| (shard.file.clone(), of_shard(shard).unwrap_or("unreadable".to_owned()));
        let present = self.shards.par_iter().filter(|shard| self.folder.holds(&shard.file));
        let mut all: BTreeMap<_, _> = present.map(entry).collect();
        let listing = self.tensors.iter().map(|(name, shard)| [name, &self.shards[*shard].file]);
        all.insert("tensors".to_owned(), listing_fingerprint(listing));
        all.extend(self.folder.commit().map(|commit| ("commit".to_owned(), commit.to_owned())));
        all
    }

    /// Tensor number `id` of [`Self::tensors`].
    pub fn locate(&self, id: usize) -> Result<Located<'_>> {
        let name = &self.tensors[id].0;
        let shard = &self.shards[self.tensors[id].1];
        let entry = shard.header()?.get(name).ok_or_else(|| {
            let cause = format!("tensor `{name}` is missing, though the index places it in this file");
            CheckpointError::defect(shard.describe(), cause)
        })?;
        Ok(Located { name, entry, shard })
    }

    /// The error for a tensor that is not listed. Without an index, an unreadable shard is the likelier cause.
    pub fn missing(&self, name: &str) -> CheckpointError {
        let unlisted = self.shards.iter().filter(|_| self.index.is_none());
        unlisted.filter_map(|shard| shard.header().err()).next().unwrap_or_else(|| {
            let only_shard = (self.shards.len() == 1).then(|| &self.shards[0].file);
            let file = self.index.as_ref().or(only_shard).map_or("", String::as_str);
            self.folder.defect(file, format_args!("tensor `{name}` is missing"))
        })
    }
}
