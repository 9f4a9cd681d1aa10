//! Checkpoints named by a hub id. Files come from the cache that `huggingface_hub` keeps, and are added to it.

mod client;
mod download;
mod id;
mod settings;

use std::fmt::Display;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use hf_hub::{CacheRepo, Repo, RepoType};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::config::{CONFIG_FILES, SIDECAR};
use crate::error::{CheckpointError, Result};
use client::{Client, Failure, announce, retry};

/// The characters that are percent-encoded in a file's path.
const RESERVED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~').remove(b'/');

/// One commit of a model on the hub.
pub(crate) struct Repository {
    id: String,
    /// The commit hash. Until that is known, the revision that the user named.
    commit: String,
    cache: CacheRepo,
    /// The repository's folder in the cache.
    folder: PathBuf,
    /// `None` when offline.
    client: Option<Client>,
    /// Held during a download, so that threads do not fetch one shard twice.
    downloading: Mutex<()>,
}

impl Repository {
    /// The repository, and the GGUF file in it that `source` names. `None` if `source` is not a hub id. A branch or tag may
    /// have moved, so the hub is asked about it every time.
    pub fn open(source: &str) -> Result<Option<(Self, Option<String>)>> {
        let Some((id, revision, gguf)) = id::parse(source) else { return Ok(None) };
        let cache = settings::cache();
        let repo = Repo::with_revision(id.to_owned(), RepoType::Model, revision.to_owned());
        let folder = cache.path().join(repo.folder_name());
        let cached =
            settings::read_line(&folder.join("refs").join(revision)).filter(|commit| id::is_name(commit));
        let cached = cached.as_deref().unwrap_or(revision);
        let mut repository = Self {
            id: id.to_owned(),
            commit: cached.to_owned(),
            cache: cache.repo(repo),
            folder,
            client: (!settings::is_offline()).then(Client::from_environment),
            downloading: Mutex::new(()),
        };
        let configs = gguf.as_ref().map_or(CONFIG_FILES, std::slice::from_ref);
        let is_cached = configs.iter().any(|file| repository.snapshot().join(file).exists());
        if is_cached && (repository.client.is_none() || id::is_commit(revision)) {
            return Ok(Some((repository, gguf.map(str::to_owned))));
        }
        // A verdict on a stale commit could be a false pass, so the user has to ask for the cached one.
        repository.refresh(revision, gguf, is_cached).map_err(|cause| {
            let cause = match is_cached {
                true => format!(
                    "{cause}; the cached commit {cached} may be stale, so set HF_HUB_OFFLINE=1 to use it"
                ),
                false => format!("there is no such file or folder, and as a hub id: {cause}"),
            };
            CheckpointError::unusable(source, cause)
        })?;
        Ok(Some((repository, gguf.map(str::to_owned))))
    }

