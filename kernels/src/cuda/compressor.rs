//! Launches `v4_compress.cu` and `v41_compress.cu`.

use dsconform_tensor::Call;

use super::Memory;
use super::launch::{Launches, count, params, threads_for};
use super::rope::upload_inv_freq;
use crate::KernelError;
use crate::contract::{Compress, PairCompress, RopeLayout};
use crate::device::{Address, Launch};

const MODULE: &str = "v4_compress";
const KEEP_THREADS: usize = 256;

/// `Tokens`, which both launches of a compressor start with.
struct Tokens {
    count: usize,
    projected: usize,
    params: Vec<u8>,
}

impl Tokens {
    fn new(
        [tokens, projected, ring_slots]: [usize; 3],
        call: &Call,
        memory: &mut Memory,
    ) -> Result<Self, KernelError> {
        let params = params! {
            values: Address = memory.input(call, "values")?,
            gates: Address = memory.optional_input(call, "gates")?,
            positions: Address = memory.optional_input(call, "positions")?,
            sequences: Address = memory.optional_input(call, "sequences")?,
            count: u32 = count("tokens", tokens)?,
            projected: u32 = projected as u32,
            ring_slots: u64 = ring_slots as u64,
        };
        Ok(Self { count: tokens, projected, params })
    }

    /// The launch that writes them to the ring buffers.
    fn keep(&self, call: &Call, memory: &mut Memory) -> Result<Launch, KernelError> {
        let params = [&self.params[..], &memory.output(call, "state_out")?.to_le_bytes()].concat();
        Launch::new(
            MODULE,
            "v4_keep",
            [self.count, 1, 1],
            threads_for(self.projected / 4, KEEP_THREADS),
            &params,
        )
    }
}

pub(super) fn compress(call: &Call, memory: &mut Memory) -> Launches {
    let op = Compress::check(call)?;
    let tokens = Tokens::new([op.tokens, op.projected, op.ring_slots], call, memory)?;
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
    let params = [&tokens.params[..], &params].concat();
    Ok(vec![Launch::simple(MODULE, op.dtype, op.tokens, op.width, &params)?, tokens.keep(call, memory)?])
}

pub(super) fn compress_pairs(call: &Call, memory: &mut Memory) -> Launches {
    let op = PairCompress::check(call)?;
    let tokens = Tokens::new([op.tokens, op.width, op.ratio], call, memory)?;
    let has_rings = op.ratio > 1;
    let params = params! {
        rings: Address = if has_rings { memory.input(call, "state")? } else { 0 },
        norm_weight: Address = memory.input(call, "norm_weight")?,
        entries: Address = memory.output(call, "entries")?,
        epsilon: f32 = op.epsilon,
        padding: u32 = 0,
    };
    let params = [&tokens.params[..], &params].concat();
    let compress = Launch::simple("v41_compress", op.dtype, op.tokens, op.width / 4, &params);
    [compress].into_iter().chain(has_rings.then(|| tokens.keep(call, memory))).collect()
}
