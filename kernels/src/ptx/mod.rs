//! The generated PTX: building it, and refusing it once it no longer matches its sources.

mod build;
mod files;
mod nvrtc;
mod stamp;
#[cfg(test)]
mod tests;

use std::sync::LazyLock;

pub use build::{BuildOptions, BuildReport, build};

use crate::KernelError;
use files::Files;

/// Checks that every CUDA source has PTX built from it, untouched since.
pub fn verify() -> Result<(), KernelError> {
    fresh_files().map(drop).map_err(KernelError::Unavailable)
}

/// The PTX of `cuda/{module}.cu`. The files are read and verified once in a process.
pub(crate) fn load(module: &str) -> Result<&'static str, KernelError> {
    static FILES: LazyLock<Result<Files, String>> = LazyLock::new(fresh_files);
    let files = FILES.as_ref().map_err(|problem| KernelError::Unavailable(problem.clone()))?;
    files.ptx(module).ok_or_else(|| KernelError::Unavailable(format!("there is no kernels/cuda/{module}.cu")))
}

/// In a checkout the files on disk count, so that an old binary cannot vouch for new sources.
fn fresh_files() -> Result<Files, String> {
    let on_disk = files::checkouts().into_iter().map(|folder| Files::read(&folder)?.verified());
    match on_disk.collect::<Result<Vec<_>, _>>()?.into_iter().next() {
        Some(files) => Ok(files),
        None => Files::embedded().verified(),
    }
}
