//! The kinds of value that a config key may take.

use std::fmt::Display;
use std::ops::RangeInclusive;

use serde_json::{Map, Value};

pub(super) type Object = Map<String, Value>;

/// The values that a key may take.
pub(super) trait Kind {
    type Value;

    /// The value, or what it should have been.
    fn read(&self, value: &Value) -> std::result::Result<Self::Value, String>;
}

/// Any spelling of a number: `2`, `2.0` or `"2"`.
pub(crate) fn number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.trim().parse().ok())
}

impl Kind for RangeInclusive<usize> {
    type Value = usize;

    fn read(&self, value: &Value) -> std::result::Result<usize, String> {
        let whole = number(value).filter(|number| *number >= 0.0 && number.fract() == 0.0);
        (whole.map(|number| number as usize).filter(|count| self.contains(count)))
            .ok_or_else(|| format!("a whole number from {} to {}", self.start(), self.end()))
    }
}

impl Kind for RangeInclusive<f64> {
    type Value = f64;

    fn read(&self, value: &Value) -> std::result::Result<f64, String> {
        (number(value).filter(|number| self.contains(number)))
            .ok_or_else(|| format!("a number from {:?} to {:?}", self.start(), self.end()))
    }
}

/// `true` or `false`; 1 and 0 count as those.
pub(super) struct Flag;

impl Kind for Flag {
    type Value = bool;

    fn read(&self, value: &Value) -> std::result::Result<bool, String> {
        let numeric = || Some((0..=1usize).read(value).ok()? == 1);
        value.as_bool().or_else(numeric).ok_or_else(|| "true or false".to_owned())
    }
}

/// One of some names, each with its meaning.
pub(super) struct OneOf<T: 'static>(pub(super) &'static [(&'static str, T)]);

impl<T: Copy> Kind for OneOf<T> {
    type Value = T;

    fn read(&self, value: &Value) -> std::result::Result<T, String> {
        let is_named = |name: &str| value.as_str().is_some_and(|text| text.eq_ignore_ascii_case(name));
        let found = self.0.iter().find(|(name, _)| is_named(name)).map(|&(_, meaning)| meaning);
        let names = || Vec::from_iter(self.0.iter().map(|(name, _)| format!("`{name}`")));
        found.ok_or_else(|| format!("one of {}", names().join(", ")))
    }
}

/// The start of a value, for messages.
pub(super) fn excerpt(value: &impl Display) -> String {
    const LENGTH: usize = 60;
    let text = value.to_string().replace(char::is_control, " ");
    match text.char_indices().nth(LENGTH) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text,
    }
}
