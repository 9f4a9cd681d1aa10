//! Diagnoses a kernel's failures, and saves a small case that reproduces each.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use dsconform_reports::{CaseResult, Verdict};
use dsconform_tensor::Call;

use super::replay_command::{path_flag, replay_command};
use super::shrink::shrink;
use super::{CheckOptions, Entry};
use crate::generate::Kind;
use crate::trial::Judged;
use crate::{Architecture, Op, case_file, explain_call, try_call};

/// One bug fails many cases, so only this many failures of each kernel are studied.
const STUDIED: usize = 3;

/// Adds a diagnosis and a saved case to each kernel's first failures. `runs` has each case's entry and outputs.
pub(super) fn study(
    cases: &mut [CaseResult],
    runs: &[(&Entry, Option<Judged>)],
    options: &CheckOptions,
) -> Result<()> {
    let mut failures = BTreeMap::<_, Vec<_>>::new();
    for (result, run @ (entry, _)) in cases.iter_mut().zip(runs) {
        let is_drift = result.breach.is_none() && result.measure.is_some();
        if let Some((op, _)) = entry.kernel_case().filter(|_| result.verdict == Verdict::Fail && !is_drift) {
            let kernel = (op.name(), entry.backend, entry.architecture.map(Architecture::name));
            failures.entry(kernel).or_default().push((result, run));
        }
    }
    for failures in failures.values_mut() {
        let count = STUDIED.min(failures.len());
        let (first, rest) = failures.split_at_mut(count);
        for (result, run) in first.iter_mut() {
            let (entry, judged) = *run;
            explain(result, run, options)?;
            // A saved case holds a single call, and the reference must be able to compute all of it.
            let is_whole = judged.as_ref().is_some_and(|judged| judged.is_whole);
            let fits_a_file =
                entry.generated().is_none_or(|own| matches!(own.kind, Kind::Single) && is_whole);
            let folder = options.save_failures.as_ref().filter(|_| fits_a_file);
            if let Some((folder, (op, case))) = folder.zip(entry.kernel_case()) {
                let path = save_shrunk(folder, entry, op, case.call(options.seed), options)?;
                result.replay = replay_command(&path_flag("--replay", &path), entry, options);
                result.saved = Some(path.display().to_string());
            }
        }
        // A bug can show faintly in the first cases and clearly in others, so try those furthest over budget.
        if first.iter().all(|(result, _)| result.explanation.diagnosis.is_empty()) {
            let used = |result: &CaseResult| result.measure.map_or(0.0, |measure| measure.budget_used);
            rest.sort_by(|(a, _), (b, _)| used(b).total_cmp(&used(a)));
            rest.iter_mut().take(STUDIED).try_for_each(|(result, run)| explain(result, run, options))?;
        }
    }
    Ok(())
}

fn explain(
    result: &mut CaseResult,
    (entry, judged): &(&Entry, Option<Judged>),
    options: &CheckOptions,
) -> Result<()> {
    let judged = judged.as_ref().filter(|_| result.breach.is_some() && !options.skips_diagnosis);
    // Faults are injected into whole calls only: many depend on neighbouring rows or positions, which an excerpt lacks.
    let judged = judged.filter(|judged| judged.is_whole);
    if let Some((Judged { call, finished, .. }, (op, _))) = judged.zip(entry.kernel_case()) {
        // The catalogue's faults cannot be injected into a user's reference, so its error is only described.
        if let Some(passes) = op.passes(call, finished, options.seed) {
            let lines = Vec::from_iter(
                result.message.take().into_iter().chain(passes.ok().and_then(|own| own.description())),
            );
            result.message = Some(lines.join("\n")).filter(|message| !message.is_empty());
            return Ok(());
        }
        let explanation = explain_call(op, call, finished, options.seed);
        result.explanation = explanation.with_context(|| format!("diagnosing {}", entry.name))?;
    }
    Ok(())
}

fn save_shrunk(
    folder: &Path,
    entry: &Entry,
    op: &dyn Op,
    call: Call,
    options: &CheckOptions,
) -> Result<PathBuf> {
    let fails = |call: &Call| {
        entry
            .candidate(options)
            .is_ok_and(|mut candidate| try_call(op, call, &mut *candidate, options.seed).is_failure())
    };
    let small = shrink(op, call, fails);
    std::fs::create_dir_all(folder)
        .with_context(|| format!("{}: cannot make the folder", folder.display()))?;
    let plain = entry.name.replace(|character: char| !(character.is_alphanumeric() || character == '.'), "-");
    let path = folder.join(format!("{plain}.{}.{}.safetensors", entry.backend, options.seed));
    case_file::write(&path, &entry.name, &small)?;
    Ok(path)
}
