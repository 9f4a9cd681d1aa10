//! Cluster launch control. A response is four words: the first block's x, y and z, and 1 if it was cancelled.

use super::reader::{Reader, general, unsupported};
use super::scope::Decoded;
use crate::kernel::Op;
use crate::syntax::Type;

pub(super) fn decode(reader: &mut Reader) -> Decoded<Option<Op>> {
    if reader.opcode != "clusterlaunchcontrol" {
        return Ok(None);
    }
    reader.require("b128")?;
    if reader.has("try_cancel") {
        reader.require_all(&["async", "mbarrier::complete_tx::bytes"])?;
        reader.scopes.kernel.takes_over_work = true;
        let multicasts = reader.has("multicast::cluster::all");
        let space = reader.space();
        let response = reader.address(space)?.into();
        return Ok(Some(Op::CancelCluster { response, mbarrier: reader.address(space)?.into(), multicasts }));
    }
    reader.require("query_cancel")?;
    let questions = [
        ("get_first_ctaid", (0, 4)),
        ("get_first_ctaid::x", (0, 1)),
        ("get_first_ctaid::y", (1, 1)),
        ("get_first_ctaid::z", (2, 1)),
        ("is_canceled", (3, 1)),
    ];
    let (first, count) = reader.choose(&questions).map_or_else(unsupported, Ok)?;
    if count == 4 {
        reader.require("v4")?;
    }
    let element = reader.element()?;
    if (element == Type::PRED) != (first == 3) {
        return unsupported();
    }
    let outputs = reader.output_vector(element, count)?;
    let response = reader.halves(false)?;
    Ok(Some(general(outputs, response, move |&[low, high, ..]| {
        let words = [low, low >> 32, high, high >> 32];
        std::array::from_fn(|index| words[(first + index) % 4])
    })))
}
