//! Measures the CUDA kernels' efficiency without a GPU, from the emulator's counters and from their machine code.

use anyhow::{Context, Result};
use dsconform_kernels::cuda::{self, Architecture, CudaKernel};
use dsconform_kernels::device::{Counters, EmulatedDevice};
use dsconform_kernels::{KernelError, ptx};
use dsconform_reports::{CaseCounters, KernelCode, KernelTable, KernelTraffic, Work};

use crate::threads::{map_on_threads, map_with_progress};
use crate::{Case, Op, Profile, UserKernel, op_named, with_architecture};

const SECTOR_BYTES: u64 = 32;
/// This kernel computes 64 rows however few heads there are, and dequantises through shared memory, which bounds it.
const NEVER_MEMORY_BOUND: (&str, Architecture) = ("mla/sparse", Architecture::Sm90a);

/// One of an operation's [profiles](Op::profiles) on one of its CUDA kernels.
pub struct ProfiledCase {
    /// The case's name, with the kernel's architecture if that is not the default.
    pub name: String,
    kernel: &'static CudaKernel,
    op: &'static dyn Op,
    profile: Profile,
}

/// What the emulator counted for the launches of a case.
pub struct Emulation {
    /// The counts, for comparing builds.
    pub counters: CaseCounters,
    /// The same counts, relative to the minimum that the operation needs.
    traffic: KernelTraffic,
    /// The PTX files that it runs.
    pub modules: Vec<&'static str>,
}

/// Assembles every kernel, and counts its accesses on the emulator. `progress` is told how many cases are done.
pub fn kernel_table(
    assembler: &ptx::Assembler,
    progress: &(dyn Fn(usize, usize) + Sync),
) -> Result<KernelTable> {
    let code = machine_code(assembler, |_| true)?;
    let cases = ProfiledCase::all();
    let traffic =
        cases.iter().zip(emulate(&cases, progress)).filter_map(|(case, emulation)| match emulation {
            Err(KernelError::Unsupported(_)) => None,
            other => Some(other.map(|own| own.traffic).with_context(|| case.name.clone())),
        });
    Ok(KernelTable::new(code, traffic.collect::<Result<_>>()?))
}

/// Assembles the wanted modules with ptxas, and describes each kernel's machine code.
pub fn machine_code(assembler: &ptx::Assembler, is_wanted: impl Fn(&str) -> bool) -> Result<Vec<KernelCode>> {
    let modules = Vec::from_iter(ptx::modules()?.into_iter().filter(|(name, _)| is_wanted(name)));
    let codes = map_on_threads(&modules, rayon::current_num_threads(), |(_, text)| assembler.assemble(text));
    let mut codes = codes.into_iter().collect::<Result<Vec<_>, _>>()?.concat();
    codes.sort_by(|a, b| a.entry.cmp(&b.entry));
    let code = |code: ptx::MachineCode| KernelCode {
        entry: code.entry,
        target: code.target.to_owned(),
        registers: code.registers,
        local_bytes: code.local_bytes,
        tensor_instructions: code.tensor_instructions.into_iter().map(str::to_owned).collect(),
        is_serialized: code.is_serialized,
    };
    Ok(codes.into_iter().map(code).collect())
}

/// Runs each case on the emulator. `progress` is told how many are done.
pub fn emulate(
    cases: &[ProfiledCase],
    progress: &(dyn Fn(usize, usize) + Sync),
) -> Vec<Result<Emulation, KernelError>> {
    map_with_progress(cases, rayon::current_num_threads(), progress, ProfiledCase::emulate)
}

impl ProfiledCase {
    /// Lists the profiled cases of every kernel.
    pub fn all() -> Vec<Self> {
        let kernels = cuda::KERNELS.iter().filter_map(|kernel| Some((kernel, op_named(kernel.op)?)));
        let cases = kernels.flat_map(|(kernel, op)| {
            let architecture = Some(kernel.architecture).filter(|&own| own != Architecture::Sm80);
            op.profiles().into_iter().map(move |profile| Self {
                name: with_architecture(&profile.case.name, architecture),
                kernel,
                op,
                profile,
            })
        });
        cases.collect()
    }

    fn emulate(&self) -> Result<Emulation, KernelError> {
        let Self { name, kernel, op, profile } = self;
        let mut device = EmulatedDevice::new(Some(kernel.architecture.card()), 0);
        let call = profile.case.call(0);
        let mut prepared = kernel.prepare(&mut device, &call)?;
        prepared.run()?;
        let entries = Vec::from_iter(prepared.launches().iter().map(|own| own.entry.clone()));
        let modules = Vec::from_iter(prepared.launches().iter().filter_map(|own| own.code.own()));
        drop(prepared);
        let mut total = Counters::default();
        device.launched().iter().for_each(|own| total += &own.counters);
        let work = op.work(&call).map_err(crate::candidate::kernel_error)?;

        // Inputs that stay in L2 count once, by their size, rather than by the requests for them.
        let requests =
            |name: &&str| total.sectors_read_by_buffer.get(*name).copied().unwrap_or(0) * SECTOR_BYTES;
        let size = |name: &&str| {
            call.inputs.get(*name).map_or(0, |input| (input.element_count() * input.dtype().size()) as u64)
        };
        let [resident_requests, resident_bytes] = [&requests as &dyn Fn(&&str) -> u64, &size]
            .map(|of| op.domain().resident.iter().map(of).sum::<u64>());
        let requested =
            (total.global_sectors_read + total.global_sectors_written) * SECTOR_BYTES - resident_requests;
        let reread =
            profile.reread.iter().flat_map(|name| call.inputs.get(*name).or(call.outputs.get(*name)));
        let reread_bytes = reread.map(|own| (own.element_count() * own.dtype().size()) as u64).sum::<u64>();
        let traffic = KernelTraffic {
            case: name.clone(),
            entries: entries.clone(),
            is_memory_bound: profile.is_memory_bound
                && (kernel.op, kernel.architecture) != NEVER_MEMORY_BOUND,
            traffic_ratio: (requested + resident_bytes) as f64 / work.bytes as f64,
            planned_ratio: 1.0 + reread_bytes as f64 / work.bytes as f64,
            resident_ratio: resident_requests as f64 / work.bytes as f64,
            wide_share: total.global_bytes_wide as f64
                / (total.global_bytes_read + total.global_bytes_written) as f64,
            conflict_share: total.shared_bank_conflicts as f64 / total.shared_passes.max(1) as f64,
        };
        let counters = case_counters(name, work, entries, &total);
        Ok(Emulation { counters, traffic, modules })
    }
}

fn case_counters(name: &str, work: Work, entries: Vec<String>, total: &Counters) -> CaseCounters {
    CaseCounters {
        name: name.to_owned(),
        is_candidate: false,
        work,
        entries,
        sectors_read: total.global_sectors_read,
        sectors_written: total.global_sectors_written,
        shared_passes: total.shared_passes,
        bank_conflicts: total.shared_bank_conflicts,
        instructions: total.warp_instructions,
    }
}

impl UserKernel {
    /// Counts what its launches for `case` do on the emulator.
    pub fn count(&self, case: &Case) -> Result<CaseCounters, KernelError> {
        let mut call = case.call(0);
        let mut total = Counters::default();
        let work = self.op.work(&call).map_err(crate::candidate::kernel_error)?;
        let launched = self.kernel.run(&mut call)?.launched;
        launched.iter().for_each(|launch| total += &launch.counters);
        let entries = launched.into_iter().map(|launch| launch.entry).collect();
        Ok(CaseCounters { is_candidate: true, ..case_counters(&case.name, work, entries, &total) })
    }
}
