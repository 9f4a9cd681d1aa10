//! One case on one backend.

use std::sync::{Arc, OnceLock};

use dsconform_golden::{Cast, Golden};

use crate::generate::{Generated, Plan};
use crate::goldens::Judgement;
use crate::laws::{KernelLaw, Law};
use crate::own::SecondCall;
use crate::{Architecture, Backend, Case, Op, UserKernel};

/// One case on one backend.
pub(super) struct Entry<'a> {
    pub(super) name: String,
    pub(super) backend: Backend,
    /// The arguments of `check` that select it.
    pub(super) selector: String,
    /// The architecture of the kernel to run, if it is not the default one.
    pub(super) architecture: Option<Architecture>,
    /// The user's kernel, on the backend `candidate`.
    pub(super) candidate: Option<&'a UserKernel>,
    pub(super) job: Job<'a>,
}

pub(super) enum Job<'a> {
    /// A golden is judged once, and its entries in all areas share the result.
    Golden(&'a Golden, Arc<OnceLock<Result<Judgement, String>>>),
    Cast(&'a Cast),
    Law(Law),
    KernelLaw(&'static KernelLaw),
    Kernel(&'static dyn Op, Case),
    /// The case at this index of a kernel's plan.
    Generated(&'static dyn Op, Arc<Plan>, usize),
    SecondCall(&'static dyn Op, &'a SecondCall),
    /// A case at a benchmark's size, of which only an excerpt is judged.
    LargeKernel(&'static dyn Op, Case),
}

impl Entry<'_> {
    pub(super) fn area(&self) -> &str {
        self.name.split('/').next().unwrap_or_default()
    }

    /// Whether a report's record with this case name and backend is about this entry.
    pub(super) fn is(&self, name: &str, backend: &str) -> bool {
        self.name == name && self.backend.name() == backend
    }

    pub(super) fn is_of(&self, candidate: &UserKernel) -> bool {
        self.candidate.is_some_and(|own| std::ptr::eq(own, candidate))
    }

    pub(super) fn kernel_case(&self) -> Option<(&'static dyn Op, &Case)> {
        match &self.job {
            Job::Kernel(op, case) => Some((*op, case)),
            Job::Generated(op, plan, index) => Some((*op, &plan.cases[*index].case)),
            _ => None,
        }
    }

    pub(super) fn generated(&self) -> Option<&Generated> {
        if let Job::Generated(_, plan, index) = &self.job { Some(&plan.cases[*index]) } else { None }
    }
}
