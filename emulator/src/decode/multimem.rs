//! `multimem`. There is one device, so a multimem address stands for one place, and each instruction is an ordinary access of it.

use super::memory::{take_semantics, update};
use super::reader::{Reader, unsupported};
use super::scope::Decoded;
use crate::kernel::{Address, Atomic, End, Op, Semantics, Transfer};
use crate::memory::MULTIMEM;
use crate::numeric::Format;
use crate::syntax::{Kind, Space, Type};

/// Only these instructions have them as types.
const QUADS: [(&str, Format); 2] = [("e4m3x4", Format::E4M3), ("e5m2x4", Format::E5M2)];

pub(super) fn decode(reader: &mut Reader) -> Decoded<Option<Op>> {
    if reader.opcode != "multimem" {
        return Ok(None);
    }
    let action = reader.one_of(&["ld_reduce", "st", "red", "cp"]).map_or_else(unsupported, Ok)?;
    let op = if action == "cp" { bulk_copy(reader)? } else { access(reader, action)? };
    reader.kind = format!("multimem.{action}");
    Ok(Some(op))
}

/// The place that a multimem address stands for. Any other address ends up in no buffer.
fn member(address: Address) -> Address {
    Address { offset: address.offset.wrapping_sub_unsigned(MULTIMEM), ..address }
}

/// Whether the manual gives `element` this operation.
fn has_operation(element: Type, operation: &str) -> bool {
    match (element.kind, operation) {
        (Kind::Bits, _) => matches!(operation, "and" | "or" | "xor"),
        (Kind::Signed, "add") => element.bits == 32,
        (Kind::Float(format), "min" | "max") => format.bits() <= 16,
        _ => matches!(operation, "add" | "min" | "max"),
    }
}

fn access(reader: &mut Reader, action: &str) -> Decoded {
    use Format::{BF16, E4M3, E5M2, F16, F32, F64};
    reader.has("global");
    let semantics = take_semantics(reader);
    let count = reader.choose(&[("v2", 2), ("v4", 4), ("v8", 8)]).unwrap_or(1);
    let quad = reader.choose(&QUADS).map(|format| Type { kind: Kind::Float(format), bits: 32 });
    let element = quad.map_or_else(|| reader.element(), Ok)?;
    let is_known = match element.format() {
        None | Some(F64) => count == 1 && element.bits >= 32,
        Some(F32) => element.bits == 32 && count <= 4,
        Some(E4M3 | E5M2) if action == "red" => false,
        Some(F16 | BF16 | E4M3 | E5M2) => matches!(element.bits * count as u32, 32 | 64 | 128),
        _ => false,
    };
    let operation =
        if action == "st" { None } else { reader.one_of(&["add", "min", "max", "and", "or", "xor"]) };
    if !is_known || action != "st" && !operation.is_some_and(|own| has_operation(element, own)) {
        return unsupported();
    }
    if action == "ld_reduce" {
        // One value is its own sum at any precision.
        match element.format() {
            Some(F16 | BF16) => reader.has("acc::f32"),
            Some(E4M3 | E5M2) => reader.has("acc::f16"),
            _ => false,
        };
    }
    let (address, values) = reader.transfer(Space::Global, action != "ld_reduce", element, count)?;
    let address = member(address);
    if action != "red" {
        let transfer = Transfer { address, semantics, values, mbarrier: None };
        return Ok(if action == "st" { Op::Store(transfer) } else { Op::Load(transfer) });
    }
    let operation = operation.filter(|&own| own == "add" || element.format().is_none());
    Ok(Op::Atomic(Box::new(Atomic {
        address,
        semantics: Semantics { strong: true, ..semantics },
        results: Vec::new(),
        operands: values.into_iter().map(|value| [value; 2]).collect(),
        update: operation.and_then(|own| update(own, element)).map_or_else(unsupported, Ok)?,
        compares_whole: false,
        mbarrier: None,
    })))
}

fn bulk_copy(reader: &mut Reader) -> Decoded {
    reader.require("bulk")?;
    let Op::BulkCopy(mut copy) = super::asynchronous::bulk(reader)? else { return unsupported() };
    match &mut copy.far {
        End::Linear(address) if copy.stores && address.space == Space::Global => *address = member(*address),
        _ => return unsupported(),
    }
    Ok(Op::BulkCopy(copy))
}
