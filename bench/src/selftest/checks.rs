//! The steps that run `check`.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use dsconform_conformance::{Architecture, Backend, Card, CheckOptions, Tier, check};
use dsconform_reports::{CheckReport, KernelCheck, Verdict};
use itertools::Itertools;

use super::finding::{Finding, Sink};
use crate::SEED;

/// Stands for the kernels' laws where an operation is named. They are filed by area, and not by operation.
pub(super) const LAWS: &str = "laws";

fn run(filter: String, backends: &[Backend], tier: Tier, is_hopper: bool) -> Result<CheckReport> {
    let mut options = CheckOptions::default();
    options.filters = vec![filter];
    options.backends = backends.to_vec();
    options.tier = tier;
    options.seed = SEED;
    options.card = is_hopper.then_some(Card::H100);
    // A saved name is enough to diagnose a failure later, and the GPU's minutes are few.
    options.skips_diagnosis = true;
    check(&options, &|_, _| {})
}

/// The part of `report` that is about one kernel on one backend, if there is any.
fn kernel_check(
    report: &CheckReport,
    (op, architecture): (&str, Architecture),
    backend: Backend,
    tier: &str,
) -> Option<KernelCheck> {
    let is_its = |name: &str, on: &str| {
        let is_hoppers = name.split('/').any(|part| part == Architecture::Sm90a.name());
        on == backend.name() && is_hoppers == (architecture == Architecture::Sm90a)
    };
    let cases = report.cases.iter().filter(|case| is_its(&case.name, &case.backend));
    let (passed, failures): (Vec<_>, Vec<_>) =
        cases.clone().cloned().partition(|case| case.verdict == Verdict::Pass);
    let skipped = report.skipped.iter().filter(|case| is_its(&case.name, &case.backend));
    let skipped = BTreeMap::from_iter(skipped.counts_by(|case| case.reason.clone()));
    let budget_used =
        passed.iter().flat_map(|case| case.measure).map(|own| own.budget_used).fold(0.0, f64::max);
    (cases.clone().count() + skipped.len() > 0).then(|| KernelCheck {
        op: op.to_owned(),
        architecture: architecture.name().to_owned(),
        tier: tier.to_owned(),
        backend: backend.name().to_owned(),
        verdict: cases.map(|case| case.verdict).max().unwrap_or(Verdict::Inconclusive),
        passed: passed.len(),
        budget_used,
        failures,
        skipped,
    })
}

/// The checks of `op`'s kernels in `report`. The `sm_90a` kernels count only on a Hopper GPU.
fn kernel_checks(report: &CheckReport, op: &str, backend: Backend, is_hopper: bool) -> Vec<KernelCheck> {
    let architectures = [Architecture::Sm80].into_iter().chain(is_hopper.then_some(Architecture::Sm90a));
    architectures
        .filter_map(|architecture| kernel_check(report, (op, architecture), backend, "quick"))
        .collect()
}

/// Reports `checks` and the distances. A problem of the whole run belongs to no kernel, so it leaves the step unfinished.
fn finish(report: &CheckReport, checks: impl IntoIterator<Item = KernelCheck>, sink: Sink) -> Result<()> {
    let distances = report.distances.iter().cloned().map(Finding::Distance);
    checks.into_iter().map(Finding::Check).chain(distances).try_for_each(sink)?;
    ensure!(report.problems.is_empty(), "{}", report.problems.join("; "));
    Ok(())
}

pub(super) fn check_kernels(op: &str, on_gpu: bool, is_hopper: bool, sink: Sink) -> Result<()> {
    let filter = if op == LAWS { "/law/" } else { op };
    let backend = if on_gpu { Backend::Gpu } else { Backend::Emulator };
    let report = run(filter.to_owned(), &[backend], Tier::Quick, is_hopper)?;
    finish(&report, kernel_checks(&report, op, backend, is_hopper), sink)
}

pub(super) fn check_hopper_in_full(op: &str, sink: Sink) -> Result<()> {
    let report = run(format!("{op}/{}", Architecture::Sm90a.name()), &[Backend::Gpu], Tier::Full, true)?;
    let check = kernel_check(&report, (op, Architecture::Sm90a), Backend::Gpu, "full");
    finish(&report, check, sink)
}

/// Both sides are judged again. Only a kernel that does not pass is reported.
pub(super) fn compare(op: &str, is_hopper: bool, sink: Sink) -> Result<()> {
    let backends = [Backend::Gpu, Backend::Emulator];
    let report = run(op.to_owned(), &backends, Tier::Quick, is_hopper)?;
    let checks = backends.into_iter().flat_map(|backend| kernel_checks(&report, op, backend, is_hopper));
    finish(&report, checks.filter(|check| check.verdict != Verdict::Pass), sink)
}
