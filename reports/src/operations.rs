//! What `list` says of an operation.

use std::fmt::{self, Display, Formatter};

use itertools::Itertools;
use serde::Serialize;
use serde_json::Value;

/// A setting's values beyond this many are left out of the text.
const VALUES_SHOWN: usize = 5;
const WIDTH: usize = 110;

/// One operation.
#[derive(Clone, Debug, Serialize)]
pub struct OpDescription {
    /// `AREA/NAME`.
    pub name: String,
    /// Inputs and outputs. One that comes in two ranks is listed twice.
    pub tensors: Vec<TensorDescription>,
    /// Scalars.
    pub settings: Vec<SettingDescription>,
    /// The sizes that vary in serving.
    pub axes: Vec<AxisDescription>,
    /// All else that varies.
    pub features: Vec<FeatureDescription>,
    /// The values that a candidate may declare that it rounds.
    pub intermediates: Vec<String>,
    /// Its chosen cases and its laws. The generated cases depend on the kernel.
    pub cases: Vec<String>,
}

/// One tensor, over all cases.
#[derive(Clone, Debug, Serialize)]
pub struct TensorDescription {
    /// Its name in a call.
    pub name: String,
    /// Whether the kernel writes it.
    #[serde(rename = "output")]
    pub is_output: bool,
    /// The types that it comes in; `T` is the activation type.
    pub dtypes: Vec<String>,
    /// The names of its axes.
    pub axes: Vec<String>,
    /// Whether some case lacks it.
    #[serde(rename = "optional")]
    pub is_optional: bool,
    /// Whether some case has gaps between its rows.
    #[serde(rename = "strided")]
    pub is_strided: bool,
}

/// One setting, over all cases.
#[derive(Clone, Debug, Serialize)]
pub struct SettingDescription {
    /// Its name in a call.
    pub name: String,
    /// What the cases set it to.
    pub values: Vec<Value>,
    /// Whether some case lacks it.
    #[serde(rename = "optional")]
    pub is_optional: bool,
}

/// One size of an operation's domain.
#[derive(Clone, Debug, Serialize)]
pub struct AxisDescription {
    /// As `--shape` names it.
    pub name: String,
    /// Every value is a multiple of this.
    pub step: usize,
    /// The values of published models and usual deployments.
    pub published: Vec<usize>,
    /// The most that serving reaches.
    pub most: usize,
}

/// One feature of an operation's domain.
#[derive(Clone, Debug, Serialize)]
pub struct FeatureDescription {
    /// As `--shape` names it.
    pub name: String,
    /// Its values.
    pub values: Vec<String>,
}

impl OpDescription {
    /// Its inputs, its outputs and the count of its cases, in one line.
    pub fn outline(&self) -> String {
        let names = |is_output| {
            let tensors = self.tensors.iter().filter(|tensor| tensor.is_output == is_output);
            tensors.map(|tensor| tensor.name.as_str()).unique().join(", ")
        };
        format!("{:17}{:4} cases  {} -> {}", self.name, self.cases.len(), names(false), names(true))
    }
}

fn wrapped(f: &mut Formatter<'_>, words: impl IntoIterator<Item = impl AsRef<str>>) -> fmt::Result {
    let mut column = WIDTH;
    for word in words {
        let word = word.as_ref();
        if column + word.len() >= WIDTH {
            writeln!(f)?;
            column = 0;
        }
        write!(f, "  {word}")?;
        column += word.len() + 2;
    }
    Ok(())
}

impl Display for OpDescription {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let marks =
            |marks: &[(bool, &str)]| String::from_iter(marks.iter().filter(|mark| mark.0).map(|mark| mark.1));
        writeln!(f, "{}\n\nTensors, where T is the activation type:", self.name)?;
        for own in &self.tensors {
            let role = if own.is_output { "output" } else { "input" };
            let dtypes = own.dtypes.join(" or ");
            let marks = marks(&[(own.is_optional, ", optional"), (own.is_strided, ", strided")]);
            writeln!(f, "  {:19} {role:8}{dtypes} [{}]{marks}", own.name, own.axes.join(", "))?;
        }
        writeln!(f, "\nSettings, and their values in the cases:")?;
        for own in &self.settings {
            let values = Vec::from_iter(own.values.iter().take(VALUES_SHOWN).map(Value::to_string));
            let marks =
                marks(&[(own.values.len() > VALUES_SHOWN, ", ..."), (own.is_optional, ", or absent")]);
            writeln!(f, "  {:19} {}{marks}", own.name, values.join(", "))?;
        }
        writeln!(
            f,
            "\nSizes and features from which `check` generates more cases, as `--shape` names them:"
        )?;
        for AxisDescription { name, step, published, most } in &self.axes {
            let steps = if *step > 1 { format!(" in steps of {step}") } else { String::new() };
            let published =
                if published.is_empty() { String::new() } else { format!("; usually {published:?}") };
            writeln!(f, "  {name:22}up to {most}{steps}{published}")?;
        }
        self.features.iter().try_for_each(|own| writeln!(f, "  {:22}{}", own.name, own.values.join(", ")))?;
        write!(f, "\nIntermediate values that `rounds` may name, in the order computed:")?;
        wrapped(f, std::iter::once("all").chain(self.intermediates.iter().map(String::as_str)))?;
        write!(f, "\n\nFixed cases, which run besides the generated ones:")?;
        let prefix = format!("{}/", self.name);
        wrapped(f, self.cases.iter().map(|case| case.strip_prefix(&prefix).unwrap_or(case)))
    }
}
