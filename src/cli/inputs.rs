//! Keeps a command's outputs off the files that it reads, and off the files of any checkpoint.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use dsconform_checkpoint::Checkpoint;
use dsconform_golden::TraceFile;
use walkdir::WalkDir;

/// A shard may lie in a subfolder, and a dump has a folder for each rank and step.
const FOLDER_DEPTH: usize = 4;

/// The files and folders that a command reads. A hub id or a commit among them names no file, and does no harm.
#[derive(Default)]
pub struct Inputs(Vec<PathBuf>);

impl Inputs {
    pub fn of(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Self {
        Self::default().and(paths)
    }

    pub fn and(mut self, paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Self {
        self.0.extend(paths.into_iter().map(|path| path.as_ref().to_owned()));
        self
    }

    /// Adds a checkpoint, which may be named by any one of its files.
    pub fn and_checkpoint(self, source: &str) -> Self {
        let path = Path::new(source);
        self.and([if path.is_file() { folder_of(path) } else { path }])
    }

    /// Refuses an `output` that would replace an input or become part of a checkpoint. A file in a folder that is read
    /// may be replaced only if it `is_earlier_output`.
    fn spare(&self, output: &Path, is_earlier_output: impl Fn(&Path) -> bool) -> Result<()> {
        let is_checkpoint_file =
            output.file_name().is_some_and(|name| joins_checkpoint(folder_of(output), name));
        ensure!(
            !is_checkpoint_file,
            "{}: this names a file of the checkpoint there; write elsewhere",
            output.display()
        );
        let Some(target) = identity(output) else { return Ok(()) };
        for input in &self.0 {
            let entries =
                WalkDir::new(input).follow_links(true).max_depth(FOLDER_DEPTH).into_iter().flatten();
            let mut same = entries.filter(|entry| identity(entry.path()).as_ref() == Some(&target));
            if let Some(entry) = same.find(|entry| entry.depth() == 0 || !is_earlier_output(entry.path())) {
                bail!(
                    "{}: this would replace the input {}; write elsewhere",
                    output.display(),
                    entry.path().display()
                );
            }
        }
        Ok(())
    }

    /// Checks the `output` of a command that reads single files.
    pub fn spare_file(&self, output: &Path) -> Result<()> {
        self.spare(output, |entry| entry.file_name() == output.file_name())
    }

    /// Checks where a trace is to be written. In a checkpoint or a dump, it may replace only another trace.
    pub fn spare_trace(self, output: &Path) -> Result<()> {
        let folder = folder_of(output).canonicalize().unwrap_or_default();
        let is_in_hub_cache = |own: &&Path| own.file_name().is_some_and(|name| starts_with(name, "models--"));
        let checkpoint =
            folder.ancestors().find(is_in_hub_cache).or(Checkpoint::is_at(&folder).then_some(&*folder));
        self.and(checkpoint).spare(output, |entry| {
            let is_trace =
                TraceFile::open(entry).is_ok_and(|file| file.trace.metadata.contains_key("format"));
            is_trace || entry.metadata().is_ok_and(|metadata| metadata.len() == 0)
        })
    }
}

fn folder_of(file: &Path) -> &Path {
    file.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn starts_with(name: &OsStr, start: &str) -> bool {
    name.to_string_lossy().starts_with(start)
}

/// Whether a loader would take a file called `name` in `folder` for part of a checkpoint there.
fn joins_checkpoint(folder: &Path, name: &OsStr) -> bool {
    let is_usual_shard = |name: &str| {
        let is_named = name.starts_with("model") || name.starts_with("consolidated") || name.contains("-of-");
        (is_named && name.ends_with(".safetensors")) || name.ends_with(".index.json")
    };
    let names = folder.read_dir().into_iter().flatten().flatten();
    let names = Vec::from_iter(names.map(|entry| entry.file_name().to_string_lossy().into_owned()));
    // Without an index or a usual name, every safetensors file beside the config is a shard.
    let is_weights =
        |own: &String| own.ends_with(".safetensors") && TraceFile::open(&folder.join(own)).is_err();
    let takes_any = || !names.iter().any(|own| is_usual_shard(own)) && names.iter().any(is_weights);
    let name = name.to_string_lossy();
    let is_settings =
        name.ends_with("config.json") || name == "params.json" || name.starts_with("tokenizer.");
    let is_model = || Checkpoint::is_at(folder) && Checkpoint::open(&folder.to_string_lossy()).is_ok();
    (is_settings || is_usual_shard(&name) || (name.ends_with(".safetensors") && takes_any())) && is_model()
}

/// What two paths of one file have in common, whatever links and mounts lead to it.
#[cfg(unix)]
fn identity(path: &Path) -> Option<(u64, u64)> {
    use std::os::unix::fs::MetadataExt;
    path.metadata().ok().map(|metadata| (metadata.dev(), metadata.ino()))
}

#[cfg(not(unix))]
fn identity(path: &Path) -> Option<PathBuf> {
    path.canonicalize().ok()
}
