//! Every case that `check` knows, on every backend.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use dsconform_golden::{Cast, Golden};
use dsconform_kernels::KernelError;
use dsconform_tensor::Call;

use super::failures::replay_flag;
use super::{CheckOptions, Tier, saved};
use crate::backend::{Conditions, with_architecture};
use crate::goldens::{Judgement, WHOLE_MODEL, check_cast};
use crate::laws::{KERNEL_LAWS, KernelLaw, Law, laws};
use crate::trial::try_large_call;
use crate::{Architecture, Backend, Candidate, Case, GoldenModel, OPS, Op, Outcome, try_call};

/// The order of the areas in reports; others follow.
const AREAS: [&str; 5] = ["mla", "rope", "fp16", "routing", "hc"];

/// One case on one backend.
pub(super) struct Entry<'a> {
    pub(super) name: String,
    pub(super) backend: Backend,
    /// The arguments of `check` that select it.
    pub(super) selector: String,
    /// The kernel that it asks for, if not the default one.
    pub(super) architecture: Option<Architecture>,
    job: Job<'a>,
}

enum Job<'a> {
    /// The areas of one golden share its judgement.
    Golden(&'a Golden, Arc<OnceLock<Result<Judgement, String>>>),
    Cast(&'a Cast),
    Law(Law),
    KernelLaw(&'static KernelLaw),
    Kernel(&'static dyn Op, Case),
    /// At a published size.
    LargeKernel(&'static dyn Op, Case),
}

impl Entry<'_> {
    fn area(&self) -> &str {
        self.name.split('/').next().unwrap_or_default()
    }

    pub(super) fn kernel_case(&self) -> Option<(&'static dyn Op, &Case)> {
        if let Job::Kernel(op, case) = &self.job { Some((*op, case)) } else { None }
    }

    pub(super) fn candidate(&self, options: &CheckOptions) -> Result<Box<dyn Candidate>, KernelError> {
        // A fault on a card ends the whole run, so a kernel that no card has passed is not tried unasked.
        let is_named =
            |name| !options.replay.is_empty() || options.filters.iter().any(|filter| filter.contains(name));
        if let Some(name) = self
            .architecture
            .map(Architecture::name)
            .filter(|&name| self.backend == Backend::Gpu && !is_named(name))
        {
            return Err(KernelError::Unsupported(format!(
                "it runs on a card only if a filter names `{name}`"
            )));
        }
        let (card, seed, architecture, runs) =
            (options.card, options.seed, self.architecture, options.tier.runs());
        self.backend.candidate(Conditions { card, seed, architecture, runs })
    }

    /// The outcome, and what a kernel made of its call.
    pub(super) fn run(&self, options: &CheckOptions) -> (Outcome, Option<Call>) {
        let (seed, mut finished) = (options.seed, None);
        let on_kernels = |run: &mut dyn FnMut(&mut dyn Candidate) -> Outcome| match self.candidate(options) {
            Ok(mut candidate) => run(&mut *candidate),
            Err(KernelError::Unsupported(reason)) => Outcome::Unsupported(reason),
            Err(error) => Outcome::Undecided(error.to_string()),
        };
        let outcome = match &self.job {
            Job::Golden(golden, judgement) => {
                let judge = || GoldenModel::new(golden)?.judgement(seed);
                match judgement.get_or_init(|| judge().map_err(|error| format!("{error:#}"))) {
                    Ok(judgement) => judgement.outcome(self.area()),
                    Err(error) => Outcome::Undecided(error.clone()),
                }
            }
            Job::Cast(cast) => check_cast(cast),
            Job::Law(law) => (law.run)(seed).into(),
            Job::Kernel(op, case) => on_kernels(&mut |candidate| {
                let mut observed = |name: &str, call: &mut Call| {
                    candidate.run(name, call)?;
                    finished = Some(call.clone());
                    Ok(())
                };
                try_call(*op, &case.call(seed), &mut observed, seed)
            }),
            Job::LargeKernel(op, case) => {
                on_kernels(&mut |candidate| try_large_call(*op, &case.call(seed), candidate, seed))
            }
            Job::KernelLaw(law) => on_kernels(&mut |candidate| law.run(&law.case(), candidate, seed)),
        };
        (outcome, finished)
    }
}

/// The case in each of `files`, on those of `backends` that have kernels.
pub(super) fn saved_cases(files: &[PathBuf], backends: &[Backend]) -> anyhow::Result<Vec<Entry<'static>>> {
    let mut entries = Vec::new();
    for file in files {
        let (op, case) = saved::load(file)?;
        for &backend in backends {
            // A case that was saved from another kernel than the default one has that kernel in its name.
            let named = backend
                .kernels_of(op.name())
                .into_iter()
                .rfind(|kernel| kernel.is_none_or(|own| case.name.contains(own.name())));
            entries.extend(named.map(|architecture| {
                let (name, job) = (case.name.clone(), Job::Kernel(op, case.clone()));
                Entry { name, backend, selector: replay_flag(file), architecture, job }
            }));
        }
    }
    Ok(entries)
}

/// The entries of `backends`, by area and then by backend.
pub(super) fn catalogue<'a>(
    goldens: &'a [Golden],
    casts: &'a [Cast],
    backends: &[Backend],
    tier: Tier,
) -> Vec<Entry<'a>> {
    let mut entries = Vec::new();
    for &backend in backends {
        let mut add = |name: String, job| {
            entries.push(Entry { selector: name.clone(), name, backend, architecture: None, job })
        };
        match backend {
            Backend::Golden => {
                for golden in goldens {
                    let judgement = Arc::default();
                    // A golden that is kept for a bug vouches for no area.
                    let areas = golden.areas.iter().filter(|_| golden.known_divergence.is_none());
                    for area in areas.map(String::as_str).chain([WHOLE_MODEL]) {
                        add(
                            format!("{area}/golden/{}", golden.trace.name),
                            Job::Golden(golden, Arc::clone(&judgement)),
                        );
                    }
                }
                casts.iter().for_each(|cast| add(format!("formats/golden/{}", cast.name), Job::Cast(cast)));
            }
            Backend::Reference => laws().into_iter().for_each(|law| add(law.name.clone(), Job::Law(law))),
            _ => entries.extend(kernel_entries(backend, tier)),
        }
    }
    entries.sort_by_key(|entry| {
        let rank = AREAS.iter().position(|&area| area == entry.area());
        (rank.unwrap_or(AREAS.len()), entry.area() == WHOLE_MODEL, entry.area().to_owned(), entry.backend)
    });
    entries
}

/// The cases and laws of every kernel of `backend`.
fn kernel_entries(backend: Backend, tier: Tier) -> Vec<Entry<'static>> {
    let mut entries = Vec::new();
    for (op, architecture) in
        OPS.iter().flat_map(|&op| backend.kernels_of(op.name()).into_iter().map(move |own| (op, own)))
    {
        let mut add = |name: &str, job| {
            let name = with_architecture(name, architecture);
            let selector = if tier == Tier::Quick { name.clone() } else { format!("{name} --tier full") };
            entries.push(Entry { name, backend, selector, architecture, job });
        };
        op.cases().into_iter().for_each(|case| add(&case.name.clone(), Job::Kernel(op, case)));
        let laws = KERNEL_LAWS.iter().filter(|law| law.op().name() == op.name());
        laws.for_each(|law| add(law.name, Job::KernelLaw(law)));
        tier.sampled_cases(op).for_each(|case| add(&case.name.clone(), Job::Kernel(op, case)));
        tier.large_cases(op, backend)
            .into_iter()
            .for_each(|case| add(&case.name.clone(), Job::LargeKernel(op, case)));
    }
    entries
}
