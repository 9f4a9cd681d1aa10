//! The part of an operation's domain that a kernel passed on, and the part that was not judged.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::text::first_few;

/// The text names this many of the values and cases that one reason excluded. The JSON has them all.
const MOST_NAMED: usize = 8;

/// What the generated cases that passed have covered, for one kernel.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Coverage {
    /// The operation.
    pub op: String,
    /// The backend.
    pub backend: String,
    /// A manifest, or the architecture of a built-in kernel that is not the default.
    pub kernel: Option<String>,
    /// Each size.
    pub axes: Vec<AxisCoverage>,
    /// Each feature.
    pub features: Vec<FeatureCoverage>,
    /// Each tensor that passes 2 GiB in serving.
    pub far: Vec<FarCoverage>,
    /// What `supports`, the conventions and refusals excluded: for each reason, the values or cases.
    pub excluded: BTreeMap<String, Vec<String>>,
    /// The outputs that came back in another type than the contract's, and were converted.
    pub converted: Vec<String>,
}

/// One size.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AxisCoverage {
    /// As `--shape` names it.
    pub name: String,
    /// The least and the largest value in a whole call.
    pub judged: Option<[usize; 2]>,
    /// The largest value in a call of which only the last rows were judged.
    pub last_rows_of: Option<usize>,
    /// The most that serving reaches.
    pub serving: usize,
}

/// One feature.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FeatureCoverage {
    /// As `--shape` names it.
    pub name: String,
    /// The values that some case had.
    pub judged: Vec<String>,
    /// The others.
    pub not_judged: Vec<String>,
}

/// One tensor whose offsets can outgrow 32 bits.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FarCoverage {
    /// Its name.
    pub tensor: String,
    /// Its elements in the largest call that was judged past 2 GiB.
    pub elements: Option<usize>,
}

impl AxisCoverage {
    fn falls_short(&self) -> bool {
        self.judged.map(|[_, most]| most).max(self.last_rows_of).is_none_or(|most| most < self.serving)
    }
}

impl Display for AxisCoverage {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self.judged {
            None => write!(f, "{} none", self.name),
            Some([least, most]) if least == most => write!(f, "{} {most}", self.name),
            Some([least, most]) => write!(f, "{} {least} to {most}", self.name),
        }?;
        self.last_rows_of.iter().try_for_each(|rows| write!(f, ", and the last of {rows}"))
    }
}

impl Coverage {
    /// Nothing of `op` on `backend`.
    pub fn new(op: &str, backend: &str, kernel: Option<String>) -> Self {
        Self { op: op.to_owned(), backend: backend.to_owned(), kernel, ..Self::default() }
    }

    pub(crate) fn is_candidate(&self) -> bool {
        self.backend == "candidate"
    }

    /// The sizes and the tensors that were not judged as large as they get in serving.
    pub(crate) fn shortfalls(&self) -> Vec<String> {
        let axes = self.axes.iter().filter(|axis| axis.falls_short()).map(|axis| {
            let reached = axis.judged.map(|[_, most]| most).max(axis.last_rows_of).unwrap_or(0);
            format!("{} above {reached}, where serving reaches {}", axis.name, axis.serving)
        });
        let far = self.far.iter().filter(|own| own.elements.is_none()).map(|own| &own.tensor).join("`, `");
        axes.chain((!far.is_empty()).then(|| format!("offsets past 2 GiB in `{far}`"))).collect()
    }

    /// All that was not judged, each in a phrase.
    pub(crate) fn gaps(&self) -> Vec<String> {
        let values = self
            .features
            .iter()
            .flat_map(|own| own.not_judged.iter().map(|value| format!("{}={value}", own.name)));
        let unexplained = values.filter(|value| !self.excluded.values().flatten().contains(value)).join(", ");
        let excluded = self.excluded.iter().map(|(reason, items)| match items.len() {
            0 => reason.clone(),
            _ => format!("{}: {reason}", first_few(items, MOST_NAMED, ", ")),
        });
        excluded.chain(self.shortfalls()).chain(Some(unexplained).filter(|text| !text.is_empty())).collect()
    }

    /// What passed and what was not judged, each as a heading with a line for each item.
    pub(crate) fn paragraphs(&self) -> Vec<String> {
        let kernel = match &self.kernel {
            None => self.backend.clone(),
            Some(kernel) if self.is_candidate() => kernel.clone(),
            Some(kernel) => format!("{} ({kernel})", self.backend),
        };
        let sizes = self.axes.iter().filter(|axis| axis.judged.is_some()).join("; ");
        let features = self.features.iter().filter(|own| !own.judged.is_empty());
        let far =
            |own: &FarCoverage| Some(format!("`{}` ({:.1e} elements)", own.tensor, own.elements? as f64));
        let none = if sizes.is_empty() { "\nnone of its generated cases" } else { "" };
        let passed = [
            ("sizes", sizes),
            ("features", features.map(|own| format!("{} {}", own.name, own.judged.join(", "))).join("; ")),
            ("past 2 GiB", self.far.iter().filter_map(far).join(", ")),
            ("converted by the harness", self.converted.join("; ")),
        ];
        let lines = passed
            .iter()
            .filter(|(_, text)| !text.is_empty())
            .map(|(title, text)| format!("\n{title}: {text}"));
        let passed = format!(
            "The sizes and features of {} that {kernel} passed on:{}{none}",
            self.op,
            lines.format("")
        );
        let gaps = Some(self.gaps()).filter(|gaps| !gaps.is_empty());
        [passed].into_iter().chain(gaps.map(|gaps| format!("Not judged:\n{}", gaps.join("\n")))).collect()
    }

    /// Adds what another shard covered of the same kernel.
    pub(crate) fn absorb(&mut self, other: Self) {
        for (own, other) in self.axes.iter_mut().zip(other.axes) {
            let ends = || own.judged.into_iter().chain(other.judged).flatten();
            own.judged = ends().min().zip(ends().max()).map(Into::into);
            own.last_rows_of = own.last_rows_of.max(other.last_rows_of);
        }
        for (own, other) in self.features.iter_mut().zip(other.features) {
            own.judged = own.judged.drain(..).chain(other.judged).unique().collect_vec();
            own.not_judged.retain(|value| other.not_judged.contains(value));
        }
        for (own, other) in self.far.iter_mut().zip(other.far) {
            own.elements = own.elements.max(other.elements);
        }
        for (reason, items) in other.excluded {
            let own = self.excluded.entry(reason).or_default();
            *own = own.drain(..).chain(items).unique().collect_vec();
        }
        self.converted = self.converted.drain(..).chain(other.converted).unique().collect_vec();
    }
}

impl Display for Coverage {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.paragraphs().iter().map(|own| own.replace('\n', "\n    ")).format("\n"))
    }
}
