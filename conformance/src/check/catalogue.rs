//! Every case that `check` knows, on every backend.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use dsconform_golden::{Cast, Golden};

use super::entry::{Entry, Job};
use super::options::CheckOptions;
use super::replay_command::path_flag;
use super::saved;
use super::subjects::Subjects;
use crate::backend::with_architecture;
use crate::generate::{Effort, Plan, Support, cases_of_shape, generate, sampled_cases};
use crate::goldens::WHOLE_MODEL;
use crate::laws::{KERNEL_LAWS, laws};
use crate::support::BuiltIn;
use crate::threads::map_on_threads;
use crate::{Architecture, Backend, OPS, Op, Tier, UserKernel};

/// The order of the areas in reports; others follow.
const AREAS: [&str; 5] = ["mla", "rope", "fp16", "routing", "hc"];

/// One implementation of one operation.
#[derive(Clone, Copy)]
struct Kernel<'a> {
    op: &'static dyn Op,
    backend: Backend,
    architecture: Option<Architecture>,
    candidate: Option<&'a UserKernel>,
}

impl<'a> Kernel<'a> {
    /// Lists the kernels of `backend`.
    fn all(backend: Backend, candidates: &'a [UserKernel]) -> Vec<Self> {
        let own = |op| Self { op, backend, architecture: None, candidate: None };
        if backend == Backend::Candidate {
            return candidates
                .iter()
                .map(|candidate| Self { candidate: Some(candidate), ..own(candidate.op) })
                .collect();
        }
        let of_op = |&op: &&'static dyn Op| {
            backend
                .kernels_of(op.name())
                .into_iter()
                .map(move |architecture| Self { architecture, ..own(op) })
        };
        OPS.iter().flat_map(of_op).collect()
    }

    fn entry(self, name: String, selector: String, job: Job<'a>) -> Entry<'a> {
        let Self { backend, architecture, candidate, .. } = self;
        Entry { name, backend, selector, architecture, candidate, job }
    }

    /// The backend whose problem sizes suit the device that the kernel runs on.
    fn device(self) -> Backend {
        self.candidate.map_or(self.backend, UserKernel::like)
    }

    /// Generates its cases from the operation's domain, or from the user's `--shape`.
    fn plan(self, options: &CheckOptions) -> Result<Plan> {
        let built_in = BuiltIn { op: self.op.name(), backend: self.backend, architecture: self.architecture };
        let support = self.candidate.map_or(&built_in as &dyn Support, |candidate| candidate);
        let effort = Effort::new(self.device(), self.candidate.is_some(), options.tier);
        match &options.shape {
            Some(shape) => cases_of_shape(self.op, support, effort, shape),
            None => Ok(generate(self.op, support, effort)),
        }
    }

    /// Whether this run's filters or lists could name one of its generated cases. If not, generation is skipped.
    fn may_be_wanted(self, options: &CheckOptions) -> bool {
        let own = format!("{}/", self.op.name());
        let is_for_another = |filter: &String| {
            let names_an_op =
                OPS.iter().any(|op| format!("{filter}/").starts_with(&format!("{}/", op.name())));
            let is_chosen = || {
                self.op.cases().iter().any(|case| with_architecture(&case.name, self.architecture) == *filter)
            };
            let is_area =
                !filter.contains('/') && OPS.iter().any(|op| op.name().starts_with(&format!("{filter}/")));
            (names_an_op && (!format!("{filter}/").starts_with(&own) || is_chosen()))
                || (is_area && !own.starts_with(filter))
        };
        let has_lists = !options.required.is_empty() || !options.expected_failures.is_empty();
        options.filters.is_empty()
            || (has_lists && options.shape.is_none())
            || !options.filters.iter().all(is_for_another)
    }

    /// Lists its fixed cases, generated cases and laws. With `--config` or `--shape`, it lists those cases instead.
    fn entries(self, options: &CheckOptions, subjects: &Subjects) -> Result<Vec<Entry<'a>>> {
        let op = self.op;
        let tier = options.tier;
        let mut entries = Vec::new();
        let config = options.config.as_deref().map(|path| path_flag(" --config", path)).unwrap_or_default();
        let shape = options
            .shape
            .as_ref()
            .map(|shape| format!(" --shape {}", shape.replace(' ', "")))
            .unwrap_or_default();
        let flags = config + &shape + if tier == Tier::Quick { "" } else { " --tier full" };
        let mut add = |name: &str, job| {
            let name = with_architecture(name, self.architecture);
            entries.push(self.entry(name.clone(), name + &flags, job));
        };
        let cases = subjects.model.as_ref().map_or_else(|| op.cases(), |model| op.model_cases(model));
        let cases = cases.into_iter().filter(|_| options.shape.is_none());
        cases.for_each(|case| add(&case.name.clone(), Job::Kernel(op, case)));
        if let Some(own) = self.candidate.and_then(|candidate| candidate.own.as_deref()) {
            let has_other_sizes = subjects.model.is_some() || options.shape.is_some();
            ensure!(
                !has_other_sizes,
                "the cases of {} come from its `inputs`, so `--config` and `--shape` do not apply",
                op.name()
            );
            own.second_calls.iter().for_each(|second| add(&second.case.name, Job::SecondCall(op, second)));
            return Ok(entries);
        }
        if subjects.model.is_none() && self.may_be_wanted(options) {
            let plan = Arc::new(self.plan(options)?);
            if let (Some(candidate), Some((shape, reason)), []) =
                (self.candidate, plan.refused.first(), &plan.cases[..])
            {
                bail!("{} does not take `{shape}`: {reason}", candidate.kernel.manifest());
            }
            for (index, own) in plan.cases.iter().enumerate() {
                add(&own.case.name, Job::Generated(op, Arc::clone(&plan), index));
            }
        }
        if subjects.model.is_none() && options.shape.is_none() {
            let laws = KERNEL_LAWS.iter().filter(|law| law.op().name() == op.name());
            laws.for_each(|law| add(law.name, Job::KernelLaw(law)));
        }
        if subjects.model.is_none() && options.shape.is_none() && tier == Tier::Full {
            sampled_cases(op).for_each(|case| add(&case.name.clone(), Job::Kernel(op, case)));
            let large = match self.device() {
                Backend::Emulator => Vec::new(),
                Backend::Gpu => [op.benchmarks(), op.gpu_benchmarks()].concat(),
                _ => op.benchmarks(),
            };
            large.into_iter().for_each(|case| add(&case.name.clone(), Job::LargeKernel(op, case)));
        }
        Ok(entries)
    }
}

