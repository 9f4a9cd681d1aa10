//! `check` on the GPU's backend.

use std::process::Stdio;
use std::time::Duration;

use super::{Machine, Run, assert_says, mock};

const NARROW: [&str; 4] = ["check", "hc/post/narrow", "--backend", "gpu"];

/// The case in fp16 lies between those in bf16 and fp32, which must pass.
#[track_caller]
fn assert_costs_one_case(run: &Run, verdict: &str, words: &str) {
    let verdicts = Vec::from_iter(run.list("cases").iter().map(|case| case["verdict"].as_str().unwrap()));
    assert_eq!(verdicts, ["pass", verdict, "pass"], "{}", run.json);
    assert_says(&run.list("cases")[1]["message"], words);
}

fn misbehaving(how: &str) -> Machine {
    Machine::new().with(mock::MISBEHAVE, format!("{how}:hc_post_fp16"))
}

fn narrow_cases(machine: &Machine) -> Run {
    let cases = ["bf16", "fp16", "fp32"].map(|dtype| format!("hc/post/narrow.{dtype}"));
    machine.run(&["check", &cases[0], &cases[1], &cases[2], "--backend", "gpu"])
}

#[test]
fn all_cases_share_one_context_and_one_copy_of_their_module() {
    let machine = Machine::new();
    let run = machine.run(&[&NARROW[..], &["--tier", "full"]].concat());
    assert!(run.code == 0 && run.list("cases").len() >= 3, "{}", run.json);
    assert_eq!((machine.logged("context"), machine.logged("module sm_80")), (1, 1));
}

#[test]
fn every_hopper_kernel_gets_its_parameters_and_tensor_maps() {
    let cases = [
        "mla/decode/sm90a/16-heads-ragged.bf16",
        "mla/prefill/sm90a/ragged.bf16",
        "moe/matmul/sm90a/fp8-ragged.fp16",
        "indexer/scores/sm90a/ragged.bf16",
        "indexer/topk/sm90a/v3.2.fp32",
    ];
    let machine = Machine::new();
    let run = machine.run(&[&["check", "--backend", "gpu"], &cases[..]].concat());
    assert_eq!(
        (run.code, run.list("cases").len(), machine.logged("module sm_90a")),
        (0, 5, 5),
        "{}",
        run.json
    );
}

#[test]
fn a_sticky_error_fails_one_case() {
    let machine = misbehaving("fault");
    let run = narrow_cases(&machine);
    assert_costs_one_case(&run, "fail", "CUDA_ERROR_ILLEGAL_ADDRESS from hc_post_fp16");
    assert_eq!((run.code, machine.logged("context")), (1, 2));
}

#[test]
fn a_hang_leaves_one_case_without_a_verdict() {
    let run = narrow_cases(&misbehaving("hang").with("DSCONFORM_GPU_TIMEOUT", "5"));
    assert_costs_one_case(&run, "inconclusive", "within 5 s: hc_post_fp16 hangs");
    assert_eq!(run.code, 2);
}

#[test]
fn a_crash_of_the_driver_leaves_one_case_without_a_verdict() {
    assert_costs_one_case(&narrow_cases(&misbehaving("crash")), "inconclusive", "exit status: 70");
}

#[test]
fn a_module_that_always_hangs_is_given_up() {
    let machine = misbehaving("hang").with("DSCONFORM_GPU_TIMEOUT", "1");
    let cases = dsconform_conformance::op_named("hc/post").unwrap().cases();
    let names = cases.iter().map(|case| case.name.as_str()).filter(|name| name.ends_with(".fp16")).take(6);
    let run = machine.run(&Vec::from_iter(["check", "--backend", "gpu"].into_iter().chain(names)));
    assert_eq!(machine.logged("context"), 6, "the last case has a context, but launches nothing");
    assert_eq!(run.code, 2, "{}", run.json);
    assert_says(&run.json["cases"], "timed out 5 times in a row");
}

#[test]
fn a_module_that_does_not_compile_shows_the_log_and_is_tried_once() {
    let machine = misbehaving("reject");
    let run = machine.run(&NARROW);
    assert_eq!((run.code, machine.logged("module sm_80")), (2, 1));
    assert_says(
        &run.list("cases")[2]["message"],
        "hc_post.ptx: CUDA cannot compile the PTX: CUDA_ERROR_INVALID_PTX",
    );
    assert_says(&run.list("cases")[2]["message"], "line 1; error   : hc_post_fp16 is rejected");
}

#[test]
fn a_timeout_that_is_no_number_is_named() {
    let run = Machine::new().with("DSCONFORM_GPU_TIMEOUT", "soon").run(&NARROW);
    assert_eq!(run.code, 2);
    assert_says(&run.json["cases"], "must be a whole number of seconds");
}

#[test]
fn a_hung_worker_does_not_outlive_a_killed_command() {
    let machine = Machine::new().with(mock::MISBEHAVE, "hang:hc_post_bf16");
    let mut command = machine.command(&NARROW).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    while machine.logged("module sm_80") == 0 {
        assert!(command.try_wait().unwrap().is_none());
        std::thread::sleep(Duration::from_millis(20));
    }
    // The launch follows the load at once.
    std::thread::sleep(Duration::from_millis(500));
    command.kill().unwrap();
    // The worker shares the pipe, so this returns only when it is gone.
    assert!(!command.wait_with_output().unwrap().status.success());
}

#[test]
fn an_ampere_gpu_skips_hopper_kernels() {
    let run =
        Machine::new().with(mock::CARD, "a100").run(&["check", "sm90a/ragged.bf16", "--backend", "gpu"]);
    assert_eq!((run.code, run.list("cases").len()), (2, 0));
    assert_says(&run.json["skipped"], "Hopper");
}
