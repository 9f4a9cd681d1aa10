//! Conversions between types, and between state spaces.

use half::{bf16, f16};

use super::float::Mode;
use super::narrow::{convert_fixed_point, convert_scales, convert_stochastically};
use super::reader::{Reader, unsupported};
use super::scope::{Decoded, Symbol};
use crate::kernel::Op;
use crate::memory::{mapped_address, own_rank_of};
use crate::numeric::{Format, Rounding, ScaleFormat};
use crate::syntax::{Kind, Operand, Space, Type};

pub(super) fn decode(reader: &mut Reader) -> Decoded<Option<Op>> {
    let opcode = reader.opcode;
    match opcode {
        "cvt" if reader.has("pack") => pack(reader),
        "cvt" if reader.has("rs") => convert_stochastically(reader),
        "cvt" if reader.has("ue8m0x2") => convert_scales(reader),
        "cvt" => match reader.take_rare_type("s2f6x2") {
            Some(is_result) => convert_fixed_point(reader, is_result),
            None => convert(reader),
        },
        "cvta" | "isspacep" => address(reader),
        "mapa" | "getctarank" => cluster_address(reader),
        _ => return Ok(None),
    }
    .map(Some)
}

fn address(reader: &mut Reader) -> Decoded {
    let Some(space) = reader.take(Space::parse) else { return unsupported() };
    if reader.opcode == "isspacep" {
        return reader.map1([Type::PRED, Type::U64], move |address| space.is_window_of(address));
    }
    reader.require("u64")?;
    let shift = if reader.has("to") { space.window().wrapping_neg() } else { space.window() };
    reader.map1([Type::U64; 2], move |address: u64| address.wrapping_add(shift))
}

fn cluster_address(reader: &mut Reader) -> Decoded {
    reader.has("shared::cluster");
    let element = reader.element()?;
    if reader.opcode == "mapa" {
        // The high half keeps a generic address in its window.
        return reader.general(&[element, element, Type::U32], |&[address, rank, ..]| {
            address >> 32 << 32 | i128::from(mapped_address(address as u64, rank.min(63) as usize))
        });
    }
    reader.general(&[Type::U32, element], |&[address, ..]| own_rank_of(address as u32).into())
}

/// `cvt.pack`: two saturated integers, below what fits of a third operand.
fn pack(reader: &mut Reader) -> Decoded {
    reader.require("sat")?;
    let small = [
        ("u2", (Kind::Unsigned, 2)),
        ("s2", (Kind::Signed, 2)),
        ("u4", (Kind::Unsigned, 4)),
        ("s4", (Kind::Signed, 4)),
    ];
    let part =
        reader.choose(&small).map_or_else(|| reader.element(), |(kind, bits)| Ok(Type { kind, bits }))?;
    let types: &[Type] = match (part.bits, reader.element()?) {
        (16, Type::S32) => &[Type::U32, Type::S32, Type::S32],
        (..=8, Type::S32) if reader.has("b32") => &[Type::U32, Type::S32, Type::S32, Type::U32],
        _ => return unsupported(),
    };
    let field = move |value| part.saturate(value) & ((1 << part.bits) - 1);
    reader.general(types, move |&[a, b, c, _]| (c << part.bits | field(a)) << part.bits | field(b))
}