    /// Moves to the commit that `revision` now names, and fetches its config unless a `gguf` file has that.
    fn refresh(&mut self, revision: &str, gguf: Option<&str>, is_cached: bool) -> Result<()> {
        let client = self.client("")?;
        // Someone who has no network, or has mistyped a path, should not have to wait for retries.
        let is_busy = |failure: &Failure| matches!(failure, Failure::Transient(_));
        for file in gguf.as_ref().map_or(CONFIG_FILES, std::slice::from_ref) {
            let reply = match retry(is_busy, || client.get(&self.url_path(revision, file), 0..1)) {
                Err(Failure::NotFound) => continue,
                reply => reply.map_err(|failure| self.unusable(file, failure))?,
            };
            let commit = reply.header("x-repo-commit").filter(|commit| id::is_name(commit));
            if commit.is_none() && is_cached {
                return Err(self.unusable("", format_args!("{} does not name its commit", client.endpoint)));
            }
            let commit = commit.unwrap_or(revision);
            announce(format_args!("reading {} at {commit} from {}\n", self.id, client.endpoint));
            let previous = std::mem::replace(&mut self.commit, commit.to_owned());
            // The config comes last, so that a snapshot with a config also has its sidecar.
            if gguf.is_none() {
                if !self.snapshot().join(SIDECAR).exists() && self.has(SIDECAR)? {
                    self.download(SIDECAR)?;
                }
                self.download(file)?;
            }
            if commit != previous {
                self.cache.create_ref(commit).map_err(|error| self.unusable("", error))?;
            }
            return Ok(());
        }
        let hint =
            if gguf.is_some() { "that file" } else { "a config; name a GGUF as `org/model/file.gguf`" };
        Err(self.unusable("", format_args!("{} has no such model or revision with {hint}", client.endpoint)))
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    pub fn commit(&self) -> &str {
        &self.commit
    }

    /// The folder of this commit's files.
    pub fn snapshot(&self) -> PathBuf {
        self.cache.pointer_path(&self.commit)
    }

    /// Whether the hub has `file`. Offline, it has nothing.
    pub fn has(&self, file: &str) -> Result<bool> {
        let absent = self.folder.join(".no_exist").join(&self.commit);
        let Some(client) = self.client.as_ref().filter(|_| !absent.join(file).exists()) else {
            return Ok(false);
        };
        match retry(Failure::is_retryable, || client.get(&self.url_path(&self.commit, file), 0..1)) {
            Ok(_) => Ok(true),
            Err(Failure::NotFound) => {
                // The marker only saves a request, so a read-only cache is no error.
                let _ = std::fs::create_dir_all(&absent).and_then(|()| std::fs::write(absent.join(file), ""));
                Ok(false)
            }
            Err(failure) => Err(self.unusable(file, failure)),
        }
    }

    /// As much of `range` as `file` has, and the size of the whole file. Nothing is stored.
    pub fn read_range(&self, file: &str, range: Range<u64>) -> Result<(Vec<u8>, u64)> {
        let client = self.client(file)?;
        let read = retry(Failure::is_retryable, || {
            let reply = client.get(&self.url_path(&self.commit, file), range.clone())?;
            let size = reply.file_bytes().ok_or(Failure::Permanent("the server gives no size".to_owned()))?;
            let mut bytes = Vec::new();
            reply.stream(&mut |chunk| std::io::Write::write_all(&mut bytes, chunk))?;
            Ok((bytes, size))
        });
        read.map_err(|failure| self.failed(file, "cannot read the file", failure))
    }

    /// Puts all of `file` into the snapshot, or nothing.
    pub fn download(&self, file: &str) -> Result<()> {
        let _turn = self.downloading.lock().unwrap_or_else(PoisonError::into_inner);
        if self.snapshot().join(file).exists() {
            return Ok(());
        }
        let link = Path::new("snapshots").join(&self.commit).join(file);
        download::download(self.client(file)?, &self.url_path(&self.commit, file), &self.folder, &link)
            .map_err(|failure| self.failed(file, "the download failed", failure))
    }

    fn url_path(&self, revision: &str, file: &str) -> String {
        format!(
            "{}/resolve/{}/{}",
            self.id,
            revision.replace('/', "%2F"),
            utf8_percent_encode(file, RESERVED)
        )
    }

    /// The client, or offline the error for needing `file`.
    fn client(&self, file: &str) -> Result<&Client> {
        let cause =
            || format!("it is not in the cache at {}, and HF_HUB_OFFLINE is set", self.folder.display());
        self.client.as_ref().ok_or_else(|| self.unusable(file, cause()))
    }

    /// A file that the repository lacks is a defect of the checkpoint. Any other failure is not.
    fn failed(&self, file: &str, action: &str, failure: Failure) -> CheckpointError {
        match failure {
            Failure::NotFound => CheckpointError::defect(format_args!("{}/{file}", self.id), failure),
            _ => self.unusable(file, format_args!("{action}: {failure}")),
        }
    }

    fn unusable(&self, file: &str, cause: impl Display) -> CheckpointError {
        CheckpointError::unusable(format!("{}/{file}", self.id).trim_end_matches('/'), cause)
    }
}
