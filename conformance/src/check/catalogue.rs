//! Every case that `check` knows, on every backend.

use std::path::PathBuf;
use std::sync::Arc;

use dsconform_golden::{Cast, Golden};

use super::entry::{Entry, Job};
use super::replay_command::path_flag;
use super::subjects::Subjects;
use super::{CheckOptions, Tier, saved};
use crate::backend::with_architecture;
use crate::goldens::WHOLE_MODEL;
use crate::laws::{KERNEL_LAWS, laws};
use crate::{Architecture, Backend, Entrant, OPS, Op};

/// The order of the areas in reports; others follow.
const AREAS: [&str; 5] = ["mla", "rope", "fp16", "routing", "hc"];

/// One implementation of one operation.
#[derive(Clone, Copy)]
struct Kernel<'a> {
    op: &'static dyn Op,
    backend: Backend,
    architecture: Option<Architecture>,
    entrant: Option<&'a Entrant>,
}

impl<'a> Kernel<'a> {
    /// Those of `backend`.
    fn all(backend: Backend, entrants: &'a [Entrant]) -> Vec<Self> {
        let own = |op| Self { op, backend, architecture: None, entrant: None };
        if backend == Backend::Candidate {
            return entrants
                .iter()
                .map(|entrant| Self { entrant: Some(entrant), ..own(entrant.op) })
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
        Entry {
            name,
            backend: self.backend,
            selector,
            architecture: self.architecture,
            entrant: self.entrant,
            job,
        }
    }

    /// Its cases and laws, or else the cases of the user's model.
    fn entries(self, options: &CheckOptions, subjects: &Subjects) -> Vec<Entry<'a>> {
        let (op, tier, mut entries) = (self.op, options.tier, Vec::new());
        let config = options.config.as_deref().map(|path| path_flag(" --config", path)).unwrap_or_default();
        let flags = config + if tier == Tier::Quick { "" } else { " --tier full" };
        let mut add = |name: &str, job| {
            let name = with_architecture(name, self.architecture);
            entries.push(self.entry(name.clone(), name + &flags, job));
        };
        let cases = subjects.model.as_ref().map_or_else(|| op.cases(), |model| op.model_cases(model));
        cases.into_iter().for_each(|case| add(&case.name.clone(), Job::Kernel(op, case)));
        if subjects.model.is_none() {
            let laws = KERNEL_LAWS.iter().filter(|law| law.op().name() == op.name());
            laws.for_each(|law| add(law.name, Job::KernelLaw(law)));
            tier.sampled_cases(op).for_each(|case| add(&case.name.clone(), Job::Kernel(op, case)));
            let large = tier.large_cases(op, self.entrant.map_or(self.backend, Entrant::like));
            large.into_iter().for_each(|case| add(&case.name.clone(), Job::LargeKernel(op, case)));
        }
        entries
    }
}

/// The case in each of `files`, on those of `backends` that have kernels.
pub(super) fn saved_cases<'a>(
    files: &[PathBuf],
    backends: &[Backend],
    entrants: &'a [Entrant],
) -> anyhow::Result<Vec<Entry<'a>>> {
    let mut entries = Vec::new();
    for file in files {
        let (op, case) = saved::load(file)?;
        // A case that was saved from another kernel than the default one has that kernel in its name.
        let is_named = |kernel: &Kernel| {
            kernel.op.name() == op.name()
                && kernel.architecture.is_none_or(|own| case.name.contains(own.name()))
        };
        let kernels =
            backends.iter().filter_map(|&backend| Kernel::all(backend, entrants).into_iter().rfind(is_named));
        entries.extend(kernels.map(|kernel| {
            kernel.entry(case.name.clone(), path_flag("--replay", file), Job::Kernel(op, case.clone()))
        }));
    }
    Ok(entries)
}

/// The entries of `backends`, by area and then by backend.
pub(super) fn catalogue<'a>(
    goldens: &'a [Golden],
    casts: &'a [Cast],
    backends: &[Backend],
    options: &CheckOptions,
    subjects: &'a Subjects<'a>,
) -> Vec<Entry<'a>> {
    let mut entries = Vec::new();
    for &backend in backends {
        let mut add = |name: String, job| {
            entries.push(Entry {
                selector: name.clone(),
                name,
                backend,
                architecture: None,
                entrant: None,
                job,
            })
        };
        match backend {
            Backend::Golden | Backend::Reference if subjects.model.is_some() => {}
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
            _ => {
                let kernels = Kernel::all(backend, subjects.entrants);
                entries.extend(kernels.into_iter().flat_map(|kernel| kernel.entries(options, subjects)));
            }
        }
    }
    entries.sort_by_key(|entry| {
        let rank = AREAS.iter().position(|&area| area == entry.area());
        (rank.unwrap_or(AREAS.len()), entry.area() == WHOLE_MODEL, entry.area().to_owned(), entry.backend)
    });
    entries
}
