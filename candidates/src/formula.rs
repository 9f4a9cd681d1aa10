//! The formulas of a manifest: Jinja expressions over the names of a call.

use std::collections::{BTreeMap, HashSet};
use std::sync::LazyLock;

use anyhow::{Context, Result, anyhow, bail, ensure};
use dsconform_tensor::{Call, DType, Setting, Tensor};
use itertools::Itertools;
use minijinja::{Environment, UndefinedBehavior, Value};
use serde::{Deserialize, Serialize};

use crate::shape_only::tail_of;
use crate::signature::{Signature, cuda_type};
use crate::syntax::unknown;

/// What every call has besides its operation's names.
const EXTRAS: [&str; 4] = ["dtype", "T", "strided", "multiprocessors"];
const FUNCTIONS: [&str; 4] = ["cdiv", "next_power_of_2", "min", "max"];
/// Far above real use, and too short to nest deeply.
const MAX_BYTES: usize = 500;

static ENVIRONMENT: LazyLock<Environment> = LazyLock::new(|| {
    let mut environment = Environment::new();
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    environment.add_function("cdiv", |count: u64, size: u64| (size > 0).then(|| count.div_ceil(size)));
    environment.add_function("next_power_of_2", |count: u64| count.checked_next_power_of_two());
    environment.add_function("min", |a: Value, b: Value| a.min(b));
    environment.add_function("max", |a: Value, b: Value| a.max(b));
    environment
});

/// An expression, or a bare number.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged, expecting = "a number, or a formula in quotes")]
pub(crate) enum Formula {
    Flag(bool),
    Integer(i64),
    Number(f64),
    Text(String),
}

/// A string with expressions in `{{ }}`.
#[derive(Clone, Debug, Deserialize)]
#[serde(transparent)]
pub(crate) struct Template(String);

fn require_known(text: &str, used: HashSet<String>, names: &[&str]) -> Result<()> {
    let is_known = |name: &str| [names, &EXTRAS, &FUNCTIONS].iter().any(|known| known.contains(&name));
    match used.iter().filter(|name| !is_known(name)).min() {
        Some(name) => bail!("`{text}`: {}", unknown("name", name, &[names, &EXTRAS].concat())),
        None => Ok(()),
    }
}

fn short(text: &str) -> Result<&str> {
    ensure!(text.len() <= MAX_BYTES, "a formula is longer than the limit of {MAX_BYTES} bytes");
    Ok(text)
}

fn failure(text: &str) -> impl Fn(minijinja::Error) -> anyhow::Error {
    move |error| anyhow!("`{text}`: {}", error.detail().map_or(error.kind().to_string(), str::to_owned))
}

impl Formula {
    /// Checks that it parses and uses only these `names`.
    pub fn verify(&self, names: &[&str]) -> Result<()> {
        let Self::Text(text) = self else { return Ok(()) };
        let expression =
            ENVIRONMENT.compile_expression_owned(short(text)?.to_owned()).map_err(failure(text))?;
        require_known(text, expression.undeclared_variables(false), names)
    }
}

impl std::fmt::Display for Formula {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Text(text) => formatter.write_str(text),
            number => write!(formatter, "{}", serde_json::json!(number)),
        }
    }
}

impl Template {
    /// Checks that it parses and uses only these `names`.
    pub fn verify(&self, names: &[&str]) -> Result<()> {
        let environment = ENVIRONMENT.clone();
        let template = environment.template_from_str(short(&self.0)?).map_err(failure(&self.0))?;
        require_known(&self.0, template.undeclared_variables(false), names)
    }
}

/// The value of each name. One that the call lacks is `none`.
#[derive(Clone)]
pub(crate) struct Scope(BTreeMap<String, Value>);

impl Scope {
    pub fn of(signature: &Signature, call: &Call) -> Self {
        let absent = signature.names().into_iter().map(|name| (name.to_owned(), Value::from(())));
        let mut scope = Self(absent.collect());
        let dtype = signature.dtype(call);
        for (name, setting) in call.settings.iter() {
            match setting {
                Setting::Count(count) => scope.set(name, *count),
                Setting::Number(number) => scope.set(name, *number),
                Setting::Flag(flag) => scope.set(name, *flag),
                Setting::Text(text) => scope.set(name, text.as_str()),
                Setting::Other(value) => scope.set(name, of_json(value)),
            }
        }
        signature.dimensions(call).into_iter().for_each(|(name, extent)| scope.set(name, extent));
        let tensors = || call.inputs.iter().chain(call.outputs.iter());
        tensors().for_each(|(name, tensor)| scope.set_tensor(name, tensor, None));
        scope.set("strided", tensors().any(|(_, tensor)| !tensor.is_contiguous()));
        scope.set("dtype", dtype.short_name());
        scope.set("T", cuda_type(dtype));
        scope
    }

    pub fn set(&mut self, name: &str, value: impl Into<Value>) {
        self.0.insert(name.to_owned(), value.into());
    }

    /// `address` is that of its first element on a device.
    pub fn set_tensor(&mut self, name: &str, tensor: &Tensor, address: Option<u64>) {
        let (least, most) = min_and_max(tensor).unzip();
        let fields = [
            ("dtype", tensor.dtype().short_name().into()),
            ("shape", tensor.shape().to_vec().into()),
            ("strides", tensor.strides().to_vec().into()),
            ("strided", (!tensor.is_contiguous()).into()),
            ("min", least.into()),
            ("max", most.into()),
            ("address", Value::from(address)),
        ];
        self.set(name, Value::from_pairs(fields));
    }

    pub fn value(&self, formula: &Formula) -> Result<Value> {
        let text = match *formula {
            Formula::Flag(flag) => return Ok(flag.into()),
            Formula::Integer(integer) => return Ok(integer.into()),
            Formula::Number(number) => return Ok(number.into()),
            Formula::Text(ref text) => text,
        };
        let expression = ENVIRONMENT.compile_expression_owned(text.clone()).map_err(failure(text))?;
        let value = expression.eval(self.0.clone()).map_err(failure(text))?;
        ensure!(!value.is_undefined(), "`{text}` has no value");
        Ok(value)
    }

    pub fn count(&self, formula: &Formula) -> Result<usize> {
        let value = self.value(formula)?;
        let count = value.as_usize();
        count.with_context(|| format!("`{formula}` is {value}, which is not a whole number from 0 up"))
    }

    pub fn text(&self, Template(text): &Template) -> Result<String> {
        ENVIRONMENT.render_str(text, self.0.clone()).map_err(failure(text))
    }
}

fn of_json(value: &serde_json::Value) -> Value {
    match value {
        serde_json::Value::Array(items) => Vec::from_iter(items.iter().map(of_json)).into(),
        serde_json::Value::Bool(flag) => (*flag).into(),
        serde_json::Value::String(text) => text.as_str().into(),
        other => other.as_i64().map_or(other.as_f64().into(), Value::from),
    }
}

/// The least and the largest element of a tensor of indices or lengths.
pub(crate) fn min_and_max(tensor: &Tensor) -> Option<(i64, i64)> {
    let held =
        || if tensor.is_hollow() { [vec![0], tail_of(tensor).to_i64()].concat() } else { tensor.to_i64() };
    matches!(tensor.dtype(), DType::I32 | DType::I64).then(held)?.into_iter().minmax().into_option()
}
