//! Launches `add_norm.cu`.

use bytemuck::NoUninit;
use dsconform_tensor::Call;

use super::Memory;
use super::launch::WARP;
use crate::KernelError;
use crate::contract::AddNorm;
use crate::device::{Address, Launch};

const THREAD_CHANNELS: usize = 16;

#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
struct Params {
    x: Address,
    residual: Address,
    weight: Address,
    out: Address,
    residual_out: Address,
    x_stride: u64,
    residual_stride: u64,
    out_stride: u64,
    residual_out_stride: u64,
    hidden: u32,
    x_scale: f32,
    residual_scale: f32,
    epsilon: f32,
}

pub(super) fn add_norm(call: &Call, memory: &mut Memory) -> Result<Vec<Launch>, KernelError> {
    let op = AddNorm::check(call)?;
    let params = Params {
        x: memory.input(call, "x")?,
        residual: memory.input(call, "residual")?,
        weight: memory.input(call, "weight")?,
        out: memory.output(call, "out")?,
        residual_out: memory.output(call, "residual_out")?,
        x_stride: op.x_stride as u64,
        residual_stride: op.residual_stride as u64,
        out_stride: op.out_stride as u64,
        residual_out_stride: op.residual_out_stride as u64,
        hidden: op.hidden as u32,
        x_scale: op.x_scale,
        residual_scale: op.residual_scale,
        epsilon: op.epsilon,
    };
    let threads = op.hidden.div_ceil(THREAD_CHANNELS).next_multiple_of(WARP);
    Ok(vec![Launch::simple("add_norm", op.dtype, op.tokens, threads, &params)?])
}
