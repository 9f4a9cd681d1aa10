//! Kernels that pass every chosen case, and are wrong in one part of the domain. And what a report says it did not judge.

use dsconform::{Candidate, CheckOptions, CheckReport, Error, Inputs, Kernel, Outputs, Unsupported, Verdict};

use super::library::PLAIN;
use super::{assert_says, cases, common, ptx, with_candidate};

/// A correct `mla/merge` that gives up on the calls for which the function says so.
struct Flawed<F>(F);

impl<F: FnMut(&Inputs) -> Result<bool, Error> + Send> Kernel for Flawed<F> {
    fn run(&mut self, inputs: &Inputs, outputs: &mut Outputs) -> Result<(), Error> {
        if self.0(inputs)? { Ok(()) } else { { PLAIN }.run(inputs, outputs) }
    }
}

fn check(kernel: impl Kernel + 'static, keys: &str, filters: &[&str]) -> CheckReport {
    let mut options = CheckOptions::default();
    options.candidates.push(Candidate::of("mla/merge", kernel).declaring(keys).unwrap());
    options.filters = filters.iter().map(|&filter| filter.to_owned()).collect();
    options.skips_diagnosis = true;
    dsconform::check(&options).unwrap()
}

/// `part_count`, `tokens`, `heads` and `width`.
fn size(inputs: &Inputs, axis: usize) -> Result<usize, Error> {
    Ok(inputs.tensor("parts")?.shape()[axis])
}

#[test]
fn each_axis_reaches_its_serving_size_within_supports() {
    let limits = [("part_count", 128), ("tokens", 65_535), ("heads", 64), ("width", 256)];
    for (axis, (name, limit)) in limits.into_iter().enumerate() {
        let kernel = || Flawed(move |inputs: &Inputs| Ok(size(inputs, axis)? > limit));
        let filter = format!("/{name}-");
        assert_eq!(check(kernel(), "", &[&filter]).verdict, Verdict::Fail, "{name}");
        let bounded = check(kernel(), &format!("supports = '{name} <= {limit}'"), &[&filter]);
        assert_eq!(bounded.verdict, Verdict::Pass, "{bounded}");
        let covered = bounded.coverage[0].axes.iter().find(|own| own.name == name).unwrap();
        assert_eq!(covered.judged.unwrap()[1], limit, "{bounded}");
        assert!(bounded.to_string().contains(&format!("{name} above {limit}")), "{bounded}");
    }
}

#[test]
fn a_kernel_for_one_shape_is_judged_at_that_shape() {
    for supports in [
        "['heads == 40', 'width == 192', 'part_count == 3']",
        "'heads == 40 and (tokens == 9 or tokens == 11) and width == 192 and part_count == 3'",
        "'heads == 40 and width == 192 or heads < 0 and tokens == 1'",
    ] {
        let report = check(PLAIN, &format!("supports = {supports}"), &["features"]);
        assert_eq!(report.verdict, Verdict::Pass, "{report}");
        assert!(report.cases.iter().all(|case| case.shape.as_ref().unwrap().contains("heads=40,width=192")));
    }
}

#[test]
fn two_features_meet_whatever_supports_takes_away() {
    let kernel = || {
        Flawed(|inputs: &Inputs| {
            let lse = inputs.tensor("part_lse")?.values();
            Ok(lse.contains(&f64::NEG_INFINITY) && lse.iter().any(|&value| value > 100.0))
        })
    };
    for keys in ["", "supports = ['not strided', 'dtype == \"fp16\"']"] {
        assert_eq!(check(kernel(), keys, &["features"]).verdict, Verdict::Fail, "{keys}");
    }
}

#[test]
fn a_result_that_is_kept_by_shape_fails_a_run_of_calls() {
    let mut last = Vec::new();
    let kernel = Flawed(move |inputs: &Inputs| {
        let shape = inputs.tensor("parts")?.shape().to_vec();
        Ok(std::mem::replace(&mut last, shape) == last)
    });
    assert_eq!(check(kernel, "", &["after-other-values.bf16"]).verdict, Verdict::Fail);
}

