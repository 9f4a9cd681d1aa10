//! What `bench compare --paired` and a build say to each other, one JSON value on a line.
//!
//! The two are often of different releases. A change that an older one would misread needs a new [`PROTOCOL`].

use dsconform_reports::{Platform, Revision};
use serde::{Deserialize, Serialize};

use crate::{Registers, Selection};

pub(super) const PROTOCOL: &str = "dsconform-paired-1";

/// The first line that a build prints.
#[derive(Serialize, Deserialize)]
pub(super) struct Greeting {
    pub protocol: String,
    pub revision: Revision,
}

/// Each gets a `Result` whose error is a `Refusal`.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Request {
    /// Gives a [`Listing`], whose benchmarks the other requests name.
    List(Selection),
    /// Gives a `BenchReport` of the emulator's counters.
    Count(Selection, Registers),
    /// Runs the check of a benchmark's kernel.
    Check(String),
    /// Makes a benchmark ready on fresh memory, and gives its `Work`.
    Prepare(String),
    /// Times so many calls of it, and gives the seconds for one.
    Time(u64),
}

#[derive(Serialize, Deserialize)]
pub(super) struct Listing {
    /// Each case, and where it would run.
    pub timed: Vec<(String, Platform)>,
    /// The names of the benchmarks on the emulator.
    pub counted: Vec<String>,
    pub notes: Vec<String>,
}

impl Listing {
    pub fn names(&self) -> Vec<String> {
        let timed = self.timed.iter().map(|(label, platform)| format!("{label}/{}", platform.backend));
        timed.chain(self.counted.iter().cloned()).collect()
    }
}
