//! `check`: selects cases, runs them, and compares the results with what was required.

mod candidates;
mod catalogue;
mod coverage;
mod distance;
mod drift;
mod entry;
mod failures;
mod lists;
mod options;
mod replay_command;
mod run;
mod saved;
mod selection;
mod shrink;
mod subjects;

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use dsconform_golden::{Cast, Golden};
use dsconform_reports::{CaseResult, CheckReport, Skipped, Verdict};
use dsconform_validate::fingerprint;

use candidates::ShardEntries;
use catalogue::{catalogue, saved_cases};
use distance::Distances;
pub use drift::Baseline;
use entry::Entry;
pub use lists::CaseList;
pub use options::CheckOptions;
use replay_command::replay_command;
pub use selection::Shard;
use selection::select;
use subjects::{Subjects, read_model};

use crate::backend::Conditions;
use crate::threads::map_with_progress;
use crate::trial::Judged;
use crate::{Architecture, Backend, CudaKernels, Op, Outcome, UserKernel, with_architecture};

/// Runs the selected cases. `progress` is told how many are done, and of how many.
///
/// An error means that nothing could be judged, as with a filter that selects nothing or with stale PTX.
pub fn check(options: &CheckOptions, progress: &(dyn Fn(usize, usize) + Sync)) -> Result<CheckReport> {
    options.baseline.iter().try_for_each(|baseline| baseline.require_seed(options.seed))?;
    ensure!(options.config.is_none() || options.replay.is_empty(), "saved cases cannot be run for a config");
    let is_alone = options.config.is_none() && options.replay.is_empty();
    ensure!(options.shape.is_none() || is_alone, "a shape cannot be run with a config or with saved cases");
    let model = options.config.as_deref().map(read_model).transpose()?;
    let conditions =
        dsconform_candidates::Conditions { card: options.card, seed: options.seed, is_timed: false };
    let candidates = UserKernel::start_all(&options.candidates, conditions)?;
    check_subjects(options, &Subjects { candidates: &candidates, model }, progress)
}

fn check_subjects(
    options: &CheckOptions,
    subjects: &Subjects,
    progress: &(dyn Fn(usize, usize) + Sync),
) -> Result<CheckReport> {
    let goldens = Golden::all()?;
    let casts = Cast::all()?;
    let backends = backends(options, subjects)?;
    let known = match &options.replay[..] {
        [] => catalogue(&goldens, &casts, &backends, options, subjects)?,
        files => saved_cases(files, &backends, subjects.candidates)?,
    };
    let selected = select(&known, &options.filters, &options.backends)?;
    if let Some(idle) =
        subjects.candidates.iter().find(|candidate| !selected.iter().any(|entry| entry.is_of(candidate)))
    {
        bail!("{}: no case of {} is selected", idle.kernel.manifest(), idle.op.name());
    }
    ensure!(!selected.is_empty(), "the model has no block that these backends have a kernel for");
    if selected.iter().any(|entry| entry.backend.runs_cuda()) {
        dsconform_kernels::ptx::verify()?;
    }
    let (own, others) = options.shard.unwrap_or_default().split(&selected);
    ensure!(!own.is_empty(), "this shard is empty: the selection has only {} cases", selected.len());

    let distances = uses_gpu(&own).then(|| Distances::between([Backend::Gpu, Backend::Emulator]));
    let mut cases = Vec::new();
    let mut runs = Vec::new();
    let mut skipped = Vec::new();
    let mut times = BTreeMap::<_, BTreeMap<_, _>>::new();
    for (&entry, (outcome, finished, seconds)) in
        own.iter().zip(run_all(&own, options, distances.as_ref(), progress))
    {
        match outcome {
            Outcome::Unsupported(reason) => {
                let backend = entry.backend.to_string();
                skipped.push(Skipped { name: entry.name.clone(), backend, reason });
            }
            outcome => {
                cases.push(record(entry, outcome));
                runs.push((entry, finished));
                times.entry(entry.backend.name().to_owned()).or_default().insert(entry.name.clone(), seconds);
            }
        }
    }
    let idle_baseline = options.baseline.as_ref().and_then(|baseline| baseline.fail_drifted(&mut cases));
    for (case, (entry, _)) in cases.iter_mut().zip(&runs).filter(|(case, _)| case.verdict != Verdict::Pass) {
        case.replay = replay_command(&entry.selector, entry, options);
    }
    let stale_entries = options.expected_failures.excuse(&known, &mut cases);
    failures::study(&mut cases, &runs, options)?;
    let entries = Vec::from_iter(runs.iter().map(|&(entry, _)| entry));
    let mut report = CheckReport::new(options.seed, cases, skipped);
    report.seconds = times;
    report.coverage = coverage::of(&own, &report.cases, &report.skipped);
    let shard_entries = ShardEntries { own: &own, others: &others, ran: &entries };
    candidates::account_for(subjects.candidates, shard_entries, &mut report);
    let names = Vec::from_iter(selected.iter().map(|entry| (&entry.name, entry.backend.name())));
    report.selection = fingerprint(&(names, options.tier.runs(), options.card.map(|card| card.to_string())))?;
    if let Some(shape) = &options.shape {
        report.selection = fingerprint(&(&report.selection, shape))?;
    }
    if !subjects.candidates.is_empty() || subjects.model.is_some() {
        let candidates = Vec::from_iter(subjects.candidates.iter().map(|candidate| candidate.kernel.name()));
        report.selection = fingerprint(&(&report.selection, candidates, &subjects.model))?;
    }
    report.shards = options.shard.unwrap_or_default().into();
    report.distances = distances.map(Distances::finish).unwrap_or_default();
    for problem in stale_entries.into_iter().chain(idle_baseline) {
        report.add_problem(Verdict::Inconclusive, problem);
    }
    for problem in options.required.missing(&known, &others, &report.cases) {
        report.add_problem(Verdict::Fail, problem);
    }
    // If this shard has no case for a backend, another shard reports on that backend.
    for &backend in
        options.backends.iter().filter(|&&backend| own.iter().any(|entry| entry.backend == backend))
    {
        if !report.cases.iter().any(|case| case.backend == backend.name()) {
            report
                .add_problem(Verdict::Inconclusive, format!("{backend} supports none of the selected cases"));
        }
    }
    Ok(report)
}

