//! A C program against the stand-ins. `python/tests/test_card.py` has torch, Triton and nvcc's programs.
#![cfg(target_os = "linux")]

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use dsconform_emulator::Card;
use dsconform_runtime::{Settings, Summary, run_emulated};

fn run_with(settings: Settings, job: &str) -> (u8, Summary) {
    static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| {
        let program =
            Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("stand-ins-{}", std::process::id()));
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/program.c");
        let built = Command::new("cc").args(["-D_GNU_SOURCE", source, "-ldl", "-o"]).arg(&program).status();
        assert!(built.unwrap().success());
        program
    });
    let mut command = Command::new(&*PROGRAM);
    command.arg(job);
    run_emulated(command, &settings).unwrap()
}

fn run(job: &str) -> (u8, Summary) {
    run_with(Settings::default(), job)
}

#[test]
fn a_kernel_follows_pointers_in_structures_and_tables() {
    let (code, summary) = run("right");
    assert_eq!((code, summary.faults.len(), summary.gaps.len()), (7, 0, 0), "{summary}");
    let row = summary.to_string().lines().nth(1).unwrap().to_owned();
    assert_eq!(Vec::from_iter(row.split_whitespace().take(2)), ["twice", "2"]);
}

#[test]
fn a_fault_is_reported_although_the_program_ignores_it() {
    let (code, summary) = run("overrun");
    assert_eq!(code, 0);
    assert!(summary.faults[0].contains("twice.cu:7") && summary.faults[0].contains("offset 12"), "{summary}");
}

#[test]
fn freed_and_pageable_memory_are_out_of_bounds() {
    for job in ["freed", "pageable"] {
        assert!(run(job).1.faults[0].contains("out-of-bounds"), "{job}");
    }
    let (code, summary) = run("registered");
    assert_eq!((code, summary.faults.len(), summary.kernels.len()), (0, 0, 1), "{summary}");
}

#[test]
fn much_shared_memory_must_be_asked_for() {
    let (code, summary) = run("shared");
    assert_eq!((code, summary.refused.len(), summary.kernels.len()), (0, 1, 1), "{summary}");
}

#[test]
fn a_graph_runs_only_when_it_is_launched() {
    let (code, summary) = run("graph");
    assert_eq!((code, summary.gaps.len()), (0, 0), "{summary}");
}

#[test]
fn streams_race_unless_something_orders_them() {
    let racy = ["", "default", "blocking", "early wait", "early host", "graph early wait"];
    let sound = ["default blocking", "late wait", "late host", "graph late wait", "apart"];
    for between in racy.iter().chain(&sound) {
        let (code, summary) = run(&format!("streams {between}"));
        assert_eq!((code, summary.gaps.len()), (0, 0), "{between}: {summary}");
        assert_eq!(summary.faults.is_empty(), sound.contains(between), "{between}: {summary}");
    }
    let (_, summary) = run("streams default");
    let words =
        "4 bytes at offset 0 of `allocation 1` (12 bytes), in no order with `twice` on the default stream";
    assert!(summary.faults[0].contains(words), "{summary}");
}

#[test]
fn the_host_may_not_change_what_a_pending_copy_reads() {
    assert_eq!(run("upload waited").1.faults, [""; 0]);
    let (_, summary) = run("upload");
    assert!(summary.faults[0].contains("the host writes 1 bytes at offset 4"), "{summary}");
}

#[test]
fn im2col_maps_are_checked_and_only_blackwell_has_wide_ones() {
    for (card, wide_fails) in [(Card::H100, 1), (Card::B200, 0)] {
        let (code, summary) = run_with(Settings { card, ..Settings::default() }, "im2col");
        assert_eq!((code, summary.refused.len(), summary.gaps.len()), (wide_fails, 1, 0), "{summary}");
        assert!(summary.refused[0].contains("1 to 1024 pixels"), "{summary}");
    }
}

#[test]
fn a_call_that_we_lack_is_a_gap_with_its_name() {
    let (_, summary) = run("texture");
    assert!(summary.faults.is_empty() && summary.gaps[0].contains("`cudaCreateTextureObject`"), "{summary}");
}

#[test]
fn a_kernel_past_the_step_limit_gets_no_verdict() {
    let (_, summary) = run_with(Settings { step_limit: 2, ..Settings::default() }, "right");
    assert!(summary.faults.is_empty() && summary.gaps[0].contains("did not end"), "{summary}");
}

#[test]
fn the_program_sees_the_gpu_that_was_asked_for() {
    let major = |card| run_with(Settings { card, ..Settings::default() }, "capability").0;
    assert_eq!([Card::A100, Card::H100].map(major), [8, 9]);
}
