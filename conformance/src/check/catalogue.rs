//! Every case that `check` knows, on every backend.

use std::sync::{Arc, OnceLock};

use dsconform_golden::Golden;

use super::CheckOptions;
use crate::goldens::{WHOLE_MODEL, concerns};
use crate::judge::Finding;
use crate::laws::{LAWS, Law};
use crate::{Backend, Case, GoldenModel, OPS, Op, Outcome, try_call};

/// The order of the areas in reports; others follow.
const AREAS: [&str; 5] = ["mla", "rope", "fp16", "routing", "hc"];

/// One case on one backend.
pub(super) struct Entry<'a> {
    pub(super) name: String,
    pub(super) backend: Backend,
    job: Job<'a>,
}

enum Job<'a> {
    /// The areas of one golden share its findings.
    Golden(&'a Golden, Arc<OnceLock<Result<Vec<Finding>, String>>>),
    Law(&'static Law),
    Kernel(&'static dyn Op, Case),
}

impl Entry<'_> {
    fn area(&self) -> &str {
        self.name.split('/').next().unwrap_or_default()
    }

    pub(super) fn run(&self, options: &CheckOptions) -> Outcome {
        let seed = options.seed;
        match &self.job {
            Job::Golden(golden, findings) => {
                let judge = || GoldenModel::new(golden)?.findings(seed);
                match findings.get_or_init(|| judge().map_err(|error| format!("{error:#}"))) {
                    Ok(all) => Outcome::of(&Vec::from_iter(
                        all.iter().filter(|one| concerns(self.area(), &one.stage)).cloned(),
                    )),
                    Err(error) => Outcome::Undecided(error.clone()),
                }
            }
            Job::Law(law) => (law.run)(seed).into(),
            Job::Kernel(op, case) => match self.backend.candidate(options.card, seed) {
                Ok(mut candidate) => try_call(*op, &case.call(seed), &mut *candidate, seed),
                Err(error) => Outcome::Undecided(error.to_string()),
            },
        }
    }
}

/// The entries of `backends`, by area and then by backend.
pub(super) fn catalogue<'a>(goldens: &'a [Golden], backends: &[Backend]) -> Vec<Entry<'a>> {
    let mut entries = Vec::new();
    for &backend in backends {
        let mut add = |name: String, job| entries.push(Entry { name, backend, job });
        match backend {
            Backend::Golden => {
                for golden in goldens {
                    let findings = Arc::default();
                    for area in golden.areas.iter().map(String::as_str).chain([WHOLE_MODEL]) {
                        add(
                            format!("{area}/golden/{}", golden.trace.name),
                            Job::Golden(golden, Arc::clone(&findings)),
                        );
                    }
                }
            }
            Backend::Reference => LAWS.iter().for_each(|law| add(law.name.to_owned(), Job::Law(law))),
            Backend::Gpu | Backend::Emulator | Backend::Cpu => {
                for &op in OPS {
                    op.cases().into_iter().for_each(|case| add(case.name.clone(), Job::Kernel(op, case)));
                }
            }
        }
    }
    entries.sort_by_key(|entry| {
        let rank = AREAS.iter().position(|&area| area == entry.area());
        (rank.unwrap_or(AREAS.len()), entry.area() == WHOLE_MODEL, entry.area().to_owned(), entry.backend)
    });
    entries
}
