//! Where an instruction is, in the PTX and in its source.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A line of a source file, as `.loc` and `.file` give it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SourceLine {
    /// The path that the compiler was given.
    pub file: String,
    /// The line, from 1.
    pub line: u32,
}

impl fmt::Display for SourceLine {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.file, self.line)
    }
}

/// Where an instruction is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Location {
    /// The line of the PTX, from 1.
    pub ptx_line: u32,
    /// Its own source line, and then the calls that it was inlined into, up to the kernel's. Empty without `.loc`.
    pub source: Vec<SourceLine>,
}

impl Location {
    /// Whether both are the same source line. One source compiles to many files of PTX.
    pub(crate) fn is_same_line(&self, other: &Self) -> bool {
        self.source == other.source && (!self.source.is_empty() || self.ptx_line == other.ptx_line)
    }
}

/// The source line and the kernel's own, or else the PTX line.
impl fmt::Display for Location {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.source[..] {
            [] => write!(formatter, "PTX line {}", self.ptx_line),
            [own] => own.fmt(formatter),
            [own, .., outermost] => write!(formatter, "{own}, inlined at {outermost}"),
        }
    }
}
