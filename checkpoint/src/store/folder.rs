//! The local folder or hub repository that holds a checkpoint's files.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};

use crate::error::{CheckpointError, Result};
use crate::hub::Repository;

/// A folder of files. In the hub's cache, those that it lacks are fetched when they are needed.
pub(crate) struct Folder {
    path: PathBuf,
    repository: Option<Repository>,
}

impl Folder {
    pub fn local(path: &Path) -> Self {
        let path = if path.as_os_str().is_empty() { Path::new(".") } else { path };
        Self { path: path.to_owned(), repository: None }
    }

    pub fn hub(repository: Repository) -> Self {
        Self { path: repository.snapshot(), repository: Some(repository) }
    }

    /// The repository to ask for `file`, unless the file is here.
    fn remote(&self, file: &str) -> Option<&Repository> {
        self.repository.as_ref().filter(|_| !self.holds(file))
    }

    /// Whether `file` is on this machine.
    pub fn holds(&self, file: &str) -> bool {
        self.path.join(file).exists()
    }

    pub fn is_local(&self) -> bool {
        self.repository.is_none()
    }

    /// The hub's commit, if it is a repository.
    pub fn commit(&self) -> Option<&str> {
        self.repository.as_ref().map(Repository::commit)
    }

    /// How messages name `file`, or the folder itself if that is empty.
    pub fn describe(&self, file: &str) -> String {
        let folder =
            self.repository.as_ref().map_or(self.path.as_path(), |repository| Path::new(repository.id()));
        if file.is_empty() { folder.display().to_string() } else { folder.join(file).display().to_string() }
    }

    /// The names of the files that are on this machine, in order.
    pub fn list(&self) -> Vec<String> {
        let entries = std::fs::read_dir(&self.path).into_iter().flatten().flatten();
        let mut names: Vec<String> =
            entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
        names.retain(|name| !name.starts_with('.'));
        names.sort();
        names
    }

    /// The first of `files` that is here, or else the first that the hub has.
    pub fn find<'a>(&self, files: &[&'a str]) -> Result<Option<&'a str>> {
        let local = files.iter().copied().find(|file| self.path.join(file).symlink_metadata().is_ok());
        if let (None, Some(repository)) = (local, &self.repository) {
            for file in files {
                if repository.has(file)? {
                    return Ok(Some(file));
                }
            }
        }
        Ok(local)
    }

    /// Where all of `file` is on this machine.
    pub fn fetch(&self, file: &str) -> Result<PathBuf> {
        if let Some(repository) = self.remote(file) {
            repository.download(file)?;
        }
        let path = self.path.join(file);
        let cause = match path.metadata() {
            Ok(metadata) if metadata.is_file() => return Ok(path),
            Ok(_) => "this is not a regular file",
            Err(_) if path.is_symlink() => "the file is missing: this symbolic link is broken",
            Err(error) if error.kind() == io::ErrorKind::NotFound => "the file is missing",
            Err(error) => return Err(self.unreadable(file, error)),
        };
        Err(self.defect(file, cause))
    }

    /// Opens `file` at `offset`.
    pub fn open(&self, file: &str, offset: u64) -> Result<File> {
        let opened = File::open(self.fetch(file)?);
        let placed = opened.and_then(|mut opened| opened.seek(SeekFrom::Start(offset)).map(|_| opened));
        placed.map_err(|error| self.unreadable(file, error))
    }

    /// As much of `range` as `file` has, and the size of the whole file.
    pub fn read_range(&self, file: &str, range: Range<u64>) -> Result<(Vec<u8>, u64)> {
        if let Some(repository) = self.remote(file) {
            return repository.read_range(file, range);
        }
        let opened = self.open(file, range.start)?;
        let mut bytes = Vec::new();
        let read = (&opened).take(range.end - range.start).read_to_end(&mut bytes);
        let metadata = read.and_then(|_| opened.metadata()).map_err(|error| self.unreadable(file, error))?;
        Ok((bytes, metadata.len()))
    }

    pub fn unreadable(&self, file: &str, error: io::Error) -> CheckpointError {
        self.unusable(file, format_args!("cannot read the file: {error}"))
    }

    pub fn defect(&self, file: &str, cause: impl Display) -> CheckpointError {
        CheckpointError::defect(self.describe(file), cause)
    }

    pub fn unusable(&self, file: &str, cause: impl Display) -> CheckpointError {
        CheckpointError::unusable(self.describe(file), cause)
    }
}
