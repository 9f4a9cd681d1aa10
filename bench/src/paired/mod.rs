//! Interleaves two builds, a few milliseconds each, so that whatever slows the machine slows both.
//!
//! A round moves both sides' tensors to fresh memory, and takes the median ratio of several neighbouring turns. After a
//! few rounds both processes are restarted. No benchmark is decided by one pair of processes, so an unlucky memory
//! layout can neither cause a regression nor hide one.

mod benchmark;
mod protocol;
mod server;
mod sides;
mod worker;

use std::path::Path;

use anyhow::Result;
use dsconform_reports::{BenchReport, Comparison};

use benchmark::{MOST_STARTS, PairedBenchmark};
use protocol::{Listing, Request};
pub use server::serve;
pub(crate) use server::serve_with;
use sides::Sides;

use crate::{Log, Registers, Selection, gate};

/// Times and counts the selected kernels of two `dsconform` programs, or of two manifests. A figure regresses if it
/// grows by more than the share `threshold`.
pub fn compare_builds(
    programs: [&Path; 2],
    selection: &Selection,
    registers: &Registers,
    threshold: f64,
    log: Log,
) -> Result<Comparison> {
    let start = || {
        let mut sides = Sides::start(programs)?;
        let listings = sides.required::<Listing>(&Request::List(selection.clone()))?;
        anyhow::Ok((sides, listings))
    };
    let (mut sides, [old, new]) = start()?;
    selection.require_all_used(&[old.names(), new.names()].concat())?;

    if !new.counted.is_empty() {
        log("Counting on the emulator");
    }
    let counted = sides.required::<BenchReport>(&Request::Count(selection.clone(), registers.clone()))?;
    let (counts, mut notes) = gate::changes(counted.each_ref(), selection, threshold);
    notes.extend(new.notes.iter().chain(&counted[1].notes).cloned());

    let mut benchmarks = PairedBenchmark::all(&old, &new);
    for starts in 1..=MOST_STARTS {
        let open = Vec::from_iter(benchmarks.iter_mut().filter(|benchmark| benchmark.result.is_none()));
        if open.is_empty() {
            break;
        }
        log(&format!("Process start {starts}: {} to decide", open.len()));
        if starts > 1 {
            (sides, _) = start()?;
        }
        open.into_iter().try_for_each(|benchmark| benchmark.measure(&mut sides, starts, threshold))?;
    }
    let changes = benchmarks.into_iter().filter_map(|benchmark| benchmark.result).chain(counts).collect();
    Ok(Comparison { paired: true, notes, ..Comparison::new(sides.labels(), threshold, changes) })
}
