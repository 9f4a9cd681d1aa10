//! Paired comparisons of shell scripts that stand in for builds, and whose clocks say what the test wants.
#![cfg(unix)]

use std::os::unix::fs::PermissionsExt;

use crate::common::dsconform_in;

/// It has one benchmark. CHECK, PREPARE and TIME are commands that answer those requests.
const BUILD: &str = r#"#!/bin/sh
[ -e "$0.ran" ] || first=yes
: > "$0.ran"
ok() { echo "{\"Ok\":$1}"; }
refuse() { echo "{\"Err\":{\"verdict\":\"$1\",\"reason\":\"scripted\"}}"; }
work() { ok "{\"flops\":1,\"bytes\":$1,\"tokens\":1}"; }
echo '{"protocol":"dsconform-paired-1","revision":{"commit":null,"dirty":false}}'
while read -r request; do case $request in
  '{"list"'*) ok '{"timed":[["a/b/c",{"backend":"cpu","hardware":"","debug_build":false}]],"counted":[],"notes":[]}';;
  '{"count"'*) ok '{"format":"","version":"","verdict":"pass","started":"","dirty":false,"timings":[],"counters":[],"code":[],"untimed":[],"notes":[]}';;
  '{"check"'*) CHECK;;
  '{"prepare"'*) round=$((round + 1)); PREPARE;;
  '{"time"'*) TIME;;
esac; done
"#;

/// The exit code and the outcome, where each build has one of its answers replaced.
fn paired(builds: [(&str, &str); 2]) -> (i32, String) {
    let folder = tempfile::tempdir().unwrap();
    for (name, change) in ["old", "new"].into_iter().zip(builds) {
        let answers = [change, ("CHECK", "ok null"), ("PREPARE", "work 1"), ("TIME", "ok 1.0")];
        let script = answers
            .iter()
            .fold(BUILD.to_owned(), |script, (request, answer)| script.replace(request, answer));
        // Written by another process, since a file that any thread of ours holds open cannot be run.
        let path = folder.path().join(name);
        assert_cmd::Command::new("tee").arg(&path).write_stdin(script).assert().success();
        std::fs::set_permissions(path, PermissionsExt::from_mode(0o755)).unwrap();
    }
    let run = dsconform_in(folder.path(), &["bench", "compare", "--paired", "old", "new"]);
    (run.code, run.json["changes"][0]["outcome"].as_str().unwrap_or(&run.stderr).to_owned())
}

#[test]
fn each_kind_of_answer_has_its_outcome() {
    let correct = ("TIME", "ok 1.0");
    let unsupported = ("PREPARE", "refuse pass");
    for (old, new, code, outcome) in [
        (correct, ("TIME", "ok 1.04"), 0, "held"),
        (correct, ("TIME", "ok 1.06"), 1, "regressed"),
        (correct, ("TIME", "ok 0.9"), 0, "improved"),
        (correct, ("TIME", "[ $((round % 2)) = 0 ] && ok 0.6 || ok 1.8"), 2, "undecided"),
        // One unlucky process neither makes a regression nor hides one.
        (correct, ("TIME", r#"[ -n "$first" ] && ok 1.2 || ok 1.0"#), 0, "held"),
        (("TIME", r#"[ -n "$first" ] && ok 1.3 || ok 1.0"#), ("TIME", "ok 1.1"), 1, "regressed"),
        (correct, ("CHECK", "refuse fail"), 1, "broken"),
        (correct, ("TIME", "refuse fail"), 1, "broken"),
        (("CHECK", "refuse fail"), correct, 2, "undecided"),
        (correct, ("PREPARE", "work 2"), 2, "undecided"),
        (correct, unsupported, 2, "undecided"),
        // With nothing else to compare, these two leave no verdict.
        (unsupported, correct, 2, "added"),
        (unsupported, unsupported, 2, "skipped"),
        (correct, ("TIME", "exit"), 2, "new: it ended without an answer"),
    ] {
        let found = paired([old, new]);
        assert!(found.0 == code && found.1.contains(outcome), "{old:?} against {new:?}: {found:?}");
    }
}
