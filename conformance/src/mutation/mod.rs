//! `ptx mutate`: changes the built-in kernels' PTX, and runs the ordinary cases on each mutant in the emulator.

mod mutants;

use anyhow::{Context, Result, bail, ensure};
use dsconform_kernels::cuda::CudaKernel;
use dsconform_kernels::device::{EmulatedDevice, PtxOverride};
use dsconform_kernels::{KernelError, cuda, ptx};
use dsconform_reports::{Fate, Filter, MutantResult, MutantsReport};
use dsconform_tensor::{Call, Generator};

use crate::generate::cheap_calls;
use crate::same_bytes::have_same_bytes;
use crate::support::BuiltIn;
use crate::threads::{map_on_threads, map_with_progress};
use crate::trial::assess;
use crate::{Backend, Case, Effort, Op, Outcome, Tier, op_named};
use mutants::{Mutant, all_mutants, sample};

/// A mutant that runs this many times as many instructions as the original counts as hung.
const STEP_FACTOR: u64 = 50;

/// Which mutants to try.
#[derive(Clone, Debug)]
pub struct MutationOptions {
    /// Names of PTX files without their extension, or ids of mutants. An empty list selects every file.
    pub filters: Vec<String>,
    /// How many to draw from each file.
    pub count: usize,
    /// Seeds the sample, the inputs and the warp order.
    pub seed: u64,
}

/// A case as the original kernel runs it.
struct Baseline {
    kernel: &'static CudaKernel,
    op: &'static dyn Op,
    case: Case,
    call: Call,
    finished: Call,
    /// The PTX entry points that it launches.
    entries: Vec<String>,
    instructions: u64,
}

/// Tries the selected mutants. `progress` is told how many are done, and of how many.
pub fn try_mutants(
    options: &MutationOptions,
    progress: &(dyn Fn(usize, usize) + Sync),
) -> Result<MutantsReport> {
    let MutationOptions { filters, count, seed } = options;
    let filter = Filter::exact(filters);
    let mut chosen = Vec::new();
    for (module, text) in ptx::modules()? {
        let all = all_mutants(text);
        let own = match filter.selects(&[module]) {
            true => sample(all, *count, &mut Generator::new(*seed, module)),
            false => all.into_iter().filter(|mutant| filter.selects(&[&id(module, mutant)])).collect(),
        };
        chosen.extend(own.into_iter().map(|mutant| (module, text, mutant)));
    }
    let names = chosen.iter().flat_map(|(module, _, mutant)| [module.to_string(), id(module, mutant)]);
    if let Some(idle) = filter.unused(names) {
        bail!("`{idle}` selects no mutant; give a file of kernels/ptx without its ending, or a mutant's id");
    }

    let threads = rayon::current_num_threads();
    let modules = Vec::from_iter(chosen.iter().map(|&(module, ..)| module));
    let kernels = cuda::KERNELS.iter().filter_map(|kernel| Some((kernel, op_named(kernel.op)?)));
    let cases = Vec::from_iter(
        kernels.flat_map(|(kernel, op)| cases_of(kernel, op).map(move |case| (kernel, op, case))),
    );
    let baselines =
        map_on_threads(&cases, threads, |(kernel, op, case)| baseline(kernel, *op, case, &modules, *seed));
    let mut baselines = baselines.into_iter().filter_map(Result::transpose).collect::<Result<Vec<_>>>()?;
    baselines.sort_by_key(|baseline| baseline.instructions);

    let results = map_with_progress(&chosen, threads, progress, |(module, text, mutant)| {
        try_mutant(module, text, mutant, &baselines, *seed).with_context(|| id(module, mutant))
    });
    Ok(MutantsReport::new(*seed, results.into_iter().collect::<Result<_>>()?))
}

fn id(module: &str, mutant: &Mutant) -> String {
    format!("{module}:{}:{}", mutant.line, mutant.kind)
}

/// The fixed cases, and the cheap ones among those that `check` generates by default.
fn cases_of(kernel: &CudaKernel, op: &dyn Op) -> impl Iterator<Item = Case> + use<> {
    let backend = Backend::Emulator;
    let architecture = Some(kernel.architecture);
    let support = BuiltIn { op: op.name(), backend, architecture };
    op.cases().into_iter().chain(cheap_calls(op, &support, Effort::new(backend, false, Tier::Quick)))
}

/// `None` if the kernel does not support the case, or launches nothing of `modules` for it.
fn baseline(
    kernel: &'static CudaKernel,
    op: &'static dyn Op,
    case: &Case,
    modules: &[&str],
    seed: u64,
) -> Result<Option<Baseline>> {
    let mut device = EmulatedDevice::new(Some(kernel.architecture.card()), seed);
    let call = case.call(seed);
    let launches = match kernel.prepare(&mut device, &call) {
        Err(KernelError::Unsupported(_)) => return Ok(None),
        prepared => prepared.with_context(|| case.name.clone())?.launches().to_vec(),
    };
    if !launches.iter().filter_map(|launch| launch.code.own()).any(|own| modules.contains(&own)) {
        return Ok(None);
    }
    let mut finished = call.clone();
    kernel.run(&mut device, &mut finished).with_context(|| case.name.clone())?;
    let outcome = assess(op, &call, &finished, seed)?;
    ensure!(matches!(outcome, Outcome::WithinBudget(_)), "{} fails with no mutant: {outcome:?}", case.name);
    let instructions = device.launched().iter().map(|own| own.counters.warp_instructions).sum();
    let entries = launches.into_iter().map(|launch| launch.entry).collect();
    Ok(Some(Baseline { kernel, op, case: case.clone(), call, finished, entries, instructions }))
}

fn try_mutant(
    module: &str,
    text: &str,
    mutant: &Mutant,
    baselines: &[Baseline],
    seed: u64,
) -> Result<MutantResult> {
    let Mutant { entry, source, original, mutated, .. } = mutant.clone();
    let id = id(module, mutant);
    let argued = ptx::is_argued_equivalent(&id, &original);
    let fate = if argued { Fate::Equivalent } else { Fate::Survived };
    let mut result =
        MutantResult { id, entry, source, original, mutated, fate, case: None, changed_output: false };
    let Ok(stand_in) = PtxOverride::new(module, &mutant.applied_to(text), &mutant.entry) else {
        return Ok(MutantResult { fate: Fate::Invalid, ..result });
    };
    for baseline in baselines.iter().filter(|baseline| baseline.entries.contains(&mutant.entry)) {
        let card = Some(baseline.kernel.architecture.card());
        let steps = STEP_FACTOR * baseline.instructions;
        let mut device = EmulatedDevice::with_override(card, seed, stand_in.clone(), steps);
        let mut finished = baseline.call.clone();
        let fate = match baseline.kernel.run(&mut device, &mut finished) {
            Ok(()) if have_same_bytes(&finished, &baseline.finished) => continue,
            Ok(()) => {
                result.changed_output = true;
                if !assess(baseline.op, &baseline.call, &finished, seed)?.is_failure() {
                    continue;
                }
                Fate::Judged
            }
            Err(KernelError::Fault(fault)) if fault.starts_with("race") || fault.starts_with("uninit") => {
                Fate::Sanitized
            }
            Err(KernelError::Fault(_)) => Fate::Crashed,
            Err(error) => return Err(error.into()),
        };
        ensure!(!argued, "it is argued to be equivalent, but {} fails", baseline.case.name);
        return Ok(MutantResult { fate, case: Some(baseline.case.name.clone()), ..result });
    }
    Ok(result)
}
