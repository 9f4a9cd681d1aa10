//! What `record` and `validate` share as long jobs: their progress, and a folder to resume from.

use std::hash::{DefaultHasher, Hash, Hasher};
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
    /// Holds the state of unfinished jobs.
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
        JobFolder(self.state_folder.join(format!("{:016x}", hasher.finish())))
    }
}

fn is_model_file(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "safetensors" || extension == "json")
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

/// One job's files. The folder is made when the first is written.
pub(crate) struct JobFolder(PathBuf);

impl JobFolder {
    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    pub(crate) fn create(&self) -> Result<()> {
        std::fs::create_dir_all(&self.0).with_context(|| {
            format!("{}: cannot keep the job's state here; XDG_CACHE_HOME moves it", self.0.display())
        })
    }

    /// A folder that stays behind wastes space, and spoils no result.
    pub(crate) fn remove(self) {
        let _ = std::fs::remove_dir_all(self.0);
    }
}
