//! What an interrupted process must not leave behind: temporary files, and processes of its own.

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

/// While this lives, [`clean_up_for_exit`] undoes something.
#[derive(Debug)]
pub struct Cleanup(u64);

impl Cleanup {
    /// What `make` makes, and the promise to undo it as `undoing` says. No interruption comes between the two.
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

/// Undoes all that is pending, the latest first. The process must then end: any thread that starts or finishes
/// such work from now on waits for ever.
pub fn clean_up_for_exit() {
    let mut pending = pending();
    std::mem::take(&mut *pending).into_values().rev().for_each(|undo| undo());
    std::mem::forget(pending);
}

/// A temporary folder that goes when it is dropped, or when the process is interrupted.
#[derive(Debug)]
pub struct Scratch {
    folder: TempDir,
    _cleanup: Cleanup,
}

impl Scratch {
    /// In the system's place for them.
    pub fn new() -> io::Result<Self> {
        Self::within(&std::env::temp_dir())
    }

    /// In `parent`.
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

    /// Where it is.
    pub fn path(&self) -> &Path {
        self.folder.path()
    }
}
