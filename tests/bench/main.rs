//! `dsconform bench`, as a user runs it. No test here depends on how long a kernel takes.

#[path = "../common/mod.rs"]
mod common;
mod estimated_edits;
mod scripted;
mod slow_edits;

use std::path::Path;

use common::{Run, dsconform, dsconform_in};
use serde_json::{Value, json};

const ROUTER: &str = "routing/topk/v3-decode-32-tokens.fp32";
const BRIEFLY: [&str; 4] = ["--measurement-time", "0.01", "--warm-up-time", "0.001"];
const COUNT: [&str; 5] = ["bench", "add_norm", "--backend", "emulator", "--no-registers"];

fn save(folder: &Path, name: &str, json: &Value) {
    std::fs::write(folder.join(name), json.to_string()).unwrap();
}

fn regressed(run: &Run) -> Vec<&str> {
    let comparison = run.json.get("comparison").unwrap_or(&run.json);
    let changes =
        comparison["changes"].as_array().unwrap().iter().filter(|change| change["outcome"] == "regressed");
    changes.map(|change| change["figure"].as_str().unwrap()).collect()
}

#[test]
fn a_run_has_its_figures_its_files_and_its_baseline() {
    let folder = tempfile::tempdir().unwrap();
    let bench = |flags: &[&str]| {
        dsconform_in(folder.path(), &[&["bench", ROUTER, "-o", "out"], &BRIEFLY[..], flags].concat())
    };
    let run = bench(&["--backend", "cpu,candle", "--save-baseline", "before"]);
    assert_eq!(run.code, 0, "{}", run.stderr);
    let [own, peer] = [0, 1].map(|index| &run.json["timings"][index]);
    let number = |timing: &Value, key: &str| timing[key].as_f64().unwrap();
    let is_about = |found: f64, expected: f64| (found / expected - 1.0).abs() < 1e-9;
    assert!(is_about(number(own, "tokens_per_s") * number(own, "seconds"), 32.0));
    assert!(is_about(number(&own["speedups"], "candle"), number(peer, "seconds") / number(own, "seconds")));
    assert!(is_about(
        number(own, "roofline_share"),
        1e9 * f64::max(
            number(own, "gb_per_s") / number(&own["roofs"], "bytes_per_second"),
            number(own, "gflop_per_s") / number(&own["roofs"], "flops_per_second"),
        )
    ));
    assert!(own["hardware"].is_string() && own["threads"].is_u64() && run.json["dirty"].is_boolean());
    for file in ["report.html", "timings.csv", "roofline.svg", "history.jsonl"] {
        assert!(folder.path().join("out").join(file).is_file(), "{file}");
    }

    let again = bench(&["--backend", "cpu", "--baseline", "before"]);
    assert!(again.code == 0 && again.stderr.contains("change:"), "{}", again.stderr);
    let missing = bench(&["--backend", "cpu", "--baseline", "never"]);
    assert!(missing.code == 2 && missing.stderr.contains("never") && !missing.stderr.contains("panicked"));

    // The same run with steady rounds, and then with slower ones or on another machine.
    let compare = |edit: fn(&mut Value)| {
        let mut old = run.json.clone();
        old["timings"][0]["rounds"] = json!([1.0, 1.01, 0.99, 1.0, 1.005, 0.995, 1.0, 1.0]);
        let mut new = old.clone();
        edit(&mut new["timings"][0]);
        save(folder.path(), "old.json", &old);
        save(folder.path(), "new.json", &new);
        ["5%", "20"].map(|threshold| {
            dsconform_in(
                folder.path(),
                &["bench", "compare", "old.json", "new.json", "--threshold", threshold],
            )
            .code
        })
    };
    assert_eq!(compare(|_| {}), [0, 0]);
    assert_eq!(compare(|timing| timing["rounds"] = vec![1.1; 8].into()), [1, 0]);
    assert_eq!(compare(|timing| timing["hardware"] = "another".into()), [2, 2]);
}

