//! A launch goes on after a hazard, and fails unless a waiver names it.

use dsconform_emulator::{Emulator, FaultKind, HazardKind, LaunchError, Waiver};
use serde_json::json;

use crate::Program;
use crate::hopper::{CLUSTER_SYNC, block, pair};

const FENCE: &str = "fence.proxy.async.shared::cta;";
const COMMIT: &str = "cp.async.bulk.commit_group;";
const WAIT: &str = "cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;";

/// One thread stores four words in bulk, on PTX line 11.
fn bulk_store(before: &str, after: &str) -> Program {
    let copy = "cp.async.bulk.global.shared::cta.bulk_group [%out], [tile], 16;";
    Program::hopper(1, &format!("st.shared.v4.b32 [tile], {{1, 2, 3, 4}}; {before}\n{copy} {after}"))
}

fn waiver(hazard: &str, at: &str) -> Waiver {
    serde_json::from_value(json!({"hazard": hazard, "at": at, "reason": "it is\n safe"})).unwrap()
}

/// The hazards that fail `program`, the remarks, and the first words of its output.
fn run(program: &Program, waivers: &[Waiver]) -> (Vec<HazardKind>, Vec<String>, Vec<u32>) {
    let mut emulator = Emulator::new(program.options);
    emulator.waive(waivers.to_vec());
    let (result, words) = program.run_on(&mut emulator);
    let failing = match result {
        Ok(_) => Vec::new(),
        Err(LaunchError::Hazards { hazards, counters }) => {
            assert!(counters.warp_instructions > 0);
            hazards.iter().map(|hazard| hazard.kind).collect()
        }
        Err(error) => panic!("{error}"),
    };
    (failing, emulator.remarks(), words[..4].to_vec())
}

#[test]
fn a_launch_ends_with_its_values_and_every_hazard() {
    let (failing, remarks, words) = run(&bulk_store("", ""), &[]);
    assert_eq!(failing, [HazardKind::MissingProxyFence, HazardKind::ExitDuringCopy]);
    assert_eq!((remarks.len(), words), (0, vec![1, 2, 3, 4]));
}

#[test]
fn an_exit_during_a_store_is_a_notice_only_if_the_store_is_committed() {
    let (failing, remarks, words) = run(&bulk_store(FENCE, COMMIT), &[]);
    assert_eq!((failing, words), (vec![], vec![1, 2, 3, 4]));
    assert!(remarks.len() == 1 && remarks[0].contains("PTX line 11 (`exit-during-store`)"), "{remarks:?}");
    assert_eq!(run(&bulk_store(FENCE, ""), &[]).0, [HazardKind::ExitDuringCopy]);
    assert!(run(&bulk_store(FENCE, WAIT), &[]).1.is_empty());
    let overwritten = bulk_store(FENCE, &format!("{COMMIT} st.shared.b32 [tile], 9;")).run();
    assert!(matches!(overwritten, Err(LaunchError::Fault(fault)) if fault.kind == FaultKind::Race));
    let load =
        "@%p0 cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [tile], [%in], 16, [full];";
    assert_eq!(run(&block(&format!("{load} {COMMIT}")), &[]).0, [HazardKind::ExitDuringCopy]);
}

#[test]
fn a_peer_must_have_started_and_not_exited() {
    let store = "st.shared::cluster.u32 [%r10], %t;";
    assert_eq!(run(&pair(store), &[]).0, [HazardKind::PeerExited]);
    let early = pair(&format!("{store} {CLUSTER_SYNC}"));
    let early = Program { source: early.source.replacen(CLUSTER_SYNC, "", 1), ..early };
    assert_eq!(run(&early, &[]).0, [HazardKind::PeerNotStarted]);
}

#[test]
fn a_barrier_that_has_completed_says_nothing_to_a_warp_that_does_not_wait() {
    // Each block sleeps until the other has long arrived.
    let arrive = format!("barrier.cluster.arrive; {}", "nanosleep.u32 1000;".repeat(200));
    let (store, wait) = ("st.shared::cluster.u32 [%r10], %t;", "barrier.cluster.wait;");
    let hazards = |steps: [&str; 2]| {
        let program = pair(&format!("{arrive} {} {CLUSTER_SYNC}", steps.concat()));
        run(&Program { source: program.source.replacen(CLUSTER_SYNC, "", 1), ..program }, &[]).0
    };
    assert_eq!(hazards([store, wait]), [HazardKind::PeerNotStarted]);
    assert_eq!(hazards([wait, store]), []);
}

#[test]
fn a_thread_arrives_again_only_once_it_knows_that_the_phase_has_ended() {
    let arrive = "barrier.cluster.arrive;";
    let sleep = "nanosleep.u32 1000;".repeat(200);
    let twice = |between: &str| pair(&format!("{arrive} {between} {CLUSTER_SYNC}")).run();
    for between in ["", &sleep, "bar.sync 0;"] {
        let Err(LaunchError::Fault(fault)) = twice(between) else { panic!("no fault after `{between}`") };
        assert!(fault.to_string().contains("arrives at the cluster's barrier again"), "{fault}");
    }
    twice("barrier.cluster.wait;").unwrap();
    twice("setp.lt.u32 %p3, %t, 32; @%p3 barrier.cluster.wait; bar.sync 0;").unwrap();
    // A block on its own is its whole cluster.
    block(&format!("{arrive} bar.sync 0; {CLUSTER_SYNC}")).run().unwrap();
}

