//! Launches the `engram_*.cu` files.

use dsconform_tensor::Call;

use super::Memory;
use super::launch::{Launches, WARP, count, params, threads_for};
use crate::contract::{EngramGate, EngramHash, EngramLookup};
use crate::device::{Address, Launch};

const THREADS: usize = 256;

pub(super) fn hash(call: &Call, memory: &mut Memory) -> Launches {
    const MODULE: &str = "engram_hash";
    let op = EngramHash::check(call)?;
    let params = params! {
        token_ids: Address = memory.input(call, "token_ids")?,
        starts: Address = memory.input(call, "starts")?,
        history: Address = memory.input(call, "history")?,
        classes: Address = memory.input(call, "classes")?,
        multipliers: Address = memory.input(call, "multipliers")?,
        primes: Address = memory.input(call, "primes")?,
        rows: Address = memory.output(call, "rows")?,
        tokens: u32 = count("tokens", op.tokens)?,
        batch: u32 = count("sequences", op.batch)?,
        ngram: u32 = op.ngram as u32,
        heads: u32 = op.heads as u32,
        pad_token: i32 = op.pad_token as i32,
        image_token: i32 = op.image_token.map_or(-1, |id| id as i32),
    };
    Ok(vec![Launch::new(MODULE, MODULE, [op.tokens.div_ceil(THREADS / WARP), 1, 1], THREADS, &params)?])
}

pub(super) fn lookup(call: &Call, memory: &mut Memory) -> Launches {
    let op = EngramLookup::check(call)?;
    let params = params! {
        table: Address = memory.input(call, "table")?,
        scales: Address = memory.input(call, "scales")?,
        rows: Address = memory.input(call, "rows")?,
        out: Address = memory.output(call, "out")?,
        count: u64 = op.count as u64,
        groups: u32 = count("scales in a row", op.groups)?,
        first_row: u32 = count("rows before the shard", op.first_row)?,
        table_rows: u32 = count("rows", op.table_rows)?,
        padding: u32 = 0,
    };
    let blocks = (2 * op.count * op.groups).div_ceil(THREADS);
    Ok(vec![Launch::simple("engram_lookup", op.dtype, blocks, THREADS, &params)?])
}

pub(super) fn gate(call: &Call, memory: &mut Memory) -> Launches {
    const MAX_THREADS: usize = 512;
    let op = EngramGate::check(call)?;
    let params = params! {
        streams: Address = memory.input(call, "streams")?,
        kv: Address = memory.input(call, "kv")?,
        q_weight: Address = memory.input(call, "q_weight")?,
        k_weight: Address = memory.input(call, "k_weight")?,
        is_text: Address = memory.optional_input(call, "is_text")?,
        out: Address = memory.output(call, "out")?,
        kv_stride: u64 = op.kv_stride as u64,
        hidden: u32 = op.hidden as u32,
        epsilon: f32 = op.epsilon,
    };
    let threads = threads_for(op.hidden * op.dtype.size() / 16, MAX_THREADS);
    Ok(vec![Launch::simple("engram_gate", op.dtype, op.tokens, threads, &params)?])
}