#[test]
fn commits_of_the_history_are_compared_and_exported() {
    let folder = tempfile::tempdir().unwrap();
    let run =
        |arguments: &[&str]| dsconform_in(folder.path(), &[arguments, &["--history", "h.jsonl"]].concat());
    let count = [&COUNT[..], &["-o", "out"]].concat();
    let measured = run(&count).json;
    let read = measured["counters"][0]["sectors_read"].as_u64().unwrap();
    let lines = [("aaaa11", read / 2), ("bbbb22", read)].map(|(commit, sectors)| {
        let mut run = measured.clone();
        (run["commit"], run["dirty"], run["counters"][0]["sectors_read"]) =
            (commit.into(), false.into(), sectors.into());
        format!("{run}\n")
    });
    std::fs::write(folder.path().join("h.jsonl"), lines.concat()).unwrap();

    assert_eq!(regressed(&run(&["bench", "compare", "aaaa", "bbbb"])), ["sectors_read"]);
    assert_eq!(run(&["bench", "compare", "bbbb", "aaaa"]).code, 0);
    assert_eq!(run(&[&count[..], &["--against", "bbbb22", "--no-history"]].concat()).code, 0);
    let gated = run(&[&count[..], &["--against", "aaaa11"]].concat());
    assert_eq!((gated.code, &gated.json["comparison"]["verdict"]), (1, &"fail".into()));
    assert!(folder.path().join("out/trend.svg").is_file());

    assert_eq!(run(&["bench", "history", "--csv", "export"]).json["runs"].as_array().unwrap().len(), 3);
    let rows = csv::Reader::from_path(folder.path().join("export/counters.csv")).unwrap().into_records();
    assert_eq!(
        Vec::from_iter(rows.map(|row| row.unwrap()[6].parse::<u64>().unwrap())),
        [read / 2, read, read]
    );
}

#[test]
fn a_history_in_the_target_directory_moves_to_where_cargo_clean_spares_it() {
    let folder = tempfile::tempdir().unwrap();
    let run = |arguments: &[&str]| dsconform_in(folder.path(), arguments);
    let earlier = folder.path().join("target/dsconform/history.jsonl");
    run(&[&COUNT[..], &["-o", "target/dsconform"]].concat());
    let stored = std::fs::read(&earlier).unwrap();

    assert_eq!(run(&COUNT).code, 0);
    assert!(!earlier.exists());
    assert!(std::fs::read(folder.path().join(".dsconform/history.jsonl")).unwrap().starts_with(&stored));
    // A second one never replaces it.
    std::fs::write(&earlier, &stored).unwrap();
    assert_eq!(run(&["bench", "history"]).json["runs"].as_array().unwrap().len(), 2);
    assert!(earlier.exists());
}

#[test]
fn two_builds_take_turns() {
    let program = env!("CARGO_BIN_EXE_dsconform");
    let paired = ["bench", "compare", "--paired", program, program];
    // No noise reaches this threshold.
    let run = dsconform(
        &[&paired[..], &[ROUTER, "add_norm.*emulator", "--no-registers", "--threshold", "1000000"]].concat(),
    );
    assert_eq!((run.code, &run.json["paired"]), (0, &true.into()), "{}", run.stderr);
    let [time, count] = [0, 1].map(|index| &run.json["changes"][index]);
    assert!(
        time["name"] == ROUTER && time["interval"].is_array() && count["old"] == count["new"],
        "{}",
        run.json
    );
}

#[test]
fn the_benchmarks_cover_each_published_model_in_both_phases() {
    let cases =
        dsconform_conformance::OPS.iter().flat_map(|op| [op.benchmarks(), op.gpu_benchmarks()].concat());
    let names = Vec::from_iter(cases.map(|case| case.name));
    for label in ["v2-lite", "v3", "v3.2", "v4-pro"]
        .map(|model| ["decode", "prefill"].map(|phase| format!("/{model}-{phase}")))
        .concat()
    {
        assert!(names.iter().any(|name| name.contains(&label)), "{label}");
    }
    for kernel in dsconform_kernels::cuda::KERNELS {
        assert!(names.iter().any(|name| name.starts_with(&format!("{}/", kernel.op))), "{}", kernel.op);
    }
}

#[test]
fn unusable_input_is_never_a_pass() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("notes.txt"), "my notes\n").unwrap();
    for (arguments, cause) in [
        (&["no-such-benchmark"][..], "selects no benchmark"),
        (&["("], "regular expression"),
        (&["mla/prefill", "--backend", "cpu,emulator"], "backend cpu"),
        (&["--backend", "golden"], "has no benchmarks"),
        (&["--sample-size", "3"], "is not in 10.."),
        (&["--history", "notes.txt"], "notes.txt"),
        (&["--against", "notes.txt"], "notes.txt"),
        (&["compare", "old.json", "new.json"], "old.json"),
        (&["compare", "a", "b", "--threshold", "0.05"], "0.05% or 5%"),
        (&["compare", "--paired", "notes.txt", "notes.txt"], "notes.txt"),
    ] {
        let run = dsconform_in(folder.path(), &[&["bench"], arguments].concat());
        assert!(run.code == 2 && run.stderr.contains(cause), "{arguments:?}: {}", run.stderr);
    }
    assert_eq!(std::fs::read_to_string(folder.path().join("notes.txt")).unwrap(), "my notes\n");
}
