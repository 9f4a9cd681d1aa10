//! The text of one case's result, of a budget violation, and of the distance between two backends.

use std::fmt::{self, Display, Formatter};

use itertools::Itertools;

use crate::{Breach, CaseResult, Distance, Verdict};

/// The significant digits of a value: at least those of a float32, and at most those that tell any two float64 apart.
const DIGITS: std::ops::RangeInclusive<usize> = 7..=17;

/// In scientific notation only where that is shorter. Integers, such as ids, stay integers.
fn number(value: f64, digits: usize) -> String {
    if !value.is_finite() || (value.fract() == 0.0 && value.abs() < 1e7) {
        value.to_string()
    } else if (1e-3..1e6).contains(&value.abs()) {
        format!("{value:.*}", (digits as f64 - 1.0 - value.abs().log10().floor()) as usize)
    } else {
        format!("{value:.*e}", digits - 1)
    }
}

/// Enough significant digits to show the first two of the difference.
fn digits_to_tell_apart(a: f64, b: f64) -> usize {
    let exponent = |value: f64| value.abs().log10().floor();
    let needed = exponent(a.abs().max(b.abs())) - exponent(a - b) + 2.0;
    if needed.is_finite() { (needed as usize).clamp(*DIGITS.start(), *DIGITS.end()) } else { *DIGITS.start() }
}

impl Display for Breach {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { stage, element, expected, got, test, error, budget, .. } = self;
        let digits = digits_to_tell_apart(*expected, *got);
        let [expected, got] = [expected, got].map(|&value| number(value, digits));
        write!(f, "{stage}{element:?}: expected {expected}, got {got}; {test}")?;
        if error.is_finite() {
            let shown = |decimals: usize| [error, budget].map(|value| format!("{value:.decimals$e}"));
            let distinct = (2..*DIGITS.end()).map(shown).find(|[error, budget]| error != budget);
            let [error, budget] = distinct.unwrap_or_else(|| shown(2));
            write!(f, " is {error}, with a budget of {budget}")?;
        }
        Ok(())
    }
}

impl CaseResult {
    /// Says why it did not pass, and how to replay it.
    pub(crate) fn details(&self) -> String {
        let shape = self.shape.as_ref().filter(|_| self.verdict != Verdict::Pass);
        let details = [
            shape.map(|shape| format!("shape: {shape}")),
            self.message.clone(),
            self.breach.as_ref().map(Breach::to_string),
            Some(self.explanation.to_string()),
            self.replay.as_ref().map(|command| format!("replay: {command}")),
        ];
        details.iter().flatten().flat_map(|detail| detail.lines()).join("\n")
    }
}

impl Display for CaseResult {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} on {}", self.verdict, self.name, self.backend)?;
        self.details().lines().try_for_each(|line| write!(f, "\n    {line}"))
    }
}

impl Display for Distance {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { op, backends: [first, second], cases, elements, equal_elements, .. } = self;
        write!(f, "{op}, {first} against {second}: {equal_elements} of {elements} elements ")?;
        write!(f, "in {cases} cases have the same bits")?;
        self.worst_case.iter().try_for_each(|case| {
            write!(f, "; rows differ by up to {:.1e}, in {case}", self.relative_difference)
        })
    }
}
