//! The conversions that only Blackwell has forms for: ue8m0 scales, the fixed point s2f6, and stochastic rounding.

use super::float::Mode;
use super::reader::{Reader, general, unsupported};
use super::scope::Decoded;
use crate::kernel::{Op, Preset};
use crate::numeric::{Format, Rounding, ScaleFormat};
use crate::registers::each;
use crate::syntax::{Operand, Type};

const U16: Type = Type { bits: 16, ..Type::U32 };
const UE8M0_NAN: i128 = 0xff;

/// The ue8m0 code of the magnitude of `value`.
fn to_scale(value: f64, rounding: Rounding, stays_finite: bool) -> i128 {
    if value.is_nan() {
        return UE8M0_NAN;
    }
    let bits = value.abs().to_bits();
    let is_raised = rounding == Rounding::Up && bits << 12 != 0;
    let exponent = i128::from(bits >> 52) - 1023 + i128::from(is_raised);
    (exponent + 127).clamp(0, UE8M0_NAN - i128::from(stays_finite))
}

/// A `cvt` from or to `.ue8m0x2`, which is already taken.
pub(super) fn convert_scales(reader: &mut Reader) -> Decoded {
    let other = reader.element()?;
    let rounding = Mode::take(reader).rounding;
    let stays_finite = reader.has("satfinite");
    let one = move |format: Format, code: i128| to_scale(format.decode(code as u64), rounding, stays_finite);
    match (other.format(), other.bits, rounding) {
        (Some(Format::BF16), 32, Rounding::NearestEven) => reader.general(&[other, U16], |&[a, ..]| {
            let widen =
                |code: i128| Mode::PLAIN.write(Format::BF16, ScaleFormat::Ue8m0.decode(code as u8).into());
            (widen(a >> 8) << 16 | widen(a)).into()
        }),
        (Some(Format::BF16), 32, Rounding::Zero | Rounding::Up) => reader
            .general(&[U16, other], move |&[a, ..]| one(Format::BF16, a >> 16) << 8 | one(Format::BF16, a)),
        (Some(Format::F32), 32, Rounding::Zero | Rounding::Up) => reader
            .general(&[U16, other, other], move |&[a, b, ..]| one(Format::F32, a) << 8 | one(Format::F32, b)),
        _ => unsupported(),
    }
}

/// A `cvt` from or to `.s2f6x2`, which is already taken. An s2f6 is a signed byte that counts 64ths.
pub(super) fn convert_fixed_point(reader: &mut Reader, is_result: bool) -> Decoded {
    const STEPS_IN_ONE: f64 = 64.0;
    const UNIT_SCALES: u64 = 0x7f7f;
    reader.require("rn")?;
    let other = reader.element()?;
    let mode = Mode { rectifies: reader.has("relu"), ..Mode::PLAIN };
    let stays_finite = reader.has("satfinite");
    let types: &[Type] = match (other.format(), other.bits, is_result) {
        _ if is_result && !stays_finite => return Err("a conversion to s2f6 needs `.satfinite`".into()),
        (Some(Format::F32), 32, true) => &[U16, other, other],
        (Some(Format::BF16), 32, true) => &[U16, other],
        (Some(Format::BF16), 32, false) => &[other, U16],
        _ => return unsupported(),
    };
    let output = reader.output(types[0])?;
    let mut inputs = reader.inputs(&types[1..])?;
    let scales = match reader.has("scaled::n2::ue8m0") {
        true => reader.input(U16)?,
        false => reader.scopes.preset(Preset::Literal(UNIT_SCALES), U16),
    };
    inputs.insert(0, scales);
    let scale = |code: i128| ScaleFormat::Ue8m0.decode(code as u8);
    let narrow = move |format: Format, code: i128, by: i128| {
        let steps = (format.decode(code as u64) / scale(by) * STEPS_IN_ONE).round_ties_even();
        let steps = if steps.is_nan() { i8::MAX } else { steps as i8 };
        i128::from(if mode.rectifies { steps.max(0) } else { steps } as u8)
    };
    let limit = if stays_finite { Format::BF16.largest() } else { f64::INFINITY };
    let widen = move |code: i128, by: i128| {
        let value = f64::from(code as i8) / STEPS_IN_ONE * scale(by);
        i128::from(mode.write(Format::BF16, value.clamp(-limit, limit).into()))
    };
    Ok(general(vec![output], inputs, move |&[scales, a, b, _]| {
        let result = match (is_result, other) {
            (true, Type::F32) => narrow(Format::F32, a, scales >> 8) << 8 | narrow(Format::F32, b, scales),
            (true, _) => narrow(Format::BF16, a >> 16, scales >> 8) << 8 | narrow(Format::BF16, a, scales),
            (false, _) => widen(a >> 8, scales >> 8) << 16 | widen(a, scales),
        };
        [result, 0, 0, 0]
    }))
}

/// The fraction that each of the inputs of `cvt.rs` takes from the random bits. The manual has a figure for four inputs:
/// each pair shares 16 bits, which the first of the two reads backwards.
fn fractions(format: Format, random: u32) -> [f64; 4] {
    let [byte0, byte1, byte2, byte3] = random.to_le_bytes();
    let [high, low] = match format {
        Format::E2M1 => [[byte1, byte3], [byte0, byte2]],
        _ => [[byte2, byte3], [byte0, byte1]],
    }
    .map(u16::from_le_bytes);
    let fields = match format {
        Format::F16 => [high << 3, low << 3, 0, 0],
        Format::BF16 => [high, low, 0, 0],
        _ => [high.reverse_bits(), high, low.reverse_bits(), low],
    };
    fields.map(|field| f64::from(field) / 65536.0)
}

/// `cvt.rs`
pub(super) fn convert_stochastically(reader: &mut Reader) -> Decoded {
    let types = [
        ("f16x2", (Format::F16, 2)),
        ("bf16x2", (Format::BF16, 2)),
        ("e4m3x4", (Format::E4M3, 4)),
        ("e5m2x4", (Format::E5M2, 4)),
        ("e2m3x4", (Format::E2M3, 4)),
        ("e3m2x4", (Format::E3M2, 4)),
        ("e2m1x4", (Format::E2M1, 4)),
    ];
    let (format, count) = reader.choose(&types).map_or_else(unsupported, Ok)?;
    reader.require("f32")?;
    let mode = Mode { rectifies: reader.has("relu"), ..Mode::PLAIN };
    let limit = match reader.has("satfinite") {
        true => format.largest(),
        false if count == 2 => f64::INFINITY,
        false => return Err("a conversion to FP8, FP6 or FP4 needs `.satfinite`".into()),
    };
    let output = reader.output(Type { bits: format.bits() * count as u32, ..Type::U32 })?;
    let inputs = match reader.remaining() {
        [Operand::List(_), ..] => reader.input_vector(Type::F32, count)?,
        _ => reader.inputs(&vec![Type::F32; count])?,
    };
    let random = reader.slot(Type::U32)?;
    Ok(Op::Compute(Box::new(move |registers, lanes| {
        let packed = each(|lane| {
            let terms = inputs.iter().zip(fractions(format, registers.get(random)[lane]));
            terms.fold(0, |packed, (input, fraction)| {
                let value = f32::from_bits(registers.get(input.slot)[lane]).into();
                let rounded = format.round_stochastically(value, fraction).clamp(-limit, limit);
                packed << format.bits() | mode.write(format, rounded.into())
            })
        });
        registers.write(output, &packed, lanes);
    })))
}
