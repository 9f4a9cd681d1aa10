//! Matrix instructions: `ldmatrix` and its kin, `mma`, `wmma` and `wgmma`.

use super::reader::{Reader, unsupported};
use super::scope::Decoded;
use crate::kernel::{Fragment, Matrix, Mma, Op, OperandA, SharedOperand, Wait, Wgmma};
use crate::numeric::Format;
use crate::registers::{LANES, Place, Slot};
use crate::syntax::{Kind, Operand, Space, Type};

const U32: Type = Type::U32;
const F16: Type = Type { kind: Kind::Float(Format::F16), bits: 16 };

/// M, N and K.
type Shape = [usize; 3];

pub(super) fn decode(reader: &mut Reader) -> Decoded<Option<Op>> {
    let decoder = match reader.opcode {
        "ldmatrix" | "stmatrix" | "movmatrix" => move_matrix,
        "mma" => mma,
        "wmma" => wmma,
        "wgmma" => wgmma,
        _ => return Ok(None),
    };
    reader.require("sync")?;
    reader.require("aligned")?;
    decoder(reader).map(Some)
}

fn op(matrix: Matrix) -> Decoded {
    Ok(Op::Matrix(Box::new(matrix)))
}

fn slots(places: Vec<Place>) -> Vec<Slot> {
    places.iter().map(|place| place.slot).collect()
}

fn take_shape(reader: &mut Reader) -> Decoded<Shape> {
    let parse = |word: &str| {
        let (rows, rest) = word.strip_prefix('m')?.split_once('n')?;
        let (columns, k) = rest.split_once('k')?;
        Some([rows.parse().ok()?, columns.parse().ok()?, k.parse().ok()?])
    };
    reader.take(parse).map_or_else(unsupported, Ok)
}

/// The type of the registers that hold `element`s, and how many each lane needs for `count` of them.
fn registers(element: Type, count: usize) -> (Type, usize) {
    let register = if element.bits == 64 { Type::U64 } else { U32 };
    (register, count * element.bits as usize / register.bits as usize / LANES)
}

fn inputs(reader: &mut Reader, (register, count): (Type, usize)) -> Decoded<Vec<Slot>> {
    Ok(slots(reader.input_vector(register, count)?))
}

fn move_matrix(reader: &mut Reader) -> Decoded {
    reader.require("m8n8")?;
    reader.require("b16")?;
    if reader.opcode == "movmatrix" {
        reader.require("trans")?;
        return op(Matrix::Transpose { result: reader.output(U32)?.slot, source: reader.slot(U32)? });
    }
    let count =
        reader.choose(&[("x1", 1), ("x2", 2), ("x4", 4)]).ok_or("`.x1`, `.x2` or `.x4` is missing")?;
    let space =
        if reader.one_of(&["shared", "shared::cta"]).is_some() { Space::Shared } else { Space::Generic };
    let stores = reader.opcode == "stmatrix";
    if stores {
        reader.require_target("sm_90")?;
    }
    let (address, fragments) = reader.transfer(space, stores, U32, count)?;
    op(Matrix::Move { address, fragments: slots(fragments), transposed: reader.has("trans"), stores })
}

/// Checks that tensor cores multiply these types, and takes the result's registers.
fn take_mma(reader: &mut Reader, shape: Shape, inputs: [Type; 2], accumulator: Type) -> Decoded<Mma> {
    use Format::{BF16, E4M3, E5M2, F32, F64, TF32};
    let [rows, columns, k] = shape;
    let [a, b] = inputs;
    let is_scalar = |element: Type| element.format().map_or(8, Format::bits) == element.bits;
    let is_known = match (a.format(), b.format(), accumulator.format()) {
        (None, None, None) => accumulator == Type::S32 && a.kind != Kind::Bits && b.kind != Kind::Bits,
        (Some(E4M3 | E5M2), Some(E4M3 | E5M2), _) | (Some(Format::F16), Some(Format::F16), _) => {
            accumulator == F16 || accumulator == Type::F32
        }
        (Some(BF16 | TF32), _, Some(F32)) | (Some(F64), _, Some(F64)) => a == b,
        _ => false,
    };
    if !(is_known && is_scalar(a) && is_scalar(b)) {
        return unsupported();
    }
    let saturates = accumulator == Type::S32 && reader.has("satfinite");
    let (register, count) = registers(accumulator, rows * columns);
    let d = slots(reader.output_vector(register, count)?);
    Ok(Mma { rows, columns, k, inputs, accumulator, saturates, c: d.clone(), d })
}

