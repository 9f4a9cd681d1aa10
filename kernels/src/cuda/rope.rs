//! Launches `rope_append.cu`.

use std::f64::consts::TAU;

use bytemuck::NoUninit;
use dsconform_tensor::Call;

use super::{Memory, WARP, count, pool_start, threads_for};
use crate::KernelError;
use crate::contract::{RopeAppend, RopeLayout};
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

/// Radians as 2^-64 turns. Whole turns rotate nothing, and are dropped.
fn fixed_point_turns(radians: f64) -> u64 {
    ((radians / TAU).fract() * 2f64.powi(64)) as u64
}

pub(super) fn append(call: &Call, memory: &mut Memory) -> Result<Vec<Launch>, KernelError> {
    let op = RopeAppend::check(call)?;
    if (op.latent_width, op.rotary_width) != (LATENT, ROTARY) {
        return Err(KernelError::Unsupported(format!(
            "widths {} and {}; the kernel is built for a latent of {LATENT} and a rotary part of {ROTARY}",
            op.latent_width, op.rotary_width
        )));
    }
    let turns: Vec<_> = op.frequencies.iter().map(|&frequency| fixed_point_turns(frequency.into())).collect();
    let params = Params {
        q: memory.input(call, "q")?,
        kv: memory.input(call, "kv")?,
        norm_weight: memory.input(call, "norm_weight")?,
        positions: memory.input(call, "positions")?,
        slots: memory.input(call, "slots")?,
        turns: memory.constant("turns", bytemuck::cast_slice(&turns))?,
        q_out: memory.output(call, "q_out")?,
        cache: pool_start(memory.output(call, "cache")?, op.first_slot, LATENT + ROTARY, op.dtype),
        q_stride: op.q_stride as u64,
        kv_stride: op.kv_stride as u64,
        q_out_stride: op.q_out_stride as u64,
        heads: count("heads", op.heads)?,
        interleaved: (op.layout == RopeLayout::Interleaved).into(),
        amplitude: op.amplitude,
        epsilon: op.epsilon,
    };
    // The key is one more head, and the latent needs a second warp.
    let threads = threads_for((op.heads + 1) * HEAD_THREADS, MAX_THREADS).max(2 * WARP);
    Ok(vec![Launch::simple("rope_append", op.dtype, op.tokens, threads, &params)?])
}
