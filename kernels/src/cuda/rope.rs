//! Launches `rope_append.cu` and `rope_heads.cu`.

use std::f64::consts::TAU;

use bytemuck::NoUninit;
use dsconform_tensor::Call;

use super::Memory;
use super::launch::{WARP, count, pool_start, threads_for};
use crate::KernelError;
use crate::contract::{HeadNorm, RopeAppend, RopeHeads, RopeLayout, Rotation};
use crate::device::{Address, Launch};

const ROTARY: usize = 64;
const LATENT: usize = 512;
const HEAD_THREADS: usize = 4;
const MAX_THREADS: usize = 256;

#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
struct Params {
    q: Address,
    kv: Address,
    norm_weight: Address,
    positions: Address,
    slots: Address,
    turns: Address,
    q_out: Address,
    cache: Address,
    q_stride: u64,
    kv_stride: u64,
    q_out_stride: u64,
    heads: u32,
    interleaved: u32,
    amplitude: f32,
    epsilon: f32,
}

/// Uploads the frequencies as 2^-64 turns. Whole turns rotate nothing, and are dropped.
pub(super) fn turns(
    memory: &mut Memory,
    rotation: &Rotation,
    is_inverse: bool,
) -> Result<Address, KernelError> {
    let fixed_point = |&radians: &f32| {
        let turns = ((f64::from(radians) / TAU).fract() * 2f64.powi(64)) as u64;
        if is_inverse { turns.wrapping_neg() } else { turns }
    };
    memory.constant(
        "turns",
        bytemuck::cast_slice(&Vec::from_iter(rotation.frequencies.iter().map(fixed_point))),
    )
}

pub(super) fn append(call: &Call, memory: &mut Memory) -> Result<Vec<Launch>, KernelError> {
    let op = RopeAppend::check(call)?;
    if (op.latent_width, op.rotary_width) != (LATENT, ROTARY) {
        return Err(KernelError::Unsupported(format!(
            "widths {} and {}; the kernel is built for a latent of {LATENT} and a rotary part of {ROTARY}",
            op.latent_width, op.rotary_width
        )));
    }
    let params = Params {
        q: memory.input(call, "q")?,
        kv: memory.input(call, "kv")?,
        norm_weight: memory.input(call, "norm_weight")?,
        positions: memory.input(call, "positions")?,
        slots: memory.input(call, "slots")?,
        turns: turns(memory, &op.rotation, false)?,
        q_out: memory.output(call, "q_out")?,
        cache: pool_start(memory.output(call, "cache")?, op.first_slot, (LATENT + ROTARY) * op.dtype.size()),
        q_stride: op.q_stride as u64,
        kv_stride: op.kv_stride as u64,
        q_out_stride: op.q_out_stride as u64,
        heads: count("heads", op.heads)?,
        interleaved: (op.layout == RopeLayout::Interleaved).into(),
        amplitude: op.rotation.amplitude,
        epsilon: op.epsilon,
    };
    // The key is one more head, and the latent needs a second warp.
    let threads = threads_for((op.heads + 1) * HEAD_THREADS, MAX_THREADS).max(2 * WARP);
    Ok(vec![Launch::simple("rope_append", op.dtype, op.tokens, threads, &params)?])
}

#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
struct HeadParams {
    x: Address,
    weight: Address,
    bias: Address,
    positions: Address,
    turns: Address,
    out: Address,
    x_stride: u64,
    out_stride: u64,
    rows: u32,
    heads: u32,
    vectors: u32,
    rotated: u32,
    interleaved: u32,
    norm: u32,
    amplitude: f32,
    epsilon: f32,
}

pub(super) fn heads(call: &Call, memory: &mut Memory) -> Result<Vec<Launch>, KernelError> {
    const THREADS: usize = 128;
    const TEAM: usize = 8;
    let op = RopeHeads::check(call)?;
    let rows = op.tokens * op.heads;
    let vectors = (op.width / ROTARY) as u32;
    let params = HeadParams {
        x: memory.input(call, "x")?,
        weight: memory.optional_input(call, "weight")?,
        bias: memory.optional_input(call, "bias")?,
        positions: memory.input(call, "positions")?,
        turns: turns(memory, &op.rotation, op.is_inverse)?,
        out: memory.output(call, "out")?,
        x_stride: op.x_stride as u64,
        out_stride: op.out_stride as u64,
        rows: count("heads in all", rows)?,
        heads: count("heads", op.heads)?,
        vectors,
        rotated: if op.rotates_last { vectors - 1 } else { 0 },
        interleaved: (op.layout == RopeLayout::Interleaved).into(),
        norm: match op.norm {
            HeadNorm::None => 0,
            HeadNorm::Rms => 1,
            HeadNorm::Layer => 2,
        },
        amplitude: op.rotation.amplitude,
        epsilon: op.epsilon,
    };
    Ok(vec![Launch::simple("rope_heads", op.dtype, rows.div_ceil(THREADS / TEAM), THREADS, &params)?])
}
