//! What the emulator needs of an image.

use std::collections::HashMap;

use super::registers::registers_of;

#[derive(Debug)]
pub struct Ptx {
    pub text: String,
    /// A thread's registers by the name of its kernel, if the image has the SASS that was made from the text.
    pub registers: HashMap<String, u32>,
}

impl Ptx {
    pub(super) fn from_text(bytes: &[u8]) -> Self {
        Self {
            text: String::from_utf8_lossy(bytes).trim_end_matches('\0').to_owned(),
            registers: HashMap::new(),
        }
    }

    /// The `text` that ptxas made `cubin` from.
    pub(super) fn assembled(text: String, cubin: &[u8]) -> Self {
        Self { text, registers: registers_of(cubin).unwrap_or_default() }
    }
}
