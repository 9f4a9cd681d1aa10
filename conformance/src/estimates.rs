//! Estimates the CUDA kernels' times on their benchmarks, from a sample of each launch's blocks on the emulator.

use dsconform_kernels::KernelError;
use dsconform_kernels::cuda::{self, Architecture, CudaKernel};
use dsconform_kernels::device::{Card, ChosenBlocks, EmulatedDevice, Estimate};
use dsconform_reports::{CaseEstimate, EstimatedLine};
use dsconform_tensor::Call;

use crate::candidate::kernel_error;
use crate::threads::map_on_threads;
use crate::{Case, Op, Tier, UserKernel, op_named, with_architecture};

/// The one GPU that runs all of the built-in kernels.
const CARD: Card = Card::H100;

/// The benchmarks of `op` that get an estimate. The quick tier leaves out those whose inputs take long to generate.
pub fn estimated_cases(op: &dyn Op, tier: Tier) -> Vec<Case> {
    let mut cases = op.benchmarks();
    let large = if tier == Tier::Full { usize::MAX } else { usize::from(cases.is_empty()) };
    cases.extend(op.gpu_benchmarks().into_iter().take(large));
    if cases.is_empty() { op.profiles().into_iter().map(|profile| profile.case).collect() } else { cases }
}

fn sampled_call(case: &Case, counts_registers: bool) -> Call {
    let mut call = case.call(0);
    ChosenBlocks::Sample { counts_registers }.ask(&mut call.settings);
    call
}

fn record(
    name: &str,
    (op, call): (&dyn Op, &Call),
    card: Card,
    launches: impl Iterator<Item = (String, Option<Estimate>)>,
) -> Result<CaseEstimate, KernelError> {
    let (entries, estimates): (Vec<_>, Vec<_>) = launches.unzip();
    let estimate = Option::<Vec<_>>::from_iter(estimates).and_then(|all| Estimate::in_a_row(&all));
    let estimate = estimate.ok_or(KernelError::Unsupported("its blocks are too long to be traced".into()))?;
    Ok(CaseEstimate {
        name: name.to_owned(),
        is_candidate: false,
        work: op.work(call).map_err(kernel_error)?,
        card: card.to_string(),
        entries,
        seconds: estimate.seconds,
        lower_bound_seconds: estimate.lower_bound_seconds,
        limit: estimate.limit.to_string(),
        lines: estimate
            .lines
            .into_iter()
            .map(|own| EstimatedLine { line: own.line, share: own.share })
            .collect(),
        registers: estimate.registers,
        resident_blocks: estimate.resident_blocks,
        waves: estimate.waves,
    })
}

/// A benchmark on one of the built-in CUDA kernels.
pub struct EstimatedCase {
    /// The case's name, with the kernel's architecture if that is not the default.
    pub name: String,
    kernel: &'static CudaKernel,
    op: &'static dyn Op,
    case: Case,
}

impl EstimatedCase {
    /// Lists those of every kernel.
    pub fn all(tier: Tier) -> Vec<Self> {
        let kernels = cuda::KERNELS.iter().filter_map(|kernel| Some((kernel, op_named(kernel.op)?)));
        let cases = kernels.flat_map(|(kernel, op)| {
            let architecture = Some(kernel.architecture).filter(|&own| own != Architecture::Sm80);
            let named = move |case: Case| Self {
                name: with_architecture(&case.name, architecture),
                kernel,
                op,
                case,
            };
            estimated_cases(op, tier).into_iter().map(named)
        });
        cases.collect()
    }

    /// Estimates each of `cases`.
    pub fn estimate_all(cases: &[Self], counts_registers: bool) -> Vec<Result<CaseEstimate, KernelError>> {
        map_on_threads(cases, rayon::current_num_threads(), |case| case.estimate(counts_registers))
    }

    fn estimate(&self, counts_registers: bool) -> Result<CaseEstimate, KernelError> {
        let call = sampled_call(&self.case, counts_registers);
        let mut device = EmulatedDevice::new(Some(CARD), 0);
        let mut prepared = self.kernel.prepare(&mut device, &call)?;
        prepared.run()?;
        let entries = Vec::from_iter(prepared.launches().iter().map(|own| own.entry.clone()));
        drop(prepared);
        let estimates = device.launched().iter().map(|own| own.estimate.clone());
        record(&self.name, (self.op, &call), CARD, entries.into_iter().zip(estimates))
    }
}

impl UserKernel {
    /// Estimates its launches for `case`.
    pub fn estimate(&self, case: &Case, counts_registers: bool) -> Result<CaseEstimate, KernelError> {
        let mut call = sampled_call(case, counts_registers);
        let launched = self.kernel.run(&mut call)?.launched;
        let card = launched.first().map_or(CARD, |own| own.card);
        let launches = launched.into_iter().map(|own| (own.entry, own.estimate));
        Ok(CaseEstimate { is_candidate: true, ..record(&case.name, (self.op, &call), card, launches)? })
    }
}
