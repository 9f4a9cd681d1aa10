//! A parsed PTX file.

use crate::ParseError;

/// A parsed PTX file.
#[derive(Debug)]
pub struct Module {}

impl Module {
    /// Parses PTX text.
    pub fn parse(_text: &str) -> Result<Self, ParseError> {
        Err(ParseError { line: 1, message: "the emulator has no parser yet".into() })
    }
}
