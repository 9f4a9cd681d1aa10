//! Launches `hc_pre.cu`, `hc_head.cu`, `hc_post.cu` and `hc_post_pre.cu`.

use bytemuck::NoUninit;
use dsconform_tensor::Call;

use super::Memory;
use super::launch::{WARP, count, threads_for};
use crate::KernelError;
use crate::contract::{HcHead, HcPost, HcPostPre, HcPre, STREAMS};
use crate::device::{Address, Launch, Properties};

const READ_THREADS: usize = 12 * WARP;
const READ_MAX_TOKENS: usize = 4;
/// The static shared memory of `ReadScratch`.
const READ_SCRATCH_BYTES: usize = 1024;
const POST_MAX_THREADS: usize = 256;

#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
struct ReadParams {
    streams: Address,
    projection: Address,
    base: Address,
    alpha: Address,
    norm_factor: Address,
    out: Address,
    tokens: u32,
    hidden: u32,
    block_tokens: u32,
    iterations: u32,
    norm_epsilon: f32,
    hc_epsilon: f32,
}

#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
struct PreParams {
    read: ReadParams,
    post: Address,
    comb: Address,
}

#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
struct MixParams {
    streams: Address,
    update: Address,
    post: Address,
    comb: Address,
    out: Address,
}

#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
struct PostPreParams {
    mix: MixParams,
    pre: PreParams,
}

#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
struct PostParams {
    mix: MixParams,
    norm_factor: Address,
    hidden: u32,
    norm_epsilon: f32,
}

fn token_bytes(op: &HcHead) -> usize {
    STREAMS * op.hidden * op.dtype.size()
}

/// As many tokens as shared memory holds, because each block reads the whole projection.
pub(super) fn block_tokens(op: &HcHead, card: Properties) -> Result<usize, KernelError> {
    match card.shared_bytes_per_block.saturating_sub(READ_SCRATCH_BYTES) / token_bytes(op) {
        0 => Err(KernelError::Unsupported(format!(
            "a token's streams take {} bytes of shared memory; the card gives a block {}",
            token_bytes(op),
            card.shared_bytes_per_block
        ))),
        fitting => Ok(fitting.min(READ_MAX_TOKENS).min(op.tokens.max(1))),
    }
}

impl ReadParams {
    /// Without a handed-over norm factor or Sinkhorn steps.
    fn new(op: &HcHead, call: &Call, memory: &mut Memory) -> Result<Self, KernelError> {
        Ok(Self {
            block_tokens: block_tokens(op, memory.card)? as u32,
            streams: memory.input(call, "streams")?,
            projection: memory.input(call, "projection")?,
            base: memory.input(call, "base")?,
            alpha: memory.input(call, "alpha")?,
            norm_factor: 0,
            out: memory.output(call, "out")?,
            tokens: count("tokens", op.tokens)?,
            hidden: op.hidden as u32,
            iterations: 0,
            norm_epsilon: op.norm_epsilon,
            hc_epsilon: op.hc_epsilon,
        })
    }

    fn launch(
        &self,
        module: &'static str,
        op: &HcHead,
        params: &impl NoUninit,
    ) -> Result<Launch, KernelError> {
        let blocks = op.tokens.div_ceil(self.block_tokens as usize);
        let shared_bytes = self.block_tokens as usize * token_bytes(op);
        Ok(Launch::simple(module, op.dtype, blocks, READ_THREADS, params)?.with_shared(shared_bytes))
    }
}

impl PreParams {
    fn new(
        op: &HcPre,
        call: &Call,
        memory: &mut Memory,
        [post, comb]: [&'static str; 2],
    ) -> Result<Self, KernelError> {
        let read = ReadParams {
            iterations: count("iterations", op.iterations)?,
            norm_factor: memory.optional_input(call, "norm_factor")?,
            ..ReadParams::new(&op.read, call, memory)?
        };
        Ok(Self { read, post: memory.output(call, post)?, comb: memory.output(call, comb)? })
    }
}

impl MixParams {
    fn new(
        streams: Address,
        call: &Call,
        memory: &mut Memory,
        out: &'static str,
    ) -> Result<Self, KernelError> {
        Ok(Self {
            streams,
            update: memory.input(call, "update")?,
            post: memory.input(call, "post")?,
            comb: memory.input(call, "comb")?,
            out: memory.output(call, out)?,
        })
    }
}

pub(super) fn pre(call: &Call, memory: &mut Memory) -> Result<Vec<Launch>, KernelError> {
    let op = HcPre::check(call)?;
    let params = PreParams::new(&op, call, memory, ["post", "comb"])?;
    Ok(vec![params.read.launch("hc_pre", &op.read, &params)?])
}

pub(super) fn post_pre(call: &Call, memory: &mut Memory) -> Result<Vec<Launch>, KernelError> {
    let HcPostPre(op) = HcPostPre::check(call)?;
    let pre = PreParams::new(&op, call, memory, ["next_post", "next_comb"])?;
    let params = PostPreParams { mix: MixParams::new(pre.read.streams, call, memory, "streams_out")?, pre };
    Ok(vec![pre.read.launch("hc_post_pre", &op.read, &params)?])
}

pub(super) fn head(call: &Call, memory: &mut Memory) -> Result<Vec<Launch>, KernelError> {
    let op = HcHead::check(call)?;
    let params = ReadParams::new(&op, call, memory)?;
    Ok(vec![params.launch("hc_head", &op, &params)?])
}

pub(super) fn post(call: &Call, memory: &mut Memory) -> Result<Vec<Launch>, KernelError> {
    let op = HcPost::check(call)?;
    let params = PostParams {
        mix: MixParams::new(memory.input(call, "streams")?, call, memory, "out")?,
        norm_factor: memory.output(call, "norm_factor")?,
        hidden: op.hidden as u32,
        norm_epsilon: op.norm_epsilon,
    };
    let threads = threads_for(op.hidden * op.dtype.size() / 16, POST_MAX_THREADS);
    Ok(vec![Launch::simple("hc_post", op.dtype, op.tokens, threads, &params)?])
}