fn convert(reader: &mut Reader) -> Decoded {
    use Rounding::{Down, NearestEven, Up, Zero};
    let to = reader.element()?;
    let from = reader.element()?;
    if [to, from].iter().any(|side| side.format() == Some(Format::F32) && side.bits == 64) {
        return unsupported();
    }
    let to_integer = reader.choose(&[("rni", NearestEven), ("rzi", Zero), ("rmi", Down), ("rpi", Up)]);
    let mut mode = Mode::take(reader);
    if to.format() == Some(Format::TF32) && reader.has("rna") {
        mode.rounding = Rounding::NearestAway;
    }
    let stays_finite = reader.has("satfinite");
    if to_integer.is_none()
        && mode.is_native()
        && !mode.flushes
        && !stays_finite
        && let Some(op) = common_case(reader, to, from)
    {
        return op;
    }
    // In a conversion, `.ftz` concerns only `f32` values.
    let [reading, writing] =
        [from, to].map(|side| Mode { flushes: mode.flushes && side == Type::F32, ..mode });

    match (to.format(), from.format()) {
        (None, None) => {
            reader.general(&[to, from], move |&[a, ..]| if mode.saturates { to.saturate(a) } else { a })
        }
        (Some(format), None) => {
            reader.general(&[to, from], move |&[a, ..]| writing.write(format, a.into()).into())
        }
        (None, Some(format)) => {
            let rounding = to_integer.ok_or("the rounding to an integer is missing")?;
            let from_nan = if format == Format::F64 || to.bits == 64 { 1 << (to.bits - 1) } else { 0 };
            reader.general(&[to, from], move |&[a, ..]| match reading.read(format, a as u64) {
                value if value.is_nan() => from_nan,
                value => to.saturate(rounding.to_integer(value) as i128),
            })
        }
        (Some(target), Some(source)) => {
            if target.bits() <= 8 && !stays_finite {
                return Err("a conversion to FP8, FP6 or FP4 needs `.satfinite`".into());
            }
            let limit = if stays_finite { target.largest() } else { f64::INFINITY };
            let scaled = move |code: i128, scale: f64| {
                let value = reading.read(source, code as u64) * scale;
                let value = to_integer.map_or(value, |rounding| rounding.to_integer(value));
                i128::from(writing.write(target, value.clamp(-limit, limit).into()))
            };
            let one = move |code: i128| scaled(code, 1.0);
            match (to.bits / target.bits(), from.bits / source.bits()) {
                (1, 1) => reader.general(&[to, from], move |&[a, ..]| one(a)),
                (2, 1) => reader.general(&[to, from, from], move |&[high, low, ..]| {
                    one(high) << target.bits() | one(low)
                }),
                (2, 2) if target == Format::BF16 && reader.has("scaled::n2::ue8m0") => {
                    let scale = |code: i128| ScaleFormat::Ue8m0.decode(code as u8);
                    reader.general(&[to, from, Type { bits: 16, ..Type::U32 }], move |&[a, scales, ..]| {
                        scaled(a >> source.bits(), scale(scales >> 8)) << 16 | scaled(a, scale(scales))
                    })
                }
                (2, 2) => reader
                    .general(&[to, from], move |&[a, ..]| one(a >> source.bits()) << target.bits() | one(a)),
                _ => unsupported(),
            }
        }
    }
}

#[inline(always)]
fn to_f16(value: f32) -> u32 {
    if value.is_nan() { 0x7fff } else { f16::from_f32_const(value).to_bits().into() }
}

#[inline(always)]
fn to_bf16(value: f32) -> u32 {
    if value.is_nan() { 0x7fff } else { bf16::from_f32_const(value).to_bits().into() }
}

/// Vectorised forms of the conversions that inner loops use.
fn common_case(reader: &mut Reader, to: Type, from: Type) -> Option<Decoded> {
    let [Operand::Name(result, 0), ..] = reader.remaining() else { return None };
    if !matches!(reader.scopes.find(result)?, Symbol::Register(_, declared) if declared.bits == to.bits) {
        return None;
    }
    let one = [to, from];
    let two = [to, from, from];
    Some(match (to.format(), to.bits, from.format(), from) {
        (None, 64, _, Type::S32) => reader.map1(one, |a: i32| i64::from(a)),
        (None, 64, _, Type::U32) => reader.map1(one, |a: u32| u64::from(a)),
        (None, ..=32, None, _) if from.bits >= to.bits => reader.map1(one, |a: u32| a),
        (Some(Format::F32), _, _, Type::S32) => reader.map1(one, |a: i32| a as f32),
        (Some(Format::F32), _, Some(Format::F16), Type { bits: 16, .. }) => {
            reader.map1(one, |a| f16::from_bits(a).to_f32_const())
        }
        (Some(Format::F32), _, Some(Format::BF16), Type { bits: 16, .. }) => {
            reader.map1(one, |a: u32| a << 16)
        }
        (Some(Format::F16), 16, _, Type::F32) => reader.map1(one, to_f16),
        (Some(Format::BF16), 16, _, Type::F32) => reader.map1(one, to_bf16),
        (Some(Format::F16), 32, _, Type::F32) => {
            reader.map2(two, |high, low| to_f16(high) << 16 | to_f16(low))
        }
        (Some(Format::BF16), 32, _, Type::F32) => {
            reader.map2(two, |high, low| to_bf16(high) << 16 | to_bf16(low))
        }
        _ => return None,
    })
}
