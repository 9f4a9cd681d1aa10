//! Counts the CUDA kernels' memory traffic, instructions and registers, and estimates their times. These need no GPU, and have no noise.

use std::path::PathBuf;

use anyhow::Result;
use dsconform_conformance::{Backend, EstimatedCase, ProfiledCase, Tier, emulate, machine_code};
use dsconform_kernels::{KernelError, ptx};
use dsconform_reports::{BenchReport, CaseEstimate, Verdict};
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

impl Registers {
    pub(crate) fn are_counted(&self) -> bool {
        !matches!(self, Self::Skipped)
    }
}

fn estimated(selection: &Selection, tier: Tier) -> Vec<EstimatedCase> {
    let is_selected = |case: &EstimatedCase| selection.selects(&case.name, Backend::Emulator.name());
    EstimatedCase::all(tier).into_iter().filter(is_selected).collect()
}

/// A sample is no check: a later launch reads what the blocks that did not run should have written. So a fault in one
/// only leaves the case without an estimate.
pub(crate) fn add_estimate(
    report: &mut BenchReport,
    (name, backend): (&str, Backend),
    estimate: Result<CaseEstimate, KernelError>,
) {
    match estimate {
        Ok(estimate) => report.estimates.push(estimate),
        Err(error) => {
            let refusal = Refusal { verdict: Verdict::Pass, reason: format!("no estimate: {error}") };
            report.add_untimed(refusal.of(name, backend.name()));
        }
    }
}

fn cases(selection: &Selection) -> Vec<ProfiledCase> {
    let is_selected = |case: &ProfiledCase| selection.selects(&case.name, Backend::Emulator.name());
    ProfiledCase::all().into_iter().filter(is_selected).collect()
}

pub(crate) fn names(selection: &Selection, tier: Tier) -> Vec<String> {
    let counted = cases(selection).into_iter().map(|case| case.name);
    let estimated = estimated(selection, tier).into_iter().map(|case| case.name);
    counted.chain(estimated).map(|name| format!("{name}/{}", Backend::Emulator)).collect()
}

/// Adds the selected cases to `report`.
pub(crate) fn count(
    selection: &Selection,
    tier: Tier,
    registers: &Registers,
    report: &mut BenchReport,
    log: Log,
) -> Result<()> {
    let estimated = estimated(selection, tier);
    if !estimated.is_empty() {
        log(&format!("Estimating {} of the benchmarks from a sample of their blocks", estimated.len()));
    }
    for (case, estimate) in
        estimated.iter().zip(EstimatedCase::estimate_all(&estimated, registers.are_counted()))
    {
        add_estimate(report, (&case.name, Backend::Emulator), estimate);
    }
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
