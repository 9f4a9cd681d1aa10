//! Reads a manifest's TOML, and words its mistakes.

use anyhow::{Result, anyhow};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};

/// Parses `text`. An error has the line, and for an unknown key or value the nearest known one.
pub(crate) fn parse<T: DeserializeOwned>(text: &str) -> Result<T> {
    toml::from_str(text).map_err(|error| {
        let line = error.span().map(|span| 1 + text[..span.start].matches('\n').count());
        let message = reword_unknown(error.message()).unwrap_or_else(|| error.message().to_owned());
        anyhow!("{}{message}", line.map(|line| format!("line {line}: ")).unwrap_or_default())
    })
}

/// serde says "unknown field `a`, expected one of `b`, `c`", or the same of a variant.
fn reword_unknown(message: &str) -> Option<String> {
    let (kind, rest) = message.strip_prefix("unknown ")?.split_once(" `")?;
    let (name, expected) = rest.rsplit_once("`, expected ")?;
    let known = Vec::from_iter(expected.split('`').skip(1).step_by(2));
    Some(unknown(if kind == "field" { "key" } else { "value" }, name, &known))
}

/// Says that there is no `kind` of thing called `name`, which of `known` is nearest, and lists them.
pub(crate) fn unknown(kind: &str, name: &str, known: &[&str]) -> String {
    let similarity = |other: &str| strsim::jaro_winkler(name, other);
    let nearest = known.iter().max_by(|a, b| similarity(a).total_cmp(&similarity(b)));
    let nearest = nearest.map(|nearest| format!("; the nearest is `{nearest}`")).unwrap_or_default();
    format!("there is no {kind} `{}`{nearest}. The {kind}s are {}", name.escape_debug(), known.join(", "))
}

/// Reads a key that takes a list, or a single item in place of a list of one.
pub(crate) fn one_or_many<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    from: D,
) -> Result<Vec<T>, D::Error> {
    let items = match toml::Value::deserialize(from)? {
        toml::Value::Array(items) => items,
        item => vec![item],
    };
    let item = |item| {
        T::deserialize(item).map_err(|error: toml::de::Error| serde::de::Error::custom(error.message()))
    };
    items.into_iter().map(item).collect()
}
