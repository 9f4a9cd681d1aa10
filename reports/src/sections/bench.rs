//! A `bench`: each device's timings against its roofline peaks and its peers, and the CUDA kernels' counters.

use itertools::Itertools;

use crate::bench::geometric_mean;
use crate::section::{Section, Test};
use crate::table::{Cell, Table};
use crate::text::{amount, counted, duration, percent, significant};
use crate::{BenchReport, Timing, Verdict, charts};

pub(super) fn section(run: &BenchReport) -> Section {
    let timed =
        run.timings.iter().map(|timing| Test::new(&timing.name, &timing.platform.backend, Verdict::Pass, ""));
    let counted_cases =
        run.counters.iter().map(|case| Test::new(&case.name, case.backend(), Verdict::Pass, ""));
    let estimated =
        run.estimates.iter().map(|case| Test::new(&case.name, case.backend(), Verdict::Pass, "estimated"));
    let untimed = run.untimed.iter().map(|own| {
        Test::new(&own.name, &own.backend, Some(own.verdict).filter(|&own| own != Verdict::Pass), &own.reason)
    });
    let summary = format!(
        "{} timed, {} counted on the emulator, {} estimated, {} not measured (commit {})",
        run.timings.len(),
        run.counters.len(),
        run.estimates.len(),
        run.untimed.len(),
        run.revision
    );
    let mut section = Section::new("Benchmarks", run.verdict, summary);
    section.tests = timed.chain(counted_cases).chain(estimated).chain(untimed).collect();
    section.notes.push(format!("Started at {}.", run.started));
    for platform in run.timings.iter().map(|timing| &timing.platform).unique() {
        let own = Vec::from_iter(run.timings.iter().filter(|timing| timing.platform == *platform));
        let table = (format!("{}: {platform}", platform.backend), timings(&own));
        // A peer's table is of interest by itself only if there is no other.
        let is_appendix = platform.is_peer() && !section.tables.is_empty();
        if is_appendix { &mut section.appendices } else { &mut section.tables }.push(table);
        if !platform.is_peer() {
            section.notes.extend(summary_notes(&platform.backend, &own));
            section.charts.extend(charts::roofline(platform, &own));
            section.charts.extend(charts::speedups(platform, &own));
        }
    }
    section.charts.extend(charts::throughput_by_size(&run.timings));
    let skipped = run.untimed.iter().filter(|own| own.verdict == Verdict::Pass);
    let skipped = skipped.map(|own| format!("Skipped on {}: {}: {}", own.backend, own.name, own.reason));
    section.notes.extend(skipped.chain(run.notes.iter().cloned()));

    let counters = ("CUDA kernels on the emulator: counts, not times".to_owned(), counters(run));
    if run.timings.is_empty() { &mut section.tables } else { &mut section.appendices }.push(counters);
    let estimates =
        ("CUDA kernels by the time model: estimates, not measurements".to_owned(), estimates(run));
    if run.timings.is_empty() { &mut section.tables } else { &mut section.appendices }.push(estimates);
    section.tables.retain(|(_, table)| !table.rows.is_empty());
    let code = Table::of(
        &run.code,
        &[
            ("Kernel", &|code| Cell::name(&code.entry)),
            ("Target", &|code| Cell::text(&code.target)),
            ("Registers", &|code| Cell::count(code.registers)),
            ("Local bytes", &|code| Cell::count(code.local_bytes)),
        ],
    );
    section.appendices.push(("Registers and spills".to_owned(), code));
    section
}

