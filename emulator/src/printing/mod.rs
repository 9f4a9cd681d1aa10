//! What kernels print: C's formats, and the device's buffer for the text.

mod format;

pub(crate) use format::{Arguments, format};

/// The default size of CUDA's `printf` buffer.
const MAX_BYTES: usize = 1 << 20;

/// The text of the first calls of `printf`, up to the buffer's size.
#[derive(Default)]
pub(crate) struct Printed {
    text: Vec<u8>,
    is_cut: bool,
}

impl Printed {
    /// Whether later text is dropped.
    pub fn is_full(&self) -> bool {
        self.is_cut
    }

    pub fn push(&mut self, text: &[u8]) {
        let room = MAX_BYTES - self.text.len();
        self.text.extend(&text[..text.len().min(room)]);
        self.is_cut |= text.len() > room;
    }

    pub fn append(&mut self, later: &Self) {
        self.push(&later.text);
        self.is_cut |= later.is_cut;
    }

    pub fn into_text(self) -> String {
        let ending =
            if self.is_cut { "\n[the rest did not fit in the 1 MiB buffer of printf]\n" } else { "" };
        String::from_utf8_lossy(&self.text).into_owned() + ending
    }
}
