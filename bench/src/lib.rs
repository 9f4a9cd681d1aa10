//! How fast the kernels are: the criterion suite, its history, and the regression gate.
//!
//! Internal to `dsconform`: this API may change in any release.

mod child;
mod combined;
mod counting;
mod gate;
mod history;
mod paired;
mod plan;
mod refusal;
mod revision;
mod rounds;
mod sampling;
mod selection;
mod selftest;
mod statistics;
mod stirring;
mod suite;
mod target;
mod vetting;

use anyhow::Result;
use dsconform_conformance::Tier;
use dsconform_reports::{BenchReport, Verdict};

pub use child::work_if_asked;
pub use combined::combined;
pub use counting::Registers;
pub use gate::compare;
pub use history::History;
pub use paired::{compare_builds, serve};
pub use selection::Selection;
pub use selftest::{SelftestOptions, selftest};

/// Seeds the benchmarks' inputs and the checks that precede them.
const SEED: u64 = 0;

/// Is told what is being done, a line at a time.
pub type Log<'a> = &'a (dyn Fn(&str) + Sync);

/// What to measure, and how.
#[derive(Clone, Debug, Default)]
pub struct BenchOptions {
    /// The benchmarks.
    pub selection: Selection,
    /// How long each is sampled.
    pub tier: Tier,
    /// Whether registers are counted, and with what.
    pub registers: Registers,
    /// For criterion, without a filter.
    pub criterion_flags: Vec<String>,
    /// Where criterion keeps its samples and baselines.
    pub criterion_home: std::path::PathBuf,
}

/// The names of the selected benchmarks that this machine can run. An error if a filter or a backend has none.
pub fn list(selection: &Selection) -> Result<Vec<String>> {
    let plan = plan::Plan::open(selection, Tier::Quick)?;
    let timed = plan.benchmarks.iter().map(|own| own.name.clone());
    let names = Vec::from_iter(timed.chain(plan.counted_names()).chain(counting::names(selection)?));
    selection.require_all_used(&names)?;
    Ok(names)
}

/// Checks, times and counts the kernels that [`list`] names. criterion runs in a child, which is this program again: its `main`
/// must call [`work_if_asked`].
pub fn run(options: &BenchOptions, log: Log) -> Result<BenchReport> {
    let mut report = child::run_suite(options)?;
    counting::count(&options.selection, &options.registers, &mut report, log)?;
    if report.timings.is_empty() && report.counters.is_empty() {
        report.verdict = report.verdict.max(Verdict::Inconclusive);
    }
    Ok(report)
}
