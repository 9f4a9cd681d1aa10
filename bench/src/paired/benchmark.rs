//! One benchmark of a paired comparison, from its check to its outcome.

use anyhow::{Context, Result};
use dsconform_reports::{Change, ChangeOutcome, Platform, Verdict, Work};

use super::protocol::{Listing, Request};
use super::sides::{Answers, Sides};
use crate::gate::{self, OTHER_WORK};
use crate::rounds::calls_in_batch;
use crate::statistics::{Estimate, median};

const TURNS: usize = 6;
const ROUNDS: usize = 4;
/// About one process in fifty runs some kernel a tenth or more slower for as long as it lives.
const LEAST_STARTS: usize = 2;
pub(super) const MOST_STARTS: usize = 24;

pub(super) struct PairedBenchmark {
    label: String,
    backend: String,
    /// For each round, the old build's seconds.
    seconds: Vec<f64>,
    /// For each round, the ratio of the new build's to them.
    ratios: Vec<f64>,
    /// `None` while it is undecided.
    pub result: Option<Change>,
}

impl PairedBenchmark {
    /// Every benchmark of either build. One that cannot be compared is decided at once.
    pub fn all(old: &Listing, new: &Listing) -> Vec<Self> {
        let is_debug = |listing: &Listing, (label, platform): &(String, Platform)| {
            let found = listing.timed.iter().find(|own| own.0 == *label && own.1.backend == platform.backend);
            found.map(|own| own.1.debug_build)
        };
        let paired = |benchmark: &(String, Platform)| {
            let label = benchmark.0.clone();
            let backend = benchmark.1.backend.clone();
            let open = Self { label, backend, seconds: Vec::new(), ratios: Vec::new(), result: None };
            let result = match (is_debug(old, benchmark), is_debug(new, benchmark)) {
                (None, _) => Some(open.bare(ChangeOutcome::Added)),
                (_, None) => Some(open.undecided("the new build lacks it")),
                (old, new) => (old != new).then(|| open.undecided("only one of the two is a debug build")),
            };
            Self { result, ..open }
        };
        let removed = old.timed.iter().filter(|own| is_debug(new, own).is_none());
        new.timed.iter().chain(removed).map(paired).collect()
    }

    fn bare(&self, outcome: ChangeOutcome) -> Change {
        Change::new(&self.label, &self.backend, Change::SECONDS, outcome)
    }

    fn undecided(&self, reason: &str) -> Change {
        self.bare(ChangeOutcome::Undecided).because(reason)
    }

    /// Gives both answers. A refusal decides the benchmark, but the new build is not blamed for what the old one cannot do.
    fn both<T>(&mut self, answers: Answers<T>) -> Option<[T; 2]> {
        self.result = Some(match answers {
            [Ok(old), Ok(new)] => return Some([old, new]),
            [old, Err(refusal)] => gate::refused(&refusal.of(&self.label, &self.backend), old.is_ok()),
            [Err(refusal), Ok(_)] if refusal.verdict == Verdict::Pass => self.bare(ChangeOutcome::Added),
            [Err(refusal), Ok(_)] => self.undecided(&format!("in the old build: {}", refusal.reason)),
        });
        None
    }

    /// Takes the rounds of one pair of processes, and decides if it can. `starts` counts the pairs so far.
    pub fn measure(&mut self, sides: &mut Sides, starts: usize, threshold: f64) -> Result<()> {
        let name = format!("{}/{}", self.label, self.backend);
        if starts == 1 {
            self.both::<()>(sides.ask(&Request::Check(name.clone()))?);
        }
        for round in 0..ROUNDS {
            if self.result.is_none() {
                self.take_round(sides, &name, round)?;
            }
        }
        if self.result.is_none() && starts >= LEAST_STARTS {
            self.result = self.decision(starts, threshold).with_context(|| name)?;
        }
        Ok(())
    }

    fn take_round(&mut self, sides: &mut Sides, name: &str, round: usize) -> Result<()> {
        let Some([old, new]) = self.both::<Work>(sides.ask(&Request::Prepare(name.to_owned()))?) else {
            return Ok(());
        };
        if old != new {
            self.result = Some(self.undecided(OTHER_WORK));
            return Ok(());
        }
        let mut calls = 1;
        let mut seconds = Vec::new();
        let mut ratios = Vec::new();
        for turn in 0..=TURNS {
            match self.both(sides.turn(calls, (round + turn).is_multiple_of(2))?) {
                None => return Ok(()),
                // The first turn only sizes the batches.
                Some([old, _]) if turn == 0 => calls = calls_in_batch(old),
                Some([old, new]) => {
                    seconds.push(old);
                    ratios.push(new / old);
                }
            }
        }
        self.seconds.push(median(&seconds));
        self.ratios.push(median(&ratios));
        Ok(())
    }

    fn decision(&self, starts: usize, threshold: f64) -> Result<Option<Change>> {
        let ratio = Estimate::of(&self.ratios).context("a time is not a positive number")?;
        let old = median(&self.seconds);
        let interval = ratio.bounds();
        let outcome = gate::outcome(interval, threshold);
        let change = Change {
            old: Some(old),
            new: Some(old * ratio.value()),
            interval: Some(interval),
            ..self.bare(outcome)
        };
        Ok(match outcome {
            ChangeOutcome::Undecided => (starts == MOST_STARTS)
                .then(|| change.because("noise, or a change that is close to the threshold")),
            _ => Some(change),
        })
    }
}
