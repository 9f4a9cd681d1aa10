//! The flags that `bench` and its subcommands share.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use dsconform::Backend;
use dsconform_bench::{History, Registers, Selection};

use crate::cli::output::log;

/// The target directory, as cargo and criterion would choose it.
pub fn target_folder() -> PathBuf {
    std::env::var_os("CARGO_TARGET_DIR")
        .filter(|folder| !folder.is_empty())
        .map_or("target".into(), PathBuf::from)
}

#[derive(clap::Args)]
pub struct SelectionFlags {
    /// A regular expression for names, which are AREA/OP/SHAPE.TYPE/BACKEND
    #[arg(value_name = "FILTER")]
    filters: Vec<String>,
    /// Each filter is a whole name
    #[arg(long)]
    exact: bool,
    /// Only these: cpu, gpu, torch, candle, ggml, or emulator for the counters [default: all that this machine has]
    #[arg(long = "backend", value_name = "BACKEND", value_delimiter = ',')]
    backends: Vec<Backend>,
}

impl SelectionFlags {
    pub fn selection(&self) -> Result<Selection> {
        Selection::new(&self.filters, self.exact, &self.backends)
    }
}

#[derive(clap::Args)]
pub struct HistoryFile {
    /// The file of earlier runs [default: history.jsonl in the folder of -o, or else in .dsconform]
    #[arg(long, value_name = "FILE")]
    history: Option<PathBuf>,
}

impl HistoryFile {
    /// Where the history is. `cargo clean` would delete one in the target directory, so that one comes along.
    pub fn locate(&self, folder: Option<&Path>) -> Result<PathBuf> {
        const NAME: &str = "history.jsonl";
        if let Some(path) = self.history.clone().or(folder.map(|folder| folder.join(NAME))) {
            return Ok(path);
        }
        let path = Path::new(".dsconform").join(NAME);
        let earlier = target_folder().join("dsconform").join(NAME);
        if History::start_from(&earlier, &path)? {
            log(&format!("The history of {} continues in {}.", earlier.display(), path.display()));
            // Other projects may share a target directory that lies elsewhere.
            if earlier.canonicalize()?.starts_with(Path::new(".").canonicalize()?) {
                std::fs::remove_file(&earlier)
                    .with_context(|| format!("cannot remove {}", earlier.display()))?;
            }
        }
        Ok(path)
    }
}

#[derive(clap::Args)]
pub struct Threshold {
    /// By how much a time or a count may grow
    #[arg(long = "threshold", value_name = "PERCENT", default_value = "5%", value_parser = percentage)]
    pub share: f64,
}

fn percentage(text: &str) -> Result<f64, String> {
    let (number, has_sign) = text.strip_suffix('%').map_or((text, false), |number| (number, true));
    match number.trim().parse::<f64>() {
        Ok(number) if !has_sign && number > 0.0 && number < 1.0 => {
            Err(format!("that could mean {number}% or {}%; write one of those", (1e6 * number).round() / 1e4))
        }
        Ok(number @ 0.0..=1e6) => Ok(number / 100.0),
        _ => Err("write a percentage, such as 5%".to_owned()),
    }
}

#[derive(clap::Args)]
pub struct Tools {
    /// A folder with the pinned ptxas and nvdisasm [default: installed with pip into the user's cache]
    #[arg(long, value_name = "DIR")]
    tools: Option<PathBuf>,
    /// Do not count registers and spills, which needs ptxas
    #[arg(long, conflicts_with = "tools")]
    no_registers: bool,
}

impl Tools {
    pub fn registers(&self) -> Registers {
        match &self.tools {
            Some(folder) => Registers::Tools(folder.clone()),
            None if self.no_registers => Registers::Skipped,
            None => Registers::Installed,
        }
    }
}
