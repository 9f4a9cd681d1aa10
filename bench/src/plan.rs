//! The devices of this machine, the selected benchmarks on them, and the checks that admit those.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use dsconform_candidates::Conditions;
use dsconform_conformance::{
    Backend, Candidate, Case, CpuKernels, OPS, Op, Tier, UserKernel, check_user_kernel, estimated_cases,
    with_architecture,
};
use dsconform_kernels::KernelError;
use dsconform_peers::Library;
use dsconform_reports::{BenchReport, Peaks, Work};
use dsconform_tensor::Call;
use itertools::Itertools;

use crate::counting::add_estimate;
use crate::refusal::Refusal;
use crate::shuffle::shuffle_inputs;
use crate::statistics::median;
use crate::target::{Target, Timer};
use crate::targets::{Cpu, Gpu, Peer};
use crate::{Registers, SEED, Selection, vetting};

/// One case on one target.
#[derive(Clone)]
pub(crate) struct Benchmark {
    /// `LABEL/BACKEND`.
    pub name: String,
    /// The case's name, with the kernel's architecture if it is not the default one.
    pub label: String,
    pub op: &'static dyn Op,
    pub case: Case,
    /// An index into [`Plan::targets`].
    pub target: usize,
}

#[derive(Default)]
pub(crate) struct Plan {
    pub targets: Vec<Box<dyn Target>>,
    pub benchmarks: Vec<Benchmark>,
    /// The candidates on the emulator, with the selected cases that are counted, and those that are estimated.
    counted: Vec<(UserKernel, [Vec<Case>; 2])>,
    /// The backends that this machine lacks, and what else a reader should know, a sentence each.
    pub notes: Vec<String>,
    /// The latest case and its call, whose inputs take long to generate.
    drawn: Option<(String, Call)>,
    /// The result of each check, by operation and target.
    admissions: HashMap<(&'static str, usize), Result<(), Refusal>>,
    /// The rates that no kernel can exceed, by target.
    limits: HashMap<usize, Option<Peaks>>,
}

impl Plan {
    pub fn open(selection: &Selection, tier: Tier) -> Result<Self> {
        Self::with_cpu_kernels(selection, tier, CpuKernels)
    }

    /// A backend that was named must be there; one that was not is used if it is.
    pub fn with_cpu_kernels(
        selection: &Selection,
        tier: Tier,
        kernels: impl Candidate + Send + 'static,
    ) -> Result<Self> {
        let mut plan = Self::default();
        plan.targets.push(Box::new(Cpu(Box::new(kernels))));
        for (backend, library) in [
            (Backend::Torch, Library::Torch),
            (Backend::Candle, Library::Candle),
            (Backend::Ggml, Library::Ggml),
        ] {
            plan.try_open(selection, backend, || Ok(vec![Box::new(Peer::open(library, tier)?)]))?;
        }
        plan.try_open(selection, Backend::Gpu, || {
            Ok(Gpu::open_all()?.into_iter().map(|gpu| Box::new(gpu) as _).collect())
        })?;
        plan.add_candidates(selection, tier)?;
        plan.select(selection);
        Ok(plan)
    }

    fn add_candidates(&mut self, selection: &Selection, tier: Tier) -> Result<()> {
        let conditions = Conditions { card: None, seed: SEED, is_timed: true };
        for candidate in UserKernel::start_all(&selection.candidates()?, conditions)? {
            let op = candidate.op;
            let is_counted = candidate.like() == Backend::Emulator;
            let profiled = || op.profiles().into_iter().map(|profile| profile.case).collect();
            let mut cases = if is_counted {
                [profiled(), estimated_cases(op, tier)]
            } else {
                [candidate.benchmarks(op), Vec::new()]
            };
            for cases in &mut cases {
                cases.retain(|case| selection.selects(&case.name, Backend::Candidate.name()));
            }
            let manifest = candidate.kernel.manifest();
            ensure!(
                cases.iter().any(|own| !own.is_empty()),
                "{manifest}: no benchmark of {} is selected",
                op.name()
            );
            self.notes.push(candidate.kernel.summary());
            if is_counted {
                self.counted.push((candidate, cases));
            } else {
                self.targets.push(Box::new(candidate));
            }
        }
        Ok(())
    }

    /// The names of the candidates' benchmarks on the emulator.
    pub fn counted_names(&self) -> impl Iterator<Item = String> {
        let cases = self.counted.iter().flat_map(|(_, cases)| cases).flatten().unique_by(|case| &case.name);
        cases.map(|case| format!("{}/{}", case.name, Backend::Candidate))
    }

