//! Launches `add_norm.cu`.

use dsconform_tensor::Call;

use super::Memory;
use super::launch::{Launches, WARP, params};
use crate::contract::AddNorm;
use crate::device::{Address, Launch};

const THREAD_CHANNELS: usize = 16;

pub(super) fn add_norm(call: &Call, memory: &mut Memory) -> Launches {
    let op = AddNorm::check(call)?;
    let params = params! {
        x: Address = memory.input(call, "x")?,
        residual: Address = memory.input(call, "residual")?,
        weight: Address = memory.input(call, "weight")?,
        out: Address = memory.output(call, "out")?,
        residual_out: Address = memory.output(call, "residual_out")?,
        x_stride: u64 = op.x_stride as u64,
        residual_stride: u64 = op.residual_stride as u64,
        out_stride: u64 = op.out_stride as u64,
        residual_out_stride: u64 = op.residual_out_stride as u64,
        hidden: u32 = op.hidden as u32,
        x_scale: f32 = op.x_scale,
        residual_scale: f32 = op.residual_scale,
        epsilon: f32 = op.epsilon,
    };
    let threads = op.hidden.div_ceil(THREAD_CHANNELS).next_multiple_of(WARP);
    Ok(vec![Launch::simple("add_norm", op.dtype, op.tokens, threads, &params)?])
}
