//! A folder of real results to make reports of.

use std::path::PathBuf;

use dsconform_reference::Family;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::common::{Run, dsconform_in};
use crate::model::{RECORD, write_model};

/// Markup, a formula, a link, a mention and a terminal's escape.
pub const HOSTILE: &str =
    "=1+1</td></pre></svg><script>x</script><img src=x>|`\\|``` *a* [b](http://c) @d &amp; \u{1b}[2J]]>\n# e";

pub struct Results(TempDir);

impl Results {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// With `model`, its trace `golden`, and a `copy` that differs from layer 1 on.
    pub fn with_models() -> Self {
        let results = Self::new();
        write_model(&results.path("model"), Family::V3, json!({}));
        write_model(&results.path("copy"), Family::V3, json!({"routed_scaling_factor": 2.4}));
        assert_eq!(results.run(RECORD).code, 0);
        results
    }

    /// With a result of each kind, and a history. Gives the files of a report that passes, and of one that fails.
    pub fn of_every_kind() -> (Self, [Vec<&'static str>; 2]) {
        let results = Self::with_models();
        results.save("check", &["check", "hc/post/narrow", "mla/decode/4-queries-empty-splits.fp32"]);
        results.save("faults", &["faults", "comb-transposed"]);
        results.save("correct", &["validate", "model", "--golden", "golden"]);
        results.save("faulty", &["validate", "copy", "--golden", "golden"]);
        let bench = [
            "bench",
            "add_norm/v.*(decode|emulator)",
            "--backend",
            "cpu,candle,emulator",
            "--no-registers",
            "-o",
            "runs",
        ];
        results.save("bench", &[&bench[..], &["--measurement-time", "0.01"]].concat());
        results.write("history", &results.read("runs/history.jsonl").repeat(3));
        results.edit("bench", "faster", |run| run["timings"][0]["rounds"] = vec![1e-9; 8].into());
        results.save("regression", &["bench", "compare", "faster", "bench"]);
        results.edit("check", "failed", |check| {
            (check["cases"][0]["verdict"], check["cases"][0]["message"]) = ("fail".into(), "planted".into());
        });
        (
            results,
            [
                vec!["check", "faults", "correct", "bench"],
                vec!["faults", "failed", "faulty", "bench", "regression"],
            ],
        )
    }

    /// Writes the report of `files` in `out`, and gives the exit code.
    pub fn report(&self, files: &[&str], out: &str) -> i32 {
        let run = self.run(&[&["report", "--history", "history", "-o", out], files].concat());
        assert_eq!(run.json["problems"], json!([]), "{}", run.stderr);
        run.code
    }

    /// Applies `edit` to each key and value of `files`, and of the history.
    pub fn rewrite(&self, files: &[&str], edit: &dyn Fn(&str, &mut Value)) {
        fn walk(key: &str, value: &mut Value, edit: &dyn Fn(&str, &mut Value)) {
            match value {
                Value::Object(object) => object.iter_mut().for_each(|(key, value)| walk(key, value, edit)),
                Value::Array(items) => items.iter_mut().for_each(|item| walk(key, item, edit)),
                _ => edit(key, value),
            }
        }
        files.iter().for_each(|file| self.edit(file, file, |json| walk("", json, edit)));
        self.write("history", &(self.read("bench") + "\n").repeat(3));
    }

    /// Puts [`HOSTILE`] in front of every text that is not a keyword.
    pub fn make_hostile(&self, files: &[&str]) {
        let keywords = ["format", "verdict", "outcome", "assert_close", "one_percent", "cosine", "cells"];
        self.rewrite(files, &|key, value| match value {
            Value::String(text) if !keywords.contains(&key) && text != "seconds" => {
                text.insert_str(0, HOSTILE)
            }
            _ => {}
        });
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn run(&self, arguments: &[&str]) -> Run {
        dsconform_in(self.0.path(), arguments)
    }

    pub fn save(&self, name: &str, arguments: &[&str]) {
        self.write(name, &self.run(arguments).json.to_string());
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn write(&self, name: &str, text: &str) {
        std::fs::write(self.path(name), text).unwrap();
    }

    pub fn edit(&self, from: &str, to: &str, edit: impl FnOnce(&mut Value)) {
        let mut json = serde_json::from_str(&self.read(from)).unwrap();
        edit(&mut json);
        self.write(to, &json.to_string());
    }
}
