//! Throughput of the kernels.
//!
//! Internal to `dsconform`: this API may change in any release.

mod sampling;
mod suite;
mod target;

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use criterion::Criterion;
use dsconform_conformance::OPS;
use dsconform_reports::{ThroughputReport, Verdict};
use dsconform_tensor::write_atomically;

use suite::Suite;
use target::{Cpu, Gpu};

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
    let mut gpu = Gpu::open();
    for &op in OPS {
        suite.run(op, &mut Cpu);
        if let Ok(gpu) = &mut gpu {
            suite.run(op, gpu);
        }
    }
    let Suite { criterion, mut report, verdict } = suite;
    criterion.final_summary();

    let selected_any = !report.timings.is_empty() || !report.omissions.is_empty();
    if let Err(error) = gpu {
        report.omissions.push(format!("The CUDA kernels were not measured: {error}"));
    }
    report.omissions.iter().for_each(|omission| eprintln!("{omission}"));
    // `--test` only tries each benchmark once.
    if selected_any && !std::env::args_os().any(|argument| argument == "--test") {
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
