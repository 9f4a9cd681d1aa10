//! The command on a mock driver that runs kernels on the emulator: the whole route to a GPU, short of the GPU.
#![cfg(target_os = "linux")]

mod check;
mod compiler;
#[path = "../common/helpers.rs"]
mod helpers;
mod selftest;

use std::path::{Path, PathBuf};
use std::process::Command;

use dsconform_mock_driver as mock;
use serde_json::Value;
use tempfile::TempDir;

/// A folder with the mock in it, where commands run.
struct Machine {
    folder: TempDir,
    variables: Vec<(&'static str, String)>,
}

struct Run {
    code: i32,
    json: Value,
}

impl Machine {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        mock::install(folder.path()).unwrap();
        Self { folder, variables: Vec::new() }
    }

    fn with(mut self, variable: &'static str, value: impl Into<String>) -> Self {
        self.variables.push((variable, value.into()));
        self
    }

    fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join(name)
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_dsconform"));
        command.current_dir(self.folder.path()).args(arguments).arg("--json").env_remove("CUDA_HOME");
        command.env("LD_LIBRARY_PATH", self.folder.path()).env(mock::LOG, self.path("log"));
        command.envs(self.variables.iter().cloned());
        command
    }

    /// It returns only once every process that the command started has closed its standard error.
    fn run(&self, arguments: &[&str]) -> Run {
        let output = self.command(arguments).output().unwrap();
        let json = serde_json::from_slice(&output.stdout)
            .unwrap_or_else(|error| panic!("{error}: {}", String::from_utf8_lossy(&output.stderr)));
        Run { code: output.status.code().unwrap(), json }
    }

    /// How often the mock has logged `line`.
    fn logged(&self, line: &str) -> usize {
        std::fs::read_to_string(self.path("log"))
            .unwrap_or_default()
            .lines()
            .filter(|own| *own == line)
            .count()
    }
}

impl Run {
    fn list(&self, key: &str) -> &[Value] {
        self.json[key].as_array().unwrap_or_else(|| panic!("{}", self.json))
    }
}

#[track_caller]
fn assert_says(text: &Value, words: &str) {
    assert!(text.to_string().contains(words), "{text} lacks `{words}`");
}
