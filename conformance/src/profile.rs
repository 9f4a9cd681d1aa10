//! `ptx table`: what can be seen of the CUDA kernels' efficiency without a card.

use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result};
use dsconform_kernels::cuda::{self, CudaKernel};
use dsconform_kernels::device::{Counters, EmulatedDevice};
use dsconform_kernels::{KernelError, ptx};
use dsconform_reports::{KernelCode, KernelTable, KernelTraffic};

use crate::threads::map_on_threads;
use crate::{Op, Profile, op_named};

const SECTOR_BYTES: u64 = 32;

/// Assembles every kernel, and counts its accesses on the emulator. `progress` is told how many of the steps are done.
pub fn kernel_table(
    assembler: &ptx::Assembler,
    progress: &(dyn Fn(usize, usize) + Sync),
) -> Result<KernelTable> {
    let (modules, threads, done) = (ptx::modules()?, rayon::current_num_threads(), AtomicUsize::new(0));
    let kernels = cuda::KERNELS.iter().filter_map(|kernel| Some((kernel, op_named(kernel.op)?)));
    let profiles = Vec::from_iter(
        kernels.flat_map(|(kernel, op)| op.profiles().into_iter().map(move |own| (kernel, op, own))),
    );
    let step = || progress(done.fetch_add(1, Ordering::Relaxed) + 1, modules.len() + profiles.len());

    let codes = map_on_threads(&modules, threads, |(_, text)| assembler.assemble(text).inspect(|_| step()));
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
    let traffic = map_on_threads(&profiles, threads, |(kernel, op, profile)| {
        traffic(kernel, *op, profile).with_context(|| profile.case.name.clone()).inspect(|_| step())
    });
    let traffic = traffic.into_iter().filter_map(Result::transpose).collect::<Result<_>>()?;
    Ok(KernelTable::new(codes.into_iter().map(code).collect(), traffic))
}

/// `None` if the kernel does not support the case.
fn traffic(kernel: &CudaKernel, op: &dyn Op, profile: &Profile) -> Result<Option<KernelTraffic>> {
    let (mut device, call) = (EmulatedDevice::new(Some(kernel.architecture.card()), 0), profile.case.call(0));
    let mut prepared = match kernel.prepare(&mut device, &call) {
        Err(KernelError::Unsupported(_)) => return Ok(None),
        prepared => prepared?,
    };
    prepared.run()?;
    let launches = prepared.launches().to_vec();
    drop(prepared);
    let mut total = Counters::default();
    device.counters().iter().for_each(|counters| total += counters);

    // Resident inputs are among the least bytes, so each counts once in place of its requests.
    let requests = |name: &&str| total.sectors_read_by_buffer.get(*name).copied().unwrap_or(0) * SECTOR_BYTES;
    let size = |name: &&str| {
        call.inputs.get(*name).map_or(0, |input| (input.element_count() * input.dtype().size()) as u64)
    };
    let [resident_requests, resident_bytes] =
        [&requests as &dyn Fn(&&str) -> u64, &size].map(|of| op.resident().iter().map(of).sum::<u64>());
    let requested =
        (total.global_sectors_read + total.global_sectors_written) * SECTOR_BYTES - resident_requests;
    let least = op.work(&call)?.bytes;
    Ok(Some(KernelTraffic {
        case: crate::with_architecture(
            &profile.case.name,
            Some(kernel.architecture).filter(|_| !kernel.is_default),
        ),
        entries: launches.iter().map(|launch| launch.entry.clone()).collect(),
        is_memory_bound: profile.is_memory_bound,
        traffic_ratio: (requested + resident_bytes) as f64 / least as f64,
        resident_ratio: resident_requests as f64 / least as f64,
        wide_share: total.global_bytes_wide as f64
            / (total.global_bytes_read + total.global_bytes_written) as f64,
        conflict_share: total.shared_bank_conflicts as f64 / total.shared_passes.max(1) as f64,
    }))
}
