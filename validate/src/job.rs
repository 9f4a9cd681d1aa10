//! What `record` and `validate` share as long jobs: their progress, and a folder to resume from.

use std::fs::File;
use std::hash::{BuildHasher, DefaultHasher, Hash, Hasher, RandomState};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};

/// A long job's progress.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// The work that is left should take about this long.
    Estimate(Duration),
    /// An earlier run's work is taken over, up to this layer.
    Resumed(usize),
    /// A stage has failed. The steps that follow are known faults, tried on it.
    Diagnosing,
    /// This many of that many steps are done.
    Step(usize, usize),
}

/// Where a job reports, and where it keeps its state.
pub struct Job<'a> {
    /// Is told of progress, and may interrupt the job.
    pub observer: &'a dyn Fn(Event) -> ControlFlow<()>,
    /// Holds the state of unfinished jobs. The folder `hashes` beside it keeps the hashes of shards.
    pub state_folder: PathBuf,
    /// State is saved after a layer if this long has passed since it last was.
    pub save_every: Duration,
}

impl<'a> Job<'a> {
    /// A job that keeps its state in the user's cache.
    pub fn new(observer: &'a dyn Fn(Event) -> ControlFlow<()>) -> Self {
        let cache = dsconform_tensor::user_cache_folder().unwrap_or_else(std::env::temp_dir);
        Self { observer, state_folder: cache.join("dsconform/resume"), save_every: Duration::from_secs(1) }
    }

    pub(crate) fn report(&self, event: Event) -> Result<()> {
        if (self.observer)(event).is_break() {
            bail!("interrupted; the same command goes on from the last saved layer");
        }
        Ok(())
    }

    /// The folder of the job that reads `files` with these `arguments`. Any change to them, or to this program,
    /// makes it another job, so that old results never vouch for new files.
    pub(crate) fn folder(&self, files: &[&Path], arguments: impl Hash) -> JobFolder {
        let mut hasher = DefaultHasher::new();
        (arguments, std::env::current_exe().ok().map(|program| stamp(&program))).hash(&mut hasher);
        for file in files {
            let entries = std::fs::read_dir(file).into_iter().flatten().flatten().map(|entry| entry.path());
            let mut stamps =
                Vec::from_iter(entries.filter(|entry| is_model_file(entry)).map(|entry| stamp(&entry)));
            stamps.sort();
            (stamps, file.is_file().then(|| stamp(file)), file).hash(&mut hasher);
        }
        JobFolder::claim(&self.state_folder, &format!("{:016x}", hasher.finish()))
    }
}

fn is_model_file(path: &Path) -> bool {
    path.extension().is_some_and(|extension| {
        ["safetensors", "json", "gguf", "yaml"].iter().any(|own| extension.eq_ignore_ascii_case(own))
    })
}

fn stamp(path: &Path) -> (PathBuf, Option<(u64, Option<SystemTime>)>) {
    (
        path.canonicalize().unwrap_or_default(),
        path.metadata().ok().map(|metadata| (metadata.len(), metadata.modified().ok())),
    )
}

/// The folder that holds a checkpoint's files; for a hub id, a path that stands for it.
pub(crate) fn checkpoint_folder(source: &str) -> PathBuf {
    let path = Path::new(source);
    path.canonicalize()
        .ok()
        .filter(|path| path.is_file())
        .and(path.parent())
        .map_or(path.to_owned(), |parent| parent.join("."))
}

/// The file that a run locks for as long as the folder is its own. The lock ends with the process, however that ends.
const LOCK_FILE: &str = "lock";

/// The files of one run of a job. Equal runs at the same time each have their own.
pub(crate) struct JobFolder {
    path: PathBuf,
    /// `None` on a file system without locks, where no other run takes the folder over, and so none resumes.
    lock: Option<File>,
}

impl JobFolder {
    /// Takes over the folder in `parent` that an interrupted run of `job` left, or else starts a new one.
    fn claim(parent: &Path, job: &str) -> Self {
        let entries = std::fs::read_dir(parent).into_iter().flatten().flatten();
        let mut earlier = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(job));
        earlier.find_map(|entry| Self::take_over(entry.path())).unwrap_or_else(|| {
            let path = parent.join(format!("{job}-{:016x}", RandomState::new().hash_one(job)));
            Self { lock: first_lock(&path).ok(), path }
        })
    }

    fn take_over(path: PathBuf) -> Option<Self> {
        let lock = File::options().write(true).open(path.join(LOCK_FILE)).ok()?;
        lock.try_lock().ok()?;
        // Its run may have finished and removed the folder since the file was opened.
        path.join(LOCK_FILE).exists().then(|| Self { path, lock: Some(lock) })
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    pub(crate) fn create(&self) -> Result<()> {
        std::fs::create_dir_all(&self.path).with_context(|| {
            format!("{}: cannot keep the job's state here; XDG_CACHE_HOME moves it", self.path.display())
        })
    }

    /// A folder that stays behind wastes space, and spoils no result.
    pub(crate) fn remove(mut self) {
        self.clear();
    }

    fn clear(&mut self) {
        let _ = std::fs::remove_file(self.path(LOCK_FILE));
        // NFS cannot remove a folder in which a file is open.
        self.lock = None;
        let _ = std::fs::remove_dir_all(&self.path);
    }
}

/// A run that ends before it has saved anything leaves nothing.
impl Drop for JobFolder {
    fn drop(&mut self) {
        let mut entries = std::fs::read_dir(&self.path).into_iter().flatten().flatten();
        if entries.all(|entry| entry.file_name() == LOCK_FILE) {
            self.clear();
        }
    }
}

/// Makes `folder` and locks it. The file gets its name only once it is locked, so no other run can be first.
fn first_lock(folder: &Path) -> std::io::Result<File> {
    std::fs::create_dir_all(folder)?;
    let unnamed = folder.join("locking");
    let lock = File::create(&unnamed)?;
    lock.try_lock()?;
    std::fs::rename(unnamed, folder.join(LOCK_FILE))?;
    Ok(lock)
}
