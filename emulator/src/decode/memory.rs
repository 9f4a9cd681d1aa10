//! Loads, stores, atomics, fences and asynchronous copies.

use super::Decoded;
use super::float::Mode;
use super::reader::{Reader, unsupported};
use super::warp::REDUCTIONS;
use crate::kernel::{Address, Atomic, CopyAsync, Op, Preset, Semantics, Transfer, Update};
use crate::numeric::{Inexact, Rounding};
use crate::registers::Place;
use crate::syntax::{Space, Type};

const SCOPES: [&str; 4] = ["cta", "cluster", "gpu", "sys"];

pub(super) fn decode(reader: &mut Reader) -> Decoded<Option<Op>> {
    Ok(Some(match reader.opcode {
        "ld" | "ldu" | "st" => transfer(reader)?,
        "atom" | "red" => atomic(reader)?,
        "cp" => copy(reader)?,
        "fence" | "membar" => {
            reader.one_of(&["sc", "acq_rel"]);
            reader.one_of(&SCOPES).or_else(|| reader.one_of(&["gl"]));
            Op::Fence
        }
        "prefetch" | "prefetchu" => {
            let space = take_space(reader);
            take_cache_hints(reader);
            reader.one_of(&["L1", "L2"]);
            reader.address(space)?;
            Op::Nothing
        }
        "createpolicy" => {
            reader.require("fractional")?;
            take_cache_hints(reader);
            let element = reader.element()?;
            reader.general(&[element, Type::F32][..reader.remaining().len().clamp(1, 2)], |_| 0)?
        }
        _ => return Ok(None),
    }))
}

/// Takes the state space, which becomes part of the instruction's kind.
fn take_space(reader: &mut Reader) -> Space {
    let space = reader.take(Space::parse).unwrap_or(Space::Generic);
    reader.kind = format!("{}.{space:?}", reader.opcode).to_lowercase();
    space
}

/// Takes the modifiers that only steer caches. Says whether a cache policy is the last operand.
fn take_cache_hints(reader: &mut Reader) -> bool {
    let has_policy = reader.has("L2::cache_hint");
    let is_hint = |word: &str| {
        ["ca", "cg", "cs", "lu", "cv", "wb", "wt", "nc"].contains(&word)
            || word.starts_with("L1::")
            || word.starts_with("L2::")
    };
    while reader.take(|word| is_hint(word).then_some(())).is_some() {}
    has_policy
}

fn take_semantics(reader: &mut Reader) -> Semantics {
    reader.one_of(&SCOPES);
    let order = reader.one_of(&["weak", "volatile", "relaxed", "acquire", "release", "acq_rel"]);
    Semantics {
        strong: order.is_some_and(|order| order != "weak"),
        release: matches!(order, Some("release" | "acq_rel")),
    }
}

fn note_communication(reader: &mut Reader, address: Address, semantics: Semantics) {
    let may_be_global = matches!(address.space, Space::Global | Space::Generic);
    reader.scopes.kernel.blocks_communicate |= semantics.strong && may_be_global;
}

fn transfer(reader: &mut Reader) -> Decoded {
    let (space, semantics, has_policy) =
        (take_space(reader), take_semantics(reader), take_cache_hints(reader));
    let count = reader.choose(&[("v2", 2), ("v4", 4)]).unwrap_or(1);
    let element = reader.element()?;
    if element == Type::PRED || element.bits * count as u32 > 128 {
        return unsupported();
    }
    let is_store = reader.opcode == "st";
    let (address, values) = if is_store {
        (reader.address(space)?, reader.input_vector(element, count)?)
    } else {
        let values = reader.output_vector(element, count)?;
        (reader.address(space)?, values)
    };
    if is_store && matches!(address.space, Space::Const | Space::Param) {
        return Err("this state space is read-only".into());
    }
    if has_policy {
        reader.input(Type::U64)?;
    }
    note_communication(reader, address, semantics);
    let transfer = Transfer { address, semantics, values };
    Ok(if is_store { Op::Store(transfer) } else { Op::Load(transfer) })
}

