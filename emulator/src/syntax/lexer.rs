//! Splits PTX into tokens.

use crate::ParseError;

#[derive(Clone, Copy, Debug)]
pub(super) struct Token<'a> {
    /// A word (`ld.shared::cta.b32`, `%tid.x`, `1.5e-3`), a directive (`.reg`), a quoted string or one sign.
    pub text: &'a str,
    pub line: u32,
    /// The byte offset in the file.
    pub start: usize,
}

fn is_name_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$' | b'%')
}

fn word_length(text: &[u8]) -> usize {
    let is_decimal = |digits: &[u8]| digits.iter().all(|byte| byte.is_ascii_digit() || *byte == b'.');
    let mut length = 1;
    loop {
        length += match text[length..] {
            [b':', b':', ..] => 2,
            [b'e' | b'E', b'+' | b'-', ..] if text[0].is_ascii_digit() && is_decimal(&text[..length]) => 2,
            // Directives may be run together, as in `.reg.b32`.
            [b'.', ..] if text[0] != b'.' => 1,
            [byte, ..] if is_name_byte(byte) => 1,
            _ => return length,
        };
    }
}

pub(super) fn tokenize(text: &str) -> Result<Vec<Token<'_>>, ParseError> {
    let mut tokens = Vec::new();
    let mut start = 0;
    let mut line = 1u32;
    while let Some(first) = text[start..].chars().next() {
        let rest = &text[start..];
        let failed = |message: String| ParseError { line, message };
        let (length, is_token) = match first {
            _ if first.is_whitespace() || first == '\0' => (first.len_utf8(), false),
            '/' if rest.starts_with("//") => (rest.find('\n').unwrap_or(rest.len()), false),
            '/' if rest.starts_with("/*") => {
                (rest[2..].find("*/").ok_or_else(|| failed("the comment is never closed".into()))? + 4, false)
            }
            '"' => {
                (rest[1..].find('"').ok_or_else(|| failed("the string is never closed".into()))? + 2, true)
            }
            _ if !first.is_ascii_graphic() => return Err(failed(format!("unexpected character {first:?}"))),
            _ if first == '.' || is_name_byte(first as u8) => (word_length(rest.as_bytes()), true),
            _ => (1, true),
        };
        if is_token {
            tokens.push(Token { text: &rest[..length], line, start });
        }
        line = line.saturating_add(rest[..length].matches('\n').count() as u32);
        start += length;
    }
    Ok(tokens)
}
