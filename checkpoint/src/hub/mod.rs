//! Checkpoints named by a hub id. Files come from the cache that `huggingface_hub` keeps, and are added to it.

mod client;
mod id;

use std::fmt::Display;
use std::io::{self, IsTerminal, Read, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock, PoisonError};

use dsconform_tensor::{read_text, replace_atomically, write_atomically};
use sha2::{Digest, Sha256};

use crate::config::CONFIG_FILES;
use crate::error::{CheckpointError, Result};
use crate::hexadecimal::hexadecimal;
use client::{Client, Reply, escape};

/// Files that a config is read together with.
const SIDECARS: &[&str] = &["hf_quant_config.json"];
const MAX_SETTING_BYTES: u64 = 4096;
/// A download of this size is announced.
const LARGE_BYTES: u64 = 50_000_000;

/// One commit of a model on the hub.
pub(crate) struct Repository {
    id: String,
    /// The commit, or at first the revision that the user named.
    commit: String,
    /// The repository's folder in the cache.
    cache: PathBuf,
    is_offline: bool,
    client: OnceLock<Client>,
    /// Held during a download, so that threads do not fetch one shard twice.
    downloading: Mutex<()>,
}

impl Repository {
    /// `None` if `source` is not a hub id. A revision that the cache knows is not looked up again.
    pub fn open(source: &str) -> Result<Option<Self>> {
        let Some((id, revision)) = id::parse(source) else { return Ok(None) };
        let hub_cache = variable("HF_HUB_CACHE").or(variable("HUGGINGFACE_HUB_CACHE"));
        let cache = hub_cache
            .map_or_else(|| home().join("hub"), PathBuf::from)
            .join(format!("models--{}", id.replace('/', "--")));
        let reference = cache.join("refs").join(revision);
        let offline = variable("HF_HUB_OFFLINE").unwrap_or_default().to_lowercase();
        let mut repository = Self {
            id: id.to_owned(),
            commit: read_setting(&reference)
                .filter(|commit| id::is_name(commit))
                .unwrap_or(revision.to_owned()),
            cache,
            is_offline: ["1", "true", "yes", "on"].contains(&offline.as_str()),
            client: OnceLock::new(),
            downloading: Mutex::new(()),
        };
        if !CONFIG_FILES.iter().any(|file| repository.snapshot().join(file).exists()) {
            repository.resolve().map_err(|cause| {
                CheckpointError::unusable(
                    source,
                    format_args!("there is no such file or folder, and as a hub id: {cause}"),
                )
            })?;
            if repository.commit != revision {
                write_in_cache(&reference, repository.commit.as_bytes())
                    .map_err(|error| repository.failure("", error))?;
            }
        }
        Ok(Some(repository))
    }

