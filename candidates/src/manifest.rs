//! The manifest: the TOML file that names a candidate's kernel and declares what it supports.

use std::collections::BTreeMap;
use std::mem::take;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use dsconform_kernels::device::Card;
use dsconform_tensor::read_text;
use serde::Deserialize;

use crate::conventions::Conventions;
use crate::cuda::{LaunchRule, Source};
use crate::formula::{Formula, Template};
use crate::native::Native;
use crate::process::{Binding, Expression, Program, Reference};
use crate::syntax::{one_or_many, parse};
use crate::{Allowances, Device, Kernel};

pub(crate) const FORMAT: &str = "dsconform-candidate-1";
/// Far above any real file.
const MAX_BYTES: u64 = 1 << 20;
const MAX_SECONDS: f64 = 86_400.0;

/// A kernel of your own, for `check` to judge.
#[derive(Clone, Debug)]
pub struct Manifest {
    path: Option<PathBuf>,
    op: String,
    pub(crate) name: String,
    pub(crate) implementation: Implementation,
    /// The program that serves the `reference` and `inputs` of a user's own operation.
    reference: Option<Program>,
    pub(crate) device: Option<Device>,
    pub(crate) card: Option<Card>,
    pub(crate) declarations: Declarations,
    pub(crate) workspaces: BTreeMap<String, WorkspaceRule>,
}

#[derive(Clone, Debug)]
pub(crate) enum Implementation {
    Process(Program),
    Cuda(Source),
    Native(Native),
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Declarations {
    #[serde(deserialize_with = "one_or_many")]
    pub supports: Vec<Formula>,
    pub far_pages: Option<bool>,
    pub graphs: Option<bool>,
    pub row_starts: bool,
    pub conventions: Conventions,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct WorkspaceRule {
    /// A type's name, or `T`.
    pub dtype: String,
    #[serde(deserialize_with = "one_or_many")]
    pub shape: Vec<Formula>,
    #[serde(default)]
    pub zeroed: bool,
}

/// The file as it is written.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Keys {
    format: Option<String>,
    op: Option<String>,
    reference: Option<String>,
    inputs: Option<String>,
    name: Option<String>,
    python: Option<String>,
    triton: Option<String>,
    launcher: Option<String>,
    prepare: Option<String>,
    interpreter: Option<PathBuf>,
    #[serde(deserialize_with = "one_or_many")]
    args: Vec<Expression>,
    kwargs: BTreeMap<String, Expression>,
    #[serde(deserialize_with = "one_or_many")]
    grid: Vec<Expression>,
    #[serde(deserialize_with = "one_or_many")]
    returns: Vec<String>,
    command: Option<Vec<String>>,
    cuda: Option<PathBuf>,
    #[serde(deserialize_with = "one_or_many")]
    options: Vec<Template>,
    launch: Vec<LaunchRule>,
    device: Option<String>,
    card: Option<String>,
    timeout: Option<f64>,
    #[serde(deserialize_with = "one_or_many")]
    supports: Vec<Formula>,
    far_pages: Option<bool>,
    graphs: Option<bool>,
    row_starts: bool,
    conventions: Conventions,
    workspaces: BTreeMap<String, WorkspaceRule>,
}

impl Manifest {
    /// The candidate that a TOML file names. Nothing is run yet.
    ///
    /// # Errors
    /// If the file cannot be read, or is not a valid manifest.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let text = read_text(path, MAX_BYTES)?;
        parse(&text).and_then(|keys| Self::of_keys(keys, path)).with_context(|| path.display().to_string())
    }

    /// A Rust `kernel` for the operation `op`, such as `routing/topk`.
    pub fn of(op: &str, kernel: impl Kernel + 'static) -> Self {
        Self {
            path: None,
            op: op.to_owned(),
            name: std::any::type_name_of_val(&kernel).to_owned(),
            implementation: Implementation::Native(Native::new(kernel)),
            reference: None,
            device: None,
            card: None,
            declarations: Declarations::default(),
            workspaces: BTreeMap::new(),
        }
    }

    /// This candidate with other `supports`, `far_pages`, `graphs`, `row_starts` and `[conventions]`, written as in a manifest.
    ///
    /// # Errors
    /// If the text has anything else.
    pub fn declaring(self, toml: &str) -> Result<Self> {
        Ok(Self { declarations: parse(toml)?, ..self })
    }

    /// This candidate on `device`, whatever its manifest says.
    #[must_use]
    pub fn on(self, device: Device) -> Self {
        Self { device: Some(device), ..self }
    }

    /// The operation that it computes. One that the manifest defines by a `reference` is `own/NAME`.
    pub fn op(&self) -> &str {
        &self.op
    }

    /// Its file, unless it is a Rust type.
    pub fn path(&self) -> Option<&Path> {
        self.path.as_deref()
    }

    /// The device that it must run on. With `None`, it runs on a GPU if there is one.
    pub fn device(&self) -> Option<Device> {
        self.device
    }

    #[doc(hidden)]
    pub fn allowances(&self) -> Allowances {
        self.conventions().allowances()
    }

    /// Whether it defines its operation by a `reference`.
    #[doc(hidden)]
    pub fn is_own_operation(&self) -> bool {
        self.reference.is_some()
    }

    /// Whether it says `graphs = true`.
    #[doc(hidden)]
    pub fn asks_for_graphs(&self) -> bool {
        self.declarations.graphs == Some(true)
    }

    /// Its `reference` and `inputs`, if it has them. Their process starts with the first request.
    #[doc(hidden)]
    pub fn reference(&self) -> Result<Option<Reference>> {
        self.reference.as_ref().map(Reference::new).transpose()
    }

