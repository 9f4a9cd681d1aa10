//! `dsconform check`, as a user runs it.

mod common;

use common::{Run, dsconform};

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
    let (mut parts, mut whole) = ([shard("1/3"), shard("2/3"), shard("3/3")].concat(), shard("1/1"));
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