/// How many registers `wmma` gives an A or B fragment of `count` elements. One of f16 repeats itself to fill eight.
fn wmma_registers(element: Type, count: usize) -> (Type, usize) {
    if element == F16 { (U32, 8) } else { registers(element, count) }
}

/// The operands of `mma` and `wmma.mma`. `operand` returns the registers of A or of B.
fn multiply_add(
    reader: &mut Reader,
    shape @ [rows, columns, k]: Shape,
    [d, a, b, c]: [Type; 4],
    operand: fn(Type, usize) -> (Type, usize),
) -> Decoded {
    if d == Type::F64 {
        reader.has("rn");
    }
    if c != d {
        return unsupported();
    }
    let mut mma = take_mma(reader, shape, [a, b], d)?;
    let a = inputs(reader, operand(a, rows * k))?;
    let b = inputs(reader, operand(b, columns * k))?;
    mma.c = inputs(reader, registers(c, rows * columns))?;
    op(Matrix::MultiplyAdd { mma, a, b })
}

fn mma(reader: &mut Reader) -> Decoded {
    let shape = take_shape(reader)?;
    let layouts = [reader.one_of(&["row", "col"]), reader.one_of(&["row", "col"])];
    let types = [reader.element()?, reader.element()?, reader.element()?, reader.element()?];
    let is_known = match (types[1].bits, shape) {
        (8, [8, 8, 16]) => types[1].format().is_none(),
        (8, [16, 8, 16 | 32]) | (16, [16, 8, 8 | 16]) | (32, [16, 8, 4 | 8]) => true,
        (64, [8, 8, 4] | [16, 8, 4 | 8 | 16]) => true,
        _ => false,
    };
    if !is_known || layouts != [Some("row"), Some("col")] {
        return unsupported();
    }
    multiply_add(reader, shape, types, registers)
}

/// Whether `wmma` takes A and B of `element` in this shape.
fn is_wmma_shape(element: Type, shape: Shape) -> bool {
    matches!(
        (element.bits, shape),
        (8 | 16, [16, 16, 16] | [8, 32, 16] | [32, 8, 16]) | (32, [16, 16, 8]) | (64, [8, 8, 4])
    )
}

fn wmma(reader: &mut Reader) -> Decoded {
    let shape = take_shape(reader)?;
    let action = reader.one_of(&["load", "store", "mma"]).map_or_else(unsupported, Ok)?;
    reader.kind = format!("wmma.{action}");
    let is_row_major = reader.choose(&[("row", true), ("col", false)]).ok_or("the layout is missing")?;
    if action != "mma" {
        return op(Matrix::Fragment(fragment(reader, shape, action == "store", is_row_major)?));
    }
    // A fragment is laid out alike, however its matrix was.
    reader.one_of(&["row", "col"]).ok_or("the layout is missing")?;
    let types = match (reader.element()?, reader.element()?, reader.take(Type::parse)) {
        (d, c, None) => [d, F16, F16, c],
        (d, a, Some(b)) => [d, a, b, reader.element()?],
    };
    if !is_wmma_shape(types[1], shape) {
        return unsupported();
    }
    multiply_add(reader, shape, types, wmma_registers)
}