fn timings(timings: &[&Timing]) -> Table {
    let rate = |rate| significant(rate, 3);
    let speedup = |timing: &Timing, peer: &str| {
        Cell::shown(timing.figures.speedups.get(peer).copied(), |ratio| significant(ratio, 2) + "×")
    };
    let table = Table::of(
        timings.iter().copied(),
        &[
            ("Case", &|timing| Cell::name(&timing.name)),
            ("Time", &|timing| Cell::shown(timing.figures.seconds, duration)),
            ("Tokens/s", &|timing| Cell::shown(timing.figures.tokens_per_s, |tokens| amount(tokens, 3))),
            ("GB/s", &|timing| Cell::shown(timing.figures.gb_per_s, rate)),
            ("GFLOP/s", &|timing| Cell::shown(timing.figures.gflop_per_s, rate)),
            ("Roofline", &|timing| Cell::shown(timing.figures.roofline_share, percent)),
            ("vs libtorch", &|timing| speedup(timing, "torch")),
            ("vs candle", &|timing| speedup(timing, "candle")),
            ("vs ggml", &|timing| speedup(timing, "ggml")),
            ("Throttled", &|timing| Cell::shown(timing.throttled.filter(|&share| share > 0.0), percent)),
            ("Form", &|timing| Cell::optional(timing.form.as_ref())),
        ],
    );
    table.without_empty_columns()
}

fn counters(run: &BenchReport) -> Table {
    Table::of(
        &run.counters,
        &[
            ("Case", &|case| Cell::name(&case.name)),
            ("Backend", &|case| Cell::text(case.backend())),
            ("Sectors read", &|case| Cell::count(case.sectors_read)),
            ("Sectors written", &|case| Cell::count(case.sectors_written)),
            ("Shared passes", &|case| Cell::count(case.shared_passes)),
            ("Bank conflicts", &|case| Cell::count(case.bank_conflicts)),
            ("Instructions", &|case| Cell::count(case.instructions)),
        ],
    )
}

fn estimates(run: &BenchReport) -> Table {
    let table = Table::of(
        &run.estimates,
        &[
            ("Case", &|case| Cell::name(&case.name)),
            ("Backend", &|case| Cell::text(case.backend())),
            ("GPU", &|case| Cell::text(&case.card)),
            ("Estimate", &|case| Cell::shown(Some(case.seconds), duration)),
            ("Lower bound", &|case| Cell::shown(Some(case.lower_bound_seconds), duration)),
            ("Limit", &|case| Cell::text(&case.limit)),
            ("Registers", &|case| Cell::optional(case.registers)),
            ("Busiest line", &|case| Cell::optional(case.lines.first().map(|own| &own.line))),
        ],
    );
    table.without_empty_columns()
}

/// The roofline peaks of one device, and the mean of its speed-ups.
fn summary_notes(backend: &str, timings: &[&Timing]) -> Vec<String> {
    let peaks = timings.iter().filter_map(|timing| timing.peaks);
    let flops = peaks.clone().map(|own| significant(own.flops_per_second / 1e9, 3)).unique().join(" or ");
    let bandwidth = peaks.map(|own| significant(own.bytes_per_second / 1e9, 3)).next();
    let peaks =
        bandwidth.map(|own| format!("The {backend}'s roofline peaks are {own} GB/s and {flops} GFLOP/s."));
    let mean = geometric_mean(timings.iter().filter_map(|timing| timing.figures.speedup()));
    let mean = mean.map(|mean| {
        format!("Against the fastest peer, the geometric mean of the speed-ups is {}.", significant(mean, 2))
    });
    peaks.into_iter().chain(mean).collect()
}

/// A line for each of these runs.
pub fn history_text(runs: &[BenchReport]) -> String {
    let devices = |run: &BenchReport| {
        let own = run.timings.iter().map(|timing| &timing.platform).filter(|platform| !platform.is_peer());
        own.unique().join("; ")
    };
    let table = Table::of(
        runs,
        &[
            ("Started", &|run| Cell::text(&run.started)),
            ("Commit", &|run| Cell::text(&run.revision)),
            ("Verdict", &|run| Cell::verdict(run.verdict)),
            ("Timed", &|run| Cell::count(run.timings.len())),
            ("Counted", &|run| Cell::count(run.counters.len())),
            ("Hardware", &|run| Cell::text(devices(run))),
        ],
    );
    format!("{table}{}", counted(runs.len(), "run"))
}
