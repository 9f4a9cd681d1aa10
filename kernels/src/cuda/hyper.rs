//! Launches `hc_pre.cu`, `hc_post_pre.cu`, `hc_late.cu`, `hc_collapse.cu` and `hc_post.cu`.

use dsconform_tensor::Call;

use super::Memory;
use super::launch::{Launches, WARP, count, params, threads_for};
use crate::KernelError;
use crate::contract::{HcHead, HcLate, HcPost, HcPostPre, HcPre, STREAMS};
use crate::device::{Address, Launch};

const PROJECT_THREADS: usize = 8 * WARP;
const BLOCK_TOKENS: usize = 128;
const CHUNK_CHANNELS: usize = 64;
/// Of one block, in a grid of several waves.
const MOST_CHUNKS: usize = 32;
/// A token's sums over one split.
const SUM_BYTES: usize = size_of::<[f32; 32]>();
/// The threads that sum the streams. One more warp runs Sinkhorn.
const COLLAPSE_THREADS: usize = 8 * WARP;
const MIXES: usize = (2 + STREAMS) * STREAMS;

/// How many blocks divide a token's channels in the projection. An SM holds one block, so this is the number that takes
/// the fewest chunks in a row over all waves. A block's start and its sums cost about as much as a chunk.
pub(super) fn projection_splits(tokens: usize, hidden: usize, multiprocessors: usize) -> usize {
    let chunks = hidden.div_ceil(CHUNK_CHANNELS);
    let waves = |splits: usize| (tokens.div_ceil(BLOCK_TOKENS) * splits).div_ceil(multiprocessors);
    // Blocks drift apart over several waves, and shorter ones then leave a shorter tail.
    let fewest = if waves(1) > 1 { chunks.div_ceil(MOST_CHUNKS) } else { 1 };
    (fewest..=chunks).min_by_key(|&splits| waves(splits) * (chunks.div_ceil(splits) + 1)).unwrap_or(1)
}

/// What differs among the operations that project the streams and then collapse them.
struct Reading<'a> {
    module: &'static str,
    entry: &'static str,
    /// The start of the projection kernel's parameters.
    source: Vec<u8>,
    streams: Address,
    /// Unless it is `hc/head`: the rest of the call, and its names for `post` and `comb`.
    pre: Option<(&'a HcPre, [&'a str; 2])>,
    /// For a late step, whose first launch collapses the streams: its name for the output `pre`.
    late: Option<&'a str>,
}

impl Reading<'_> {
    fn launches(self, op: &HcHead, call: &Call, memory: &mut Memory) -> Launches {
        let multiprocessors = memory.card.multiprocessors;
        let splits = projection_splits(op.tokens, op.hidden, multiprocessors);
        let sums = memory.workspace(call, "sums", op.tokens * splits * SUM_BYTES)?;
        let project = params! {
            projection: Address = memory.input(call, "projection")?,
            sums: Address = sums,
            tokens: u32 = count("tokens", op.tokens)?,
            hidden: u32 = op.hidden as u32,
        };
        let mut coefficients =
            |at: usize| self.pre.map_or(Ok(0), |(_, names)| memory.output(call, names[at]));
        let [post, comb] = [coefficients(0)?, coefficients(1)?];
        let collapse = params! {
            streams: Address = self.streams,
            sums: Address = sums,
            base: Address = memory.input(call, "base")?,
            alpha: Address = memory.input(call, "alpha")?,
            norm_factor: Address = self.pre.map_or(Ok(0), |_| memory.optional_input(call, "norm_factor"))?,
            out: Address = memory.output(call, "out")?,
            post: Address = post,
            comb: Address = comb,
            hidden: u32 = op.hidden as u32,
            splits: u32 = splits as u32,
            rows: u32 = self.pre.map_or(STREAMS, |_| MIXES) as u32,
            iterations: u32 = count("iterations", self.pre.map_or(0, |(pre, _)| pre.iterations))?,
            norm_epsilon: f32 = op.norm_epsilon,
            hc_epsilon: f32 = op.hc_epsilon,
        };
        let entry = format!("{}_{}", self.entry, op.dtype.short_name());
        let grid = [op.tokens.div_ceil(BLOCK_TOKENS), splits, 1];
        let passes = (op.hidden * op.dtype.size() / 16).div_ceil(COLLAPSE_THREADS);
        let slices = (4 * multiprocessors).div_ceil(op.tokens.max(1)).min(passes);
        let second = match self.late {
            Some(pre) => {
                let params = [&collapse[..], &memory.output(call, pre)?.to_le_bytes()].concat();
                Launch::new(
                    "hc_collapse",
                    "hc_late_coefficients",
                    [op.tokens, 1, 1],
                    COLLAPSE_THREADS,
                    &params,
                )
            }
            None => Launch::typed(
                "hc_collapse",
                op.dtype,
                [op.tokens, slices, 1],
                COLLAPSE_THREADS + WARP,
                &collapse,
            ),
        };
        Ok(vec![
            Launch::new(self.module, entry, grid, PROJECT_THREADS, &[self.source, project].concat())?,
            second?,
        ])
    }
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
    let streams = memory.input(call, "streams")?;
    let source = streams.to_le_bytes().to_vec();
    let pre = Some((&op, ["post", "comb"]));
    Reading { module: "hc_pre", entry: "hc_pre", source, streams, pre, late: None }
        .launches(&op.read, call, memory)
}

