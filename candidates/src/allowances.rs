//! The conventions that change how a candidate is judged. They reach the judge in the settings of the finished call.

use dsconform_tensor::{DType, Settings};
use serde::{Deserialize, Serialize};

const SETTING: &str = "allowances";
const ALL: &str = "all";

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
    /// Whether it also rounds after every operator, as eager PyTorch does.
    pub is_eager: bool,
    /// What accumulates its matmuls, if that is less precise than float32.
    pub sums: Option<Sums>,
    /// The outputs, or parts of them, that it does not compute.
    pub omits: Vec<String>,
    /// The float32 inputs that it is given in other units, and so rounded once more.
    pub rescaled: Vec<String>,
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

    /// Leaves them in the `settings` of a call whose activation type is `dtype`.
    pub(crate) fn declare(&self, dtype: DType, settings: &mut Settings) {
        let declared = Self { dtype: Some(dtype.to_string()), ..self.clone() };
        settings.set(SETTING, serde_json::json!(declared).to_string().as_str());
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
        let clauses = [
            self.is_eager.then(|| "it rounds after every operator".to_owned()),
            listed(&self.rounds).map(|names| format!("it rounds {names}")),
            sums.map(str::to_owned),
            listed(&self.omits).map(|names| format!("it omits {names}, which is not judged")),
        ];
        clauses.into_iter().flatten().collect()
    }
}
