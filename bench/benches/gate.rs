//! `cargo bench --bench gate`: how often `bench compare --paired` is right on this machine. See `docs/benchmarks.md`.
//!
//! This program is both builds. Its copy under the name [`SLOWED`] runs the same kernels, and then spins.

use std::path::Path;
use std::time::Instant;

use anyhow::{Result, ensure};
use dsconform_bench::{Registers, Selection, compare_builds, list, serve};
use dsconform_conformance::{Backend, Candidate, CpuKernels};
use dsconform_reports::{ChangeOutcome, Comparison, Verdict};
use dsconform_tensor::Call;

const TRIALS: usize = 20;
const THRESHOLD: f64 = 0.05;
const SLOWDOWN: f64 = 1.1;
const SLOWED: &str = "slowed";

fn slowed(op: &str, call: &mut Call) -> Result<(), dsconform_kernels::KernelError> {
    let start = Instant::now();
    CpuKernels.run(op, call)?;
    let planned = start.elapsed().mul_f64(SLOWDOWN);
    while start.elapsed() < planned {}
    Ok(())
}

fn main() -> Result<()> {
    let program = std::env::current_exe()?;
    if program.ends_with(SLOWED) {
        return serve(slowed);
    }
    if let Some(result) = dsconform_bench::work_if_asked() {
        return result;
    }
    // Only `cargo bench` passes this flag; `cargo test --all-targets` starts this program too.
    let arguments = Vec::from_iter(std::env::args().skip(1));
    if !arguments.iter().any(|argument| argument == "--bench") {
        return Ok(());
    }
    let is_wanted =
        |name: &str| arguments.iter().all(|filter| filter.starts_with("--") || name.contains(filter));
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let [same, slow] = ["same", SLOWED].map(|name| folder.path().join(name));
    [&same, &slow].into_iter().try_for_each(|copy| std::fs::copy(&program, copy).map(drop))?;
    let everything = Selection::new(&[], false, &[Backend::Cpu])?;

    if is_wanted("planted") {
        // Each trial has one benchmark, so that no other can catch the slowdown for it.
        let names = list(&everything)?;
        let one = |trial: usize| Selection::new(&[names[trial * names.len() / TRIALS].clone()], true, &[]);
        let verdicts =
            (0..TRIALS).map(|trial| compare([&same, &slow], &one(trial)?)).collect::<Result<Vec<_>>>()?;
        let caught = verdicts.iter().filter(|&&verdict| verdict == Verdict::Fail).count();
        println!("an injected slowdown of 10% was caught {caught} times in {TRIALS}; the target is 18");
        ensure!(caught >= 18, "a target was missed");
    }
    if is_wanted("itself") {
        let verdicts =
            (0..TRIALS).map(|_| compare([&program, &same], &everything)).collect::<Result<Vec<_>>>()?;
        let [passed, failed] = [Verdict::Pass, Verdict::Fail]
            .map(|own| verdicts.iter().filter(|&&verdict| verdict == own).count());
        println!(
            "against itself the build passed {passed} times and failed {failed} in {TRIALS}; the targets are 16 and 1"
        );
        ensure!(passed >= 16 && failed <= 1, "a target was missed");
    }
    Ok(())
}

fn compare(programs: [&Path; 2], selection: &Selection) -> Result<Verdict> {
    let start = Instant::now();
    let Comparison { verdict, changes, .. } =
        compare_builds(programs, selection, &Registers::Skipped, THRESHOLD, &|_| {})?;
    println!("{verdict} after {:.0} s", start.elapsed().as_secs_f64());
    for change in changes.iter().filter(|change| change.outcome != ChangeOutcome::Held) {
        println!(
            "    {}: {:?}, within {:.3?}",
            change.name,
            change.outcome,
            change.interval.unwrap_or_default()
        );
    }
    Ok(verdict)
}
