//! Result files in, and reports out.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result};
use dsconform_reports::{Record, Report};
use dsconform_tensor::{read_text, write_atomically};

use super::inputs::Inputs;

const UNFINISHED: &str = "The run that writes this report has reached no verdict. It is still running, was interrupted, or printed an error.";
/// Far above a failing check of every case on every backend.
const MAX_BYTES: u64 = 64 << 20;

/// The records in what a command printed with `--json`. If that was `report`, also the gaps that it found.
pub fn read(path: &Path) -> Result<(Vec<Record>, Vec<String>)> {
    Record::parse(&read_text(path, MAX_BYTES)?).with_context(|| path.display().to_string())
}

pub fn make_folder(folder: &Path) -> Result<()> {
    std::fs::create_dir_all(folder).with_context(|| format!("cannot make the folder {}", folder.display()))
}

fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    write_atomically(path, bytes).with_context(|| format!("cannot write {}", path.display()))
}

pub fn write_files(folder: &Path, files: &[(String, Vec<u8>)], inputs: &Inputs) -> Result<()> {
    files.iter().try_for_each(|(name, _)| inputs.spare_file(&folder.join(name)))?;
    make_folder(folder)?;
    files.iter().try_for_each(|(name, bytes)| write(&folder.join(name), bytes))?;
    let names = Vec::from_iter(files.iter().map(|(name, _)| name.as_str()));
    super::output::log(&format!("Wrote {} in {}", names.join(", "), folder.display()));
    Ok(())
}

/// Where a run's report goes, if anywhere. Until that is written, the folder holds one that reaches no verdict.
pub struct PendingReport {
    folder: Option<PathBuf>,
    inputs: Inputs,
    started: Instant,
}

impl PendingReport {
    /// Withdraws the folder's earlier report. This comes before any work, so that neither an error nor a signal can
    /// leave an old pass in place, and a long job learns early that it could not write its report.
    pub fn open(folder: Option<&Path>, inputs: Inputs) -> Result<Self> {
        if let Some(folder) = folder {
            let unfinished = Report::new(Vec::new(), vec![UNFINISHED.to_owned()]).files();
            let earlier =
                read(&folder.join(Report::JSON_FILE)).map(|(records, _)| records).unwrap_or_default();
            let earlier = Report::new(earlier, Vec::new()).files();
            earlier.iter().try_for_each(|(name, _)| inputs.spare_file(&folder.join(name)))?;
            make_folder(folder)?;
            // The JSON file is the last, and the one that `report` trusts.
            unfinished.iter().rev().try_for_each(|(name, bytes)| write(&folder.join(name), bytes))?;
            for (name, _) in earlier.iter().filter(|(name, _)| unfinished.iter().all(|(own, _)| own != name))
            {
                // These are tables and charts, which a user may have removed already.
                let _ = std::fs::remove_file(folder.join(name));
            }
        }
        Ok(Self { folder: folder.map(Path::to_owned), inputs, started: Instant::now() })
    }

    /// How long the run has taken so far.
    pub fn seconds(&self) -> Option<f64> {
        Some(self.started.elapsed().as_secs_f64())
    }

    pub fn write_report(&self, report: &Report) -> Result<()> {
        self.folder.iter().try_for_each(|folder| write_files(folder, &report.files(), &self.inputs))
    }

    pub fn write(&self, record: Record) -> Result<()> {
        self.write_report(&Report::new(vec![record], Vec::new()))
    }
}

/// Withdraws the earlier report of a command line that does not parse. Any of its words may be an input.
pub fn withdraw_report(words: &[String]) {
    let writes_to_output = words
        .iter()
        .find(|word| !word.starts_with('-'))
        .is_some_and(|command| ["report", "bench"].contains(&command.as_str()));
    let flags = if writes_to_output { &["--report", "--output", "-o"][..] } else { &["--report"] };
    let words = Vec::from_iter(words.iter().flat_map(|word| match word.split_once('=') {
        Some((flag, value)) if flag.starts_with('-') => vec![flag, value],
        _ => vec![word.as_str()],
    }));
    for pair in words.windows(2).filter(|pair| flags.contains(&pair[0])) {
        let folder = Path::new(pair[1]);
        if folder.join(Report::JSON_FILE).exists() {
            // The usage error is what the user has to see.
            let _ = PendingReport::open(Some(folder), Inputs::of(&words));
        }
    }
}

/// The flag of the commands that can write a report of their own result.
#[derive(clap::Args)]
pub struct ReportFlag {
    /// Also write the result to DIR as HTML, Markdown, JUnit, CSV and JSON
    #[arg(long, value_name = "DIR")]
    report: Option<PathBuf>,
}

impl ReportFlag {
    pub fn is_given(&self) -> bool {
        self.report.is_some()
    }

    pub fn open(&self, inputs: Inputs) -> Result<PendingReport> {
        PendingReport::open(self.report.as_deref(), inputs)
    }
}
