//! The generated PTX: building it, and refusing it once it no longer matches its sources.

mod assembler;
mod build;
mod files;
mod nvrtc;
mod stamp;
#[cfg(test)]
mod tests;
mod wheel;

use std::sync::LazyLock;

pub use assembler::{Assembler, MachineCode};
pub use build::{BuildOptions, BuildReport, build};

use crate::KernelError;
use files::Files;

/// Checks that every CUDA source has PTX built from it, untouched since.
pub fn verify() -> Result<(), KernelError> {
    fresh_files().map(drop).map_err(KernelError::Unavailable)
}

/// The files are read and verified once in a process.
fn loaded() -> Result<&'static Files, KernelError> {
    static FILES: LazyLock<Result<Files, String>> = LazyLock::new(fresh_files);
    FILES.as_ref().map_err(|problem| KernelError::Unavailable(problem.clone()))
}

/// The PTX of `cuda/{module}.cu`.
pub(crate) fn load(module: &str) -> Result<&'static str, KernelError> {
    loaded()?
        .ptx(module)
        .ok_or_else(|| KernelError::Unavailable(format!("there is no kernels/cuda/{module}.cu")))
}

/// Each module's name and PTX.
pub fn modules() -> Result<Vec<(&'static str, &'static str)>, KernelError> {
    loaded()?.sources().map(|(module, _)| Ok((module, load(module)?))).collect()
}

/// Whether `equivalent-mutants.txt` argues that the mutant `id` of the instruction `original` changes nothing.
pub fn is_argued_equivalent(id: &str, original: &str) -> bool {
    let words = || std::iter::once(id).chain(original.split_whitespace());
    include_str!("../../equivalent-mutants.txt").lines().any(|line| line.split_whitespace().eq(words()))
}

/// In a checkout the files on disk count, so that an old binary cannot vouch for new sources.
fn fresh_files() -> Result<Files, String> {
    let on_disk = files::checkouts().into_iter().map(|folder| Files::read(&folder)?.verified());
    match on_disk.collect::<Result<Vec<_>, _>>()?.into_iter().next() {
        Some(files) => Ok(files),
        None => Files::embedded().verified(),
    }
}
