//! The 8-bit formats against a library's casts, bit for bit.

use dsconform_golden::Cast;
use dsconform_reports::Measure;
use dsconform_tensor::{DType, Quantizer, ScaleRule};

use crate::Outcome;

/// Every code must have the library's value, and every input the library's code.
pub fn check_cast(cast: &Cast) -> Outcome {
    let value_of = |code: u8| cast.dtype.decode(&[code]);
    let same = |a: f64, b: f64| a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan());
    if cast.decoded.len() != 256 || cast.encoded.is_empty() {
        return Outcome::Undecided("the case is refused: it does not cover every code".to_owned());
    }
    for (code, &theirs) in (0..=u8::MAX).zip(&cast.decoded) {
        if !same(value_of(code), theirs) {
            return Outcome::Faulted(format!("code {code:#04x} is {}, but {theirs} there", value_of(code)));
        }
    }
    for &(input, theirs) in &cast.encoded {
        match code_of(cast.dtype, input) {
            Some(ours) if !same(value_of(ours), value_of(theirs)) => {
                return Outcome::Faulted(format!("{input:e} becomes {ours:#04x}, but {theirs:#04x} there"));
            }
            _ => {}
        }
    }
    Outcome::WithinBudget(Measure::default())
}

/// The code that DeepSeek's quantisers give `value`, where a plain cast is meant to give the same.
fn code_of(dtype: DType, value: f64) -> Option<u8> {
    let mut code = [0];
    dtype.encode(value, &mut code);
    match dtype {
        // Quantisers clamp first, and torch saturates.
        DType::F8E4M3 => Some(Quantizer::fp8(1, ScaleRule::Quotient).code(value, 1.0)),
        // A scale is rounded up and torch rounds to nearest: they agree from the midpoint of a binade to its end.
        DType::F8E8M0 => {
            let is_normal = (value as f32).is_normal();
            (is_normal && value.abs() >= 0.75 * dtype.decode(&code)).then_some(code[0])
        }
        _ => Some(code[0]),
    }
}