/// Loads the case in each of `files`, once for each of `backends` that has a kernel for it.
pub(super) fn saved_cases<'a>(
    files: &[PathBuf],
    backends: &[Backend],
    candidates: &'a [UserKernel],
) -> Result<Vec<Entry<'a>>> {
    let mut entries = Vec::new();
    for file in files {
        let (op, case) = saved::load(file, candidates)?;
        // If a case was saved from a kernel other than the default, its name has that kernel's architecture.
        let is_named = |kernel: &Kernel| {
            kernel.op.name() == op.name()
                && kernel.architecture.is_none_or(|own| case.name.contains(own.name()))
        };
        let kernels = backends
            .iter()
            .filter_map(|&backend| Kernel::all(backend, candidates).into_iter().rfind(is_named));
        entries.extend(kernels.map(|kernel| {
            kernel.entry(case.name.clone(), path_flag("--replay", file), Job::Kernel(op, case.clone()))
        }));
    }
    Ok(entries)
}

/// Lists every case of `backends`, sorted by area and then by backend.
pub(super) fn catalogue<'a>(
    goldens: &'a [Golden],
    casts: &'a [Cast],
    backends: &[Backend],
    options: &CheckOptions,
    subjects: &'a Subjects<'a>,
) -> Result<Vec<Entry<'a>>> {
    let mut entries = Vec::new();
    let mut misfit = None;
    for &backend in backends {
        let mut add = |name: String, job| {
            let selector = name.clone();
            entries.push(Entry { name, backend, selector, architecture: None, candidate: None, job })
        };
        match backend {
            Backend::Golden | Backend::Reference if subjects.model.is_some() || options.shape.is_some() => {}
            Backend::Golden => {
                for golden in goldens {
                    let judgement = Arc::default();
                    // A golden that records an engine's bug is not evidence that any area is correct.
                    let areas = golden.areas.iter().filter(|_| golden.known_divergence.is_none());
                    for area in areas.map(String::as_str).chain([WHOLE_MODEL]) {
                        let job = Job::Golden(golden, Arc::clone(&judgement));
                        add(format!("{area}/golden/{}", golden.trace.name), job);
                    }
                }
                casts.iter().for_each(|cast| add(format!("formats/golden/{}", cast.name), Job::Cast(cast)));
            }
            Backend::Reference => laws().into_iter().for_each(|law| add(law.name.clone(), Job::Law(law))),
            _ => {
                let kernels = Kernel::all(backend, subjects.candidates);
                let threads = rayon::current_num_threads();
                let lists = map_on_threads(&kernels, threads, |own| own.entries(options, subjects));
                for (kernel, own) in kernels.iter().zip(lists) {
                    match own {
                        Ok(own) => entries.extend(own),
                        // `--shape` applies only to the built-in operations that have all of its names.
                        Err(error) if kernel.candidate.is_none() => misfit = misfit.or(Some(error)),
                        Err(error) => return Err(error),
                    }
                }
            }
        }
    }
    if let (Some(shape), []) = (&options.shape, &entries[..]) {
        return Err(misfit.unwrap_or_else(|| anyhow::anyhow!("no selected kernel takes `{shape}`")));
    }
    entries.sort_by_key(|entry| {
        let rank = AREAS.iter().position(|&area| area == entry.area());
        (rank.unwrap_or(AREAS.len()), entry.area() == WHOLE_MODEL, entry.area().to_owned(), entry.backend)
    });
    Ok(entries)
}
