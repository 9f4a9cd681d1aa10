//! The errors that the PTX manual allows its approximate instructions.

use super::{Format, Rounding};

/// The largest error, given the inputs and the exact result.
pub(crate) type Bound = fn([f64; 2], f64) -> f64;

/// The spacing of `f32` values at `exact`, or just below it.
fn ulp(exact: f64) -> f64 {
    let binade = (exact * (1.0 - f64::from(4.0 * f32::EPSILON))).to_bits() & f64::INFINITY.to_bits();
    f64::from_bits(binade).max(f32::MIN_POSITIVE.into()) * f64::from(f32::EPSILON)
}

fn is_power_of_two(value: f64) -> bool {
    value.to_bits() << 12 == 0
}

/// The bound of `opcode.approx`, or of `div.full`, in `format`.
///
/// It is 0 where only the exponent takes part: the hardware approximates a function of the significand, and is exact
/// at the start of its table. `docs/emulator.md` has the evidence.
pub(crate) fn bound(opcode: &str, format: Format) -> Bound {
    match (opcode, format) {
        ("rcp", Format::F32) => |[a, _], exact| if is_power_of_two(a) { 0.0 } else { ulp(exact) },
        // It multiplies by the reciprocal.
        ("div", Format::F32) => |[a, b], exact| {
            let cancels = is_power_of_two(exact) && a as f32 * (b as f32).recip() == exact as f32;
            if is_power_of_two(b) || cancels { 0.0 } else { 2.0 * ulp(exact) }
        },
        ("ex2", Format::F32) => |[a, _], exact| if a == f64::from(a as i32) { 0.0 } else { 2.0 * ulp(exact) },
        ("sqrt", Format::F32) => {
            |_, exact| if is_power_of_two(exact) { 0.0 } else { exact * f64::exp2(-23.0) }
        }
        ("rsqrt", Format::F32) => {
            |_, exact| if is_power_of_two(exact) { 0.0 } else { exact * f64::exp2(-22.9) }
        }
        ("lg2", Format::F32) => {
            |[a, _], exact| if is_power_of_two(a) { 0.0 } else { exact.abs().max(1.0) * f64::exp2(-22.0) }
        }
        ("sin" | "cos", Format::F32) => {
            |[input, _], _| f64::exp2(if input.abs() <= std::f64::consts::TAU { -20.5 } else { -14.7 })
        }
        ("tanh", Format::F32) => |_, exact| exact.abs() * f64::exp2(-11.0),
        ("ex2", Format::F16) => |_, exact| exact * f64::exp2(-9.9),
        ("ex2", Format::BF16) => |_, exact| exact * f64::exp2(-7.0),
        ("tanh", Format::F16) => |_, _| f64::exp2(-10.987),
        ("tanh", Format::BF16) => |_, _| f64::exp2(-8.0),
        // The manual gives none for `f64`.
        _ => |_, _| 0.0,
    }
}

/// A value of `format` within `bound` of `exact`, picked by the inputs and `seed`; failing that, `exact`.
/// The results for zeros and infinities are documented, and stay as they are.
#[inline]
pub(crate) fn perturb(exact: f64, [a, b]: [f64; 2], bound: Bound, format: Format, seed: u32) -> f64 {
    if a == 0.0 || !a.is_finite() || !(exact as f32).is_normal() {
        return exact;
    }
    let mix = |bits: u64| (bits ^ bits >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let hash = mix(mix(mix(a.to_bits() ^ u64::from(seed)) ^ b.to_bits()));
    let limit = bound([a, b], exact);
    let share = hash as i64 as f64 / i64::MAX as f64;
    let near = format.decode(format.encode((exact + share * limit).into(), Rounding::NearestEven));
    if (near - exact).abs() <= limit { near } else { exact }
}

/// `2^x`, to within 2^-40 of it for any `f32` result. Unlike the host's, it vectorises.
#[inline(always)]
pub(crate) fn exp2(x: f64) -> f64 {
    /// Adding this leaves an integer in the low bits.
    const ROUNDER: f64 = (3u64 << 51) as f64;
    let x = x.clamp(-200.0, 200.0);
    let shifted = x + ROUNDER;
    let reduced = (x - (shifted - ROUNDER)) * std::f64::consts::LN_2;
    let series =
        (1..=10).rev().fold(1.0, |tail: f64, term| (reduced * (1.0 / f64::from(term))).mul_add(tail, 1.0));
    series * f64::from_bits(shifted.to_bits().wrapping_add(1023) << 52)
}
