//! Our own `add_norm.ptx`, launched from a manifest as a stranger's would be.

use super::{assert_says, case, cases, common, with_candidate};

const LAUNCH: &str = include_str!("add_norm_launch.toml");

pub fn manifest() -> String {
    let ptx = concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/ptx/add_norm.ptx");
    format!("op = 'fp16/add_norm'\ncuda = '{ptx}'\ndevice = 'emulator'\n{LAUNCH}")
}

#[test]
fn a_sound_launch_passes_every_case_and_alone_is_run() {
    let run = with_candidate("check", &manifest(), &[]);
    let chosen = cases(&run).iter().filter(|case| case["shape"].is_null()).count();
    assert_eq!((run.code, chosen), (0, 36), "{}", run.stderr);
    assert!(cases(&run).len() > 2 * chosen);
    assert!(cases(&run).iter().all(|case| case["backend"] == "candidate"));
    assert_says(&run.json["notes"], "emulated A100");
}

#[test]
fn a_wrong_argument_is_named_and_can_be_replayed() {
    let run = with_candidate("check", &manifest().replace("'epsilon'", "0"), &["small-activations.bf16"]);
    assert_eq!(run.code, 1);
    assert_says(&cases(&run)[0]["diagnosis"][0]["fault"], "epsilon");
    assert_says(
        &cases(&run)[0]["replay"],
        "small-activations.bf16 --candidate own.toml --device emulator --seed 0",
    );
}

#[test]
fn a_grid_that_is_too_large_or_too_small_fails() {
    for (grid, words) in [("'tokens + 1'", "`x`"), ("'tokens - 1'", "never written")] {
        let run = with_candidate("check", &manifest().replace("'tokens'", grid), &["v2-lite.bf16"]);
        assert_eq!(run.code, 1);
        assert_says(&cases(&run)[0], words);
    }
}

#[test]
fn failures_of_one_kind_are_pointed_out_and_can_be_declared_away() {
    let contiguous = manifest().replace("'x.strides[0]'", "'hidden'");
    let run = with_candidate("check", &contiguous, &["wide", "narrow", "--no-diagnosis"]);
    assert_eq!((run.code, &case(&run, "narrow.bf16")["verdict"]), (1, &"pass".into()));
    assert_says(&run.json["notes"], "fails every case with `strided`, and no other");

    let run =
        with_candidate("check", &format!("supports = 'not strided'\n{contiguous}"), &["wide", "narrow"]);
    assert_eq!((run.code, run.json["skipped"].as_array().unwrap().len()), (0, 9));
    assert_eq!(run.json["skipped"][0]["reason"], "the kernel needs not strided");
}

#[test]
fn a_candidate_that_runs_no_case_gives_no_verdict() {
    let never = format!("supports = 'hidden > 99999'\n{}", manifest());
    assert_eq!(with_candidate("check", &never, &["narrow", "--backend", "cpu"]).code, 2);
    assert_eq!(with_candidate("check", &manifest(), &["hc/head/narrow", "--backend", "cpu"]).code, 2);
    assert_eq!(common::dsconform(&["check", "--backend", "candidate"]).code, 2);
}

#[test]
fn arguments_that_do_not_fit_give_no_verdict() {
    let table = [
        ("{ u32 = 'hidden' }", "{ u64 = 'hidden' }", "argument 1 has"),
        ("{ u32 = 'hidden' }", "'hidden'", "needs its type"),
        ("{ u32 = 'hidden' }", "{ u32 = 'epsilon' }", "real number"),
        ("{ u32 = 'hidden' }", "{ u8 = 'hidden' }", "does not fit in 8 bits"),
        ("{ u32 = 'hidden' }", "{ u32 = 'x' }", "not a pointer"),
        ("args = [", "args = [1, ", "takes 1 arguments"),
        ("'tokens'", "'tokens / 2'", "not a whole number"),
        ("add_norm_{{", "add_{{", "no entry"),
    ];
    for (correct, broken, words) in table {
        let run = with_candidate("check", &manifest().replace(correct, broken), &["v2-lite.bf16"]);
        assert_eq!(run.code, 2, "{broken}");
        assert_says(&cases(&run)[0]["message"], words);
    }
}

#[test]
fn its_counters_are_gated_and_belong_to_it() {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in [("old.toml", manifest()), ("new.toml", format!("{}{LAUNCH}", manifest()))] {
        std::fs::write(folder.path().join(name), text).unwrap();
    }
    let run = |arguments: &[&str]| common::dsconform_in(folder.path(), arguments);
    let old = run(&["bench", "--candidate", "old.toml"]);
    assert_eq!((old.code, &old.json["counters"][0]["candidate"]), (0, &true.into()), "{}", old.json);
    assert_eq!(old.json["timings"], serde_json::json!([]));
    let estimate = |key: &str| old.json["estimates"][0][key].as_f64().unwrap();
    assert!(estimate("seconds") > estimate("lower_bound_seconds") && estimate("lower_bound_seconds") > 0.0);
    std::fs::write(folder.path().join("old.json"), old.json.to_string()).unwrap();
    assert_eq!(run(&["bench", "--candidate", "old.toml", "--against", "old.json"]).code, 0);
    let twice = run(&["bench", "--candidate", "new.toml", "--against", "old.json"]);
    assert_eq!(twice.code, 1);
    assert_says(&twice.json["comparison"], "sectors_read");
    assert_eq!(run(&["bench", "compare", "--paired", "old.toml", "new.toml"]).code, 1);
    assert_eq!(run(&["bench", "compare", "--paired", "old.toml", "old.toml"]).code, 0);
}

#[test]
fn a_kernel_that_fails_is_not_counted() {
    let run = with_candidate("bench", &manifest().replace("'x_scale'", "1"), &[]);
    assert_eq!((run.code, &run.json["counters"]), (1, &serde_json::json!([])));
}
