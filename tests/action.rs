//! The scripts of the GitHub Action, with a bare repository for the remote and folders for the runners.
#![cfg(target_os = "linux")]

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn shell(folder: &Path, script: &str) -> String {
    let output = Command::new("bash").args(["-ec", script]).current_dir(folder).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

const COMMIT: &str = "git add . && git -c user.name=test -c user.email=test@localhost commit -qm change";
const LAUNCH: &str = include_str!("candidates/add_norm_launch.toml");

/// A user's repository with one kernel, in `work`, and its remote.
fn repository() -> TempDir {
    let home = TempDir::new().unwrap();
    shell(home.path(), "git init -q --bare -b main remote && git clone -q remote work && mkdir work/gate");
    let manifest = format!(
        "op = 'fp16/add_norm'\ndevice = 'emulator'\ncuda = '{ROOT}/kernels/ptx/add_norm.ptx'\n{LAUNCH}"
    );
    fs::write(home.path().join("work/gate/add norm.toml"), manifest).unwrap();
    shell(
        &home.path().join("work"),
        &format!("git checkout -qB main && {COMMIT} && git push -q origin main"),
    );
    home
}

struct Job {
    code: i32,
    summary: String,
    report: PathBuf,
}

/// Runs the action on a shallow checkout of `branch`.
fn job(home: &TempDir, branch: &str, variables: &[(&str, &str)]) -> Job {
    let runner = tempfile::tempdir_in(home).unwrap().keep();
    shell(
        &runner,
        &format!("git clone -q --depth 1 -b {branch} file://{}/remote checkout", home.path().display()),
    );
    let programs = Path::new(env!("CARGO_BIN_EXE_dsconform")).with_file_name("");
    let defaults = [
        ("GATE_COMMAND", "check"),
        ("GATE_CANDIDATES", "gate/*.toml\n"),
        ("GATE_ARGUMENTS", ""),
        ("GATE_SHARD", "1/1"),
        ("GATE_NAME", "own"),
        ("GATE_HISTORY_BRANCH", "speed"),
        ("GATE_THRESHOLD", "5%"),
        ("GITHUB_EVENT_NAME", "push"),
        ("GITHUB_BASE_REF", ""),
    ];
    let output = Command::new(format!("{ROOT}/action/gate.sh"))
        .current_dir(runner.join("checkout"))
        .env("PATH", format!("{}:{}", programs.display(), std::env::var("PATH").unwrap()))
        .envs([("GITHUB_OUTPUT", runner.join("outputs")), ("GITHUB_STEP_SUMMARY", runner.join("summary"))])
        .env("RUNNER_TEMP", home.path())
        .envs(defaults.iter().chain(variables).copied())
        .output()
        .unwrap();
    eprintln!("{}", String::from_utf8_lossy(&output.stderr));
    let [outputs, summary] =
        ["outputs", "summary"].map(|name| fs::read_to_string(runner.join(name)).unwrap_or_default());
    let report = outputs.lines().find_map(|line| line.strip_prefix("report=")).unwrap().into();
    Job { code: output.status.code().unwrap(), summary, report }
}

#[test]
fn shards_merge_into_one_result_and_a_missing_one_is_no_pass() {
    let home = repository();
    let merge = || job(&home, "main", &[("GATE_COMMAND", "report"), ("GATE_CANDIDATES", "")]);
    assert_eq!(merge().code, 2);
    for (shard, merged) in [("1/2", 2), ("2/2", 0)] {
        let part = job(&home, "main", &[("GATE_SHARD", shard), ("GATE_ARGUMENTS", "/v2- /narrow")]);
        assert_eq!(part.code, 0);
        shell(home.path(), &format!("mkdir -p own-parts && cp -r '{}' own-parts", part.report.display()));
        assert_eq!(merge().code, merged);
    }
    let whole = merge();
    assert!(whole.summary.contains("9 passed"), "{}", whole.summary);
    assert!(fs::read_to_string(whole.report.join("junit.xml")).unwrap().matches("<testcase").count() >= 9);
    // The result of the earlier step is not uploaded as this one's.
    let absent = job(&home, "main", &[("GATE_SHARD", "2/2"), ("GATE_CANDIDATES", "absent/*.toml")]);
    assert!(absent.code == 2 && !absent.report.join("result.json").exists());
}

#[test]
fn pushes_are_recorded_and_a_pull_request_is_held_against_its_merge_base() {
    let home = repository();
    let work = home.path().join("work");
    let bench = [("GATE_COMMAND", "bench")];
    let request = [bench[0], ("GITHUB_EVENT_NAME", "pull_request"), ("GITHUB_BASE_REF", "main")];
    let change = |branch: &str, start: &str, edit: &str| {
        shell(
            &work,
            &format!(
                "git checkout -qB {branch} {start} && {edit} && {COMMIT} && git push -q origin {branch}"
            ),
        )
    };
    fs::write(home.path().join("launch"), LAUNCH).unwrap();
    change("harmless", "main", "touch notes");
    change("slower", "main", "cat ../launch >> gate/*.toml");

    let early = job(&home, "slower", &request);
    assert!(early.code == 2 && early.summary.contains("no run of the merge base"), "{}", early.summary);
    shell(
        &work,
        &format!("git checkout -q --orphan unrelated && touch own && {COMMIT} && git push -q origin HEAD"),
    );
    let unrelated = job(&home, "unrelated", &request);
    assert!(unrelated.code == 2 && unrelated.summary.contains("no merge base"), "{}", unrelated.summary);
    assert_eq!(job(&home, "main", &bench).code, 0);
    // The tip of main is then as slow as the pull request, and the merge base is not.
    change("main", "main", "cat ../launch >> gate/*.toml && touch later");
    assert_eq!(job(&home, "main", &bench).code, 0);

    assert_eq!(job(&home, "harmless", &request).code, 0);
    let slower = job(&home, "slower", &request);
    assert!(slower.code == 1 && slower.summary.contains("sectors"), "{}", slower.summary);
    let queued = [bench[0], ("GITHUB_EVENT_NAME", "merge_group"), ("GATE_QUEUE_BASE", "refs/heads/main")];
    assert_eq!(job(&home, "slower", &queued).code, 1);
    assert_eq!(shell(home.path(), "git -C remote show speed:history.jsonl").lines().count(), 2);
}
