//! Throughput of the kernels.
//!
//! Internal to `dsconform`: this API may change in any release.

mod roofs;
mod sampling;
mod suite;
mod target;

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use criterion::Criterion;
use dsconform_conformance::{Architecture, OPS};
use dsconform_peers::Library;
use dsconform_reports::{ThroughputReport, Verdict};
use dsconform_tensor::write_atomically;

use suite::Suite;
use target::{Cpu, Gpu, Peer};

/// Seeds the benchmarks' inputs and the checks that precede them.
const SEED: u64 = 0;

/// Runs the benchmarks that the process's arguments select, as criterion reads them, and writes
/// `throughput.csv` and `throughput.svg` in `folder`.
///
/// The verdict is a pass unless a selected kernel failed its check or could not be run.
pub fn run(folder: &Path) -> Result<Verdict> {
    let criterion = Criterion::default()
        .warm_up_time(Duration::from_millis(500))
        .measurement_time(Duration::from_secs(2))
        .sample_size(20)
        .configure_from_args();
    let mut suite = Suite::new(criterion);
    let mut peers = [Library::Torch, Library::Candle].map(Peer::open);
    let mut gpu = Gpu::open(None);
    for &op in OPS {
        let earlier = suite.report.timings.len();
        suite.run(op, &mut Cpu);
        // A shared machine's speed drifts, so the roofs are the best of the whole run.
        if suite.report.timings.len() > earlier {
            suite.report.cpu_roofs = Some(roofs::of_cpu(suite.report.cpu_roofs));
        }
        peers.iter_mut().flatten().for_each(|peer| suite.run(op, peer));
        gpu.iter_mut().for_each(|gpu| suite.run(op, gpu));
    }
    // These come last, since a kernel that faults spoils the card's context for the rest.
    if gpu.as_ref().is_ok_and(Gpu::is_hopper) {
        let mut hopper = Gpu::open(Some(Architecture::Sm90a))?;
        OPS.iter().for_each(|&op| suite.run(op, &mut hopper));
    }
    let Suite { criterion, mut report, verdict } = suite;
    criterion.final_summary();

    let selected_any = !report.timings.is_empty() || !report.omissions.is_empty();
    if let Err(error) = gpu {
        report.omissions.push(format!("The CUDA kernels were not measured: {error}"));
    }
    let missing = peers.into_iter().filter_map(Result::err);
    report.omissions.extend(missing.map(|error| format!("A peer was not measured: {error}")));
    report.omissions.iter().for_each(|omission| eprintln!("{omission}"));
    // `--test` only tries each benchmark once.
    if selected_any && !std::env::args_os().any(|argument| argument == "--test") {
        report.cpu_summary().inspect(|summary| println!("{summary}"));
        write(&report, folder)?;
    } else {
        eprintln!("Nothing was measured, so no table or chart was written.");
    }
    Ok(verdict)
}

fn write(report: &ThroughputReport, folder: &Path) -> Result<()> {
    std::fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
    for (name, bytes) in
        [("throughput.csv", report.to_csv()), ("throughput.svg", report.to_svg().into_bytes())]
    {
        let path = folder.join(name);
        write_atomically(&path, &bytes).with_context(|| format!("cannot write {}", path.display()))?;
        eprintln!("Wrote {}", path.display());
    }
    Ok(())
}