    /// Learns the commit from the config's headers, and fetches the config's sidecars.
    fn resolve(&mut self) -> Result<()> {
        for file in CONFIG_FILES {
            let Some(reply) = self.get(file, Some(&(0..1)))? else { continue };
            if let Some(commit) = reply.header("x-repo-commit").filter(|commit| id::is_name(commit)) {
                self.commit = commit.to_owned();
            }
            announce(format_args!("reading {} from {}\n", self.id, self.client().endpoint));
            for sidecar in SIDECARS {
                if self.has(sidecar)? {
                    self.download(sidecar)?;
                }
            }
            return Ok(());
        }
        Err(self.failure("", format_args!("{} has no such model or revision", self.client().endpoint)))
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    /// The folder of this commit's files.
    pub fn snapshot(&self) -> PathBuf {
        self.cache.join("snapshots").join(&self.commit)
    }

    /// Whether the hub has `file`. Offline, it has nothing.
    pub fn has(&self, file: &str) -> Result<bool> {
        let absence = self.cache.join(".no_exist").join(&self.commit).join(file);
        if self.is_offline || absence.exists() {
            return Ok(false);
        }
        let exists = self.get(file, Some(&(0..1)))?.is_some();
        if !exists {
            // The marker only saves a request, so a read-only cache is no error.
            let _ = write_in_cache(&absence, b"");
        }
        Ok(exists)
    }

    /// As much of `range` as `file` has, and the size of the whole file. Nothing is stored.
    pub fn read_range(&self, file: &str, range: Range<u64>) -> Result<(Vec<u8>, u64)> {
        let reply = self.require(file, Some(&range))?;
        let file_bytes = reply.file_bytes().ok_or_else(|| self.failure(file, "the server gives no size"))?;
        let wanted = range.end.min(file_bytes).saturating_sub(range.start);
        // A server may ignore the range and send the file from its start.
        let skipped = if reply.response.status() == 200 { range.start } else { 0 };
        let mut body = reply.response.into_body().into_reader();
        let mut bytes = Vec::new();
        io::copy(&mut (&mut body).take(skipped), &mut io::sink())
            .and_then(|_| body.take(wanted).read_to_end(&mut bytes))
            .map_err(|error| self.failure(file, error))?;
        if bytes.len() as u64 != wanted {
            return Err(self.failure(file, "the server's answer ended early"));
        }
        Ok((bytes, file_bytes))
    }

    /// Puts all of `file` into the snapshot, or nothing.
    pub fn download(&self, file: &str) -> Result<()> {
        let _turn = self.downloading.lock().unwrap_or_else(PoisonError::into_inner);
        let path = self.snapshot().join(file);
        if path.exists() {
            return Ok(());
        }
        let reply = self.require(file, None)?;
        if let Some(size) = reply.file_bytes().filter(|&size| size >= LARGE_BYTES) {
            announce(format_args!("downloading {:.2} GB to {}\n", size as f64 / 1e9, path.display()));
        }
        save(reply, &path).map_err(|error| self.failure(file, format_args!("the download failed: {error}")))
    }

    fn require(&self, file: &str, range: Option<&Range<u64>>) -> Result<Reply> {
        let missing = || {
            CheckpointError::defect(
                format_args!("{}/{file}", self.id),
                "the file is missing from the repository",
            )
        };
        self.get(file, range)?.ok_or_else(missing)
    }

    /// `None` if the hub has no such file.
    fn get(&self, file: &str, range: Option<&Range<u64>>) -> Result<Option<Reply>> {
        if self.is_offline {
            let cause =
                format!("it is not in the cache at {}, and HF_HUB_OFFLINE is set", self.cache.display());
            return Err(self.failure(file, cause));
        }
        let client = self.client();
        let segments = Vec::from_iter(file.split('/').map(escape));
        let path = format!("{}/resolve/{}/{}", self.id, escape(&self.commit), segments.join("/"));
        let unreachable =
            |error| self.failure(file, format_args!("cannot reach {}: {error}", client.endpoint));
        let reply = client.get(&path, range).map_err(unreachable)?;
        match reply.response.status().as_u16() {
            200 => Ok(Some(reply)),
            // An empty file has no range to give.
            206 | 416 if range.is_some() => Ok(Some(reply)),
            404 => Ok(None),
            401 | 403 => {
                let cause =
                    "the hub refuses access: the model is private, gated or does not exist; check HF_TOKEN";
                Err(self.failure(file, cause))
            }
            status => {
                Err(self.failure(file, format_args!("{} answered with status {status}", client.endpoint)))
            }
        }
    }

    fn client(&self) -> &Client {
        self.client
            .get_or_init(|| Client::new(variable("HF_TOKEN").or_else(|| read_setting(&home().join("token")))))
    }

    fn failure(&self, file: &str, cause: impl Display) -> CheckpointError {
        CheckpointError::unusable(format!("{}/{file}", self.id).trim_end_matches('/'), cause)
    }
}

/// Streams a reply into a temporary file, checks it against the hub's hash, and renames it.
fn save(reply: Reply, path: &Path) -> io::Result<()> {
    create_parent(path)?;
    let expected = reply
        .header("x-linked-etag")
        .map(|tag| tag.trim_matches('"').to_owned())
        .filter(|tag| tag.len() == 64);
    let shown_size = reply.file_bytes().filter(|&size| size >= LARGE_BYTES && io::stderr().is_terminal());
    replace_atomically(path, |partial| {
        let mut body = reply.response.into_body().into_reader();
        let mut hash = Sha256::new();
        let mut chunk = Vec::new();
        let mut done = 0;
        while (&mut body).take(16 << 20).read_to_end(&mut chunk)? > 0 {
            hash.update(&chunk);
            partial.write_all(&chunk)?;
            done += chunk.len() as u64;
            chunk.clear();
            if let Some(size) = shown_size {
                announce(format_args!("\r{:3}%\r", 100 * done / size));
            }
        }
        if expected.is_some_and(|expected| expected != hexadecimal(&hash.finalize())) {
            return Err(io::Error::other("the data does not have the SHA-256 that the hub states"));
        }
        Ok(())
    })
}

/// Use of the network is never silent.
fn announce(text: impl Display) {
    // A closed standard error must not stop the work.
    let _ = write!(io::stderr(), "{text}");
}

fn create_parent(path: &Path) -> io::Result<&Path> {
    let folder = path.parent().unwrap_or(path);
    std::fs::create_dir_all(folder).map(|()| folder)
}

fn write_in_cache(path: &Path, bytes: &[u8]) -> io::Result<()> {
    create_parent(path).and_then(|_| write_atomically(path, bytes))
}

fn read_setting(path: &Path) -> Option<String> {
    read_text(path, MAX_SETTING_BYTES).ok().map(|text| text.trim().to_owned())
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

fn home() -> PathBuf {
    let caches = || dsconform_tensor::user_cache_folder().unwrap_or_default();
    variable("HF_HOME").map_or_else(|| caches().join("huggingface"), PathBuf::from)
}
