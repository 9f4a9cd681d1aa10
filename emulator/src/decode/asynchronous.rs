//! Mbarriers, bulk copies and tensor maps.

use super::memory::{OPERATIONS, take_cache_hints, take_semantics, update};
use super::reader::{Reader, unsupported};
use super::scope::Decoded;
use crate::im2col::Mode;
use crate::kernel::{Address, BulkCopy, End, Matrix, Op, Signal, Wait};
use crate::syntax::{Operand, Space, Type};
use crate::{tensor_map, tensor_map_fields};

const U32: Type = Type::U32;

pub(super) fn decode(reader: &mut Reader) -> Decoded<Option<Op>> {
    let opcode = reader.opcode;
    Ok(Some(match opcode {
        "mbarrier" => mbarrier(reader)?,
        "cp" if reader.has("mbarrier") => {
            reader.kind = "cp.async.mbarrier".into();
            ["async", "arrive", "b64"].into_iter().try_for_each(|word| reader.require(word))?;
            let signal = Signal::AfterCopies { counts: reader.has("noinc") };
            let space = reader.space();
            Op::Mbarrier(reader.address(space)?, Box::new(signal))
        }
        "cp" if reader.has("bulk") => bulk(reader)?,
        "tensormap" => tensor_map(reader)?,
        _ => return Ok(None),
    }))
}

fn mbarrier(reader: &mut Reader) -> Decoded {
    reader.require("b64")?;
    let space = reader.space();
    let releases = !reader.has("relaxed");
    take_semantics(reader);
    let action = reader
        .one_of(&["init", "inval", "arrive", "arrive_drop", "test_wait", "try_wait", "pending_count"])
        .or_else(|| reader.one_of(&["expect_tx", "complete_tx"]))
        .map_or_else(unsupported, Ok)?;
    reader.kind = format!("mbarrier.{action}");
    let result = match action {
        // A state has the pending count in its high half.
        "pending_count" => return reader.map1([U32, Type::U64], |state: u64| (state >> 32) as u32),
        "arrive" | "arrive_drop" => Some(reader.output(Type::U64)?),
        "test_wait" | "try_wait" => Some(reader.output(Type::PRED)?),
        _ => None,
    };
    let address = reader.address(space)?;
    let signal = match (action, result) {
        ("test_wait" | "try_wait", Some(result)) => {
            let element = if reader.has("parity") { U32 } else { Type::U64 };
            let phase = reader.slot(element)?;
            // A hint at how long to wait.
            reader.slot_or(0)?;
            return Ok(Op::Wait(Box::new(Wait::Mbarrier { address, phase, result })));
        }
        (_, Some(state)) => {
            reader.has("noComplete");
            let expected_bytes = reader.has("expect_tx").then(|| reader.slot(U32)).transpose()?;
            let count = reader.slot_or(1)?;
            let drops = action == "arrive_drop";
            Signal::Arrive { count, expected_bytes, drops, releases, state }
        }
        ("init", _) => Signal::Init { count: reader.slot(U32)? },
        ("inval", _) => Signal::Invalidate,
        ("expect_tx", _) => Signal::ExpectBytes(reader.slot(U32)?),
        _ => Signal::CompleteBytes(reader.slot(U32)?),
    };
    Ok(Op::Mbarrier(address, Box::new(signal)))
}

/// The side of a bulk copy that is in global memory or in another block: a tensor of `rank` dimensions, if given.
/// `by_rows` is the modifier that makes its coordinates a column and four rows.
fn far_end(reader: &mut Reader, space: Space, rank: Option<usize>, by_rows: &str) -> Decoded<End> {
    let Some(rank) = rank else { return Ok(End::Linear(reader.address(space)?)) };
    let has_rows = rank == 2 && reader.has(by_rows);
    let count = if has_rows { 5 } else { rank };
    match reader.bracketed()? {
        [map, Operand::List(items)] if items.len() == count && space == Space::Global => {
            let coordinates = items.iter().map(|item| Ok(reader.scopes.input(item, Type::S32)?.slot));
            let coordinates = coordinates.collect::<Decoded<Vec<_>>>()?;
            let corners = match has_rows {
                true => coordinates[1..].iter().map(|&row| vec![coordinates[0], row]).collect(),
                false => vec![coordinates],
            };
            Ok(End::Tensor { map: reader.address_from(map, Space::Generic)?, corners, im2col: None })
        }
        _ => Err(format!("expected a tensor map with {count} coordinates")),
    }
}

/// Takes the `im2col` mode of a copy to or from a tensor, and its operands, which come next.
fn take_im2col(reader: &mut Reader, end: &mut End, stores: bool) -> Decoded<()> {
    let End::Tensor { corners, im2col, .. } = end else { return Ok(()) };
    let modes: &[_] = match stores {
        true => &[("im2col_no_offs", Mode::Spatial)],
        false => &[("im2col", Mode::Spatial), ("im2col::w", Mode::Wide), ("im2col::w::128", Mode::Wide128)],
    };
    let Some(mode) = reader.choose(modes) else {
        reader.has("tile");
        return Ok(());
    };
    let count = match (corners[0].len(), mode) {
        (..3, _) => return Err("im2col needs 3 to 5 dimensions".into()),
        (rank, Mode::Spatial) => rank - 2,
        _ => 2,
    };
    let operands = if stores { Vec::new() } else { reader.input_vector(Type { bits: 16, ..U32 }, count)? };
    *im2col = Some((mode, operands.iter().map(|place| place.slot).collect()));
    Ok(())
}

