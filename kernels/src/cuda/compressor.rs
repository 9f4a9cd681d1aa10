//! Launches `v4_compress.cu`.

use bytemuck::NoUninit;
use dsconform_tensor::Call;

use super::Memory;
use super::launch::{count, threads_for};
use super::rope::turns;
use crate::KernelError;
use crate::contract::{Compress, RopeLayout};
use crate::device::{Address, Launch};

const MODULE: &str = "v4_compress";
const KEEP_THREADS: usize = 256;

#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
struct Tokens {
    values: Address,
    gates: Address,
    positions: Address,
    sequences: Address,
    count: u32,
    projected: u32,
    ring_slots: u64,
}

#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
struct Params {
    tokens: Tokens,
    rings: Address,
    ape: Address,
    norm_weight: Address,
    turns: Address,
    entries: Address,
    interleaved: u64,
    ratio: u32,
    width: u32,
    amplitude: f32,
    epsilon: f32,
}

#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
struct KeepParams {
    tokens: Tokens,
    rings: Address,
}

pub(super) fn compress(call: &Call, memory: &mut Memory) -> Result<Vec<Launch>, KernelError> {
    let op = Compress::check(call)?;
    let tokens = Tokens {
        values: memory.input(call, "values")?,
        gates: memory.input(call, "gates")?,
        positions: memory.input(call, "positions")?,
        sequences: memory.input(call, "sequences")?,
        count: count("tokens", op.tokens)?,
        projected: op.projected as u32,
        ring_slots: op.ring_slots as u64,
    };
    let params = Params {
        tokens,
        rings: memory.input(call, "state")?,
        ape: memory.input(call, "ape")?,
        norm_weight: memory.input(call, "norm_weight")?,
        turns: turns(memory, &op.rotation, false)?,
        entries: memory.output(call, "entries")?,
        interleaved: (op.layout == RopeLayout::Interleaved).into(),
        ratio: op.ratio as u32,
        width: op.width as u32,
        amplitude: op.rotation.amplitude,
        epsilon: op.epsilon,
    };
    let keep = KeepParams { tokens, rings: memory.output(call, "state_out")? };
    Ok(vec![
        Launch::simple(MODULE, op.dtype, op.tokens, op.width, &params)?,
        Launch::new(
            MODULE,
            "v4_keep",
            [op.tokens, 1, 1],
            threads_for(op.projected / 4, KEEP_THREADS),
            &keep,
        )?,
    ])
}
