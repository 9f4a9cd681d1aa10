//! `dsconform report`, as a user runs it.

mod browser;
#[path = "../common/mod.rs"]
mod common;
mod formats;
#[path = "../common/model.rs"]
mod model;
mod results;

use common::dsconform;
use results::Results;
use serde_json::json;

const ROUTER: [&str; 4] = ["check", "routing/topk/v3", "--backend", "cpu"];

#[test]
fn shards_merge_into_the_whole_and_a_missing_one_is_no_pass() {
    let results = Results::new();
    for (name, flags) in [
        ("1", &["--shard", "1/3"][..]),
        ("2", &["--shard", "2/3"]),
        ("3", &["--shard", "3/3"]),
        ("seed", &["--shard", "3/3", "--seed", "1"]),
        ("filter", &["--shard", "3/3", "hc/post"]),
        ("half", &["--shard", "2/2"]),
    ] {
        results.save(name, &[&ROUTER[..], flags].concat());
    }
    let merged = results.run(&["report", "3", "1", "2", "1", "-o", "out"]);
    let whole = dsconform(&ROUTER);
    let count = |check: &serde_json::Value| check["cases"].as_array().unwrap().len();
    assert_eq!((merged.code, count(&merged.json["results"][0])), (0, count(&whole.json)));
    assert_eq!(results.run(&["report", "out/report.json"]).json, merged.json);

    results.write("empty", "");
    results.write("error", &dsconform(&["check", "no-such-case"]).json.to_string());
    results.write("cut", &results.read("3")[..200]);
    for third in ["1", "seed", "filter", "half", "empty", "error", "cut", "absent"] {
        let run = results.run(&["report", "1", "2", third, "-o", "out"]);
        assert!(
            run.code == 2 && run.json["problems"].to_string().contains("lacks shard 3 of 3"),
            "{third}: {}",
            run.json["problems"]
        );
        assert!(results.read("out/junit.xml").contains("<error"), "{third}");
        assert_eq!(results.run(&["report", "out/report.json"]).code, 2, "{third}");
    }
    assert_eq!(results.run(&["report", "1", "2", "3", "empty"]).code, 2);

    // A failure counts whatever the file says of itself, and is not undone by a second try.
    results.edit("3", "failed", |check| check["cases"][0]["verdict"] = "fail".into());
    assert_eq!(results.run(&["report", "failed"]).code, 1);
    assert_eq!(results.run(&["report", "1", "2", "failed", "3"]).code, 1);
}

#[test]
fn layers_merge_into_the_whole_and_a_missing_one_is_no_pass() {
    let results = Results::with_models();
    for (name, model, layers) in
        [("a", "model", "..1"), ("b", "model", "1.."), ("c", "copy", "..1"), ("d", "copy", "1..")]
    {
        results.save(name, &["validate", model, "--golden", "golden", "--layers", layers]);
    }
    let merged = results.run(&["report", "b", "a"]);
    let whole = results.run(&["validate", "model", "--golden", "golden"]);
    let names = |run: &serde_json::Value| {
        Vec::from_iter(run["stages"].as_array().unwrap().iter().map(|own| own["name"].clone()))
    };
    assert_eq!((merged.code, names(&merged.json["results"][0])), (0, names(&whole.json)));
    for parts in [
        &["a"][..],
        &["b"],
        &["a", "a"],
        &["c", "b"],
        &["a", "--layers", "0..2"],
        &["a", "b", "--layers", "50.."],
    ] {
        assert_eq!(results.run(&[&["report"], parts].concat()).code, 2, "{parts:?}");
    }
    assert_eq!(results.run(&["report", "a", "--layers", "0..1"]).code, 0);
    let failed = results.run(&["report", "d", "c"]);
    assert_eq!(
        (failed.code, &failed.json["results"][0]["first_divergence"]),
        (1, &json!("layers.1.ffn_out"))
    );
}

#[test]
fn a_command_writes_its_own_report() {
    let results = Results::new();
    assert_eq!(results.run(&[&ROUTER[..], &["--shard", "1/2", "--report", "out"]].concat()).code, 0);
    assert!(results.read("out/report.md").contains("1 of 2 shards"));
}
