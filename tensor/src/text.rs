//! Text files as editors and shells on any system save them.

use std::io::Read;
use std::path::Path;

use crate::FileError;

/// Decodes UTF-8, or UTF-16 with a byte-order mark, and turns every line ending into `\n`. The flag says whether
/// any bytes were malformed, and so became U+FFFD.
pub fn decode_text(bytes: &[u8]) -> (String, bool) {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    let text = if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text.into() };
    (text, is_malformed)
}

/// Reads a file of at most `max_bytes` with [`decode_text`], and rejects one that is not text.
pub fn read_text(path: &Path, max_bytes: u64) -> Result<String, FileError> {
    let error = |cause: &dyn std::fmt::Display| FileError::new(path.display(), cause);
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(max_bytes + 1).read_to_end(&mut bytes))
        .map_err(|io| error(&io))?;
    if bytes.len() as u64 > max_bytes {
        return Err(error(&format_args!("the file is larger than the limit of {max_bytes} bytes")));
    }
    match decode_text(&bytes) {
        (text, false) if !text.contains('\0') => Ok(text),
        _ => Err(error(&"the file is not UTF-8 text")),
    }
}