pub(super) fn bulk(reader: &mut Reader) -> Decoded {
    reader.require("async")?;
    if let Some(action) = reader.one_of(&["commit_group", "wait_group"]) {
        reader.kind = format!("cp.async.bulk.{action}");
        return Ok(match action {
            "commit_group" => Op::CommitBulk,
            _ => Op::WaitBulk { pending: reader.integer()?, only_reads: reader.has("read") },
        });
    }
    let rank = reader.has("tensor").then(|| {
        let rank = reader.choose(&[("1d", 1), ("2d", 2), ("3d", 3), ("4d", 4), ("5d", 5)]);
        rank.ok_or("the number of dimensions is missing")
    });
    let rank = rank.transpose()?;
    let has_policy = take_cache_hints(reader);
    reader.kind = if rank.is_some() { "cp.async.bulk.tensor" } else { "cp.async.bulk" }.into();
    let mut op = if reader.has("prefetch") {
        reader.kind += ".prefetch";
        ["L2", "global"].into_iter().try_for_each(|word| reader.require(word))?;
        let mut source = far_end(reader, Space::Global, rank, "tile::gather4")?;
        take_im2col(reader, &mut source, false)?;
        rank.is_none().then(|| reader.slot(U32)).transpose()?;
        Op::Nothing
    } else {
        Op::BulkCopy(Box::new(bulk_copy(reader, rank)?))
    };
    if has_policy {
        reader.input(Type::U64)?;
    }
    if let Op::BulkCopy(copy) = &mut op
        && copy.stores
        && copy.mbarrier.is_none()
        && reader.has("cp_mask")
    {
        copy.byte_mask = Some(reader.slot(Type { bits: 16, ..U32 })?);
    }
    Ok(op)
}

fn bulk_copy(reader: &mut Reader, rank: Option<usize>) -> Decoded<BulkCopy> {
    let to = reader.space();
    let from = reader.space();
    let (near, mut far) = match (to, from) {
        (Space::Shared, Space::Global) => {
            (reader.address(to)?, far_end(reader, from, rank, "tile::gather4")?)
        }
        (Space::Shared | Space::Global, Space::Shared) => {
            let far = far_end(reader, to, rank, "tile::scatter4")?;
            (Address { cluster_wide: false, ..reader.address(from)? }, far)
        }
        _ => return unsupported(),
    };
    let stores = from == Space::Shared;
    let size = rank.is_none().then(|| reader.slot(U32)).transpose()?;
    reader.require(if to == Space::Shared { "mbarrier::complete_tx::bytes" } else { "bulk_group" })?;
    let mbarrier = (to == Space::Shared).then(|| reader.address(Space::Shared)).transpose()?;
    take_im2col(reader, &mut far, stores)?;
    let mask = Type { bits: 16, ..U32 };
    let multicast = (!stores && reader.has("multicast::cluster")).then(|| reader.slot(mask)).transpose()?;
    let signals_pair = !stores && reader.one_of(&["cta_group::1", "cta_group::2"]) == Some("cta_group::2");

    let mut updates = Vec::new();
    if stores && reader.has("reduce") {
        reader.has("noftz");
        let operation = reader.one_of(&OPERATIONS).map_or_else(unsupported, Ok)?;
        let elements = if rank.is_some() { tensor_map::ELEMENTS.to_vec() } else { vec![reader.element()?] };
        updates
            .extend(elements.into_iter().filter_map(|element| Some((element, update(operation, element)?))));
        if updates.is_empty() {
            return unsupported();
        }
    }
    Ok(BulkCopy { near, far, stores, size, mbarrier, signals_pair, byte_mask: None, multicast, updates })
}

fn tensor_map(reader: &mut Reader) -> Decoded {
    if reader.has("cp_fenceproxy") {
        take_semantics(reader);
        let words = ["global", "shared::cta", "tensormap::generic", "sync", "aligned"];
        words.into_iter().try_for_each(|word| reader.require(word))?;
        let destination = reader.address(Space::Global)?;
        let source = reader.address(Space::Shared)?;
        if reader.integer()? as usize != tensor_map_fields::BYTES {
            return Err(format!("the size must be {}", tensor_map_fields::BYTES));
        }
        return Ok(Op::Matrix(Box::new(Matrix::CopyTensorMap { destination, source })));
    }
    ["replace", "tile", "b1024"].into_iter().try_for_each(|word| reader.require(word))?;
    let field = reader.choose(&tensor_map_fields::FIELDS).map_or_else(unsupported, Ok)?;
    let space = reader.space();
    let element = reader.element()?;
    let map = reader.address(space)?;
    let index = if field.count() > 1 { reader.integer()? as usize } else { 0 };
    if index >= field.count() || element.bits != field.operand_bits() {
        return Err(format!("this field has {} values of {} bits", field.count(), field.operand_bits()));
    }
    Ok(Op::ReplaceField { map, field, index, value: reader.input(element)? })
}
