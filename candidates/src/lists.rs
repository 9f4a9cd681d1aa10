//! Keys of a candidate's file that take a list.

use serde::{Deserialize, Deserializer};

/// A list, or its only item.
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
