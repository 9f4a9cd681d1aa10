//! C's format strings: `%[flags][width][.precision][size]type`.

/// A wider field, or more digits, are cut to this.
const MAX_FIELD: usize = 4096;
/// The hexadecimal digits in a double's fraction.
const FRACTION_DIGITS: usize = 13;

/// The arguments of one call, in the kernel's memory.
pub(crate) trait Arguments {
    type Error;

    /// The next argument, which has 4 or 8 bytes.
    fn next(&mut self, size: usize) -> Result<u64, Self::Error>;

    /// The string at `address`, up to its terminator or `limit` bytes.
    fn string(&mut self, address: u64, limit: Option<usize>) -> Result<Vec<u8>, Self::Error>;
}

/// What stands between a `%` and its type.
struct Field<'a> {
    flags: &'a [u8],
    width: usize,
    is_left: bool,
    precision: Option<usize>,
    /// Of an integer.
    bits: u32,
}

/// Takes the bytes at the start of `rest` that are `among` these.
fn take<'a>(rest: &mut &'a [u8], among: &[u8]) -> &'a [u8] {
    let (taken, after) = rest.split_at(rest.iter().take_while(|byte| among.contains(byte)).count());
    *rest = after;
    taken
}

/// Takes a number, or a `*` that stands for the next argument.
fn take_number<A: Arguments>(rest: &mut &[u8], arguments: &mut A) -> Result<i64, A::Error> {
    if let Some(after) = rest.strip_prefix(b"*") {
        *rest = after;
        return Ok((arguments.next(4)? as i32).into());
    }
    let append = |number: i64, digit: &u8| (10 * number + i64::from(digit - b'0')).min(MAX_FIELD as i64);
    Ok(take(rest, b"0123456789").iter().fold(0, append))
}

/// The text of one call. An unknown type is printed as it is written.
pub(crate) fn format<A: Arguments>(mut rest: &[u8], arguments: &mut A) -> Result<Vec<u8>, A::Error> {
    let mut text = Vec::new();
    while let Some(start) = rest.iter().position(|&byte| byte == b'%') {
        text.extend(&rest[..start]);
        let written = &rest[start..];
        rest = &written[1..];
        let field = Field::take(&mut rest, arguments)?;
        let Some((&conversion, after)) = rest.split_first() else { return Ok([&text, written].concat()) };
        rest = after;
        text.extend(match conversion {
            b'%' => vec![b'%'],
            b'c' => field.pad("", &[arguments.next(4)? as u8], false),
            b's' => match arguments.next(8)? {
                0 => field.pad("", b"(null)", false),
                address => field.pad("", &arguments.string(address, field.precision)?, false),
            },
            b'p' => match arguments.next(8)? {
                0 => field.pad("", b"(nil)", false),
                address => field.pad("0x", format!("{address:x}").as_bytes(), true),
            },
            b'd' | b'i' | b'u' | b'o' | b'x' | b'X' => {
                field.integer(conversion, arguments.next(if field.bits == 64 { 8 } else { 4 })?)
            }
            b'f' | b'F' | b'e' | b'E' | b'g' | b'G' | b'a' | b'A' => {
                field.float(conversion, f64::from_bits(arguments.next(8)?))
            }
            _ => written[..written.len() - rest.len()].to_vec(),
        });
    }
    text.extend(rest);
    Ok(text)
}

impl<'a> Field<'a> {
    fn take<A: Arguments>(rest: &mut &'a [u8], arguments: &mut A) -> Result<Self, A::Error> {
        let flags = take(rest, b"#0+- ");
        let width = take_number(rest, arguments)?;
        let mut precision = None;
        if let Some(after) = rest.strip_prefix(b".") {
            *rest = after;
            precision = usize::try_from(take_number(rest, arguments)?).ok().map(|own| own.min(MAX_FIELD));
        }
        let bits = match take(rest, b"hljzt") {
            b"" => 32,
            b"h" => 16,
            b"hh" => 8,
            _ => 64,
        };
        let is_left = width < 0 || flags.contains(&b'-');
        Ok(Self { flags, width: (width.unsigned_abs() as usize).min(MAX_FIELD), is_left, precision, bits })
    }

