//! How fast the kernels are: the criterion suite, its history, and the regression gate.
//!
//! Internal to `dsconform`: this API may change in any release.

mod child;
mod combined;
mod counting;
mod cpu_peaks;
mod gate;
mod history;
mod job;
mod paired;
mod plan;
mod refusal;
mod revision;
mod rounds;
mod runs;
mod sampling;
mod selection;
mod selftest;
mod shuffle;
mod statistics;
mod suite;
mod target;
mod targets;
#[cfg(test)]
mod tests;
mod vetting;

pub use child::work_if_asked;
pub use combined::combined;
pub use counting::Registers;
pub use gate::compare;
pub use history::History;
pub use paired::{compare_builds, serve};
pub use runs::{BenchOptions, list, run};
pub use selection::Selection;
pub use selftest::{SelftestOptions, selftest};

/// Seeds the benchmarks' inputs and the checks that precede them.
const SEED: u64 = 0;

/// Receives progress messages, a line at a time.
pub type Log<'a> = &'a (dyn Fn(&str) + Sync);
