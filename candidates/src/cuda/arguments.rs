//! Packs the `args` of a launch into the bytes of a kernel's parameters.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, bail, ensure};
use dsconform_emulator::Parameter;
use dsconform_tensor::DType;
use minijinja::Value;
use minijinja::value::ValueKind;
use serde::Deserialize;

use super::tensor_map::{Encoder, TensorMapRule};
use crate::formula::{Formula, Scope};
use crate::syntax::unknown;

/// One argument.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "toml::Value")]
pub(super) enum ArgumentRule {
    /// It takes the type of its parameter. In a structure, it is a pointer.
    Plain(Formula),
    /// One formula, under the name of its type.
    Typed(BTreeMap<String, Formula>),
    /// Each field lies at its natural alignment.
    Structure(Vec<ArgumentRule>),
    TensorMap(Box<TensorMapRule>),
}

impl TryFrom<toml::Value> for ArgumentRule {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        const FORMS: &str = "an argument is a formula, a table such as { i32 = \"tokens\" }, or a list of a structure's fields";
        match value {
            toml::Value::Array(fields) => {
                fields.into_iter().map(Self::try_from).collect::<Result<_, _>>().map(Self::Structure)
            }
            toml::Value::Table(table) if table.len() == 1 && table.contains_key("tensor_map") => {
                let rule = Deserialize::deserialize(table["tensor_map"].clone());
                rule.map(Self::TensorMap).map_err(|error| error.message().to_owned())
            }
            toml::Value::Table(_) => Deserialize::deserialize(value).map(Self::Typed).or(Err(FORMS.into())),
            _ => Deserialize::deserialize(value).map(Self::Plain).or(Err(FORMS.into())),
        }
    }
}

/// What the arguments of one launch are computed from.
pub(super) struct Values<'v> {
    pub scope: &'v Scope,
    pub encoder: &'v mut Encoder<'v>,
}

fn typed(table: &BTreeMap<String, Formula>) -> Result<(DType, &Formula)> {
    let [(name, formula)] = Vec::from_iter(table)[..] else {
        bail!("a typed argument has one key, its type")
    };
    const TYPES: [&str; 12] =
        ["i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64", "fp16", "bf16", "fp32", "fp64"];
    Ok((name.parse().map_err(|_| anyhow!(unknown("type", name, &TYPES)))?, formula))
}

impl ArgumentRule {
    pub fn verify(&self, names: &[&str]) -> Result<()> {
        match self {
            Self::Plain(formula) => formula.verify(names),
            Self::Typed(table) => typed(table)?.1.verify(names),
            Self::Structure(fields) => fields.iter().try_for_each(|field| field.verify(names)),
            Self::TensorMap(rule) => rule.verify(names),
        }
    }

    /// Its bytes and their alignment, as the whole of `parameter` or else as a field of it.
    fn encode(&self, parameter: &Parameter, is_field: bool, values: &mut Values) -> Result<(Vec<u8>, usize)> {
        let (dtype, formula) = match self {
            Self::Structure(fields) => {
                let mut bytes = Vec::new();
                let mut widest = 1;
                for field in fields {
                    let (own, alignment) = field.encode(parameter, true, values)?;
                    bytes.resize(bytes.len().next_multiple_of(alignment), 0);
                    bytes.extend(own);
                    widest = widest.max(alignment);
                }
                bytes.resize(bytes.len().next_multiple_of(widest), 0);
                return Ok((bytes, widest));
            }
            Self::TensorMap(rule) => {
                let map = rule.encode(values.scope, values.encoder);
                // CUDA 12 aligns a map to 64 bytes, and CUDA 13 to 128. A structure is aligned as its maps are.
                let alignment = parameter.alignment.clamp(64, 128);
                return Ok((
                    map.with_context(|| format!("the map of `{}`", rule.tensor()))?.into(),
                    alignment,
                ));
            }
            Self::Typed(table) => typed(table).map(|(dtype, formula)| (Some(dtype), formula))?,
            Self::Plain(formula) => (None, formula),
        };
        let value = values.scope.value(formula)?;
        let parameter = Some(parameter).filter(|_| !is_field);
        let bytes =
            dtype.map_or_else(|| inferred(&value, parameter), Ok).and_then(|dtype| scalar(&value, dtype));
        bytes.map(|bytes| (bytes.clone(), bytes.len())).with_context(|| format!("`{formula}`"))
    }
}

fn inferred(value: &Value, parameter: Option<&Parameter>) -> Result<DType> {
    let Some(parameter) = parameter else {
        let is_pointer = value.kind() == ValueKind::Map || value.is_none();
        ensure!(is_pointer, "a field that is not a tensor needs its type: {{ i32 = … }}");
        return Ok(DType::U64);
    };
    let is_float = parameter.is_float.unwrap_or(value.is_number() && !value.is_integer());
    Ok(match (is_float, parameter.bytes.len()) {
        (true, 4) => DType::F32,
        (true, 8) => DType::F64,
        (false, 1) => DType::U8,
        (false, 2) => DType::U16,
        (false, 4) => DType::U32,
        (false, 8) => DType::U64,
        (_, bytes) => bail!("its parameter has {bytes} bytes; give its type, or a list of its fields"),
    })
}

/// A tensor is its address, and `none` is 0.
fn scalar(value: &Value, dtype: DType) -> Result<Vec<u8>> {
    let number = match value.kind() {
        ValueKind::Map if matches!(dtype, DType::U64 | DType::I64) => value.get_attr("address")?,
        ValueKind::Map => bail!("it is a tensor, but its parameter is not a pointer"),
        ValueKind::None | ValueKind::Bool => Value::from(u8::from(value.is_true())),
        ValueKind::Number => value.clone(),
        _ => bail!("it is {value:?}, which is not a number; compare it, as in `scoring == 'softmax'`"),
    };
    let mut bytes = vec![0; dtype.size()];
    if dtype.is_float() {
        dtype.encode(f64::try_from(number)?, &mut bytes);
        return Ok(bytes);
    }
    ensure!(number.is_integer(), "it is the real number {number}, but its parameter is an integer");
    // PTX does not say whether an integer is signed.
    let integer = i128::try_from(number)?;
    let bits = 8 * dtype.size();
    ensure!((-(1 << (bits - 1))..1 << bits).contains(&integer), "{integer} does not fit in {bits} bits");
    Ok(integer.to_le_bytes()[..bytes.len()].to_vec())
}

/// The bytes of all `parameters`.
pub(super) fn pack(rules: &[ArgumentRule], parameters: &[Parameter], values: &mut Values) -> Result<Vec<u8>> {
    /// CUDA's limit.
    const MAX_BYTES: usize = 32_764;
    let count = parameters.len();
    ensure!(rules.len() == count, "it takes {count} arguments, and `args` has {}", rules.len());
    let size = parameters.last().map_or(0, |last| last.bytes.end);
    ensure!(size <= MAX_BYTES, "its parameters are larger than the limit of {MAX_BYTES} bytes");
    let mut packed = vec![0; size];
    for (number, (rule, parameter)) in (1..).zip(rules.iter().zip(parameters)) {
        let (bytes, _) =
            rule.encode(parameter, false, values).with_context(|| format!("argument {number}"))?;
        let expected = parameter.bytes.len();
        let given = bytes.len();
        ensure!(given == expected, "argument {number} has {given} bytes, and its parameter {expected}");
        packed[parameter.bytes.clone()].copy_from_slice(&bytes);
    }
    Ok(packed)
}
