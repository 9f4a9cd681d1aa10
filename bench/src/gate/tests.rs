use dsconform_reports::{CaseCounters, CaseEstimate, KernelCode, Platform, Timing};
use dsconform_tensor::Generator;

use super::*;
use ChangeOutcome::*;

/// A run whose one timing is `seconds` give or take the share `noise`.
fn run(seconds: f64, noise: f64) -> BenchReport {
    let mut run = BenchReport::new(Default::default());
    let mut random = Generator::new(seconds.to_bits(), "rounds");
    run.timings.push(Timing {
        name: "a/b/c".into(),
        platform: Platform { backend: "cpu".into(), hardware: "Chip".into(), ..Default::default() },
        rounds: Vec::from_iter((0..12).map(|_| seconds * (noise * random.bell()).exp())),
        pace: vec![1e10, 1e11],
        ..Default::default()
    });
    run.counters.push(CaseCounters {
        name: "a/b/d".into(),
        entries: vec!["kernel".into()],
        sectors_read: 1000,
        shared_passes: 10_000,
        ..Default::default()
    });
    run.code.push(KernelCode { entry: "kernel".into(), registers: 33, ..Default::default() });
    run
}

/// The verdict, and each figure that did not hold.
fn judged(old: &BenchReport, new: &BenchReport) -> (Verdict, Vec<(String, ChangeOutcome)>) {
    let comparison = compare([old, new], Default::default(), &Selection::default(), 0.05).unwrap();
    let notable = comparison.changes.into_iter().filter(|change| change.outcome != Held);
    (comparison.verdict, notable.map(|change| (change.figure, change.outcome)).collect())
}

fn after(edit: impl Fn(&mut BenchReport)) -> (Verdict, Vec<(String, ChangeOutcome)>) {
    let mut new = run(1.0, 0.0);
    edit(&mut new);
    judged(&run(1.0, 0.0), &new)
}

fn only(verdict: Verdict, figure: &str, outcome: ChangeOutcome) -> (Verdict, Vec<(String, ChangeOutcome)>) {
    (verdict, vec![(figure.to_owned(), outcome)])
}

#[test]
fn a_time_is_judged_only_as_far_as_its_noise_allows() {
    let against = |seconds, noise| judged(&run(1.0, noise), &run(seconds, noise));
    assert_eq!(against(1.02, 0.01), (Verdict::Pass, Vec::new()));
    assert_eq!(against(1.1, 0.01), only(Verdict::Fail, "seconds", Regressed));
    assert_eq!(against(0.9, 0.01), only(Verdict::Pass, "seconds", Improved));
    assert_eq!(against(1.001, 0.2), only(Verdict::Inconclusive, "seconds", Undecided));
    assert_eq!(against(1.1, 0.2), only(Verdict::Inconclusive, "seconds", Undecided));
    assert_eq!(against(2.0, 0.2), only(Verdict::Fail, "seconds", Regressed));
}

#[test]
fn a_change_in_the_machine_neither_makes_nor_hides_a_regression() {
    for (seconds, pace) in [(1.2, 1.0 / 1.2), (1.0, 1.2)] {
        let mut new = run(seconds, 0.0);
        new.timings[0].pace[1] *= pace;
        assert_eq!(judged(&run(1.0, 0.0), &new), only(Verdict::Inconclusive, "seconds", Undecided));
    }
}

#[test]
fn what_cannot_be_compared_is_never_a_pass() {
    let edits: [fn(&mut Timing); 7] = [
        |timing| timing.platform.hardware = "Other".into(),
        |timing| timing.platform.driver = Some("570".into()),
        |timing| timing.platform.threads = Some(9),
        |timing| timing.platform.debug_build = true,
        |timing| timing.work.bytes += 1,
        |timing| timing.rounds.truncate(5),
        |timing| timing.rounds[3] = -1.0,
    ];
    for edit in edits {
        assert_eq!(after(|run| edit(&mut run.timings[0])), only(Verdict::Inconclusive, "seconds", Undecided));
    }
    assert_eq!(after(|run| run.timings.clear()), only(Verdict::Inconclusive, "seconds", Undecided));
    assert_eq!(after(|run| run.counters.clear()), only(Verdict::Inconclusive, "counters", Undecided));
    assert_eq!(after(|run| run.code.clear()), only(Verdict::Inconclusive, "registers", Undecided));
    assert_eq!(judged(&BenchReport::new(Default::default()), &run(1.0, 0.0)).0, Verdict::Inconclusive);
}

