//! Two builds take turns, a few milliseconds each, so that whatever slows the machine slows both.
//!
//! The ratios of neighbouring turns make a round, for which both sides have moved their tensors to fresh memory. The
//! rounds of one pair of processes make a sitting. Benchmarks that a sitting leaves open go on to the next, so a
//! process that was laid out badly cannot make a regression by itself.

mod protocol;
mod server;
mod worker;

use std::path::Path;

use anyhow::Result;
use dsconform_reports::{BenchReport, Change, ChangeOutcome, Comparison, Platform, Work};
use serde::de::DeserializeOwned;

use protocol::{Listing, Request};
pub use server::serve;
use worker::Worker;

use crate::gate::{self, OTHER_WORK};
use crate::refusal::Refusal;
use crate::rounds::calls_in_batch;
use crate::statistics::{Estimate, median};
use crate::{Log, Registers, Selection};

const TURNS: usize = 6;
const ROUNDS: usize = 8;
const MOST_SITTINGS: usize = 10;
const SITTINGS_TO_FAIL: usize = 2;

/// Old, then new.
struct Sides([Worker; 2]);

/// One benchmark that both builds have.
struct Contest {
    label: String,
    platform: Platform,
    /// For each round, the old build's seconds and the ratio of the new build's to them.
    rounds: Vec<(f64, f64)>,
    result: Option<Change>,
}

/// Times and counts the selected kernels of two `dsconform` programs. A figure regresses if it grows by more than
/// the share `threshold`.
pub fn compare_builds(
    programs: [&Path; 2],
    selection: &Selection,
    registers: &Registers,
    threshold: f64,
    log: Log,
) -> Result<Comparison> {
    let mut sides = Sides::start(programs)?;
    let labels = [0, 1].map(|side| format!("{} ({})", programs[side].display(), sides.0[side].revision));
    let [old, new] = sides.required::<Listing>(&Request::List(selection.clone()))?;
    selection.require_all_used(&[old.names(), new.names()].concat())?;

    let counted = sides.required::<BenchReport>(&Request::Count(selection.clone(), registers.clone()))?;
    let (counts, mut notes) = gate::changes(counted.each_ref(), selection, threshold)?;
    notes.extend(new.notes.iter().chain(&counted[1].notes).cloned());

    let mut contests = contests(&old, &new);
    for sitting in 1..=MOST_SITTINGS {
        let open = Vec::from_iter(contests.iter_mut().filter(|contest| contest.result.is_none()));
        if open.is_empty() {
            break;
        }
        log(&format!("Sitting {sitting}: {} to decide", open.len()));
        if sitting > 1 {
            sides = Sides::start(programs)?;
            sides.required::<Listing>(&Request::List(selection.clone()))?;
        }
        for contest in open {
            contest.sit(&mut sides, sitting, threshold)?;
        }
    }
    let changes = contests.into_iter().filter_map(|contest| contest.result).chain(counts).collect();
    Ok(Comparison { paired: true, notes, ..Comparison::new(labels, threshold, changes) })
}

/// Those that only one build has are settled at once.
fn contests(old: &Listing, new: &Listing) -> Vec<Contest> {
    let find = |listing: &Listing, (label, platform): &(String, Platform)| {
        listing
            .timed
            .iter()
            .find(|own| own.0 == *label && own.1.backend == platform.backend)
            .map(|own| own.1.clone())
    };
    let all = new.timed.iter().chain(old.timed.iter().filter(|own| find(new, own).is_none()));
    let contest = |benchmark: &(String, Platform)| {
        let mut contest = Contest {
            label: benchmark.0.clone(),
            platform: benchmark.1.clone(),
            rounds: Vec::new(),
            result: None,
        };
        contest.result = match (find(old, benchmark), find(new, benchmark)) {
            (None, _) => Some(contest.bare(ChangeOutcome::Added)),
            (_, None) => Some(contest.bare(ChangeOutcome::Undecided).because("the new build lacks it")),
            (Some(old), Some(new)) => (old.debug_build != new.debug_build).then(|| {
                contest.bare(ChangeOutcome::Undecided).because("only one of the two is a debug build")
            }),
        };
        contest
    };
    all.map(contest).collect()
}

impl Sides {
    fn start(programs: [&Path; 2]) -> Result<Self> {
        Ok(Self([Worker::start(programs[0])?, Worker::start(programs[1])?]))
    }

