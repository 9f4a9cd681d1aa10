//! The key `rounds`: which values a kernel rounds, and to what.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use dsconform_tensor::DType;
use serde::Deserialize;

use crate::Signature;
use crate::allowances::{ALL, format_of};
use crate::syntax::one_or_many;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(try_from = "toml::Value")]
pub(super) struct Roundings {
    /// The values that it rounds to the activation type.
    pub plain: Vec<String>,
    /// For the others, the name of a type, or `TENSOR.dtype`.
    pub formats: BTreeMap<String, String>,
}

impl TryFrom<toml::Value> for Roundings {
    type Error = &'static str;

    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        const FORMS: &str = "`rounds` is a list of names, or a table such as { q = \"e4m3\" }";
        if !value.is_table() {
            return Ok(Self { plain: one_or_many(value).or(Err(FORMS))?, ..Self::default() });
        }
        let mut formats = BTreeMap::new();
        flatten(&value, None, &mut formats).ok_or(FORMS)?;
        let plain = formats.extract_if(.., |_, format| format == "T").map(|(name, _)| name).collect();
        if formats.contains_key(ALL) {
            return Err("in `rounds`, `all` can only be rounded to \"T\"");
        }
        Ok(Self { plain, formats })
    }
}

/// TOML reads an unquoted `mix.input = …` as a table within a table.
fn flatten(value: &toml::Value, name: Option<&str>, formats: &mut BTreeMap<String, String>) -> Option<()> {
    let Some(table) = value.as_table() else {
        formats.insert(name?.to_owned(), value.as_str()?.to_owned());
        return Some(());
    };
    table.iter().try_for_each(|(key, inner)| {
        flatten(inner, Some(&name.map_or(key.clone(), |outer| format!("{outer}.{key}"))), formats)
    })
}

impl Roundings {
    pub fn verify(&self, signature: &Signature) -> Result<()> {
        for (name, format) in &self.formats {
            let is_known = match format.strip_suffix(".dtype") {
                Some(tensor) => signature.has_tensor(tensor),
                None => format.parse::<DType>().ok().and_then(format_of).is_some(),
            };
            ensure!(
                is_known,
                "`rounds`: `{name}` cannot be rounded to {format:?}; the formats are T, bf16, fp16, e4m3, e5m2, and a \
                 tensor's, as in \"cache.dtype\". For TF32, write `operands = \"tf32\"`"
            );
        }
        Ok(())
    }
}
