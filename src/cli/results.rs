//! Result files in, and reports out.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use dsconform_reports::{Record, Report};
use dsconform_tensor::{read_text, write_atomically};

/// Far above a failing check of every case on every backend.
const MAX_BYTES: u64 = 64 << 20;

/// The records in what a command printed with `--json`. If that was `report`, also the gaps that it found.
pub fn read(path: &Path) -> Result<(Vec<Record>, Vec<String>)> {
    Record::parse(&read_text(path, MAX_BYTES)?).with_context(|| path.display().to_string())
}

pub fn make_folder(folder: &Path) -> Result<()> {
    std::fs::create_dir_all(folder).with_context(|| format!("cannot make the folder {}", folder.display()))
}

pub fn write_files(folder: &Path, files: &[(String, Vec<u8>)]) -> Result<()> {
    make_folder(folder)?;
    for (name, bytes) in files {
        let path = folder.join(name);
        write_atomically(&path, bytes).with_context(|| format!("cannot write {}", path.display()))?;
    }
    let names = Vec::from_iter(files.iter().map(|(name, _)| name.as_str()));
    super::output::log(&format!("Wrote {} in {}", names.join(", "), folder.display()));
    Ok(())
}

/// The flag of the commands that can write a report of their own result.
#[derive(clap::Args)]
pub struct ReportFlag {
    /// Also write the result to DIR as HTML, Markdown, JUnit, CSV and JSON
    #[arg(long, value_name = "DIR")]
    report: Option<PathBuf>,
}

impl ReportFlag {
    /// Finds out before a long job that its report could not be written.
    pub fn prepare(&self) -> Result<()> {
        self.report.as_deref().map_or(Ok(()), make_folder)
    }

    pub fn write(&self, record: impl FnOnce() -> Record) -> Result<()> {
        let Some(folder) = &self.report else { return Ok(()) };
        write_files(folder, &Report::new(vec![record()], Vec::new()).files())
    }
}