    pub(crate) fn conventions(&self) -> &Conventions {
        &self.declarations.conventions
    }

    fn of_keys(mut keys: Keys, path: &Path) -> Result<Self> {
        if let Some(format) = keys.format.as_ref().filter(|format| *format != FORMAT) {
            bail!("the format is `{}`, and this release reads `{FORMAT}`", format.escape_debug());
        }
        let folder = path.with_file_name("");
        let (op, reference) = keys.operation(&folder)?;
        let implementation = keys.implementation(&folder)?;
        Ok(Self {
            path: Some(path.to_owned()),
            op,
            reference,
            name: keys.name.unwrap_or_else(|| path.file_stem().unwrap_or_default().display().to_string()),
            implementation,
            device: keys.device.map(|device| device.parse()).transpose().map_err(anyhow::Error::msg)?,
            card: keys.card.map(|card| card.parse()).transpose().map_err(anyhow::Error::msg)?,
            declarations: Declarations {
                supports: keys.supports,
                far_pages: keys.far_pages,
                graphs: keys.graphs,
                row_starts: keys.row_starts,
                conventions: keys.conventions,
            },
            workspaces: keys.workspaces,
        })
    }
}

/// The file, or the Rust type.
impl std::fmt::Display for Manifest {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.path {
            Some(path) => path.display().fmt(formatter),
            None => self.name.fmt(formatter),
        }
    }
}

/// `own/` and the name of the function, or that of its file if the function is just called `reference`. Two kernels
/// with one reference then have the same cases, and can be compared.
fn own_name(reference: &str) -> String {
    let (source, function) = reference.rsplit_once(':').unwrap_or_default();
    let file = source.trim_end_matches(".py").rsplit(['/', '\\', '.']).next().unwrap_or_default();
    let name = if function == "reference" && !file.is_empty() { file } else { function };
    format!("own/{}", name.replace(|character: char| !(character.is_alphanumeric() || character == '_'), "-"))
}

impl Keys {
    /// The operation's name, and the program of its reference if it is the user's own.
    fn operation(&self, folder: &Path) -> Result<(String, Option<Program>)> {
        match (&self.op, self.reference.as_deref(), self.inputs.as_deref()) {
            (Some(op), None, None) => Ok((op.trim().to_ascii_lowercase(), None)),
            (None, Some(reference), Some(inputs)) => {
                let interpreter = self.interpreter.as_deref();
                let program = Program::reference(
                    folder,
                    interpreter,
                    [reference, inputs],
                    &self.returns,
                    self.timeout()?,
                )?;
                Ok((own_name(reference), Some(program)))
            }
            (None, None, None) => bail!(
                "`op` is missing; `dsconform list` names the operations. For one of your own, give `reference` and `inputs`"
            ),
            (None, ..) => bail!("an operation of your own needs both `reference` and `inputs`"),
            (Some(_), ..) => {
                bail!("`reference` and `inputs` define an operation of your own, so leave out `op`")
            }
        }
    }

    fn timeout(&self) -> Result<Option<Duration>> {
        let is_in_range = self.timeout.is_none_or(|seconds| seconds > 0.0 && seconds <= MAX_SECONDS);
        ensure!(is_in_range, "`timeout` is in seconds, above 0 and up to {MAX_SECONDS}");
        Ok(self.timeout.map(Duration::from_secs_f64))
    }

    /// Paths are relative to `folder`.
    fn implementation(&mut self, folder: &Path) -> Result<Implementation> {
        let keys = [
            ("python", self.python.take()),
            ("triton", self.triton.take()),
            ("launcher", self.launcher.take()),
        ];
        let functions = Vec::from_iter(keys.into_iter().filter_map(|(key, function)| Some((key, function?))));
        let is_python = !functions.is_empty();
        // These also belong to a reference.
        if self.reference.is_some() && !is_python {
            self.returns.clear();
            self.interpreter = None;
        }
        let binding = Binding {
            args: take(&mut self.args),
            kwargs: take(&mut self.kwargs),
            grid: take(&mut self.grid),
            returns: take(&mut self.returns),
        };
        let has_python_keys =
            self.prepare.is_some() || self.interpreter.is_some() || binding != Binding::default();
        ensure!(
            is_python || !has_python_keys,
            "at the top level, `args`, `kwargs`, `grid`, `returns`, `prepare` and `interpreter` go with `python`, `triton` or `launcher`"
        );
        ensure!(binding.grid.len() <= 3, "`grid` has one to three dimensions");
        let has_cuda_keys = !self.launch.is_empty() || !self.options.is_empty();
        ensure!(self.cuda.is_some() || !has_cuda_keys, "`[[launch]]` and `options` go with `cuda`");
        let timeout = self.timeout()?;
        Ok(match (&functions[..], &self.command, &self.cuda) {
            ([(key, function)], None, None) => {
                let functions = (function.as_str(), &binding, self.prepare.as_deref());
                Implementation::Process(Program::python(
                    folder,
                    self.interpreter.as_deref(),
                    functions,
                    key,
                    timeout,
                )?)
            }
            ([], Some(command), None) => Implementation::Process(Program::any(folder, command, timeout)?),
            ([], None, Some(file)) => {
                let source = Source::read(folder, file, take(&mut self.options), take(&mut self.launch));
                Implementation::Cuda(source?)
            }
            _ => bail!("name the kernel with one of `python`, `triton`, `launcher`, `cuda` and `command`"),
        })
    }
}
