//! The history under crashes, rival writers and strange files.

use std::path::Path;

use dsconform_bench::History;
use dsconform_reports::{BenchReport, CaseCounters, Revision};

fn run(commit: &str, dirty: bool, counts: &[(&str, u64)]) -> BenchReport {
    let mut run = BenchReport::new(Revision { commit: Some(commit.to_owned()), dirty });
    let case = |&(name, sectors_read): &(&str, u64)| CaseCounters {
        name: name.into(),
        sectors_read,
        ..Default::default()
    };
    run.counters = counts.iter().map(case).collect();
    run
}

fn append(path: &Path, run: &BenchReport) {
    History::read_if_any(path).unwrap().append(run).unwrap();
}

#[test]
fn a_crash_at_any_byte_costs_only_its_own_run() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("new/history.jsonl");
    append(&path, &run("aaaa", false, &[("é", 1)]));
    let line = std::fs::read(&path).unwrap();
    for (earlier, cut) in
        [0, 1].into_iter().flat_map(|earlier| (1..line.len() - 1).step_by(3).map(move |cut| (earlier, cut)))
    {
        // A file system may have made room for the rest, and filled it with zeros.
        let torn = [&line.repeat(earlier), &line[..cut], &vec![0; cut % 2 * 50]].concat();
        std::fs::write(&path, &torn).unwrap();
        append(&path, &run("bbbb", false, &[]));
        let history = History::read(&path).unwrap();
        assert_eq!(history.runs.len(), earlier + 1);
        assert!(history.damage.unwrap().contains(&format!("line {}", earlier + 1)));
        assert!(std::fs::read(&path).unwrap().starts_with(&torn));
    }
}

#[test]
fn rival_writers_lose_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("history.jsonl");
    let large = run("aaaa", false, &[("a/b/c", 1); 2000]);
    let history = History::read_if_any(&path).unwrap();
    std::thread::scope(|scope| {
        (0..8).for_each(|_| _ = scope.spawn(|| (0..5).for_each(|_| history.append(&large).unwrap())))
    });
    let history = History::read(&path).unwrap();
    assert_eq!((history.runs.len(), history.damage), (40, None));
}

#[test]
fn a_commit_has_its_latest_figures_and_none_of_a_dirty_tree() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("history.jsonl");
    for run in [
        run("abcd12", false, &[("x", 1), ("y", 2)]),
        run("abcd12", true, &[("x", 3), ("y", 3)]),
        run("abcd12", false, &[("y", 4)]),
        run("abcd12", true, &[("x", 5)]),
        run("abcd34", true, &[("x", 6)]),
    ] {
        append(&path, &run);
    }
    let history = History::read(&path).unwrap();
    let counts = |name| {
        history.of_commit(name).map(|run| Vec::from_iter(run.counters.iter().map(|own| own.sectors_read)))
    };
    assert_eq!(counts("ABCD1").unwrap(), [1, 4]);
    assert_eq!(counts("abcd12-dirty").unwrap(), [5]);
    for (name, cause) in
        [("abcd", "several commits"), ("abcd34", "`abcd34-dirty`"), ("no-such-branch", "neither")]
    {
        assert!(counts(name).unwrap_err().to_string().contains(cause), "{name}");
    }
}

#[test]
fn other_files_are_refused_and_windows_ones_are_read() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("history.jsonl");
    let run = run("aaaa", false, &[]);
    let line = serde_json::to_string(&run).unwrap();
    let read = |text: &str| {
        std::fs::write(&path, text).unwrap();
        History::read(&path).map(|history| history.runs.len()).map_err(|error| format!("{error:#}"))
    };
    assert_eq!(read(&format!("\u{feff}{line}\r\n\r\n{line}")), Ok(2));
    for (text, cause) in [
        ("my notes\n".to_owned(), "line 1 is not a result"),
        (serde_json::to_string_pretty(&run).unwrap(), "line 2 is not a result"),
        (
            format!("{line}\n{}", line.replace("bench-1", "bench-2")),
            "line 2: the format is `dsconform-bench-2`",
        ),
        ("x".repeat(17 << 20), "longer than the limit"),
    ] {
        let error = read(&text).unwrap_err();
        assert!(error.contains("history.jsonl") && error.contains(cause), "{error}");
    }
}
