//! A violated budget as one line of text.

use std::fmt::{self, Display, Formatter};

use crate::Breach;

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
    let place = |value: f64| value.abs().log10().floor();
    let needed = place(a.abs().max(b.abs())) - place(a - b) + 2.0;
    if needed.is_finite() { (needed as usize).clamp(*DIGITS.start(), *DIGITS.end()) } else { *DIGITS.start() }
}

impl Display for Breach {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { stage, element, expected, got, test, error, budget, .. } = self;
        let digits = digits_to_tell_apart(*expected, *got);
        let [expected, got] = [expected, got].map(|&value| number(value, digits));
        write!(f, "{stage}{element:?}: expected {expected}, got {got}; {test}")?;
        if error.is_finite() {
            let shown = |places: usize| [error, budget].map(|value| format!("{value:.places$e}"));
            let distinct = (2..*DIGITS.end()).map(shown).find(|[error, budget]| error != budget);
            let [error, budget] = distinct.unwrap_or_else(|| shown(2));
            write!(f, " is {error}, with a budget of {budget}")?;
        }
        Ok(())
    }
}
