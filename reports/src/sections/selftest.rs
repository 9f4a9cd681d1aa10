//! A `selftest`: the kernels' checks, the probes of the emulator, and the timings.

use crate::section::{Section, Test};
use crate::table::{Cell, Table};
use crate::text::{budget_share, counted, duration, percent, significant};
use crate::{SelftestReport, TargetedTiming};

/// The text shows this many failures of each kernel. The JSON has them all.
const SHOWN_FAILURES: usize = 3;

pub(super) fn section(report: &SelftestReport) -> Section {
    let kernels = Table::of(
        &report.kernels,
        &[
            ("Kernel", &|own| Cell::text(format!("{} {}", own.op, own.architecture))),
            ("On", &|own| Cell::text(&own.backend)),
            ("Tier", &|own| Cell::text(&own.tier)),
            ("Verdict", &|own| Cell::verdict(own.verdict)),
            ("Passed", &|own| Cell::count(own.passed)),
            ("Not passed", &|own| Cell::count(own.failures.len())),
            ("Skipped", &|own| Cell::count(own.skipped.values().sum::<usize>())),
            ("Budget used", &|own| Cell::shown(own.budget_used, budget_share)),
        ],
    );
    let probes = Table::of(
        &report.probes,
        &[
            ("Instruction", &|own| Cell::name(&own.instruction)),
            ("Operands", &|own| Cell::text(&own.operands)),
            ("Results", &|own| Cell::count(own.results)),
            ("Exact", &|own| Cell::count(own.exact)),
            ("Bound used", &|own| Cell::shown(own.bound_used, budget_share)),
            ("Against the emulator", &|own| Cell::count(own.contradictions)),
            ("For example", &|own| Cell::optional(own.example.as_ref())),
        ],
    );
    let against_target = |own: &TargetedTiming| {
        own.target_seconds.map(|target| match own.timing.figures.seconds / target {
            ..=1.0 => "met".to_owned(),
            ratio => format!("missed: {ratio:.2} times"),
        })
    };
    let timings = Table::of(
        &report.timings,
        &[
            ("Benchmark", &|own| Cell::name(&own.timing.name)),
            ("Time", &|own| Cell::shown(own.timing.figures.seconds, duration)),
            ("GB/s", &|own| Cell::shown(own.timing.figures.gb_per_s, |rate| significant(rate, 3))),
            ("TFLOP/s", &|own| {
                Cell::shown(own.timing.figures.gflop_per_s / 1e3, |rate| significant(rate, 3))
            }),
            ("Of roofline", &|own| Cell::shown(own.timing.figures.roofline_share, percent)),
            ("Throttled", &|own| Cell::shown(own.timing.throttled.filter(|&share| share > 0.0), percent)),
            ("Target", &|own| Cell::shown(own.target_seconds, duration)),
            ("", &|own| Cell::optional(against_target(own))),
        ],
    );
    let tables = [("Kernels", kernels), ("The emulator's assumptions", probes), ("Timings", timings)];
    let failures = report.kernels.iter().flat_map(|kernel| kernel.failures.iter().take(SHOWN_FAILURES));
    let tests = failures.map(|case| Test {
        is_studied: true,
        ..Test::new(&case.name, &case.backend, case.verdict, &case.details())
    });

    let mut preface = Vec::from_iter(report.gpu.iter().map(|gpu| format!("Self-test on {gpu}")));
    if let Some(cause) = &report.rehearsal {
        preface.push(format!("Rehearsal on the emulator, because {cause}."));
        preface.push("Nothing ran on a GPU, and nothing was timed, compared or measured.".to_owned());
    }
    let mut notes =
        Vec::from_iter(report.untimed.iter().map(|own| format!("Not timed: {}: {}", own.name, own.reason)));
    notes.extend(report.distances.iter().map(ToString::to_string));
    notes.extend(report.unfinished().map(|(name, cause)| format!("Unfinished: {name}: {cause}")));

    let planned = counted(report.steps.len(), "step");
    let finished = report.steps.len() - report.unfinished().count();
    let scope = if report.rehearsal.is_some() { ", in a rehearsal that says nothing of a GPU" } else { "" };
    let summary = format!("{finished} of {planned} finished in {:.0} s{scope}", report.seconds);
    Section {
        tables: tables.map(|(caption, table)| (caption.to_owned(), table.without_empty_columns())).into(),
        tests: tests.collect(),
        preface,
        notes,
        ..Section::new("Self-test", report.verdict, summary)
    }
}
