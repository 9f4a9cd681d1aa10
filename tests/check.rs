//! `dsconform check`, as a user runs it.

mod common;

use common::{Run, dsconform};
use dsconform_tensor::{DType, Tensor, TensorFile};

fn with_list(flag: &str, list: &[u8], arguments: &[&str]) -> Run {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("list.txt");
    std::fs::write(&path, list).unwrap();
    dsconform(&[&["check", flag, path.to_str().unwrap()], arguments].concat())
}

fn names(run: &Run) -> Vec<String> {
    run.json["cases"]
        .as_array()
        .unwrap()
        .iter()
        .map(|case| case["name"].as_str().unwrap().to_owned())
        .collect()
}

#[test]
fn every_area_passes_on_every_backend() {
    let run = dsconform(&["check"]);
    let cases = run.json["cases"].as_array().unwrap();
    let troubled = Vec::from_iter(cases.iter().filter(|case| case["verdict"] != "pass"));
    assert_eq!((run.code, &run.json["verdict"]), (0, &"pass".into()), "{troubled:#?}");
    for area in ["mla/", "rope/", "fp16/", "routing/", "hc/"] {
        for backend in ["golden", "reference", "emulator", "cpu"] {
            let covers = |case: &serde_json::Value| {
                case["backend"] == backend && case["name"].as_str().unwrap().starts_with(area)
            };
            assert!(cases.iter().any(covers), "{area} has no case on {backend}");
        }
    }
}

#[test]
fn an_area_filter_does_not_select_the_type_of_the_same_name() {
    let selected = names(&dsconform(&["check", "fp16", "--backend", "reference", "--backend", "cpu"]));
    assert!(selected.len() > 10 && selected.iter().all(|name| name.starts_with("fp16/")), "{selected:?}");
}

#[test]
fn nothing_to_run_is_never_a_pass() {
    for arguments in [
        &["check", "no-such-case"][..],
        &["check", "hc/law", "no-such-case"],
        &["check", "hc/post/narrow.bf16", "--backend", "reference", "--backend", "cpu"],
        &["check", "mla/decode/16-heads-ragged.fp32", "--backend", "emulator"],
        &["check", "rope/law/layouts-agree", "--shard", "2/2"],
        &["check", "--shard", "0/2"],
        &["check", "--backend", "abacus"],
    ] {
        let run = dsconform(arguments);
        assert_eq!((run.code, &run.json["verdict"]), (2, &"inconclusive".into()), "{arguments:?}");
    }
}

#[test]
fn an_unsupported_case_is_listed_as_skipped() {
    let run = dsconform(&["check", "mla/decode/4-queries-empty-splits.fp32", "--backend", "emulator,cpu"]);
    assert_eq!(run.json["skipped"][0]["backend"], "emulator");
    assert_eq!(run.json["cases"][0]["backend"], "cpu");
}

#[test]
fn shards_cover_the_selection_once() {
    let shard = |part| names(&dsconform(&["check", "routing/topk", "--backend", "cpu", "--shard", part]));
    let mut parts = [shard("1/3"), shard("2/3"), shard("3/3")].concat();
    let mut whole = shard("1/1");
    parts.sort();
    whole.sort();
    assert_eq!(parts, whole);
}

#[test]
fn a_seed_decides_the_result() {
    let run = |seed| {
        dsconform(&["check", "hc/post/narrow.bf16", "--backend", "cpu", "--seed", seed]).json["cases"].clone()
    };
    assert_eq!(run("5"), run("5"));
    assert_ne!(run("5"), run("6"));
}

#[test]
fn required_cases_must_run() {
    let list = b"\xef\xbb\xbf# the gate\r\nrope/law reference # both laws\r\n";
    assert_eq!(with_list("--require", list, &["rope/law"]).code, 0);
    assert_eq!(with_list("--require", list, &["rope/law", "--shard", "2/2"]).code, 0);
    assert_eq!(with_list("--require", list, &["rope/law/layouts-agree"]).code, 1);
    assert_eq!(with_list("--require", b"rope/law/removed", &["rope/law"]).code, 1);
    let skipped = "mla/decode/4-queries-empty-splits.fp32";
    assert_eq!(with_list("--require", skipped.as_bytes(), &[skipped]).code, 1);
    for unusable in [&b"# nothing"[..], b"rope/law emulater", b"\xff\x00"] {
        let run = with_list("--require", unusable, &["rope/law"]);
        assert!(run.code == 2 && run.stderr.contains("list.txt"), "{}", run.stderr);
    }
}

#[test]
fn an_expected_failure_that_passes_fails() {
    let run = with_list("--expect-fail", b"rope/law/layouts-agree # swapped halves", &["layouts-agree"]);
    assert_eq!(run.code, 1);
    assert!(run.json["cases"][0]["message"].as_str().unwrap().contains("swapped halves"));
    assert_eq!(with_list("--expect-fail", b"rope/law/layouts-agree", &["rope/law"]).code, 2);
    assert_eq!(with_list("--expect-fail", b"rope/law/removed # old", &["rope/law"]).code, 2);
}

