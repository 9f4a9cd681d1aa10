//! CSV files, one for each kind of row. `docs/reports.md` has their columns.

use indexmap::IndexMap;

use crate::table::{Cell, Table};
use crate::text::leading;
use crate::{BenchReport, Record};

/// The files that `records` have rows for.
pub(crate) fn sheets(records: &[Record]) -> Vec<(String, Vec<u8>)> {
    let mut sheets = IndexMap::new();
    for (kind, Table { headings, rows }) in
        records.iter().flat_map(tables).filter(|own| !own.1.rows.is_empty())
    {
        sheets.entry(kind).or_insert(Table { headings, rows: Vec::new() }).rows.extend(rows);
    }
    sheets.iter().map(|(kind, table)| file(kind, table)).collect()
}

/// The name and content of a file with the timings of all these runs, of one with their counters and of one with their estimates.
pub fn bench_csv(runs: &[BenchReport]) -> [(String, Vec<u8>); 3] {
    [file("timings", &timings(runs)), file("counters", &counters(runs)), file("estimates", &estimates(runs))]
}

fn file(kind: &str, table: &Table) -> (String, Vec<u8>) {
    (format!("{kind}.csv"), table.to_csv(&format!("dsconform-{kind}-csv-1")))
}

fn tables(record: &Record) -> Vec<(&'static str, Table)> {
    match record {
        Record::Check(check) => {
            let mut table = Table::of(
                &check.cases,
                &[
                    ("seed", &|_| Cell::count(check.seed)),
                    ("name", &|case| Cell::name(&case.name)),
                    ("backend", &|case| Cell::text(&case.backend)),
                    ("verdict", &|case| Cell::verdict(case.verdict)),
                    ("budget_used", &|case| Cell::exact(case.measure.map(|own| own.budget_used))),
                    ("relative_error", &|case| Cell::exact(case.measure.map(|own| own.relative_error))),
                    ("typical_error", &|case| Cell::exact(case.measure.map(|own| own.typical_error))),
                    ("detail", &|case| Cell::text(case.details())),
                ],
            );
            table.rows.extend(check.skipped.iter().map(|case| {
                let cells = [&case.name, &case.backend, "skipped", "", "", "", &case.reason].map(Cell::text);
                [Cell::count(check.seed)].into_iter().chain(cells).collect()
            }));
            vec![("cases", table)]
        }
        Record::Faults(report) => {
            let trials =
                report.faults.iter().flat_map(|fault| fault.trials.iter().map(move |trial| (fault, trial)));
            let table = Table::of(
                &Vec::from_iter(trials),
                &[
                    ("id", &|(fault, _)| Cell::name(&fault.id)),
                    ("op", &|(fault, _)| Cell::name(&fault.op)),
                    ("dtype", &|(_, trial)| Cell::text(&trial.dtype)),
                    ("required", &|(fault, trial)| Cell::text(fault.dtype == trial.dtype)),
                    ("caught", &|(_, trial)| Cell::text(trial.catch.is_some())),
                    ("case", &|(_, trial)| Cell::optional(trial.catch.as_ref().map(|catch| &catch.case))),
                    ("margin", &|(_, trial)| {
                        Cell::exact(trial.catch.as_ref().and_then(|catch| catch.margin))
                    }),
                    ("assert_close", &|(_, trial)| Cell::text(trial.usual_rules.assert_close.name())),
                    ("one_percent", &|(_, trial)| Cell::text(trial.usual_rules.one_percent.name())),
                    ("cosine", &|(_, trial)| Cell::text(trial.usual_rules.cosine.name())),
                ],
            );
            vec![("faults", table)]
        }
        Record::Validate(report) => {
            let mut table = Table::of(
                &report.stages,
                &[
                    ("checkpoint", &|_| Cell::text(&report.checkpoint)),
                    ("engine", &|_| Cell::text(&report.engine)),
                    ("name", &|stage| Cell::name(&stage.name)),
                    ("verdict", &|stage| Cell::verdict(stage.verdict)),
                    ("budget_used", &|stage| Cell::exact(stage.measure.budget_used)),
                    ("relative_error", &|stage| Cell::exact(stage.measure.relative_error)),
                    ("near_ties", &|stage| Cell::count(stage.near_ties)),
                    ("detail", &|stage| {
                        Cell::optional(
                            stage.message.clone().or(stage.breach.as_ref().map(ToString::to_string)),
                        )
                    }),
                ],
            );
            table.rows.extend(report.skipped.iter().map(|stage| {
                [&report.checkpoint, &report.engine, &stage.name, "skipped", "", "", "", &stage.reason]
                    .map(Cell::text)
                    .into()
            }));
            vec![("stages", table)]
        }
        Record::Bench(run) => {
            let runs = std::slice::from_ref(run);
            vec![("timings", timings(runs)), ("counters", counters(runs)), ("estimates", estimates(runs))]
        }
        Record::Comparison(comparison) => {
            let table = Table::of(
                &comparison.changes,
                &[
                    ("name", &|change| Cell::name(&change.name)),
                    ("backend", &|change| Cell::text(&change.backend)),
                    ("figure", &|change| Cell::text(&change.figure)),
                    ("outcome", &|change| Cell::text(change.outcome.name())),
                    ("old", &|change| Cell::exact(change.old)),
                    ("new", &|change| Cell::exact(change.new)),
                    ("ratio_low", &|change| Cell::exact(change.interval.map(|[low, _]| low))),
                    ("ratio_high", &|change| Cell::exact(change.interval.map(|[_, high]| high))),
                    ("reason", &|change| Cell::optional(change.reason.as_ref())),
                ],
            );
            vec![("changes", table)]
        }
    }
}

