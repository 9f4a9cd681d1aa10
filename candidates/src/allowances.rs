//! The conventions that change how a candidate is judged. They reach the judge in the settings of the finished call.

use std::collections::BTreeMap;

use dsconform_tensor::{Call, DType, FloatFormat, Settings};
use serde::{Deserialize, Serialize};

use crate::Signature;

const SETTING: &str = "allowances";
pub(crate) const ALL: &str = "all";
/// The names that attention's authors have for two of its values, and the reference's.
const ATTENTION_NAMES: [(&str, &str); 2] = [("q", "dots.input"), ("weights", "softmax.probabilities")];

/// The format of `dtype`, if rounding to it loses any of a float32.
pub(crate) fn format_of(dtype: DType) -> Option<FloatFormat> {
    dtype.float_format().filter(|_| dtype != DType::F32)
}

/// The format that a kernel cuts the float32 operands of its matmuls to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Operands {
    /// Ten fraction bits, rounded or truncated.
    Tf32,
}

/// The hardware that accumulates a kernel's matmuls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Sums {
    /// Tensor cores, which truncate.
    TensorCores,
    /// Tensor cores, with Hopper's reduced-precision accumulator for FP8 operands.
    Fp8TensorCores,
}

/// Where a candidate departs from the precision and the outputs of its operation's contract.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Allowances {
    /// The intermediate values that it rounds to the activation type.
    pub rounds: Vec<String>,
    /// The values that it rounds to another format, each with that type's name. Until a call is known, the name may be
    /// `TENSOR.dtype`.
    pub formats: BTreeMap<String, String>,
    /// What its matmuls cut their operands to, if anything.
    pub operands: Option<Operands>,
    /// Whether it also rounds after every operator, as eager PyTorch does.
    pub is_eager: bool,
    /// What accumulates its matmuls, if that is less precise than float32.
    pub sums: Option<Sums>,
    /// The outputs, or parts of them, that it does not compute.
    pub omits: Vec<String>,
    /// The float32 inputs that it is given in other units, and so rounded once more.
    pub rescaled: Vec<String>,
    /// For each output that it writes in place, the input whose values that output starts with.
    #[serde(default)]
    pub in_place: BTreeMap<String, String>,
    dtype: Option<String>,
}

impl Allowances {
    pub(crate) fn new(rounds: &[String], sums: Option<Sums>, omits: &[String]) -> Self {
        let (all, rounds): (Vec<_>, _) = rounds.iter().cloned().partition(|name| name == ALL);
        Self { rounds, is_eager: !all.is_empty(), sums, omits: omits.to_vec(), ..Self::default() }
    }

    /// The allowances that a candidate left in `settings`.
    pub fn of(settings: &Settings) -> Self {
        settings.text(SETTING).ok().and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
    }

    /// Copies the allowances in `from` to `to`.
    pub fn carry(from: &Settings, to: &mut Settings) {
        from.text(SETTING).into_iter().for_each(|text| to.set(SETTING, text));
    }

    /// The same with the reference's names for its values.
    #[must_use]
    pub fn resolved(mut self, signature: &Signature) -> Self {
        if signature.settings.iter().any(|name| name == "softmax_scale") {
            for (alias, name) in ATTENTION_NAMES {
                // The queries have the activation type already, and the contract lets the weights have it.
                self.rounds.retain(|own| own != alias);
                let format = self.formats.remove(alias);
                self.formats.extend(format.map(|format| (name.to_owned(), format)));
            }
        }
        self
    }

    /// Leaves them in the settings of `call`.
    pub(crate) fn declare(mut self, signature: &Signature, call: &mut Call) {
        let dtype = signature.dtype(call);
        for (name, format) in std::mem::take(&mut self.formats) {
            let of_tensor = |name: &str| Some(call.inputs.get(name).or(call.outputs.get(name))?.dtype());
            match format.strip_suffix(".dtype").map_or_else(|| format.parse().ok(), of_tensor) {
                Some(own) if own == dtype => self.rounds.push(name),
                Some(own) => _ = self.formats.insert(name, own.to_string()),
                None => {}
            }
        }
        let declared = Self { dtype: Some(dtype.to_string()), ..self.resolved(signature) };
        call.settings.set(SETTING, serde_json::json!(declared).to_string().as_str());
    }

    /// The values that it rounds to a format other than the activations', in the call that declared them.
    pub fn named_formats(&self) -> Vec<(String, FloatFormat)> {
        let parse =
            |(name, format): (&String, &String)| Some((name.clone(), format_of(format.parse().ok()?)?));
        self.formats.iter().filter_map(parse).collect()
    }

    /// The type that it rounds intermediate values to, if it rounds any.
    pub fn rounding_type(&self) -> Option<DType> {
        self.dtype.as_ref().filter(|_| self.is_eager || !self.rounds.is_empty())?.parse().ok()
    }

    /// Whether the stage `name` is omitted, itself or as a part of an output.
    pub fn omits_stage(&self, name: &str) -> bool {
        self.omits.iter().any(|omitted| Self::is_part_of(name, omitted))
    }

    /// Whether omitting `output` omits `stage`.
    pub fn is_part_of(stage: &str, output: &str) -> bool {
        stage.strip_prefix(output).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
    }

    /// A clause for each allowance, for the report.
    pub(crate) fn in_words(&self) -> Vec<String> {
        let listed =
            |names: &[String]| Some(format!("`{}`", names.join("`, `"))).filter(|_| !names.is_empty());
        let sums = self.sums.map(|sums| match sums {
            Sums::TensorCores => "it accumulates on tensor cores",
            Sums::Fp8TensorCores => "it accumulates on FP8 tensor cores",
        });
        let formats = self.formats.iter().map(|(name, format)| format!("`{name}` to {format}"));
        let formats = Vec::from_iter(formats).join(" and ");
        let clauses = [
            self.is_eager.then(|| "it rounds after every operator".to_owned()),
            listed(&self.rounds).map(|names| format!("it rounds {names}")),
            (!formats.is_empty()).then(|| format!("it rounds {formats}")),
            self.operands.map(|Operands::Tf32| "its matmuls take TF32 operands".to_owned()),
            sums.map(str::to_owned),
            listed(&self.omits).map(|names| format!("it omits {names}, which is not judged")),
        ];
        clauses.into_iter().flatten().collect()
    }
}
