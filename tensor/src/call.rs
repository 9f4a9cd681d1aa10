//! One invocation of an operation, in a form that any candidate can take.

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};

use crate::Tensor;

/// A call lacks something that its operation needs, or breaks the operation's contract.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct CallError(pub String);

/// The arguments of one operation.
#[derive(Clone, Debug, Default)]
pub struct Call {
    /// The tensors that the candidate may only read.
    pub inputs: Tensors,
    /// The tensors that it writes, preallocated. Elements that the operation does not define must stay as they are.
    pub outputs: Tensors,
    /// Scalars.
    pub settings: Settings,
}

/// Tensors by name.
#[derive(Clone, Debug, Default)]
pub struct Tensors(BTreeMap<String, Tensor>);

fn missing(kind: &str, name: &str) -> CallError {
    CallError(format!("the call has no {kind} `{name}`"))
}

impl Tensors {
    /// Adds or replaces a tensor.
    pub fn set(&mut self, name: &str, tensor: Tensor) {
        self.0.insert(name.to_owned(), tensor);
    }

    /// The tensor called `name`.
    pub fn require(&self, name: &str) -> Result<&Tensor, CallError> {
        self.0.get(name).ok_or_else(|| missing("tensor", name))
    }

    /// The shape of the tensor called `name`, which must have `RANK` axes.
    pub fn dims<const RANK: usize>(&self, name: &str) -> Result<[usize; RANK], CallError> {
        let shape = self.require(name)?.shape();
        let wrong_rank = |_| CallError(format!("`{name}` has shape {shape:?}, but needs {RANK} axes"));
        shape.try_into().map_err(wrong_rank)
    }

    /// Several distinct tensors at once, for writing.
    pub fn require_mut<const N: usize>(&mut self, names: [&str; N]) -> Result<[&mut Tensor; N], CallError> {
        let mut unclaimed: BTreeMap<_, _> =
            self.0.iter_mut().map(|(key, value)| (key.as_str(), value)).collect();
        let found = names.iter().map(|name| unclaimed.remove(name).ok_or_else(|| missing("tensor", name)));
        Ok(found.collect::<Result<Vec<_>, _>>()?.try_into().expect("one tensor was taken for each name"))
    }
}

impl Deref for Tensors {
    type Target = BTreeMap<String, Tensor>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl DerefMut for Tensors {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

/// One scalar argument.
#[derive(Clone, Debug, PartialEq)]
pub enum Setting {
    /// A size or a number of steps.
    Count(usize),
    /// A real number.
    Number(f64),
    /// A boolean.
    Flag(bool),
    /// One of a fixed set of names.
    Text(String),
    /// A negative integer or a list, which only a user's own operation has.
    Other(serde_json::Value),
}

impl From<usize> for Setting {
    fn from(value: usize) -> Self {
        Self::Count(value)
    }
}

impl From<f64> for Setting {
    fn from(value: f64) -> Self {
        Self::Number(value)
    }
}

impl From<bool> for Setting {
    fn from(value: bool) -> Self {
        Self::Flag(value)
    }
}

impl From<&str> for Setting {
    fn from(value: &str) -> Self {
        Self::Text(value.to_owned())
    }
}

/// Serialises the bare value. JSON has only finite numbers, so the others become `inf`, `-inf` and `nan`.
impl serde::Serialize for Setting {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Count(count) => count.serialize(serializer),
            Self::Number(number) if !number.is_finite() => {
                number.to_string().to_lowercase().serialize(serializer)
            }
            Self::Number(number) => number.serialize(serializer),
            Self::Flag(flag) => flag.serialize(serializer),
            Self::Text(text) => text.serialize(serializer),
            Self::Other(value) => value.serialize(serializer),
        }
    }
}

/// Scalars by name.
#[derive(Clone, Debug, Default)]
pub struct Settings(BTreeMap<String, Setting>);

impl Settings {
    /// Adds or replaces a setting.
    pub fn set(&mut self, name: &str, value: impl Into<Setting>) {
        self.0.insert(name.to_owned(), value.into());
    }

    /// Whether there is a setting called `name`.
    pub fn contains(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    /// Every setting, by name.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Setting)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value))
    }

    /// The [`Setting::Count`] called `name`.
    pub fn count(&self, name: &str) -> Result<usize, CallError> {
        match self.0.get(name) {
            Some(&Setting::Count(value)) => Ok(value),
            _ => Err(missing("count", name)),
        }
    }

    /// The [`Setting::Number`] called `name`. A count is accepted too.
    pub fn number(&self, name: &str) -> Result<f64, CallError> {
        match self.0.get(name) {
            Some(&Setting::Number(value)) => Ok(value),
            Some(&Setting::Count(value)) => Ok(value as f64),
            _ => Err(missing("number", name)),
        }
    }

    /// The [`Setting::Flag`] called `name`.
    pub fn flag(&self, name: &str) -> Result<bool, CallError> {
        match self.0.get(name) {
            Some(&Setting::Flag(value)) => Ok(value),
            _ => Err(missing("flag", name)),
        }
    }

    /// The [`Setting::Text`] called `name`.
    pub fn text(&self, name: &str) -> Result<&str, CallError> {
        match self.0.get(name) {
            Some(Setting::Text(value)) => Ok(value),
            _ => Err(missing("text setting", name)),
        }
    }
}