/// The rows that `table` makes of each run, behind the run's start and commit.
fn of_runs(runs: &[BenchReport], table: impl Fn(&BenchReport) -> Table) -> Table {
    let own_headings = table(&BenchReport::default()).headings;
    let rows = runs.iter().flat_map(|run| {
        let revision = &run.revision;
        let lead =
            [Cell::text(&run.started), Cell::optional(revision.commit.as_ref()), Cell::text(revision.dirty)];
        table(run).rows.into_iter().map(move |row| [&lead[..], &row].concat())
    });
    let headings = ["started", "commit", "dirty"].map(str::to_owned).into_iter().chain(own_headings);
    Table::new(headings, rows)
}

fn timings(runs: &[BenchReport]) -> Table {
    of_runs(runs, |run| {
        Table::of(
            &run.timings,
            &[
                ("op", &|timing| Cell::name(leading(&timing.name, 2))),
                ("name", &|timing| Cell::name(&timing.name)),
                ("backend", &|timing| Cell::text(&timing.platform.backend)),
                ("hardware", &|timing| Cell::text(&timing.platform.hardware)),
                ("driver", &|timing| Cell::optional(timing.platform.driver.as_ref())),
                ("threads", &|timing| Cell::optional(timing.platform.threads)),
                ("debug_build", &|timing| Cell::text(timing.platform.debug_build)),
                ("form", &|timing| Cell::optional(timing.form.as_ref())),
                ("samples", &|timing| Cell::count(timing.samples)),
                ("time_us", &|timing| Cell::exact(timing.quartiles[1] * 1e6)),
                ("time_q1_us", &|timing| Cell::exact(timing.quartiles[0] * 1e6)),
                ("time_q3_us", &|timing| Cell::exact(timing.quartiles[2] * 1e6)),
                ("tokens_per_s", &|timing| Cell::exact(timing.figures.tokens_per_s)),
                ("gb_per_s", &|timing| Cell::exact(timing.figures.gb_per_s)),
                ("gflop_per_s", &|timing| Cell::exact(timing.figures.gflop_per_s)),
                ("roofline_share", &|timing| Cell::exact(timing.figures.roofline_share)),
                ("speedup_torch", &|timing| Cell::exact(timing.figures.speedups.get("torch").copied())),
                ("speedup_candle", &|timing| Cell::exact(timing.figures.speedups.get("candle").copied())),
                ("throttled", &|timing| Cell::exact(timing.throttled)),
                ("speedup_ggml", &|timing| Cell::exact(timing.figures.speedups.get("ggml").copied())),
            ],
        )
    })
}

fn estimates(runs: &[BenchReport]) -> Table {
    of_runs(runs, |run| {
        Table::of(
            &run.estimates,
            &[
                ("name", &|case| Cell::name(&case.name)),
                ("backend", &|case| Cell::text(case.backend())),
                ("card", &|case| Cell::text(&case.card)),
                ("estimated_seconds", &|case| Cell::exact(Some(case.seconds))),
                ("lower_bound_seconds", &|case| Cell::exact(Some(case.lower_bound_seconds))),
                ("limit", &|case| Cell::text(&case.limit)),
                ("registers", &|case| Cell::optional(case.registers)),
            ],
        )
    })
}

fn counters(runs: &[BenchReport]) -> Table {
    of_runs(runs, |run| {
        let of_entries = |case: &crate::CaseCounters, figure: fn(&crate::KernelCode) -> u32| {
            Cell::optional(
                run.code.iter().filter(|code| case.entries.contains(&code.entry)).map(figure).max(),
            )
        };
        Table::of(
            &run.counters,
            &[
                ("name", &|case| Cell::name(&case.name)),
                ("least_bytes", &|case| Cell::count(case.work.bytes)),
                ("sectors_read", &|case| Cell::count(case.sectors_read)),
                ("sectors_written", &|case| Cell::count(case.sectors_written)),
                ("shared_passes", &|case| Cell::count(case.shared_passes)),
                ("bank_conflicts", &|case| Cell::count(case.bank_conflicts)),
                ("instructions", &|case| Cell::count(case.instructions)),
                ("registers", &|case| of_entries(case, |code| code.registers)),
                ("local_bytes", &|case| of_entries(case, |code| code.local_bytes)),
                ("backend", &|case| Cell::text(case.backend())),
            ],
        )
    })
}