#[test]
fn a_kernel_that_lost_its_timing_decides_the_comparison() {
    let refused = |verdict| {
        after(|run| {
            run.timings.clear();
            run.add_untimed(Untimed {
                name: "a/b/c".into(),
                backend: "cpu".into(),
                verdict,
                reason: String::new(),
            });
        })
    };
    assert_eq!(refused(Verdict::Fail), only(Verdict::Fail, "seconds", Broken));
    assert_eq!(refused(Verdict::Pass), only(Verdict::Inconclusive, "seconds", Undecided));
}

#[test]
fn each_count_is_gated_even_on_other_hardware() {
    let regressed = |figure| only(Verdict::Fail, figure, Regressed);
    assert_eq!(after(|run| run.counters[0].sectors_read = 1051), regressed("sectors_read"));
    assert_eq!(after(|run| run.counters[0].sectors_written = 1), regressed("sectors_written"));
    assert_eq!(after(|run| run.counters[0].bank_conflicts = 11), regressed("bank_conflicts"));
    assert_eq!(after(|run| run.code[0].registers = 41), regressed("registers"));
    assert_eq!(after(|run| run.code[0].local_bytes = 8), regressed("local_bytes"));
    assert_eq!(
        after(|run| (run.counters[0].entries[0], run.code[0].entry, run.code[0].local_bytes) =
            ("new".into(), "new".into(), 8)),
        regressed("local_bytes")
    );
    let slight = after(|run| {
        (run.counters[0].sectors_read, run.counters[0].bank_conflicts, run.code[0].registers) =
            (1050, 10, 40);
    });
    assert_eq!(slight, (Verdict::Pass, Vec::new()));
    let elsewhere =
        after(|run| (run.timings[0].platform.threads, run.counters[0].sectors_read) = (Some(9), 2000));
    assert_eq!(elsewhere.0, Verdict::Fail);
}

#[test]
fn only_an_estimate_says_that_a_counted_kernel_is_slower_or_faster() {
    let estimated = |seconds, registers| {
        let estimate =
            CaseEstimate { name: "hc/post/v4.bf16".into(), seconds, registers, ..CaseEstimate::default() };
        BenchReport { estimates: vec![estimate], ..run(1.0, 0.0) }
    };
    let against_one = |new| judged(&estimated(1.0, Some(32)), &new);
    let figure = |verdict, outcome| only(verdict, Change::ESTIMATE, outcome);
    assert_eq!(against_one(estimated(1.06, Some(32))), figure(Verdict::Fail, Regressed));
    assert_eq!(against_one(estimated(0.9, Some(40))), figure(Verdict::Pass, Improved));
    assert_eq!(against_one(estimated(1.04, Some(32))), (Verdict::Pass, Vec::new()));
    assert_eq!(against_one(estimated(0.9, None)), figure(Verdict::Inconclusive, Undecided));
    assert_eq!(against_one(run(1.0, 0.0)), figure(Verdict::Inconclusive, Undecided));
    let of_an_older_release = judged(&run(1.0, 0.0), &estimated(1.0, None));
    assert_eq!(of_an_older_release, figure(Verdict::Pass, Added));
}

#[test]
fn a_peer_is_not_gated() {
    for peer in ["torch", "candle", "ggml"] {
        let [old, new] = [1.0, 9.0].map(|seconds| {
            let mut run = run(seconds, 0.0);
            run.timings[0].platform.backend = peer.into();
            run
        });
        assert_eq!(judged(&old, &new), (Verdict::Pass, Vec::new()), "{peer}");
    }
}

#[test]
fn only_the_kernels_of_the_selected_cases_are_gated() {
    let mut new = run(1.0, 0.0);
    new.counters.push(CaseCounters {
        name: "other".into(),
        entries: vec!["other_bf16".into()],
        ..Default::default()
    });
    new.code.push(KernelCode { entry: "other_fp16".into(), local_bytes: 8, ..Default::default() });
    let verdict = |filter: &str| {
        let selection = Selection::new(&[filter.to_owned()], false, &[]).unwrap();
        compare([&run(1.0, 0.0), &new], Default::default(), &selection, 0.05).unwrap().verdict
    };
    assert_eq!([verdict("a/b"), verdict("emulator")], [Verdict::Pass, Verdict::Fail]);
}