    /// Adds their counters and estimates to `report`, for the candidates that pass their check.
    pub fn count_candidates(&self, registers: &Registers, report: &mut BenchReport) {
        for (candidate, [cases, estimated]) in &self.counted {
            let admission = check_user_kernel(candidate, SEED)
                .map_err(Refusal::from)
                .and_then(|check| Refusal::unless_passed(&check));
            for case in cases {
                match admission.clone().and_then(|()| Ok(candidate.count(case)?)) {
                    Ok(counters) => report.counters.push(counters),
                    Err(refusal) => report.add_untimed(refusal.of(&case.name, Backend::Candidate.name())),
                }
            }
            for case in estimated {
                match &admission {
                    Ok(()) => add_estimate(
                        report,
                        (&case.name, Backend::Candidate),
                        candidate.estimate(case, registers.are_counted()),
                    ),
                    Err(_) if cases.iter().any(|own| own.name == case.name) => {}
                    Err(refusal) => {
                        report.add_untimed(refusal.clone().of(&case.name, Backend::Candidate.name()))
                    }
                }
            }
            report.notes.extend(candidate.kernel.remarks());
        }
    }

    fn try_open(
        &mut self,
        selection: &Selection,
        backend: Backend,
        open: impl FnOnce() -> Result<Vec<Box<dyn Target>>, KernelError>,
    ) -> Result<()> {
        match selection.allows(backend.name()).then(open) {
            None => {}
            Some(Ok(targets)) => self.targets.extend(targets),
            Some(Err(error)) if selection.names(backend.name()) => {
                return Err(error).with_context(|| format!("the backend {backend} cannot run"));
            }
            Some(Err(error)) => self.notes.push(format!("Nothing was timed on {backend}: {error}.")),
        }
        Ok(())
    }

    pub fn select(&mut self, selection: &Selection) {
        let own = Vec::from_iter(self.targets.iter().filter_map(|target| target.own_operation()));
        for &op in OPS.iter().chain(&own) {
            let first = self.benchmarks.len();
            for (index, target) in self.targets.iter().enumerate() {
                let backend = target.backend().name();
                let all = target.benchmarks(op).into_iter().map(|case| {
                    let label = with_architecture(&case.name, target.architecture());
                    Benchmark { name: format!("{label}/{backend}"), label, op, case, target: index }
                });
                self.benchmarks.extend(all.filter(|own| selection.selects(&own.label, backend)));
            }
            // A kernel and its peers follow each other, so that they meet the machine in the same state.
            let cases = Vec::from_iter(self.benchmarks[first..].iter().map(|own| own.case.name.clone()));
            self.benchmarks[first..].sort_by_key(|own| cases.iter().position(|case| *case == own.case.name));
        }
        // Kernels that no GPU has passed come last, since a fault corrupts the CUDA context for the rest.
        self.benchmarks.sort_by_key(|own| self.targets[own.target].architecture().is_some());
    }

    pub fn call(&mut self, Benchmark { case, .. }: &Benchmark) -> Call {
        self.drawn.take_if(|(name, _)| *name != case.name);
        self.drawn.get_or_insert_with(|| (case.name.clone(), case.call(SEED))).1.clone()
    }

    /// The seconds of a call in each sample that `sample` takes, if the timed calls did the work.
    pub fn vetted(
        &mut self,
        benchmark: &Benchmark,
        sample: impl FnOnce(&mut Timer) -> Result<Vec<f64>, Refusal>,
    ) -> Result<Vec<f64>, Refusal> {
        let call = self.call(benchmark);
        let target = &mut self.targets[benchmark.target];
        let backend = target.backend();
        let mut shuffled = call.clone();
        shuffle_inputs(&mut shuffled);
        let mut timer = target.timer(benchmark.op, shuffled)?;
        // The first call pays for loading code and touching memory.
        timer.time(1)?;
        let samples = sample(&mut timer)?;
        if samples.is_empty() || backend.is_peer() {
            return Ok(samples);
        }
        vetting::judge(benchmark.op, &call, &mut timer)?;
        let caveat = timer.caveat();
        drop(timer);
        if let Some(caveat) = caveat {
            self.note(format!("The {backend} for {} {caveat}.", benchmark.op.name()));
        }
        self.check_limits(benchmark.target, benchmark.op.work(&call)?, median(&samples))?;
        Ok(samples)
    }

    fn note(&mut self, note: String) {
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }

    fn check_limits(&mut self, index: usize, work: Work, seconds: f64) -> Result<(), Refusal> {
        let target = &mut self.targets[index];
        let Some(limits) = *self.limits.entry(index).or_insert_with(|| target.limits()) else {
            let note = format!("No limits could be measured for the times on {}.", target.backend());
            self.note(note);
            return Ok(());
        };
        // A busy moment makes the limits seem low, so they are measured again before a refusal.
        vetting::require_possible(limits, work, seconds)
            .or_else(|refusal| vetting::require_possible(target.limits().ok_or(refusal)?, work, seconds))
    }

    /// Only a kernel that passes its check may be timed. The check runs once.
    pub fn admit(&mut self, benchmark: &Benchmark) -> Result<(), Refusal> {
        let check = || Refusal::unless_passed(&self.targets[benchmark.target].check(benchmark.op)?);
        self.admissions.entry((benchmark.op.name(), benchmark.target)).or_insert_with(check).clone()
    }
}