    /// Both work at once, so this is not for timing.
    fn ask<T: DeserializeOwned>(&mut self, request: &Request) -> Result<[Result<T, Refusal>; 2]> {
        self.0.iter_mut().try_for_each(|worker| worker.send(request))?;
        Ok([self.0[0].receive()?, self.0[1].receive()?])
    }

    fn required<T: DeserializeOwned>(&mut self, request: &Request) -> Result<[T; 2]> {
        let [old, new] = self.ask(request)?;
        let failed =
            |side: usize, refusal: Refusal| anyhow::anyhow!("{}: {}", self.0[side].name, refusal.reason);
        Ok([old.map_err(|refusal| failed(0, refusal))?, new.map_err(|refusal| failed(1, refusal))?])
    }

    /// The seconds of a call on each side. `first` has the first turn.
    fn turn(&mut self, first: usize, calls: u64) -> Result<Result<[f64; 2], Refusal>> {
        let mut times = [None, None];
        for side in [first, 1 - first] {
            self.0[side].send(&Request::Time(calls))?;
            times[side] = Some(self.0[side].receive()?);
        }
        let [Some(old), Some(new)] = times else { unreachable!("both sides had a turn") };
        Ok(both([old, new]))
    }
}

/// What the old build cannot do is no fault of the new one.
fn both<T>([old, new]: [Result<T, Refusal>; 2]) -> Result<[T; 2], Refusal> {
    let new = new?;
    Ok([old.map_err(|refusal| Refusal::undecided(format!("in the old build: {}", refusal.reason)))?, new])
}

impl Contest {
    fn bare(&self, outcome: ChangeOutcome) -> Change {
        Change::new(&self.label, &self.platform.backend, Change::SECONDS, outcome)
    }

    fn sit(&mut self, sides: &mut Sides, sitting: usize, threshold: f64) -> Result<()> {
        let name = format!("{}/{}", self.label, self.platform.backend);
        if sitting == 1
            && let Err(refusal) = both::<()>(sides.ask(&Request::Check(name.clone()))?)
        {
            self.refuse(refusal);
            return Ok(());
        }
        for round in 0..ROUNDS {
            match take_round(sides, &name, round)? {
                Ok(times) => self.rounds.push(times),
                Err(refusal) => {
                    self.refuse(refusal);
                    return Ok(());
                }
            }
        }
        let (seconds, ratios): (Vec<_>, Vec<_>) = self.rounds.iter().copied().unzip();
        let Some(ratio) = Estimate::of(&ratios) else {
            anyhow::bail!("{name} has a time that is not positive")
        };
        let (old, interval) = (median(&seconds), ratio.bounds());
        let change = Change {
            old: Some(old),
            new: Some(old * ratio.value()),
            interval: Some(interval),
            ..self.bare(gate::outcome(interval, threshold))
        };
        self.result = match change.outcome {
            ChangeOutcome::Undecided => (sitting == MOST_SITTINGS)
                .then(|| change.because("noise, or a change that is close to the threshold")),
            ChangeOutcome::Regressed => (sitting >= SITTINGS_TO_FAIL).then_some(change),
            _ => Some(change),
        };
        Ok(())
    }

    fn refuse(&mut self, refusal: Refusal) {
        self.result = Some(gate::refused(&refusal.of(&self.label, &self.platform.backend)));
    }
}

/// The old build's seconds, and the ratio of the new build's to them.
fn take_round(sides: &mut Sides, name: &str, round: usize) -> Result<Result<(f64, f64), Refusal>> {
    match both::<Work>(sides.ask(&Request::Prepare(name.to_owned()))?) {
        Ok([old, new]) if old != new => return Ok(Err(Refusal::undecided(OTHER_WORK))),
        Err(refusal) => return Ok(Err(refusal)),
        Ok(_) => {}
    }
    // The first turn only sizes the batches.
    let (mut calls, mut turns) = (1, Vec::new());
    for turn in 0..=TURNS {
        match sides.turn((round + turn) % 2, calls)? {
            Ok([old, _]) if turn == 0 => calls = calls_in_batch(old),
            Ok([old, new]) => turns.push((old, new / old)),
            Err(refusal) => return Ok(Err(refusal)),
        }
    }
    let (seconds, ratios): (Vec<_>, Vec<_>) = turns.into_iter().unzip();
    Ok(Ok((median(&seconds), median(&ratios))))
}