/// Runs the cases of one operation on one backend, with its default kernel or that for `architecture`.
pub fn check_op(
    op: &dyn Op,
    backend: Backend,
    architecture: Option<Architecture>,
    seed: u64,
) -> Result<CheckReport> {
    let options = CheckOptions {
        filters: op.cases().iter().map(|case| with_architecture(&case.name, architecture)).collect(),
        backends: vec![backend],
        seed,
        ..Default::default()
    };
    check(&options, &|_, _| {})
}

/// Runs the cases of a user's kernel.
pub fn check_user_kernel(candidate: &UserKernel, seed: u64) -> Result<CheckReport> {
    let subjects = Subjects { candidates: std::slice::from_ref(candidate), model: None };
    check_subjects(&CheckOptions { seed, ..Default::default() }, &subjects, &|_, _| {})
}

/// The backends to run. One that was requested must be available; with no request, a GPU is used if there is one.
fn backends(options: &CheckOptions, subjects: &Subjects) -> Result<Vec<Backend>> {
    let mut backends = Backend::ALL.to_vec();
    let has_candidates = !subjects.candidates.is_empty();
    ensure!(
        has_candidates || !options.backends.contains(&Backend::Candidate),
        "the backend candidate needs --candidate FILE"
    );
    if options.backends.is_empty() && !has_candidates {
        backends.retain(|&backend| {
            !backend.is_peer() && (backend != Backend::Gpu || CudaKernels::on_gpu().is_ok())
        });
    } else {
        backends.retain(|backend| options.backends.contains(backend) || *backend == Backend::Candidate);
        let conditions = Conditions { card: None, seed: 0, architecture: None, runs: 1 };
        for backend in backends.iter().filter(|&&backend| backend == Backend::Gpu || backend.is_peer()) {
            backend.candidate(conditions)?;
        }
    }
    Ok(backends)
}

fn uses_gpu(entries: &[&Entry]) -> bool {
    entries.iter().any(|entry| entry.backend == Backend::Gpu)
}

/// Returns each entry's outcome, the call with its outputs if a kernel exceeded its budget, and the seconds that it took.
fn run_all(
    entries: &[&Entry],
    options: &CheckOptions,
    distances: Option<&Distances>,
    progress: &(dyn Fn(usize, usize) + Sync),
) -> Vec<(Outcome, Option<Judged>, f64)> {
    // A GPU fault destroys the CUDA context, so cases run one at a time to show which one caused it.
    let threads = if uses_gpu(entries) { 1 } else { rayon::current_num_threads() };
    map_with_progress(entries, threads, progress, |entry| {
        let start = Instant::now();
        let (outcome, judged) = entry.run(options);
        // A generated case with the same name may be a different call on another backend.
        let chosen = entry.kernel_case().filter(|_| entry.generated().is_none());
        if let (Some(distances), Some((op, _)), Some(judged)) = (distances, chosen, &judged) {
            distances.add(entry.backend, op, &entry.name, &judged.finished);
        }
        let judged = judged.filter(|_| matches!(outcome, Outcome::OverBudget(..)));
        (outcome, judged, start.elapsed().as_secs_f64())
    })
}

fn record(entry: &Entry, outcome: Outcome) -> CaseResult {
    let mut result = CaseResult::new(&entry.name, entry.backend.name(), Verdict::Fail);
    result.shape = entry.generated().map(|own| own.point.to_string());
    match outcome {
        Outcome::WithinBudget(measure) => (result.verdict, result.measure) = (Verdict::Pass, Some(measure)),
        Outcome::KnownDivergence(measure, message) => {
            (result.verdict, result.expected_failure) = (Verdict::Pass, true);
            (result.measure, result.message) = (Some(measure), Some(message));
        }
        Outcome::OverBudget(measure, breach) => {
            result.message = breach.tuning.clone();
            (result.measure, result.breach) = (Some(measure), Some(*breach))
        }
        Outcome::Faulted(message) => result.message = Some(message),
        Outcome::Undecided(message) | Outcome::Unsupported(message) => {
            (result.verdict, result.message) = (Verdict::Inconclusive, Some(message));
        }
    }
    result
}
