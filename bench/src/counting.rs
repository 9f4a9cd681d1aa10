//! Counts the CUDA kernels' memory traffic, instructions and registers. These need no GPU, and have no noise.

use std::path::PathBuf;

use anyhow::Result;
use dsconform_conformance::{Backend, ProfiledCase, emulate, machine_code};
use dsconform_kernels::ptx;
use dsconform_reports::BenchReport;
use serde::{Deserialize, Serialize};

use crate::refusal::Refusal;
use crate::{Log, Selection};

/// Where ptxas comes from, which counts registers and spills.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Registers {
    /// The user's cache, where pip installs it. If that fails they are not counted.
    #[default]
    Installed,
    /// This folder.
    Tools(PathBuf),
    /// They are not counted.
    Skipped,
}

fn cases(selection: &Selection) -> Vec<ProfiledCase> {
    let is_selected = |case: &ProfiledCase| selection.selects(&case.name, Backend::Emulator.name());
    ProfiledCase::all().into_iter().filter(is_selected).collect()
}

pub(crate) fn names(selection: &Selection) -> Vec<String> {
    cases(selection).iter().map(|case| format!("{}/{}", case.name, Backend::Emulator)).collect()
}

/// Adds the selected cases to `report`.
pub(crate) fn count(
    selection: &Selection,
    registers: &Registers,
    report: &mut BenchReport,
    log: Log,
) -> Result<()> {
    let cases = cases(selection);
    let mut modules = Vec::new();
    if cases.is_empty() {
        return Ok(());
    }
    log(&format!("Counting {} case{} on the emulator", cases.len(), if cases.len() == 1 { "" } else { "s" }));
    for (case, emulation) in cases.iter().zip(emulate(&cases, &|_, _| {})) {
        match emulation {
            Ok(emulation) => {
                modules.extend(emulation.modules);
                report.counters.push(emulation.counters);
            }
            Err(error) => report.add_untimed(Refusal::from(error).of(&case.name, Backend::Emulator.name())),
        }
    }
    let assembler = match registers {
        Registers::Installed => ptx::Assembler::new(None).map_err(|error| error.to_string()),
        Registers::Tools(folder) => Ok(ptx::Assembler::new(Some(folder))?),
        Registers::Skipped => Err("that was not asked for".to_owned()),
    };
    match assembler {
        Ok(assembler) => report.code = machine_code(&assembler, |module| modules.contains(&module))?,
        Err(cause) => report.notes.push(format!("Registers and spills were not counted: {cause}.")),
    }
    Ok(())
}
