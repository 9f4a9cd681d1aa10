//! The `tcgen05` instructions.

use super::matrix::{take_scale_count, take_source_bits};
use super::reader::{Reader, unsupported};
use super::scope::Decoded;
use crate::kernel::{
    Address, Allocation, Matrix, MmaKind, Op, Pattern, TensorCopy, TensorCoreWork, TensorMma, TensorOperand,
    TensorTransfer, Wait,
};
use crate::syntax::{Operand, Space, Type};

const U32: Type = Type::U32;
const MAX_REGISTERS: usize = 128;
const MAX_ADDEND_SHIFT: u32 = 15;

pub(super) fn decode(reader: &mut Reader) -> Decoded<Option<Op>> {
    if reader.opcode != "tcgen05" {
        return Ok(None);
    }
    let action = reader.take(Some).unwrap_or_default();
    reader.kind = format!("tcgen05.{}", action.split("::").next().unwrap_or_default());
    if matches!(
        action,
        "alloc" | "dealloc" | "relinquish_alloc_permit" | "ld" | "st" | "wait::ld" | "wait::st"
    ) {
        reader.require_all(&["sync", "aligned"])?;
    }
    if matches!(action, "alloc" | "dealloc" | "relinquish_alloc_permit" | "mma" | "cp" | "shift" | "commit") {
        take_group(reader)?;
    }
    let by_warp = |matrix| Op::Matrix(Box::new(matrix));
    let by_thread = |work| Op::TensorCore(Box::new(work));
    Ok(Some(match action {
        "alloc" | "dealloc" => Op::Wait(Box::new(Wait::TensorMemory(allocation(reader, action)?))),
        "relinquish_alloc_permit" => by_warp(Matrix::RelinquishAllocation),
        "ld" | "st" => by_warp(Matrix::Tensor(transfer(reader, action == "st")?)),
        "wait::ld" | "wait::st" => by_warp(Matrix::TensorWait { for_stores: action == "wait::st" }),
        "mma" => by_thread(TensorCoreWork::Mma(mma(reader)?)),
        "cp" => by_thread(TensorCoreWork::Copy(copy(reader)?)),
        "shift" => {
            reader.require("down")?;
            by_thread(TensorCoreWork::Shift(tensor_address(reader)?))
        }
        "commit" => by_thread(commit(reader)?),
        // They only keep the assembler from moving code, and Triton leaves them out.
        "fence::before_thread_sync" | "fence::after_thread_sync" => Op::Nothing,
        _ => return unsupported(),
    }))
}

fn take_group(reader: &mut Reader) -> Decoded<()> {
    let blocks =
        reader.choose(&[("cta_group::1", 1), ("cta_group::2", 2)]).ok_or("`.cta_group` is missing")?;
    match std::mem::replace(&mut reader.scopes.kernel.blocks_per_tensor_op, blocks) {
        earlier if earlier == 0 || earlier == blocks => Ok(()),
        earlier => {
            Err(format!("an earlier instruction has `.cta_group::{earlier}`, and a kernel must keep to one"))
        }
    }
}

fn tensor_address(reader: &mut Reader) -> Decoded<Address> {
    reader.address(Space::Generic)
}

fn allocation(reader: &mut Reader, action: &str) -> Decoded<Allocation> {
    reader.require("b32")?;
    if action == "dealloc" {
        return Ok(Allocation::Free { start: reader.slot(U32)?, columns: reader.slot(U32)? });
    }
    let space = reader.space();
    Ok(Allocation::Take { result: reader.address(space)?, columns: reader.slot(U32)? })
}

fn transfer(reader: &mut Reader, stores: bool) -> Decoded<TensorTransfer> {
    reader.require("b32")?;
    let shapes = [
        ("32x32b", (Pattern::Lanes32, 1)),
        ("16x64b", (Pattern::Bits64, 1)),
        ("16x128b", (Pattern::Bits128, 2)),
        ("16x256b", (Pattern::Bits256, 4)),
        ("16x32bx2", (Pattern::Halves(0), 1)),
    ];
    let (shape, per_repeat) = reader.choose(&shapes).map_or_else(unsupported, Ok)?;
    let repeats = reader.take(|word| word.strip_prefix('x')?.parse::<u8>().ok());
    let count = usize::from(repeats.unwrap_or(0)) * per_repeat;
    if !count.is_power_of_two() || count > MAX_REGISTERS || reader.has("red") {
        return unsupported();
    }
    let is_packed = reader.has(if stores { "unpack::16b" } else { "pack::16b" });
    let loaded = if stores { Vec::new() } else { reader.output_vector(U32, count)? };
    let address = tensor_address(reader)?;
    let pattern = if shape == Pattern::Halves(0) { Pattern::Halves(reader.integer()?) } else { shape };
    let places = if stores { reader.input_vector(U32, count)? } else { loaded };
    Ok(TensorTransfer {
        address,
        pattern,
        registers: places.iter().map(|place| place.slot).collect(),
        is_packed,
        stores,
    })
}

