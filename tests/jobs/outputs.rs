//! No output replaces an input, and no earlier pass outlives a run that reaches no verdict.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use crate::common::{Run, dsconform_in};
use crate::recorded;

fn run(folder: &Path, line: &str) -> Run {
    dsconform_in(folder, &Vec::from_iter(line.split(' ')))
}

fn contents(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let files = walkdir::WalkDir::new(folder).into_iter().flatten().filter(|entry| entry.path().is_file());
    files.map(|entry| (entry.path().to_owned(), fs::read(entry.path()).unwrap())).collect()
}

#[test]
fn an_output_that_would_replace_an_input_changes_nothing() {
    let folder = recorded();
    let folder = folder.path();
    let path = |name: &str| folder.join(name);
    let names =
        path("model").read_dir().unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let shard = names.into_iter().find(|name| name.ends_with(".safetensors")).unwrap();
    // As in the hub's cache, the shard is a link to a blob.
    fs::rename(path("model").join(&shard), path("blob")).unwrap();
    symlink("../blob", path("model").join(&shard)).unwrap();
    symlink("model", path("alias")).unwrap();
    fs::write(path("model/README.md"), "a model card").unwrap();
    fs::create_dir_all(path("models--org--name/blobs")).unwrap();
    fs::write(path("models--org--name/blobs/0a1b"), "weights").unwrap();
    let dump = concat!(env!("CARGO_MANIFEST_DIR"), "/golden/dumps/vllm");
    assert!(Command::new("cp").arg("-r").arg(dump).arg(path("dump")).status().unwrap().success());
    let dumped = contents(&path("dump")).into_keys().find(|file| !file.ends_with("map.toml")).unwrap();
    assert_eq!(run(folder, "check hc/head/narrow --backend cpu --report out").code, 0);
    fs::write(path("k.ptx"), ".version 8.0\n.target sm_80\n.address_size 64\n.visible .entry k() { ret; }")
        .unwrap();
    fs::write(
        path("launch.json"),
        r#"{"ptx": "k.ptx", "entry": "k", "grid": [1], "block": [32], "args": []}"#,
    )
    .unwrap();

    let before = contents(folder);
    for line in [
        &format!("record model --tokens 1 -o model/{shard}"),
        &format!("record model/config.json --tokens 1 -o alias/{shard}"),
        "record model --tokens 1 -o blob",
        "record model --tokens 1 -o model/config.json",
        "record model --tokens 1 -o model/README.md",
        "record model --tokens 1 -o model/hf_quant_config.json",
        "record model --tokens 1 -o models--org--name/blobs/0a1b",
        &format!("import dump -o model/{shard}"),
        &format!("import dump -o {}", dumped.display()),
        "import dump -o dump/map.toml",
        "import dump --checkpoint model -o blob",
        "report out/report.json -o out",
        "check hc/head/narrow --baseline out/report.json --report out",
        "check --replay golden --save-failures .",
        "validate model --golden out/cases.csv --report out",
        "bench compare out/report.json golden --report out",
        "bench --against out/report.json -o out",
        "ptx run launch.json -o k.ptx",
        "ptx run launch.json --inputs golden -o golden",
    ] {
        let refused = run(folder, line);
        assert!(
            refused.code == 2 && refused.stderr.contains("write elsewhere"),
            "{line}: {}",
            refused.stderr
        );
        assert!(contents(folder) == before, "{line}");
    }
    // A command may replace what it wrote itself, even beside its inputs.
    for line in [
        "record model --tokens 1,2 -o model/golden.safetensors",
        "validate model --golden golden --report model",
    ] {
        assert_eq!([run(folder, line).code, run(folder, line).code], [0, 0], "{line}");
    }
}

#[track_caller]
fn assert_holds_no_pass(folder: &Path) {
    assert_eq!(run(folder, "report out/report.json").code, 2);
    assert!(fs::read_to_string(folder.join("out/junit.xml")).unwrap().contains("<error"));
    let names = contents(&folder.join("out")).into_keys().map(|file| file.file_name().unwrap().to_owned());
    assert_eq!(Vec::from_iter(names), ["junit.xml", "notes.csv", "report.html", "report.json", "report.md"]);
}

#[test]
fn an_earlier_pass_does_not_outlive_an_error_or_a_kill() {
    let folder = recorded();
    let folder = folder.path();
    fs::write(folder.join("passed"), run(folder, "validate model --golden golden").json.to_string()).unwrap();
    let pass = || assert_eq!(run(folder, "report passed -o out").code, 0);
    pass();
    fs::write(folder.join("out/notes.csv"), "the user's own").unwrap();
    for line in [
        "validate model --golden absent --report out",
        "validate model --golden golden --layers 3..2 --report=out",
        "check no-such-case --report out",
        "check --no-such-flag --report out",
        "faults no-such-fault --report out",
        "bench compare absent absent --report out",
        "bench ( -o out",
        "report passed --history absent -o out",
        "report -o out",
    ] {
        pass();
        assert_eq!(run(folder, line).code, 2, "{line}");
        assert_holds_no_pass(folder);
    }

    pass();
    let mut command = Command::new(env!("CARGO_BIN_EXE_dsconform"));
    let mut child = command
        .args(["faults", "--report", "out"])
        .current_dir(folder)
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    let deadline = Instant::now() + Duration::from_secs(20);
    while report_files(folder) > 5 && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(10));
    }
    child.kill().unwrap();
    child.wait().unwrap();
    assert_holds_no_pass(folder);
}

fn report_files(folder: &Path) -> usize {
    folder.join("out").read_dir().unwrap().count()
}
