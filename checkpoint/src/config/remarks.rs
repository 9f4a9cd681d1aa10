//! What reading a config has to say: an error, or notes and problems.

use std::cell::RefCell;

/// What is wrong with a config.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(pub(super) String);

pub(super) type Result<T> = std::result::Result<T, ConfigError>;

impl ConfigError {
    pub(super) fn within(self, file: impl std::fmt::Display) -> Self {
        Self(format!("{file}: {self}"))
    }
}

/// Returns a [`ConfigError`] unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::config::ConfigError(format!($($message)+)));
        }
    };
}
pub(super) use require;

/// `divisor`, which is the value of `key`, must divide a `count` of `things`.
pub(super) fn require_divisor(key: &str, divisor: usize, count: usize, things: &str) -> Result<()> {
    require!(count.is_multiple_of(divisor), "{key} is {divisor}, which does not divide {count} {things}");
    Ok(())
}

/// What reading a config assumed, and what it found suspect.
#[derive(Default)]
pub(super) struct Remarks {
    notes: RefCell<Vec<String>>,
    problems: RefCell<Vec<String>>,
}

impl Remarks {
    pub(super) fn note(&self, text: impl Into<String>) {
        add_once(&self.notes, text.into());
    }

    pub(super) fn problem(&self, text: impl Into<String>) {
        add_once(&self.problems, text.into());
    }

    /// The notes and the problems.
    pub(super) fn into_lists(self) -> (Vec<String>, Vec<String>) {
        (self.notes.into_inner(), self.problems.into_inner())
    }
}

/// Every layer reads the same keys, and would repeat the remark.
fn add_once(list: &RefCell<Vec<String>>, text: String) {
    const MOST: usize = 200;
    let mut list = list.borrow_mut();
    if list.len() < MOST && !list.contains(&text) {
        list.push(text);
    }
}
