//! Removes temporary files and kills child processes when this process is interrupted.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use tempfile::TempDir;

type Pending = BTreeMap<u64, Box<dyn FnOnce() + Send>>;

fn pending() -> MutexGuard<'static, Pending> {
    static PENDING: Mutex<Pending> = Mutex::new(BTreeMap::new());
    PENDING.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A cleanup action, which [`clean_up_for_exit`] runs unless this guard has been dropped.
#[derive(Debug)]
pub struct Cleanup(u64);

impl Cleanup {
    /// Creates a resource with `make` and registers the action that `undoing` returns, with no interruption between.
    pub fn after<T, U: FnOnce() + Send + 'static>(
        make: impl FnOnce() -> io::Result<T>,
        undoing: impl FnOnce(&T) -> U,
    ) -> io::Result<(T, Self)> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let mut pending = pending();
        let made = make()?;
        let number = NEXT.fetch_add(1, Ordering::Relaxed);
        pending.insert(number, Box::new(undoing(&made)));
        Ok((made, Self(number)))
    }
}

impl Drop for Cleanup {
    fn drop(&mut self) {
        pending().remove(&self.0);
    }
}

/// Runs the registered actions, the latest first. The process must then exit: any thread that creates or drops a
/// [`Cleanup`] afterwards blocks for ever.
pub fn clean_up_for_exit() {
    let mut pending = pending();
    std::mem::take(&mut *pending).into_values().rev().for_each(|undo| undo());
    std::mem::forget(pending);
}

/// A temporary folder that is removed when it is dropped, or when the process is interrupted.
#[derive(Debug)]
pub struct Scratch {
    folder: TempDir,
    _cleanup: Cleanup,
}

impl Scratch {
    /// Creates one in the system's temporary folder.
    pub fn new() -> io::Result<Self> {
        Self::within(&std::env::temp_dir())
    }

    /// Creates one in `parent`.
    pub fn within(parent: &Path) -> io::Result<Self> {
        let mut builder = tempfile::Builder::new();
        let (folder, _cleanup) = Cleanup::after(
            || builder.prefix(".dsconform-").tempdir_in(parent),
            |folder| {
                let path = folder.path().to_owned();
                move || drop(std::fs::remove_dir_all(path))
            },
        )?;
        Ok(Self { folder, _cleanup })
    }

    /// Its path.
    pub fn path(&self) -> &Path {
        self.folder.path()
    }
}