#[test]
fn more_threads_than_rows_are_tried() {
    let kernel = Flawed(|_: &Inputs| Ok(rayon::current_num_threads() == 200));
    let report = check(kernel, "", &["threads"]);
    assert!(
        report.cases.iter().all(|case| (case.verdict == Verdict::Fail) == case.name.contains("200")),
        "{report}"
    );
    assert_eq!(report.verdict, Verdict::Fail);
}

#[test]
fn declining_most_of_what_supports_admits_is_no_pass() {
    let kernel = || {
        Flawed(|inputs: &Inputs| match inputs.tensor("parts")?.dtype() {
            "fp16" => Ok(false),
            _ => Err(Unsupported("it went wrong".into()).into()),
        })
    };
    let report = check(kernel(), "", &["even", "features"]);
    assert_eq!(report.verdict, Verdict::Inconclusive);
    assert!(report.problems[0].contains("it went wrong"), "{report}");
    assert_eq!(
        check(kernel(), "supports = 'dtype == \"fp16\"'", &["even", "features"]).verdict,
        Verdict::Pass
    );
}

#[test]
fn supports_takes_torchs_types_and_no_value_that_cannot_occur() {
    let run = |rule: &str| {
        with_candidate("check", &format!("supports = \"{rule}\"\n{}", ptx::manifest()), &["narrow"])
    };
    for rule in ["dtype == 'bfloat16'", "dtype in ['torch.bfloat16']", "x.dtype == torch.bfloat16"] {
        let run = run(rule);
        assert_eq!((run.code, cases(&run).len()), (0, 1), "{rule}");
        assert_says(&cases(&run)[0]["name"], "narrow.bf16");
    }
    for rule in ["dtype in ['bf16', 'flaot16']", "dtype != 16", "hidden != 'wide'", "'fp61' != dtype"] {
        let run = run(rule);
        assert_eq!(run.code, 2, "{rule}");
        assert_says(&run.json["error"], "own.toml");
    }
}

#[test]
fn a_pass_says_what_supports_took_away() {
    let run =
        with_candidate("check", &format!("supports = 'not strided'\n{}", ptx::manifest()), &["/features"]);
    let coverage = &run.json["coverage"][0];
    assert_eq!(run.code, 0);
    assert_says(&coverage["excluded"]["the kernel needs not strided"], "strided=inputs");
    assert_eq!(coverage["features"][0]["judged"], serde_json::json!(["bf16", "fp16", "fp32"]));
    assert_eq!(coverage["far"][0]["elements"], serde_json::Value::Null);
}

#[test]
fn the_emulator_runs_the_last_rows_of_a_call_past_32_bits() {
    let run = with_candidate("check", &ptx::manifest(), &["far-tokens"]);
    assert_eq!(run.code, 0, "{}", run.json);
    assert!(run.json["coverage"][0]["far"][0]["elements"].as_u64().unwrap() > 1 << 32);

    // The grid is computed in 16 bits, so it never reaches the last rows.
    let short = ptx::manifest().replace("'tokens'", "'(tokens - 1) % 65536 + 1'");
    assert_ne!(with_candidate("check", &short, &["far-tokens", "--no-diagnosis"]).code, 0);
}

#[test]
fn a_users_own_shape_runs_and_a_bad_one_is_named() {
    let run = |shape: &str| common::dsconform(&["check", "mla/decode", "--backend", "cpu", "--shape", shape]);
    let own = run("length=32768, queries=6, dtype=bfloat16");
    assert_eq!((own.code, cases(&own).len()), (0, 1), "{}", own.json);
    assert_says(&cases(&own)[0]["shape"], "length=32768");
    let table = [
        ("lenght=8", "the names are"),
        ("length=-1", "whole number"),
        ("length", "NAME=VALUE"),
        ("page_size=3", "has no call"),
        ("length=2000000,batch=16000,queries=16,heads=2048", "limit"),
    ];
    for (shape, words) in table {
        assert_eq!(run(shape).code, 2, "{shape}");
        assert_says(&run(shape).json["error"], words);
    }
}
