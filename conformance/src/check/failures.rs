//! What follows a kernel's failure: a diagnosis, and a small case to replay.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use dsconform_reports::{CaseResult, Verdict};
use dsconform_tensor::Call;

use super::replay_command::{path_flag, replay_command};
use super::shrink::shrink;
use super::{CheckOptions, Entry, saved};
use crate::{Op, diagnose, try_call};

/// One bug fails many cases. This many of an operation's failures on a backend are looked into.
const STUDIED: usize = 3;

/// Adds to the first failed cases of each kernel. `runs` has each case's entry, and what the kernel made of its call.
pub(super) fn study(
    cases: &mut [CaseResult],
    runs: &[(&Entry, Option<Call>)],
    options: &CheckOptions,
) -> Result<()> {
    let mut counts = HashMap::new();
    for (result, (entry, finished)) in cases.iter_mut().zip(runs) {
        let is_drift = result.breach.is_none() && result.measure.is_some();
        let Some((op, case)) = entry.kernel_case().filter(|_| result.verdict == Verdict::Fail && !is_drift)
        else {
            continue;
        };
        let count: &mut usize = counts.entry((op.name(), entry.backend, entry.architecture)).or_default();
        *count += 1;
        if *count > STUDIED {
            continue;
        }
        let call = case.call(options.seed);
        if let Some(finished) =
            finished.as_ref().filter(|_| result.breach.is_some() && !options.skips_diagnosis)
        {
            result.explanation = diagnose(op, &call, finished, options.seed)
                .with_context(|| format!("diagnosing {}", entry.name))?;
        }
        if let Some(folder) = &options.save_failures {
            let path = save_shrunk(folder, entry, op, call, options)?;
            result.replay = replay_command(&path_flag("--replay", &path), entry, options);
            result.saved = Some(path.display().to_string());
        }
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
    saved::save(&path, &entry.name, &small)?;
    Ok(path)
}
