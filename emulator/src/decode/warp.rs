//! Instructions that several threads execute together: exchanges, barriers and matrix operations.

use super::Decoded;
use super::reader::{Reader, unsupported};
use crate::kernel::{Barrier, BarrierVote, Collective, Exchange, Matrix, Op, Reduction, Shuffle};
use crate::numeric::Format;
use crate::registers::{LANES, Place, Slot};
use crate::syntax::{Space, Type};

const U32: Type = Type::U32;
const PRED: Type = Type::PRED;

pub(super) const REDUCTIONS: [(&str, Reduction); 6] = [
    ("add", Reduction::Add),
    ("min", Reduction::Min),
    ("max", Reduction::Max),
    ("and", Reduction::And),
    ("or", Reduction::Or),
    ("xor", Reduction::Xor),
];

pub(super) fn decode(reader: &mut Reader) -> Decoded<Option<Op>> {
    let opcode = reader.opcode;
    Ok(Some(match opcode {
        "shfl" | "vote" | "match" | "redux" => collective(reader)?,
        "bar" if reader.has("warp") => {
            reader.kind = "bar.warp".into();
            collective(reader)?
        }
        "bar" | "barrier" => barrier(reader)?,
        "ldmatrix" | "movmatrix" | "mma" => {
            reader.require("sync")?;
            reader.require("aligned")?;
            Op::Matrix(Box::new(if reader.opcode == "mma" {
                multiply_add(reader)?
            } else {
                move_matrix(reader)?
            }))
        }
        "activemask" => {
            reader.require("b32")?;
            let output = reader.output(U32)?.slot;
            Op::Compute(Box::new(move |registers, lanes| registers.set(output, &[lanes; LANES], lanes)))
        }
        "nanosleep" => {
            reader.require("u32")?;
            reader.input(U32)?;
            Op::Sleep
        }
        _ => return Ok(None),
    }))
}

fn collective(reader: &mut Reader) -> Decoded {
    reader.require("sync")?;
    let element = if reader.opcode == "bar" { U32 } else { reader.element()? };
    let (exchange, result, inputs): (_, _, &[Type]) = match reader.opcode {
        "bar" => (Some(Exchange::Sync), None, &[]),
        "shfl" if element.bits == 32 => {
            let modes = [
                ("up", Shuffle::Up),
                ("down", Shuffle::Down),
                ("bfly", Shuffle::Butterfly),
                ("idx", Shuffle::Index),
            ];
            (reader.choose(&modes).map(Exchange::Shuffle), Some(U32), &[U32; 3])
        }
        "vote" if element == PRED => {
            let [all, any] =
                [Reduction::And, Reduction::Or].map(|reduction| Exchange::Reduce(reduction, PRED));
            (reader.choose(&[("all", all), ("any", any), ("uni", Exchange::Uniform)]), Some(PRED), &[PRED])
        }
        "vote" => (reader.choose(&[("ballot", Exchange::Ballot)]), Some(U32), &[PRED]),
        "match" => (
            reader.choose(&[("any", Exchange::MatchAny), ("all", Exchange::MatchAll)]),
            Some(U32),
            &[element],
        ),
        "redux" if element.bits == 32 && element.format().is_none() => (
            reader.choose(&REDUCTIONS).map(|reduction| Exchange::Reduce(reduction, element)),
            Some(element),
            &[element],
        ),
        _ => return unsupported(),
    };
    let Some(exchange) = exchange else { return unsupported() };
    let outputs = result.map_or(Ok(Vec::new()), |result| reader.output_pair(result))?;
    let (inputs, members) = (reader.inputs(inputs)?, reader.slot(U32)?);
    Ok(Op::Collective(Box::new(Collective { exchange, members, inputs, outputs })))
}

fn barrier(reader: &mut Reader) -> Decoded {
    reader.kind = "bar".into();
    reader.has("cta");
    reader.has("aligned");
    let action = reader.one_of(&["sync", "arrive", "red"]);
    if action.is_none() || reader.has("cluster") {
        return unsupported();
    }
    let mut result = None;
    if action == Some("red") {
        let reduction =
            reader.choose(&[("popc", Reduction::Add), ("and", Reduction::And), ("or", Reduction::Or)]);
        let element = reader.element()?;
        result = Some((reduction.ok_or("`.popc`, `.and` or `.or` is missing")?, reader.output(element)?));
    }
    let id = reader.slot(U32)?;
    let has_count = reader.remaining().len() > usize::from(result.is_some()) || action == Some("arrive");
    let threads = if has_count { Some(reader.slot(U32)?) } else { None };
    let vote = match result {
        Some((reduction, result)) => Some(BarrierVote { reduction, predicate: reader.input(PRED)?, result }),
        None => None,
    };
    Ok(Op::Barrier(Box::new(Barrier { id, threads, waits: action != Some("arrive"), vote })))
}

fn slots(places: Vec<Place>) -> Vec<Slot> {
    places.iter().map(|place| place.slot).collect()
}

fn move_matrix(reader: &mut Reader) -> Decoded<Matrix> {
    reader.require("m8n8")?;
    reader.require("b16")?;
    if reader.opcode == "movmatrix" {
        reader.require("trans")?;
        return Ok(Matrix::Transpose { result: reader.output(U32)?.slot, source: reader.slot(U32)? });
    }
    let count =
        reader.choose(&[("x1", 1), ("x2", 2), ("x4", 4)]).ok_or("`.x1`, `.x2` or `.x4` is missing")?;
    let space =
        if reader.one_of(&["shared", "shared::cta"]).is_some() { Space::Shared } else { Space::Generic };
    let fragments = slots(reader.output_vector(U32, count)?);
    Ok(Matrix::Load { fragments, address: reader.address(space)?, transposed: reader.has("trans") })
}

fn multiply_add(reader: &mut Reader) -> Decoded<Matrix> {
    let depth = reader.choose(&[("m16n8k4", 4), ("m16n8k8", 8), ("m16n8k16", 16)]);
    let layouts = [reader.one_of(&["row", "col"]), reader.one_of(&["row", "col"])];
    let [d, a, b, c] = [reader.element()?, reader.element()?, reader.element()?, reader.element()?];
    let (input, accumulator, depth) = match (a.format(), d.format(), depth) {
        _ if a != b || c != d || layouts != [Some("row"), Some("col")] => return unsupported(),
        (Some(input @ Format::F16), Some(sum @ (Format::F16 | Format::F32)), Some(depth @ (8 | 16)))
        | (Some(input @ Format::BF16), Some(sum @ Format::F32), Some(depth @ (8 | 16)))
        | (Some(input @ Format::TF32), Some(sum @ Format::F32), Some(depth @ (4 | 8))) => (input, sum, depth),
        _ => return unsupported(),
    };
    let registers = |elements: usize, format: Format| elements * format.bits() as usize / 32 / LANES;
    let sums = registers(16 * 8, accumulator);
    let d = slots(reader.output_vector(U32, sums)?);
    let a = slots(reader.input_vector(U32, registers(16 * depth, input))?);
    let b = slots(reader.input_vector(U32, registers(8 * depth, input))?);
    Ok(Matrix::MultiplyAdd { input, accumulator, d, a, b, c: slots(reader.input_vector(U32, sums)?) })
}