fn commit(reader: &mut Reader) -> Decoded<TensorCoreWork> {
    reader.require_all(&["mbarrier::arrive::one", "b64"])?;
    let space = reader.space();
    // Compilers leave out `.shared::cluster`, and still pass an address in that space, even widened to 64 bits. ptxas
    // takes the low half, which a generic address has in common with it.
    let mbarrier = match reader.remaining() {
        [Operand::Address(_), ..] => reader.address(space)?,
        _ => return unsupported(),
    };
    let mbarrier = Address { space: Space::Shared, ..mbarrier };
    let multicast =
        reader.has("multicast::cluster").then(|| reader.slot(Type { bits: 16, ..U32 })).transpose()?;
    Ok(TensorCoreWork::Commit { mbarrier, multicast })
}

fn copy(reader: &mut Reader) -> Decoded<TensorCopy> {
    let shape = reader.one_of(&["128x256b", "128x128b", "4x256b", "64x128b", "32x128b"]);
    let multicast = reader.one_of(&["warpx2::02_13", "warpx2::01_23", "warpx4"]);
    let (rows, chunks, first_rows) = match (shape, multicast) {
        (Some("128x256b"), None) => (128, 2, [0, 32, 64, 96]),
        (Some("128x128b"), None) => (128, 1, [0, 32, 64, 96]),
        (Some("4x256b"), None) => (4, 2, [0, 1, 2, 3]),
        (Some("64x128b"), Some("warpx2::02_13")) => (64, 1, [0, 32, 0, 32]),
        (Some("64x128b"), Some("warpx2::01_23")) => (64, 1, [0, 0, 32, 32]),
        (Some("32x128b"), Some("warpx4")) => (32, 1, [0; 4]),
        _ => return unsupported(),
    };
    let bits = take_source_bits(reader)?.unwrap_or(8);
    Ok(TensorCopy {
        destination: tensor_address(reader)?,
        source: reader.input(Type::U64)?,
        rows,
        chunks,
        first_rows,
        bits,
    })
}

fn mma(reader: &mut Reader) -> Decoded<TensorMma> {
    let name = reader.take(|word| word.strip_prefix("kind::")).unwrap_or_default();
    let kind = match name {
        "f16" => MmaKind::F16,
        "tf32" => MmaKind::Tf32,
        "i8" => MmaKind::I8,
        "f8f6f4" | "mxf8f6f4" => MmaKind::F8F6F4,
        "mxf4" | "mxf4nvf4" => MmaKind::F4,
        _ => return unsupported(),
    };
    let scale_count = take_scale_count(reader, name)?;
    let is_weight_stationary = reader.has("ws");
    let shifts_a = reader.has("ashift");
    // A collector is a cache. Its source must stay as it is all the same.
    reader.take(|word| word.strip_prefix("collector::"));
    let blocks = reader.scopes.kernel.blocks_per_tensor_op;

    let d = tensor_address(reader)?;
    let a = match reader.remaining() {
        [Operand::Address(_), ..] => TensorOperand::Resident(tensor_address(reader)?),
        _ => TensorOperand::Descriptor(reader.input(Type::U64)?),
    };
    let is_known = !(is_weight_stationary && (blocks == 2 || scale_count.is_some()))
        && !(shifts_a && matches!(a, TensorOperand::Descriptor(_)));
    if !is_known {
        return unsupported();
    }
    let b = reader.input(Type::U64)?;
    let metadata = reader.has("sp").then(|| tensor_address(reader)).transpose()?;
    let instruction = reader.slot(U32)?;
    let scales = match scale_count {
        Some(count) => Some(([tensor_address(reader)?, tensor_address(reader)?], count)),
        None => None,
    };
    let disabled_lanes = match reader.remaining() {
        [Operand::List(_), ..] => {
            reader.input_vector(U32, 4 * blocks)?.iter().map(|place| place.slot).collect()
        }
        _ => Vec::new(),
    };
    let accumulates = reader.input(Type::PRED)?;
    let has_more = !reader.remaining().is_empty();
    let zero_columns = (has_more && is_weight_stationary).then(|| reader.input(Type::U64)).transpose()?;
    let may_shift = !is_weight_stationary && matches!(kind, MmaKind::F16 | MmaKind::Tf32);
    let addend_shift = if has_more && may_shift { reader.integer()? } else { 0 };
    if addend_shift > MAX_ADDEND_SHIFT {
        return Err(format!("`scale-input-d` must be from 0 to {MAX_ADDEND_SHIFT}"));
    }
    Ok(TensorMma {
        kind,
        d,
        a,
        b,
        metadata,
        instruction,
        scales,
        disabled_lanes,
        accumulates,
        addend_shift,
        is_weight_stationary,
        zero_columns,
        shifts_a,
    })
}
