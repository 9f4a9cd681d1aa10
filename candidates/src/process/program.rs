//! The command that starts a candidate's process.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::Binding;

const TIMEOUT: Duration = Duration::from_secs(30);
/// A call may have to compile several kernels first.
const TRITON_TIMEOUT: Duration = Duration::from_secs(180);
/// nvcc can take minutes over one file.
const LAUNCHER_TIMEOUT: Duration = Duration::from_secs(900);
/// A request may have to import an engine, and computes a call many times in float64.
const REFERENCE_TIMEOUT: Duration = Duration::from_secs(300);

/// A program that speaks the protocol.
#[derive(Clone, Debug)]
pub(crate) struct Program {
    program: PathBuf,
    arguments: Vec<String>,
    /// The manifest's folder.
    folder: PathBuf,
    pub(super) is_python: bool,
    /// The limit for one call.
    pub(super) timeout: Duration,
}

/// A bare name is looked up on the path, and any other is relative to `folder`.
fn located(folder: &Path, program: &Path) -> Result<PathBuf> {
    let is_bare = program.components().count() <= 1;
    Ok(if is_bare { program.into() } else { std::path::absolute(folder.join(program))? })
}

fn require_function(name: &str) -> Result<()> {
    let is_whole = name.rsplit_once(':').is_some_and(|(file, name)| !file.is_empty() && !name.is_empty());
    ensure!(is_whole, "`{name}` names no function; write `file.py:function` or `module:function`");
    Ok(())
}

fn python_program(folder: &Path, interpreter: Option<&Path>) -> Result<PathBuf> {
    let chosen = std::env::var_os("DSCONFORM_PYTHON").filter(|python| !python.is_empty());
    match (interpreter, chosen) {
        (Some(interpreter), _) => located(folder, interpreter),
        (None, Some(chosen)) => located(Path::new(""), Path::new(&chosen)),
        (None, None) => Ok(if cfg!(windows) { "python" } else { "python3" }.into()),
    }
}

impl Program {
    pub fn any(folder: &Path, command: &[String], timeout: Option<Duration>) -> Result<Self> {
        let (program, arguments) = command.split_first().context("`command` is empty")?;
        Ok(Self {
            program: located(folder, Path::new(program))?,
            arguments: arguments.to_vec(),
            folder: folder.join("."),
            is_python: false,
            timeout: timeout.unwrap_or(TIMEOUT),
        })
    }

    /// Runs the Python package's server for a function, its binding and its `prepare`. `key` is the manifest's for it.
    pub fn python(
        folder: &Path,
        interpreter: Option<&Path>,
        (function, binding, prepare): (&str, &Binding, Option<&str>),
        key: &str,
        timeout: Option<Duration>,
    ) -> Result<Self> {
        [function].into_iter().chain(prepare).try_for_each(require_function)?;
        let program = python_program(folder, interpreter)?;
        let mut arguments = Vec::from(["-m", "dsconform.candidate", function].map(str::to_owned));
        arguments.push(format!("--kind={key}"));
        arguments.extend(prepare.map(|prepare| format!("--prepare={prepare}")));
        arguments.extend((*binding != Binding::default()).then(|| format!("--binding={}", json!(binding))));
        Ok(Self {
            program,
            arguments,
            folder: folder.join("."),
            is_python: true,
            timeout: timeout.unwrap_or(match key {
                "triton" => TRITON_TIMEOUT,
                "launcher" => LAUNCHER_TIMEOUT,
                _ => TIMEOUT,
            }),
        })
    }

    /// Runs the Python package's server for the `reference` and `inputs` of a user's own operation.
    pub fn reference(
        folder: &Path,
        interpreter: Option<&Path>,
        functions: [&str; 2],
        returns: &[String],
        timeout: Option<Duration>,
    ) -> Result<Self> {
        functions.into_iter().try_for_each(require_function)?;
        let returns = format!("--returns={}", json!(returns));
        let arguments = ["-m", "dsconform.own", functions[0], functions[1], returns.as_str()];
        Ok(Self {
            program: python_program(folder, interpreter)?,
            arguments: arguments.map(str::to_owned).into(),
            folder: folder.join("."),
            is_python: true,
            timeout: timeout.unwrap_or_default().max(REFERENCE_TIMEOUT),
        })
    }

    pub(super) fn command(&self) -> Command {
        let mut command = Command::new(&self.program);
        command.args(&self.arguments).current_dir(&self.folder);
        command
    }
}

impl std::fmt::Display for Program {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.program.display().fmt(formatter)
    }
}
