//! `selftest`. The times here are the mock's inventions.

use serde_json::{Value, json};

use super::{Machine, assert_says, mock};

fn saved(machine: &Machine) -> Value {
    serde_json::from_slice(&std::fs::read(machine.path("out/selftest.json")).unwrap()).unwrap()
}

#[test]
fn on_a_gpu_it_checks_probes_times_and_compares() {
    let machine = Machine::new();
    let run = machine.run(&["selftest", "routing", "-o", "out"]);
    assert_eq!((run.code, &run.json), (0, &saved(&machine)), "{}", run.json);
    assert_says(&run.json["gpu"], "Mock (sm_90, 132 SMs), driver 550.54 for CUDA 12.4");
    assert!(
        run.json["rehearsal"].is_null() && run.list("steps").iter().all(|step| step["unfinished"].is_null())
    );

    let [kernel] = run.list("kernels") else { panic!("{}", run.json) };
    assert!(kernel["backend"] == "gpu" && kernel["passed"].as_u64() > Some(20), "{kernel}");
    let integers = &run.list("probes")[0];
    assert_eq!((&integers["operands"], &integers["exact"]), (&json!("integers"), &integers["results"]));
    assert_says(&run.json["probes"], "wgmma.m64n64k32.e4m3");
    assert_eq!(run.list("distances")[0]["op"], "routing/topk");
    let first = &run.list("timings")[0];
    assert_eq!(first["name"], "routing/topk/v3-decode-32-tokens.fp32", "what has a target comes first");
    assert_eq!((first["seconds"].as_f64().unwrap() * 1e6).round(), 3.0);
    assert!(run.list("timings").len() > 1);
}

#[test]
fn a_kernel_that_fails_is_not_timed() {
    let machine = Machine::new().with(mock::MISBEHAVE, "fault:indexer_hadamard_fp16");
    let run = machine.run(&["selftest", "indexer/hadamard", "-o", "out"]);
    assert_eq!((run.code, run.list("timings").len()), (1, 0), "{}", run.json);
    assert_says(&run.list("kernels")[0]["failures"], "ILLEGAL_ADDRESS");
    assert_says(&run.json["untimed"], "has not passed");
}

#[test]
fn the_time_limit_ends_a_hung_step_and_denies_a_pass() {
    let machine = Machine::new().with(mock::MISBEHAVE, "hang:indexer_hadamard_bf16");
    let run = machine.with("DSCONFORM_GPU_TIMEOUT", "3600").run(&[
        "selftest",
        "indexer/hadamard",
        "-o",
        "out",
        "--seconds",
        "8",
    ]);
    assert_eq!((run.code, &run.list("steps")[0]["unfinished"]), (2, &json!("its time ran out")));
}

#[test]
fn a_rehearsal_says_so_and_measures_nothing() {
    let machine = Machine::new();
    let run = machine.run(&["selftest", "indexer/hadamard", "-o", "out", "--device", "emulator"]);
    assert_eq!((run.code, machine.logged("context")), (0, 0), "{}", run.json);
    assert!(run.json["gpu"].is_null() && run.json["rehearsal"].is_string());
    assert_eq!((run.list("steps").len(), &run.list("kernels")[0]["backend"]), (2, &json!("emulator")));
    assert!(["probes", "timings", "distances"].iter().all(|key| run.list(key).is_empty()));
    let text = std::fs::read_to_string(machine.path("out/selftest.txt")).unwrap();
    assert!(text.starts_with("Rehearsal on the emulator"), "{text}");
}

#[test]
fn a_filter_that_selects_nothing_is_an_error() {
    let run = Machine::new().run(&["selftest", "mla/decod", "-o", "out"]);
    assert_eq!(run.code, 2);
    assert_says(&run.json["error"], "`mla/decod` is not an area or an operation");
}
