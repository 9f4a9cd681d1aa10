//! The manifest's keys that map a Python function's own names to ours. The Python package evaluates them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// `args`, `kwargs`, `grid` and `returns`.
#[derive(Debug, Default, PartialEq, Serialize)]
pub(crate) struct Binding {
    pub args: Vec<Expression>,
    pub kwargs: BTreeMap<String, Expression>,
    pub grid: Vec<Expression>,
    pub returns: Vec<String>,
}

/// Python source. A TOML string is an expression, a number or a boolean is a constant, and an array is a tuple.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "toml::Value")]
pub(crate) struct Expression(String);

impl TryFrom<toml::Value> for Expression {
    type Error = &'static str;

    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        Ok(Self(match value {
            toml::Value::String(source) => source,
            toml::Value::Integer(integer) => integer.to_string(),
            toml::Value::Float(number) => format!("float('{number}')"),
            toml::Value::Boolean(flag) => if flag { "True" } else { "False" }.to_owned(),
            toml::Value::Array(items) => {
                let items = items.into_iter().map(|item| Ok(format!("({}), ", Self::try_from(item)?.0)));
                format!("({})", items.collect::<Result<String, Self::Error>>()?)
            }
            _ => return Err("write a Python expression in quotes, a number, a boolean or an array"),
        }))
    }
}
