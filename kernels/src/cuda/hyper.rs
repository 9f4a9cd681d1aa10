//! Launches `hc_pre.cu`, `hc_head.cu`, `hc_post.cu` and `hc_post_pre.cu`.

use dsconform_tensor::Call;

use super::Memory;
use super::launch::{Launches, WARP, count, params, threads_for};
use crate::KernelError;
use crate::contract::{HcHead, HcPost, HcPostPre, HcPre, STREAMS};
use crate::device::{Address, Launch, Properties};

const READ_THREADS: usize = 12 * WARP;
const READ_MAX_TOKENS: usize = 4;
/// The static shared memory of `ReadScratch`.
const READ_SCRATCH_BYTES: usize = 1024;
const POST_MAX_THREADS: usize = 256;

fn token_bytes(op: &HcHead) -> usize {
    STREAMS * op.hidden * op.dtype.size()
}

/// A block takes as many tokens as shared memory holds, because each block reads the whole projection.
pub(super) fn block_tokens(op: &HcHead, card: Properties) -> Result<usize, KernelError> {
    match card.shared_bytes_per_block.saturating_sub(READ_SCRATCH_BYTES) / token_bytes(op) {
        0 => Err(KernelError::Unsupported(format!(
            "a token's streams take {} bytes of shared memory; the GPU gives a block {}",
            token_bytes(op),
            card.shared_bytes_per_block
        ))),
        fitting => Ok(fitting.min(READ_MAX_TOKENS).min(op.tokens.max(1))),
    }
}

/// `ReadParams`. `pre` is the rest of the call, unless that is `hc/head`.
fn read_params(
    op: &HcHead,
    pre: Option<&HcPre>,
    call: &Call,
    memory: &mut Memory,
) -> Result<Vec<u8>, KernelError> {
    let block_tokens = block_tokens(op, memory.card)?;
    Ok(params! {
        streams: Address = memory.input(call, "streams")?,
        projection: Address = memory.input(call, "projection")?,
        base: Address = memory.input(call, "base")?,
        alpha: Address = memory.input(call, "alpha")?,
        norm_factor: Address = pre.map_or(Ok(0), |_| memory.optional_input(call, "norm_factor"))?,
        out: Address = memory.output(call, "out")?,
        tokens: u32 = count("tokens", op.tokens)?,
        hidden: u32 = op.hidden as u32,
        block_tokens: u32 = block_tokens as u32,
        iterations: u32 = count("iterations", pre.map_or(0, |pre| pre.iterations))?,
        norm_epsilon: f32 = op.norm_epsilon,
        hc_epsilon: f32 = op.hc_epsilon,
    })
}

fn read_launch(module: &'static str, op: &HcHead, card: Properties, params: &[u8]) -> Launches {
    let block_tokens = block_tokens(op, card)?;
    let launch = Launch::simple(module, op.dtype, op.tokens.div_ceil(block_tokens), READ_THREADS, params)?;
    Ok(vec![launch.with_shared(block_tokens * token_bytes(op))])
}

fn pre_params(
    op: &HcPre,
    call: &Call,
    memory: &mut Memory,
    [post, comb]: [&str; 2],
) -> Result<Vec<u8>, KernelError> {
    let read = read_params(&op.read, Some(op), call, memory)?;
    let coefficients = params! {
        post: Address = memory.output(call, post)?,
        comb: Address = memory.output(call, comb)?,
    };
    Ok([read, coefficients].concat())
}

fn mix_params(call: &Call, memory: &mut Memory, out: &str) -> Result<Vec<u8>, KernelError> {
    Ok(params! {
        streams: Address = memory.input(call, "streams")?,
        update: Address = memory.input(call, "update")?,
        post: Address = memory.input(call, "post")?,
        comb: Address = memory.input(call, "comb")?,
        out: Address = memory.output(call, out)?,
    })
}

pub(super) fn pre(call: &Call, memory: &mut Memory) -> Launches {
    let op = HcPre::check(call)?;
    let params = pre_params(&op, call, memory, ["post", "comb"])?;
    read_launch("hc_pre", &op.read, memory.card, &params)
}

pub(super) fn post_pre(call: &Call, memory: &mut Memory) -> Launches {
    let HcPostPre(op) = HcPostPre::check(call)?;
    let pre = pre_params(&op, call, memory, ["next_post", "next_comb"])?;
    let mix = mix_params(call, memory, "streams_out")?;
    read_launch("hc_post_pre", &op.read, memory.card, &[mix, pre].concat())
}

pub(super) fn head(call: &Call, memory: &mut Memory) -> Launches {
    let op = HcHead::check(call)?;
    let params = read_params(&op, None, call, memory)?;
    read_launch("hc_head", &op, memory.card, &params)
}

pub(super) fn post(call: &Call, memory: &mut Memory) -> Launches {
    let op = HcPost::check(call)?;
    let mix = mix_params(call, memory, "out")?;
    let norm = params! {
        norm_factor: Address = memory.output(call, "norm_factor")?,
        hidden: u32 = op.hidden as u32,
        norm_epsilon: f32 = op.norm_epsilon,
    };
    let threads = threads_for(op.hidden * op.dtype.size() / 16, POST_MAX_THREADS);
    Ok(vec![Launch::simple("hc_post", op.dtype, op.tokens, threads, &[mix, norm].concat())?])
}
