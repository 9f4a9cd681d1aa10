//! Two builds take turns, a few milliseconds each, so that whatever slows the machine slows both.
//!
//! The ratios of neighbouring turns make a round, for which both sides have moved their tensors to fresh memory. The
//! rounds of one pair of processes make a sitting. No benchmark is decided by one sitting, so a process that was
//! laid out badly can neither make a regression nor hide one.

mod contest;
mod protocol;
mod server;
mod sides;
mod worker;

use std::path::Path;

use anyhow::Result;
use dsconform_reports::{BenchReport, Comparison};

use contest::{Contest, MOST_SITTINGS};
use protocol::{Listing, Request};
pub use server::serve;
pub(crate) use server::serve_with;
use sides::Sides;

use crate::{Log, Registers, Selection, gate};

/// Times and counts the selected kernels of two `dsconform` programs, or of two candidates' files. A figure regresses if it grows by more than
/// the share `threshold`.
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
    let (counts, mut notes) = gate::changes(counted.each_ref(), selection, threshold)?;
    notes.extend(new.notes.iter().chain(&counted[1].notes).cloned());

    let mut contests = Contest::all(&old, &new);
    for sitting in 1..=MOST_SITTINGS {
        let open = Vec::from_iter(contests.iter_mut().filter(|contest| contest.result.is_none()));
        if open.is_empty() {
            break;
        }
        log(&format!("Sitting {sitting}: {} to decide", open.len()));
        if sitting > 1 {
            (sides, _) = start()?;
        }
        open.into_iter().try_for_each(|contest| contest.sit(&mut sides, sitting, threshold))?;
    }
    let changes = contests.into_iter().filter_map(|contest| contest.result).chain(counts).collect();
    Ok(Comparison { paired: true, notes, ..Comparison::new(sides.labels(), threshold, changes) })
}
