//! Launches `v4_compress.cu`.

use dsconform_tensor::Call;

use super::Memory;
use super::launch::{Launches, count, params, threads_for};
use super::rope::upload_inv_freq;
use crate::contract::{Compress, RopeLayout};
use crate::device::{Address, Launch};

const MODULE: &str = "v4_compress";
const KEEP_THREADS: usize = 256;

pub(super) fn compress(call: &Call, memory: &mut Memory) -> Launches {
    let op = Compress::check(call)?;
    let tokens = params! {
        values: Address = memory.input(call, "values")?,
        gates: Address = memory.input(call, "gates")?,
        positions: Address = memory.input(call, "positions")?,
        sequences: Address = memory.input(call, "sequences")?,
        count: u32 = count("tokens", op.tokens)?,
        projected: u32 = op.projected as u32,
        ring_slots: u64 = op.ring_slots as u64,
    };
    let params = params! {
        rings: Address = memory.input(call, "state")?,
        ape: Address = memory.input(call, "ape")?,
        norm_weight: Address = memory.input(call, "norm_weight")?,
        inv_freq: Address = upload_inv_freq(memory, &op.rope, false)?,
        entries: Address = memory.output(call, "entries")?,
        interleaved: u64 = (op.layout == RopeLayout::Interleaved).into(),
        ratio: u32 = op.ratio as u32,
        width: u32 = op.width as u32,
        mscale: f32 = op.rope.mscale,
        epsilon: f32 = op.epsilon,
    };
    let keep = params! {
        rings: Address = memory.output(call, "state_out")?,
    };
    let compress = [&tokens[..], &params].concat();
    let keep = [tokens, keep].concat();
    let keep_threads = threads_for(op.projected / 4, KEEP_THREADS);
    Ok(vec![
        Launch::simple(MODULE, op.dtype, op.tokens, op.width, &compress)?,
        Launch::new(MODULE, "v4_keep", [op.tokens, 1, 1], keep_threads, &keep)?,
    ])
}
