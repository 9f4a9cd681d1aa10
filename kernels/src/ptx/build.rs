//! `dsconform ptx build`.

use std::fs;
use std::path::PathBuf;

use dsconform_tensor::write_atomically;
use rayon::prelude::*;

use super::files::{self, Files};
use super::nvrtc::Nvrtc;
use super::stamp;
use crate::KernelError;

/// What to build, and with what.
#[derive(Clone, Debug, Default)]
pub struct BuildOptions {
    /// A folder with the pinned NVRTC. Without one it is taken from the user's cache, where pip installs it.
    pub nvrtc: Option<PathBuf>,
    /// The folder that holds `cuda/` and `ptx/`. Without one it is that of the surrounding checkout.
    pub kernels_dir: Option<PathBuf>,
    /// Compile and compare, but write nothing.
    pub check_only: bool,
}

/// The PTX files of a build.
#[derive(Clone, Debug, Default)]
pub struct BuildReport {
    /// Those that were written, or with [`BuildOptions::check_only`] would have been.
    pub changed: Vec<PathBuf>,
    /// Those that were right already.
    pub unchanged: Vec<PathBuf>,
}

/// Compiles every CUDA source. Nothing is written unless all of them compile.
pub fn build(options: &BuildOptions) -> Result<BuildReport, KernelError> {
    compile_and_write(options).map_err(KernelError::Unavailable)
}

fn compile_and_write(options: &BuildOptions) -> Result<BuildReport, String> {
    let kernels = options.kernels_dir.clone().or_else(|| files::checkouts().into_iter().next());
    let kernels = kernels.ok_or("`ptx build` needs the CUDA sources: run it inside a dsconform checkout")?;
    let files = Files::read(&kernels)?;
    let nvrtc = Nvrtc::load(options.nvrtc.as_deref())?;
    let headers = files.headers();
    let built = Vec::from_iter(files.sources())
        .into_par_iter()
        .map(|(module, source)| {
            let body = portable(&nvrtc.compile(source, &headers)?);
            Ok((module, stamp::apply(&body, source, &headers)))
        })
        .collect::<Result<Vec<_>, String>>()?;

    let folder = kernels.join("ptx");
    let mut report = BuildReport::default();
    for (module, ptx) in built {
        let path = folder.join(format!("{module}.ptx"));
        if files.ptx(module) == Some(&ptx) {
            report.unchanged.push(path);
            continue;
        }
        if !options.check_only {
            fs::create_dir_all(&folder)
                .and_then(|()| write_atomically(&path, ptx.as_bytes()))
                .map_err(|error| format!("cannot write {}: {error}", path.display()))?;
        }
        report.changed.push(path);
    }
    Ok(report)
}

/// NVRTC's output with repository paths in place of the working directory, and without its filler.
pub(super) fn portable(ptx: &str) -> String {
    let mut text = String::with_capacity(ptx.len());
    for line in ptx.lines().map(str::trim_end) {
        let statement = line.trim_start();
        if statement.is_empty() || statement.starts_with("//") && statement.ends_with(" inline asm") {
            continue;
        }
        match line.split_once('"').filter(|_| statement.starts_with(".file")) {
            Some((directive, rest)) => {
                let path = rest.rsplit_once('"').map_or(rest, |(path, _)| path);
                let name = path.rsplit(['/', '\\']).next().unwrap_or(path);
                text.push_str(&format!("{directive}\"kernels/cuda/{name}\""));
            }
            None => text.push_str(&line.replace(" \t", " ")),
        }
        text.push('\n');
    }
    text
}