/// A `wmma` fragment is laid out as `mma` would have its tiles.
fn fragment(reader: &mut Reader, shape: Shape, stores: bool, is_row_major: bool) -> Decoded<Fragment> {
    let [rows, columns, k] = shape;
    let role = reader.one_of(if stores { &["d"] } else { &["a", "b", "c"] }).map_or_else(unsupported, Ok)?;
    let space = reader.space();
    let element = reader.element()?;
    let is_operand = matches!(role, "a" | "b");
    let is_known = if is_operand {
        is_wmma_shape(element, shape)
    } else {
        element.bits >= 16 && [F16, U32, Type::F64].iter().any(|&operand| is_wmma_shape(operand, shape))
    };
    if !is_known {
        return unsupported();
    }
    let run = if is_operand { (32 / element.bits as usize).max(1) } else { 2 };
    let (across, along, tile_rows) = match role {
        "a" => (rows, k, rows.min(16)),
        "b" => (columns, k, 8),
        _ => (rows, columns, rows.min(16)),
    };
    let mut elements = Vec::new();
    for first in (0..across).step_by(tile_rows) {
        for start in (0..along).step_by(4 * run) {
            for group in (first..first + tile_rows).step_by(8) {
                elements.extend((start..start + run).map(|position| [group, position]));
            }
        }
    }
    let (register, count) = if is_operand { wmma_registers } else { registers }(element, across * along);
    let (address, registers) = reader.transfer(space, stores, register, count)?;
    let groups_are_strided = is_row_major != (role == "b");
    let stride = reader.slot_or(if groups_are_strided { along } else { across } as u64)?;
    Ok(Fragment { address, stride, element, stores, groups_are_strided, run, elements, registers })
}

/// An immediate that is `no` or `yes`.
fn switch(reader: &mut Reader, [no, yes]: [i64; 2]) -> Decoded<bool> {
    match *reader.operand()? {
        Operand::Integer(value) if value == no || value == yes => Ok(value == yes),
        _ => Err(format!("expected {no} or {yes}")),
    }
}

fn wgmma(reader: &mut Reader) -> Decoded {
    reader.require_target("sm_90a")?;
    if let Some(action) = reader.one_of(&["fence", "commit_group", "wait_group"]) {
        reader.kind = format!("wgmma.{action}");
        return match action {
            "fence" => op(Matrix::WgmmaFence),
            "commit_group" => op(Matrix::WgmmaCommit),
            _ => Ok(Op::Wait(Box::new(Wait::Wgmma(reader.integer()?)))),
        };
    }
    reader.require("mma_async")?;
    let [rows, columns, k] = take_shape(reader)?;
    let accumulator = reader.element()?;
    let left = reader.element()?;
    let right = reader.element()?;
    let is_known = rows == 64 && (8..=256).contains(&columns) && columns.is_multiple_of(8);
    if !is_known || !(8..=32).contains(&left.bits) || k != 256 / left.bits as usize {
        return unsupported();
    }
    let mma = take_mma(reader, [rows / 4, columns, k], [left, right], accumulator)?;
    // One `wgmma` may follow another on the same accumulators without a wait, so those do not count as written.
    reader.scopes.operands.written.clear();
    let descriptor_operand = |reader: &mut Reader| {
        reader.input(Type::U64).map(|descriptor| SharedOperand { descriptor, transposed: false })
    };
    let mut a = match reader.remaining() {
        [Operand::List(_), ..] => OperandA::Registers(inputs(reader, (U32, 4))?),
        _ => OperandA::Shared(descriptor_operand(reader)?),
    };
    let mut b = descriptor_operand(reader)?;
    let accumulates = reader.input(Type::PRED)?;
    let negates = left.format().is_some() && switch(reader, [1, -1])? != switch(reader, [1, -1])?;
    if left.bits == 16 {
        if let OperandA::Shared(a) = &mut a {
            a.transposed = switch(reader, [0, 1])?;
        }
        b.transposed = switch(reader, [0, 1])?;
    }
    op(Matrix::Wgmma(Wgmma { mma, a, b, accumulates, negates }))
}
