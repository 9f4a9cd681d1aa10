//! `v4/compress`.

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
        let dtype = activation(call, "norm_weight")?;
        let [tokens, _] = inputs.dims("values")?;
        let [ratio, _] = inputs.dims("ape")?;
        let [width] = inputs.dims("norm_weight")?;
        check_count("the ratio", ratio, 1024)?;
        check_count("the width of a compressed KV entry", width, 512)?;
        ensure!(width.is_multiple_of(128), "a compressed KV entry is {width} wide, not a multiple of 128");
        let overlap = if ratio == OVERLAPPING_RATIO { 2 } else { 1 };
        let [rings, ..] = inputs.dims::<4>("state")?;
        let projected = overlap * width;
        let state = [rings, overlap * ratio, 2, projected];
        for (name, shape) in [
            ("values", &[tokens, projected][..]),
            ("gates", &[tokens, projected]),
            ("ape", &[ratio, projected]),
            ("state", &state),
        ] {
            contiguous(inputs, name, DType::F32, shape)?;
        }
        contiguous(inputs, "norm_weight", dtype, &[width])?;
        contiguous(&call.outputs, "state_out", DType::F32, &state)?;
        contiguous(&call.outputs, "entries", dtype, &[tokens, width])?;
        check_sequences(integers(call, "sequences", &[tokens])?, positions(call, tokens)?, rings)?;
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
