//! Text files as editors and shells on any system save them.

use std::io::Read;
use std::path::Path;

use crate::FileError;

/// Reads at most `max_bytes` of UTF-8, or of UTF-16 with a byte-order mark. Every line ending becomes `\n`.
pub fn read_text(path: &Path, max_bytes: u64) -> Result<String, FileError> {
    let error = |cause: &dyn std::fmt::Display| FileError::new(path.display(), cause);
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(max_bytes + 1).read_to_end(&mut bytes))
        .map_err(|io| error(&io))?;
    if bytes.len() as u64 > max_bytes {
        return Err(error(&format_args!("the file is larger than the limit of {max_bytes} bytes")));
    }
    let utf16 = |units: &[u8], unit: fn([u8; 2]) -> u16| match units.as_chunks() {
        (pairs, []) => String::from_utf16(&Vec::from_iter(pairs.iter().copied().map(unit))).ok(),
        _ => None,
    };
    let text = match bytes.as_slice() {
        [0xff, 0xfe, units @ ..] => utf16(units, u16::from_le_bytes),
        [0xfe, 0xff, units @ ..] => utf16(units, u16::from_be_bytes),
        _ => String::from_utf8(bytes).ok(),
    };
    let text =
        text.filter(|text| !text.contains('\0')).ok_or_else(|| error(&"the file is not UTF-8 text"))?;
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}
