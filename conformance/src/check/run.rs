//! Runs one case on its backend.

use dsconform_kernels::KernelError;
use dsconform_kernels::device::GpuDevice;
use dsconform_tensor::Call;
use dsconform_validate::GoldenModel;

use super::CheckOptions;
use super::entry::{Entry, Job};
use crate::backend::Conditions;
use crate::goldens::{Judgement, check_cast};
use crate::trial::{Judged, try_large_call, try_second_call};
use crate::{Architecture, Backend, Candidate, Outcome, try_call};

impl Entry<'_> {
    pub(super) fn candidate(&self, options: &CheckOptions) -> Result<Box<dyn Candidate + '_>, KernelError> {
        if let Some(candidate) = self.candidate {
            return Ok(Box::new(candidate));
        }
        // Without a worker process, a GPU fault ends the whole run. So a non-default kernel runs only if named.
        let is_named =
            |name| !options.replay.is_empty() || options.filters.iter().any(|filter| filter.contains(name));
        let is_exposed = self.backend == Backend::Gpu && !GpuDevice::is_isolated();
        if let Some(name) =
            self.architecture.map(Architecture::name).filter(|&name| is_exposed && !is_named(name))
        {
            return Err(KernelError::Unsupported(format!(
                "it runs on a GPU only if a filter names `{name}`"
            )));
        }
        let &CheckOptions { card, seed, tier, .. } = options;
        self.backend.candidate(Conditions { card, seed, architecture: self.architecture, runs: tier.runs() })
    }

    /// Returns the outcome and, for a kernel, the part of its call that was compared with the reference.
    pub(super) fn run(&self, options: &CheckOptions) -> (Outcome, Option<Judged>) {
        let seed = options.seed;
        let mut judged = None;
        let on_kernels = |run: &mut dyn FnMut(&mut dyn Candidate) -> Outcome| match self.candidate(options) {
            Ok(mut candidate) => run(&mut *candidate),
            Err(KernelError::Unsupported(reason)) => Outcome::Unsupported(reason),
            Err(error) => Outcome::Undecided(error.to_string()),
        };
        let outcome = match &self.job {
            Job::Golden(golden, judgement) => {
                let judge = || Judgement::of(&GoldenModel::new(golden)?, seed);
                match judgement.get_or_init(|| judge().map_err(|error| format!("{error:#}"))) {
                    Ok(judgement) => judgement.outcome(self.area()),
                    Err(error) => Outcome::Undecided(error.clone()),
                }
            }
            Job::Cast(cast) => check_cast(cast),
            Job::Law(law) => (law.run)(seed).into(),
            Job::Kernel(op, case) => on_kernels(&mut |candidate| {
                let given = case.call(seed);
                let mut observed = |name: &str, call: &mut Call| {
                    candidate.run(name, call).map_err(|error| match error {
                        // A user's model may have sizes that the contract does not promise.
                        KernelError::Call(cause) if options.config.is_some() => {
                            KernelError::Unsupported(cause.0)
                        }
                        other => other,
                    })?;
                    judged = Some(Judged { call: given.clone(), finished: call.clone(), is_whole: true });
                    Ok(())
                };
                try_call(*op, &given, &mut observed, seed)
            }),
            Job::Generated(op, plan, index) => on_kernels(&mut |candidate| {
                let outcome;
                (outcome, judged) = plan.cases[*index].run(*op, candidate, seed);
                outcome
            }),
            Job::SecondCall(op, second) => on_kernels(&mut |candidate| {
                let [earlier, call] = [&second.earlier, &second.case].map(|case| case.call(seed));
                try_second_call(*op, [&earlier, &call], second.is_graph, candidate, seed)
            }),
            Job::LargeKernel(op, case) => {
                on_kernels(&mut |candidate| try_large_call(*op, &case.call(seed), candidate, seed))
            }
            Job::KernelLaw(law) => on_kernels(&mut |candidate| law.run(&law.case(), candidate, seed)),
        };
        (outcome, judged)
    }
}