/// The update that an atomic makes, and how many operands it has.
fn update(reader: &mut Reader, element: Type) -> Decoded<(Update, usize)> {
    let integer = |function: fn(i128, i128, i128) -> i128| -> Update {
        Box::new(move |old, [b, c], _| function(element.wrap(old), element.wrap(b), element.wrap(c)) as u64)
    };
    if let Some(format) = element.format() {
        reader.require("add")?;
        reader.has("noftz");
        let add = |[a, b, _]: [f64; 3]| Inexact::fused(a, 1.0, b, Rounding::NearestEven);
        let update = move |old, [operand, _]: [u64; 2], space| {
            let mode = Mode { flushes: element == Type::F32 && space == Space::Global, ..Mode::PLAIN };
            mode.apply(element, format, [old, operand, 0], add)
        };
        return Ok((Box::new(update), 1));
    }
    if let Some(reduction) = reader.choose(&REDUCTIONS) {
        return Ok((
            Box::new(move |old, [b, _], _| reduction.apply(element.wrap(old), element.wrap(b)) as u64),
            1,
        ));
    }
    Ok(match reader.one_of(&["cas", "exch", "inc", "dec"]) {
        Some("cas") => (integer(|old, expected, new| if old == expected { new } else { old }), 2),
        Some("exch") => (integer(|_, new, _| new), 1),
        Some("inc") => (integer(|old, limit, _| if old >= limit { 0 } else { old + 1 }), 1),
        Some(_) => (integer(|old, limit, _| if old == 0 || old > limit { limit } else { old - 1 }), 1),
        None => return unsupported(),
    })
}

fn atomic(reader: &mut Reader) -> Decoded {
    let (space, has_policy) = (take_space(reader), take_cache_hints(reader));
    let semantics = Semantics { strong: true, ..take_semantics(reader) };
    let element = reader.element()?;
    if element.bits < 16 || reader.one_of(&["v2", "v4", "v8"]).is_some() {
        return unsupported();
    }
    let (update, count) = update(reader, element)?;
    let result = if reader.opcode == "atom" { Some(reader.output(element)?) } else { None };
    let address = reader.address(space)?;
    let first = reader.input(element)?;
    let operands = [first, if count == 2 { reader.input(element)? } else { first }];
    if has_policy {
        reader.input(Type::U64)?;
    }
    note_communication(reader, address, semantics);
    Ok(Op::Atomic(Box::new(Atomic { address, semantics, result, operands, update })))
}

fn copy(reader: &mut Reader) -> Decoded {
    reader.require("async")?;
    if let Some(other) = reader.one_of(&["bulk", "mbarrier"]) {
        return Err(format!("the emulator lacks `cp.async.{other}`"));
    }
    reader.kind = "cp.async".into();
    if let Some(action) = reader.one_of(&["commit_group", "wait_group", "wait_all"]) {
        reader.kind = format!("cp.async.{action}");
        return Ok(match action {
            "commit_group" => Op::CommitCopies,
            "wait_group" => Op::WaitCopies(Some(reader.integer()?)),
            _ => Op::WaitCopies(None),
        });
    }
    let sizes =
        reader.choose::<&[u32]>(&[("ca", &[4, 8, 16]), ("cg", &[16])]).ok_or("`.ca` or `.cg` is missing")?;
    let has_policy = take_cache_hints(reader);
    if [reader.take(Space::parse), reader.take(Space::parse)] != [Some(Space::Shared), Some(Space::Global)] {
        return unsupported();
    }
    let (destination, source, size) =
        (reader.address(Space::Shared)?, reader.address(Space::Global)?, reader.integer()?);
    if !sizes.contains(&size) {
        return Err(format!("the size must be one of {sizes:?}"));
    }
    let source_size: Place = if reader.remaining().len() > usize::from(has_policy) {
        let operand = reader.operand()?;
        reader.scopes.input(operand, Type::U32).or_else(|_| reader.scopes.input(operand, Type::PRED))?
    } else {
        reader.scopes.preset(Preset::Literal(size.into()), Type::U32)
    };
    if has_policy {
        reader.input(Type::U64)?;
    }
    Ok(Op::CopyAsync(Box::new(CopyAsync { destination, source, size: size as usize, source_size })))
}