pub(super) fn post_pre(call: &Call, memory: &mut Memory) -> Launches {
    let HcPostPre(op) = HcPostPre::check(call)?;
    let source = mix_params(call, memory, "streams_out")?;
    let streams = memory.output(call, "streams_out")?;
    let pre = Some((&op, ["next_post", "next_comb"]));
    Reading { module: "hc_post_pre", entry: "hc_post_pre", source, streams, pre, late: None }
        .launches(&op.read, call, memory)
}

/// The launches of a late step, whose `source` gives it its streams.
fn late(op: &HcLate, entry: &'static str, mut source: Vec<u8>, call: &Call, memory: &mut Memory) -> Launches {
    source.extend(params! {
        earlier_pre: Address = memory.input(call, "earlier_pre")?,
        out: Address = memory.output(call, "out")?,
    });
    let [own, post, comb] = op.coefficients;
    let pre = Some((&op.pre, [post, comb]));
    Reading { module: "hc_late", entry, source, streams: 0, pre, late: Some(own) }.launches(
        &op.pre.read,
        call,
        memory,
    )
}

pub(super) fn late_pre(call: &Call, memory: &mut Memory) -> Launches {
    let op = HcLate::check_pre(call)?;
    late(&op, "hc_late_pre", memory.input(call, "streams")?.to_le_bytes().to_vec(), call, memory)
}

pub(super) fn late_post_pre(call: &Call, memory: &mut Memory) -> Launches {
    let op = HcLate::check_post_pre(call)?;
    late(&op, "hc_late_post_pre", mix_params(call, memory, "streams_out")?, call, memory)
}

pub(super) fn head(call: &Call, memory: &mut Memory) -> Launches {
    let op = HcHead::check(call)?;
    let streams = memory.input(call, "streams")?;
    let source = streams.to_le_bytes().to_vec();
    Reading { module: "hc_pre", entry: "hc_head", source, streams, pre: None, late: None }
        .launches(&op, call, memory)
}

pub(super) fn post(call: &Call, memory: &mut Memory) -> Launches {
    let op = HcPost::check(call)?;
    let mix = mix_params(call, memory, "out")?;
    let norm = params! {
        norm_factor: Address = memory.output(call, "norm_factor")?,
        hidden: u32 = op.hidden as u32,
        norm_epsilon: f32 = op.norm_epsilon,
    };
    let most = if op.tokens <= memory.card.multiprocessors { 1024 } else { 256 };
    let threads = threads_for(op.hidden * op.dtype.size() / 16, most);
    Ok(vec![Launch::simple("hc_post", op.dtype, op.tokens, threads, &[mix, norm].concat())?])
}
