//! A checkpoint's files, as a set of named tensors. A shard is touched only when one of its tensors is needed.

mod container;
mod fingerprints;
mod folder;
mod safetensors;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use dsconform_tensor::DType;
use memmap2::{Mmap, MmapOptions};
use rayon::prelude::*;

use crate::error::{CheckpointError, Result};
pub(crate) use container::{Container, Conventions, Entries, Entry, Header, Listing, Metadata, series};
use fingerprints::{listing_fingerprint, shard_fingerprint};
pub(crate) use folder::Folder;
pub(crate) use safetensors::Safetensors;

/// One file of weights.
pub(crate) struct Shard {
    pub file: String,
    folder: Arc<Folder>,
    container: &'static dyn Container,
    header: OnceLock<Result<Header>>,
}

impl Shard {
    fn read(&self) -> Result<&Header> {
        let header = self.header.get_or_init(|| self.container.read_header(&self.folder, &self.file));
        header.as_ref().map_err(Clone::clone)
    }

    pub fn header(&self) -> Result<&Entries> {
        self.read()?.entries.as_ref().map_err(Clone::clone)
    }

    pub fn describe(&self) -> String {
        self.folder.describe(&self.file)
    }
}

/// A stored tensor whose header has been read.
#[derive(Clone, Copy)]
pub(crate) struct Located<'a> {
    pub name: &'a str,
    pub entry: &'a Entry,
    pub shard: &'a Shard,
}

impl Located<'_> {
    /// An error that names the file and the tensor; `cause` completes the sentence.
    pub fn defect(&self, cause: impl std::fmt::Display) -> CheckpointError {
        CheckpointError::defect(self.shard.describe(), format_args!("tensor `{}` {cause}", self.name))
    }

    pub fn has_shape(&self, expected: &[usize]) -> bool {
        let without_units =
            |shape: &[usize]| Vec::from_iter(shape.iter().copied().skip_while(|&extent| extent == 1));
        self.entry.shape == expected
            || (self.shard.container.conventions().drops_unit_axes
                && without_units(&self.entry.shape) == without_units(expected))
    }

    /// The type of a tensor of scales. Writers that predate the E8M0 type store its exponents as bytes.
    pub fn scale_type(&self) -> DType {
        if self.entry.dtype == DType::U8 { DType::F8E8M0 } else { self.entry.dtype }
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
    pub container: &'static dyn Container,
    /// The index file, if there is one.
    pub index: Option<String>,
    is_chosen: bool,
    pub shards: Vec<Shard>,
    /// The name of each tensor, and the number of its shard. Without an index a name can repeat.
    pub tensors: Vec<(String, usize)>,
}

impl Store {
    /// Reads the index, or else every header. `chosen` is the shard or index that the user named.
    pub fn open(
        folder: &Arc<Folder>,
        container: &'static dyn Container,
        chosen: Option<&str>,
    ) -> Result<Self> {
        let (shards, tensors) = Default::default();
        let mut store = Self {
            folder: folder.clone(),
            container,
            index: None,
            is_chosen: chosen.is_some(),
            shards,
            tensors,
        };
        match container.list(folder, chosen)? {
            Listing::Indexed(index, shard_of) => {
                let files = Vec::from_iter(BTreeSet::from_iter(shard_of.values()));
                store.shards = files.iter().map(|&file| store.shard(file.clone())).collect();
                let number = |file: &String| files.partition_point(|&other| other < file);
                store.tensors = shard_of.iter().map(|(name, file)| (name.clone(), number(file))).collect();
                store.index = Some(index);
            }
            Listing::Loose(files) => {
                store.shards = files.into_iter().map(|file| store.shard(file)).collect();
                let headers: Vec<_> = store.shards.par_iter().map(Shard::header).collect();
                for (number, header) in headers.into_iter().enumerate() {
                    store.tensors.extend(
                        header.into_iter().flat_map(Entries::keys).map(|name| (name.clone(), number)),
                    );
                }
            }
        }
        Ok(store)
    }

    fn shard(&self, file: String) -> Shard {
        Shard { file, folder: self.folder.clone(), container: self.container, header: OnceLock::new() }
    }

    /// The metadata of the whole checkpoint, which is in its first file.
    pub fn metadata(&self) -> Result<&Metadata> {
        Ok(&self
            .shards
            .first()
            .ok_or_else(|| self.folder.defect("", "the weights are missing"))?
            .read()?
            .metadata)
    }

    /// The folder's files that belong neither to this checkpoint nor to another layout of it. There are none if the user
    /// named a single file.
    pub fn unlisted_shards(&self) -> Vec<Shard> {
        if self.is_chosen && self.index.is_none() {
            return Vec::new();
        }
        let own = Vec::from_iter(self.shards.iter().map(|shard| shard.file.as_str()));
        self.container.strays(&self.folder, &own).into_iter().map(|file| self.shard(file)).collect()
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