    fn has(&self, flag: u8) -> bool {
        self.flags.contains(&flag)
    }

    fn sign(&self, is_negative: bool) -> &'static str {
        match is_negative {
            true => "-",
            false if self.has(b'+') => "+",
            false if self.has(b' ') => " ",
            false => "",
        }
    }

    /// Fills the width. Zeros go between the `prefix` and the `body`.
    fn pad(&self, prefix: &str, body: &[u8], takes_zeros: bool) -> Vec<u8> {
        let prefix = prefix.as_bytes();
        let gap = self.width.saturating_sub(prefix.len() + body.len());
        if self.is_left {
            [prefix, body, &vec![b' '; gap]].concat()
        } else if takes_zeros && self.has(b'0') {
            [prefix, &vec![b'0'; gap], body].concat()
        } else {
            [&vec![b' '; gap], prefix, body].concat()
        }
    }

    fn integer(&self, conversion: u8, bits: u64) -> Vec<u8> {
        let unused = 64 - self.bits;
        let signed = (bits << unused) as i64 >> unused;
        let unsigned = bits << unused >> unused;
        let marked = |prefix| if self.has(b'#') && unsigned != 0 { prefix } else { "" };
        let (prefix, digits) = match conversion {
            b'u' => ("", unsigned.to_string()),
            b'o' => ("", format!("{unsigned:o}")),
            b'x' => (marked("0x"), format!("{unsigned:x}")),
            b'X' => (marked("0X"), format!("{unsigned:X}")),
            _ => (self.sign(signed < 0), signed.unsigned_abs().to_string()),
        };
        let significant = digits.trim_start_matches('0');
        let octal_mark = usize::from(conversion == b'o' && self.has(b'#'));
        let least = self.precision.unwrap_or(1).max(significant.len() + octal_mark);
        self.pad(prefix, format!("{significant:0>least$}").as_bytes(), self.precision.is_none())
    }

    fn float(&self, conversion: u8, value: f64) -> Vec<u8> {
        let size = value.abs();
        let precision = self.precision.unwrap_or(6);
        let mut prefix = self.sign(value.is_sign_negative()).to_owned();
        let (mut digits, exponent) = match conversion.to_ascii_lowercase() {
            _ if !value.is_finite() => (size.to_string().to_lowercase(), String::new()),
            b'f' => (format!("{size:.precision$}"), String::new()),
            b'e' => {
                let (digits, power) = scientific(size, precision);
                (digits, format!("e{power:+03}"))
            }
            b'g' => self.shorter(size, precision.max(1)),
            _ => {
                prefix += "0x";
                hexadecimal(size, self.precision)
            }
        };
        if self.has(b'#') && value.is_finite() && !digits.contains('.') {
            digits.push('.');
        }
        let mut text = self.pad(&prefix, (digits + &exponent).as_bytes(), value.is_finite());
        if conversion.is_ascii_uppercase() {
            text.make_ascii_uppercase();
        }
        text
    }

    /// The digits and the exponent of `%g`.
    fn shorter(&self, size: f64, significant: usize) -> (String, String) {
        let (digits, power) = scientific(size, significant - 1);
        let (digits, exponent) = match usize::try_from(significant as i32 - 1 - power) {
            Ok(decimals) if power >= -4 => (format!("{size:.decimals$}"), String::new()),
            _ => (digits, format!("e{power:+03}")),
        };
        let keeps_zeros = self.has(b'#') || !digits.contains('.');
        (if keeps_zeros { digits } else { without_zeros(&digits) }, exponent)
    }
}

/// `digits`, which have a point, without the zeros at their end.
fn without_zeros(digits: &str) -> String {
    digits.trim_end_matches('0').trim_end_matches('.').to_owned()
}

