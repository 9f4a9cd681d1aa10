//! `v4/compress` and `v41/compress`.

use super::rope::{layout, positions};
use super::*;

/// The ratio at which blocks overlap.
const OVERLAPPING_RATIO: usize = 4;

/// A valid `v4/compress` call.
#[derive(Clone, Debug)]
pub(crate) struct Compress {
    pub dtype: DType,
    pub tokens: usize,
    pub ratio: usize,
    /// The width of a compressed KV entry.
    pub width: usize,
    /// The width of a token's values and gates: twice the entry's where blocks overlap.
    pub projected: usize,
    /// The positions that a sequence's ring buffer holds: two blocks where they overlap, or else one.
    pub ring_slots: usize,
    pub epsilon: f32,
    pub rope: Rope,
    pub layout: RopeLayout,
}

impl Compress {
    pub fn check(call: &Call) -> Result<Self, CallError> {
        let inputs = &call.inputs;
        let (dtype, tokens, width) = check_entries(call)?;
        let [ratio, _] = inputs.dims("ape")?;
        check_count("the ratio", ratio, 1024)?;
        let overlap = if ratio == OVERLAPPING_RATIO { 2 } else { 1 };
        let projected = overlap * width;
        contiguous(inputs, "values", DType::F32, &[tokens, projected])?;
        contiguous(inputs, "ape", DType::F32, &[ratio, projected])?;
        check_rings(call, tokens, overlap * ratio, projected)?;
        Ok(Self {
            dtype,
            tokens,
            ratio,
            width,
            projected,
            ring_slots: overlap * ratio,
            epsilon: epsilon(call, "epsilon")?,
            rope: Rope::new(call, RopeHeads::ROPE_DIM)?,
            layout: layout(call)?,
        })
    }
}

/// A valid `v41/compress` call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PairCompress {
    pub dtype: DType,
    pub tokens: usize,
    /// 1 or 2.
    pub ratio: usize,
    pub width: usize,
    pub epsilon: f32,
}

impl PairCompress {
    pub fn check(call: &Call) -> Result<Self, CallError> {
        let (dtype, tokens, width) = check_entries(call)?;
        let ratio = call.settings.count("ratio")?;
        check_count("`ratio`", ratio, 2)?;
        contiguous(&call.inputs, "values", DType::F32, &[tokens, width])?;
        if ratio > 1 {
            check_rings(call, tokens, ratio, width)?;
        }
        Ok(Self { dtype, tokens, ratio, width, epsilon: epsilon(call, "epsilon")? })
    }
}

/// Checks `norm_weight` and `entries`, and returns the type, the tokens and the width of an entry.
fn check_entries(call: &Call) -> Result<(DType, usize, usize), CallError> {
    let dtype = activation(call, "norm_weight")?;
    let [tokens, _] = call.inputs.dims("values")?;
    let [width] = call.inputs.dims("norm_weight")?;
    check_count("the width of a compressed KV entry", width, 512)?;
    ensure!(width.is_multiple_of(128), "a compressed KV entry is {width} wide, not a multiple of 128");
    contiguous(&call.inputs, "norm_weight", dtype, &[width])?;
    contiguous(&call.outputs, "entries", dtype, &[tokens, width])?;
    Ok((dtype, tokens, width))
}

/// Checks the gates, the ring buffers of `slots` positions each, and where the tokens belong in them.
fn check_rings(call: &Call, tokens: usize, slots: usize, projected: usize) -> Result<(), CallError> {
    let [rings, ..] = call.inputs.dims::<4>("state")?;
    let state = [rings, slots, 2, projected];
    contiguous(&call.inputs, "gates", DType::F32, &[tokens, projected])?;
    contiguous(&call.inputs, "state", DType::F32, &state)?;
    contiguous(&call.outputs, "state_out", DType::F32, &state)?;
    check_sequences(integers(call, "sequences", &[tokens])?, positions(call, tokens)?, rings)
}

/// Each sequence's tokens must be contiguous in the call, and have consecutive positions.
fn check_sequences(sequences: &[i32], positions: &[i64], rings: usize) -> Result<(), CallError> {
    let mut is_seen = vec![false; rings];
    for (token, &sequence) in sequences.iter().enumerate() {
        ensure!(
            is_within(sequence, &(0..rings)),
            "`sequences[{token}]` is {sequence}, but `state` has {rings} ring buffers"
        );
        let continues =
            token > 0 && sequences[token - 1] == sequence && positions[token - 1] + 1 == positions[token];
        let is_first = !std::mem::replace(&mut is_seen[sequence as usize], true);
        ensure!(continues || is_first, "token {token} does not follow the last one of sequence {sequence}");
    }
    Ok(())
}