#[test]
fn an_error_that_grew_since_the_baseline_fails() {
    let arguments = ["hc/post/narrow", "--backend", "cpu"];
    let mut earlier = dsconform(&[&["check"], &arguments[..]].concat()).json;
    let against = |earlier: &serde_json::Value, arguments: &[&str]| {
        with_list("--baseline", earlier.to_string().as_bytes(), arguments)
    };
    assert_eq!(against(&earlier, &arguments).code, 0);
    assert_eq!(against(&earlier, &["hc/head/narrow", "--backend", "cpu"]).code, 2, "nothing was compared");
    assert_eq!(against(&earlier, &["hc/post/narrow", "--seed", "1"]).code, 2, "the inputs differ");

    earlier["cases"][0]["typical_error"] = 0.1.into();
    let run = against(&earlier, &arguments);
    assert_eq!((run.code, &run.json["cases"][1]["verdict"]), (1, &"pass".into()));
    assert!(run.json["cases"][0]["message"].as_str().unwrap().starts_with("drift"));

    let run = with_list("--baseline", b"{}", &arguments);
    assert!(run.code == 2 && run.stderr.contains("list.txt: this is not the output"), "{}", run.stderr);
}

#[test]
fn a_saved_case_replays_and_a_broken_one_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("case.safetensors");
    let replay = |changes: &[(&str, &str)]| {
        let mut file = TensorFile::default();
        for name in ["inputs.x", "inputs.residual", "outputs.out", "outputs.residual_out"] {
            file.tensors.insert(name.to_owned(), Tensor::from_fn(DType::BF16, &[2, 8], |index| index as f64));
        }
        file.tensors.insert("inputs.weight".to_owned(), Tensor::from_fn(DType::BF16, &[8], |_| 1.0));
        let metadata = [
            ("format", "dsconform-case-1"),
            ("case", "fp16/add_norm/mine.bf16"),
            ("settings", r#"{"x_scale": 1, "residual_scale": 0.5, "epsilon": 1e-6}"#),
            ("row_gaps", r#"{"inputs.x": 8}"#),
        ];
        file.metadata
            .extend(metadata.iter().chain(changes).map(|(key, value)| (key.to_string(), value.to_string())));
        file.write(&path).unwrap();
        dsconform(&["check", "--replay", path.to_str().unwrap()])
    };
    let run = replay(&[]);
    assert_eq!(
        (run.code, names(&run)[..2].to_vec()),
        (0, vec!["fp16/add_norm/mine.bf16".to_owned(); 2]),
        "{}",
        run.json
    );
    for change in [
        ("format", "dsconform-case-2"),
        ("case", "abacus/add/mine"),
        ("settings", "[]"),
        ("row_gaps", r#"{"inputs.x": 18446744073709551615}"#),
    ] {
        let run = replay(&[change]);
        assert!(run.code == 2 && run.stderr.contains("case.safetensors"), "{change:?}: {}", run.stderr);
    }
    assert_eq!(replay(&[("settings", "{}")]).code, 2);
}

#[test]
fn faults_lists_what_it_caught() {
    let run = dsconform(&["faults", "comb-transposed"]);
    let fault = &run.json["faults"][0];
    assert_eq!((run.code, &fault["id"], &fault["caught"]), (0, &"comb-transposed".into(), &true.into()));
    assert_eq!(dsconform(&["faults", "no-such-fault"]).code, 2);
}

#[test]
fn mutants_of_a_kernel_are_caught() {
    let run = dsconform(&["ptx", "mutate", "hc_post", "--count", "15"]);
    let mutants = run.json["mutants"].as_array().unwrap();
    let has = |fate: &str| mutants.iter().any(|mutant| mutant["fate"] == fate);
    assert!(mutants.len() == 15 && has("judged") && has("sanitized") && !has("invalid"), "{}", run.json);
    assert_eq!(dsconform(&["ptx", "mutate", "no_such_kernel"]).code, 2);
}

#[test]
fn the_full_tier_adds_drawn_shapes() {
    let [quick, full] = ["quick", "full"].map(|tier| dsconform(&["check", "moe/combine", "--tier", tier]));
    assert_eq!((quick.code, full.code), (0, 0));
    assert!(names(&full).len() > names(&quick).len());
    // The generated cases go further in the full tier, and their names change with them.
    let is_generated = |name: &String| name.contains("/tokens-") || name.contains("/features-");
    let is_kept = |name: &String| is_generated(name) || names(&full).contains(name);
    assert!(names(&quick).iter().all(is_kept));
}

#[test]
fn a_peer_runs_when_it_is_named_and_built() {
    assert_eq!(dsconform(&["check", "hc/head", "--backend", "candle"]).code, 0);
    let torch = dsconform(&["check", "hc/head", "--backend", "torch"]);
    assert_eq!(torch.code, if cfg!(feature = "torch") { 0 } else { 2 });
    let ggml = dsconform(&["check", "indexer/scores", "--backend", "ggml"]);
    assert_eq!(ggml.code, if cfg!(feature = "ggml") { 0 } else { 2 });
}

#[test]
fn the_environment_picks_an_instruction_set_that_the_processor_has() {
    let check = |set: &str, filters: &[&str]| {
        let mut command = assert_cmd::cargo::cargo_bin_cmd!();
        command
            .env("DSCONFORM_INSTRUCTION_SET", set)
            .args(["check", "--backend", "cpu"])
            .args(filters)
            .assert()
    };
    check("Portable BF16", &["mla/decode", "moe/matmul", "indexer/scores"]).success();
    let refused = check("AVX-9", &["hc/post"]).code(2);
    let text = String::from_utf8_lossy(&refused.get_output().stdout);
    assert!(text.contains("DSCONFORM_INSTRUCTION_SET is \"AVX-9\"") && text.contains("portable"), "{text}");
}