#[test]
fn the_next_phase_must_follow_each_warps_wait() {
    let arrive = "@%p0 mbarrier.arrive.shared.b64 _, [full];";
    let wait = "{ again: mbarrier.try_wait.parity.shared.b64 %p1, [full], 0; @!%p1 bra again; }";
    // The other warps have long seen the first phase when the sleeper ends the second, but nothing makes that so.
    let sleep = "@%p0 nanosleep.u32 1000;".repeat(200);
    let hazards = |between: &str| run(&block(&format!("{arrive} {wait} {between} {arrive}")), &[]).0;
    assert_eq!(hazards(&sleep), [HazardKind::MissedPhase]);
    assert_eq!(hazards("bar.sync 0;"), []);
    assert_eq!(hazards("barrier.cluster.arrive.relaxed; barrier.cluster.wait;"), []);
}

#[test]
fn a_waiver_covers_one_hazard_at_one_line() {
    let program = bulk_store("", WAIT);
    let (failing, remarks, _) = run(&program, &[waiver("missing-proxy-fence", "ptx:11")]);
    assert_eq!(failing, []);
    assert_eq!(remarks, ["The hazard `missing-proxy-fence` at ptx:11 occurred, and is waived: it is safe"]);
    for idle in [waiver("missing-proxy-fence", "ptx:10"), waiver("exit-during-copy", "ptx:11")] {
        let (failing, remarks, _) = run(&program, &[idle]);
        assert!(failing == [HazardKind::MissingProxyFence] && remarks[0].ends_with("matched nothing."));
    }
}

#[test]
fn a_waiver_names_the_source_line_or_a_call_that_it_is_inlined_into() {
    let lines = "\n.loc 1 40 2\n.loc 2 7 3, function_name f, inlined_at 1 40 2\n.loc 2 9 1, function_name g, inlined_at 2 7 3";
    let mut program = bulk_store(lines, WAIT);
    program.source += "\n.file 1 \"/src/gemm.cu\"\n.file 2 \"/src/copy.cuh\"";
    let error = program.run().unwrap_err().to_string();
    assert!(error.contains("(/src/copy.cuh:9, inlined at /src/gemm.cu:40)"), "{error}");
    let is_covered = |at| run(&program, &[waiver("missing-proxy-fence", at)]).0.is_empty();
    assert!(["gemm.cu:40", "./src/gemm.cu:40", "copy.cuh:7", "copy.cuh:9"].into_iter().all(is_covered));
    assert!(!["mm.cu:40", "gemm.cu:9", "other/gemm.cu:40", "/:40", "ptx:14"].into_iter().any(is_covered));
}

#[test]
fn a_waived_hazard_hides_no_race() {
    let unordered = "mov.u32 %r1, %t; st.shared.u32 [%slot], %r1; setp.eq.u32 %p0, %t, 0;
        @%p0 cp.async.bulk.global.shared::cta.bulk_group [%out], [tile], 256;";
    for program in Program::hopper(64, unordered).seeds() {
        let mut emulator = Emulator::new(program.options);
        emulator.waive(vec![waiver("missing-proxy-fence", "ptx:11"), waiver("uninitialized-read", "ptx:11")]);
        let result = program.run_on(&mut emulator).0;
        assert!(matches!(result, Err(LaunchError::Fault(fault)) if fault.kind == FaultKind::Race));
    }
}

#[test]
fn a_waived_read_of_nothing_gives_poison() {
    let program = Program::new(1, "ld.shared.u32 %r0, [tile];\nst.global.u32 [%out], %r0;");
    let Err(LaunchError::Fault(fault)) = program.run() else { panic!("the read went unreported") };
    assert_eq!((fault.kind, fault.location.ptx_line), (FaultKind::Uninitialized, 10));
    let (failing, remarks, words) = run(&program, &[waiver("uninitialized-read", "ptx:10")]);
    assert!(failing.is_empty() && remarks[0].contains("is waived") && words[0] == u32::MAX);
}

#[test]
fn a_waiver_needs_a_hazard_a_line_and_a_reason() {
    for (waiver, words) in [
        (json!({"hazard": "race", "at": "a.cu:1", "reason": "x"}), "missing-proxy-fence"),
        (json!({"hazard": "peer-exited", "at": "a.cu", "reason": "x"}), "one line"),
        (json!({"hazard": "peer-exited", "at": "a.cu:1-9", "reason": "x"}), "one line"),
        (json!({"hazard": "peer-exited", "at": "a.cu:1", "reason": " "}), "needs a `reason`"),
        (json!({"hazard": "peer-exited", "at": "a.cu:1"}), "`reason`"),
    ] {
        let error = serde_json::from_value::<Waiver>(waiver).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
}