/// The digits and the power of ten.
fn scientific(size: f64, decimals: usize) -> (String, i32) {
    let text = format!("{size:.decimals$e}");
    let (digits, power) = text.split_once('e').expect("a finite number has an exponent");
    (digits.to_owned(), power.parse().expect("an exponent is an integer"))
}

/// The digits and the exponent of `%a`.
fn hexadecimal(size: f64, precision: Option<usize>) -> (String, String) {
    let bits = size.to_bits();
    let biased = (bits >> 52) as i32;
    let power = if bits == 0 { 0 } else { biased.max(1) - 1023 };
    let significand = u64::from(biased > 0) << 52 | bits & ((1 << 52) - 1);
    let kept = precision.unwrap_or(FRACTION_DIGITS).min(FRACTION_DIGITS);
    let unit = (1u64 << (4 * (FRACTION_DIGITS - kept))) as f64;
    let rounded = (significand as f64 / unit).round_ties_even() as u64;
    let all = format!("{rounded:0>width$x}", width = kept + 1);
    let (whole, fraction) = all.split_at(1);
    let digits = match precision {
        None => without_zeros(&format!("{whole}.{fraction}")),
        Some(0) => whole.to_owned(),
        Some(decimals) => format!("{whole}.{fraction:0<decimals$}"),
    };
    (digits, format!("p{power:+}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every string is `text`.
    impl Arguments for std::vec::IntoIter<u64> {
        type Error = ();

        fn next(&mut self, _: usize) -> Result<u64, ()> {
            Iterator::next(self).ok_or(())
        }

        fn string(&mut self, _: u64, limit: Option<usize>) -> Result<Vec<u8>, ()> {
            Ok(b"text"[..limit.unwrap_or(4)].to_vec())
        }
    }

    fn printed(text: &str, arguments: &[u64]) -> String {
        String::from_utf8(format(text.as_bytes(), &mut Vec::from(arguments).into_iter()).unwrap()).unwrap()
    }

    /// The expected texts are glibc's.
    #[test]
    fn integers_and_strings_print_as_in_c() {
        let minus = -42i64 as u64;
        assert_eq!(printed("%d|%5i|%-5d|%05d|%.3d|%lld", &[minus; 6]), "-42|  -42|-42  |-0042|-042|-42");
        assert_eq!(printed("%u|%hu|%hhx|%lX", &[minus; 4]), "4294967254|65494|d6|FFFFFFFFFFFFFFD6");
        assert_eq!(printed("%+d|% d|%#06x|%#o|%c|%p", &[65; 6]), "+65| 65|0x0041|0101|A|0x41");
        assert_eq!(printed("%d|%.0d|%#x|%#o|%p|%s", &[0; 6]), "0||0|0|(nil)|(null)");
        assert_eq!(printed("%6s|%.2s|%*d|%.*s", &[1, 1, -3i64 as u64, 7, 3, 1]), "  text|te|7  |tex");
        assert_eq!(printed("100%% %y %5", &[]), "100% %y %5");
        assert_eq!(printed("%99999999999999999999d", &[1]).len(), MAX_FIELD);
    }

    #[test]
    fn floats_print_as_in_c() {
        for (text, value, expected) in [
            ("%f|%.0f|%#.0f|%08.2f|%a|%.0a", -2.5, "-2.500000|-2|-2.|-0002.50|-0x1.4p+1|-0x1p+1"),
            ("%e|%.1E|%g|%.3g|%#g|%.2A", 1234.5, "1.234500e+03|1.2E+03|1234.5|1.23e+03|1234.50|0X1.35P+10"),
            ("%g|%.0g|%+.9f", 0.00001, "1e-05|1e-05|+0.000010000"),
            ("%g|%.7g", 999_999.5, "1e+06|999999.5"),
            ("%g|%e|%a", 0.0, "0|0.000000e+00|0x0p+0"),
            ("%g|%#.3g", 100.0, "100|100."),
            ("%05f|%G", f64::NEG_INFINITY, " -inf|-INF"),
            ("%f|%a", f64::NAN, "nan|nan"),
        ] {
            assert_eq!(printed(text, &[value.to_bits(); 6]), expected);
        }
    }
}
