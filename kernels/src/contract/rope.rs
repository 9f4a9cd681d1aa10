//! `rope/append` and `rope/heads`, and the RoPE frequencies that their settings imply.

use std::f64::consts::TAU;

use super::*;

/// Positions below this are exact in float32.
const POSITION_LIMIT: i64 = 1 << 24;

/// Which channels form a pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RopeLayout {
    /// `2i` and `2i + 1`, as in GPT-J.
    Interleaved,
    /// `i` and `i + qk_rope_head_dim / 2`, as in GPT-NeoX.
    HalfSplit,
}

/// A valid `rope/append` call. The widths are free here: a kernel refuses those that it was not built for.
#[derive(Clone, Debug)]
pub(crate) struct RopeAppend {
    pub dtype: DType,
    pub tokens: usize,
    pub heads: usize,
    /// `qk_rope_head_dim`. It is even, and 64 in the published models.
    pub rope_dim: usize,
    /// 512 in the published models.
    pub kv_lora_rank: usize,
    /// The stride from one head to the next. Tokens follow with no further gap.
    pub q_stride: usize,
    pub q_out_stride: usize,
    pub kv_stride: usize,
    /// The slot that the cache tensor starts with.
    pub first_slot: usize,
    pub epsilon: f32,
    pub layout: RopeLayout,
    pub rope: Rope,
}

impl RopeAppend {
    pub fn check(call: &Call) -> Result<Self, CallError> {
        let inputs = &call.inputs;
        let outputs = &call.outputs;
        let dtype = activation(call, "q")?;
        let q_shape @ [tokens, heads, rope_dim] = inputs.dims("q")?;
        let [kv_lora_rank] = inputs.dims("norm_weight")?;
        let [pages, page_size, _] = outputs.dims("cache")?;
        let is_pairs = rope_dim > 0 && rope_dim.is_multiple_of(2);
        ensure!(is_pairs, "`q` is {rope_dim} wide, but RoPE needs whole pairs");
        ensure!(heads > 0, "`q` has no heads");
        ensure!(kv_lora_rank > 0, "`norm_weight` is empty");
        contiguous(inputs, "norm_weight", dtype, &[kv_lora_rank])?;
        contiguous(outputs, "cache", dtype, &[pages, page_size, kv_lora_rank + rope_dim])?;
        positions(call, tokens)?;
        let held = held_slots(call, pages, page_size)?;
        check_slots(call, tokens, held.clone())?;
        Ok(Self {
            dtype,
            tokens,
            heads,
            rope_dim,
            kv_lora_rank,
            q_stride: strided(inputs, "q", dtype, &q_shape)?,
            q_out_stride: strided(outputs, "q_out", dtype, &q_shape)?,
            kv_stride: strided(inputs, "kv", dtype, &[tokens, kv_lora_rank + rope_dim])?,
            first_slot: held.start,
            epsilon: epsilon(call, "epsilon")?,
            layout: layout(call)?,
            rope: Rope::new(call, rope_dim)?,
        })
    }
}

/// The norm that is applied to a head before RoPE. The values are those of the CUDA kernel's enum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum HeadNorm {
    None = 0,
    Rms = 1,
    Layer = 2,
}

/// A valid `rope/heads` call.
#[derive(Clone, Debug)]
pub(crate) struct RopeHeads {
    pub dtype: DType,
    pub tokens: usize,
    pub heads: usize,
    /// A multiple of [`Self::ROPE_DIM`].
    pub width: usize,
    pub x_stride: usize,
    pub out_stride: usize,
    pub norm: HeadNorm,
    pub epsilon: f32,
    /// Whether RoPE applies to the last channels, or to the first.
    pub rotates_last: bool,
    pub is_inverse: bool,
    pub layout: RopeLayout,
    pub rope: Rope,
}

impl RopeHeads {
    /// The channels that RoPE applies to.
    pub const ROPE_DIM: usize = 64;
    const MAX_WIDTH: usize = 512;

    pub fn check(call: &Call) -> Result<Self, CallError> {
        let dtype = activation(call, "x")?;
        let shape @ [tokens, heads, width] = call.inputs.dims("x")?;
        check_count("the width of a head", width, Self::MAX_WIDTH)?;
        ensure!(
            width.is_multiple_of(Self::ROPE_DIM),
            "`x` is {width} wide, not a multiple of {}",
            Self::ROPE_DIM
        );
        positions(call, tokens)?;
        optional(&call.inputs, "weight", dtype, &[width])?;
        optional(&call.inputs, "bias", dtype, &[width])?;
        let norms = [("none", HeadNorm::None), ("rms", HeadNorm::Rms), ("layer", HeadNorm::Layer)];
        Ok(Self {
            dtype,
            tokens,
            heads,
            width,
            x_stride: strided(&call.inputs, "x", dtype, &shape)?,
            out_stride: strided(&call.outputs, "out", dtype, &shape)?,
            norm: parse_option(call, "norm", &norms)?,
            epsilon: epsilon(call, "epsilon")?,
            rotates_last: parse_option(call, "rotated", &[("first", false), ("last", true)])?,
            is_inverse: call.settings.flag("inverse")?,
            layout: layout(call)?,
            rope: Rope::new(call, Self::ROPE_DIM)?,
        })
    }
}

pub(super) fn layout(call: &Call) -> Result<RopeLayout, CallError> {
    let layouts = [("interleaved", RopeLayout::Interleaved), ("half_split", RopeLayout::HalfSplit)];
    parse_option(call, "layout", &layouts)
}

/// Checks and returns `positions`.
pub(super) fn positions(call: &Call, tokens: usize) -> Result<&[i64], CallError> {
    let positions = integers(call, "positions", &[tokens])?;
    for (token, position) in positions.iter().enumerate() {
        let exact = (0..POSITION_LIMIT).contains(position);
        ensure!(exact, "`positions[{token}]` is {position}, but must be from 0 to below 2^24");
    }
    Ok(positions)
}

/// The RoPE parameters that a call's settings imply.
#[derive(Clone, Debug)]
pub(crate) struct Rope {
    /// Radians per position for each pair, YaRN included.
    pub inv_freq: Vec<f32>,
    /// YaRN's factor on the cosine and the sine.
    pub mscale: f32,
}

impl Rope {
    /// Computes them in float64, and rounds once.
    pub(super) fn new(call: &Call, rope_dim: usize) -> Result<Self, CallError> {
        let number = |name| finite(call, name).and_then(|_| call.settings.number(name));
        let theta = number("theta")?;
        let factor = number("factor")?;
        ensure!(theta > 1.0, "`theta` is {theta}, but must be above 1");
        ensure!(factor > 0.0, "`factor` is {factor}, but must be positive");
        let width = rope_dim as f64;
        let pairs = (0..rope_dim / 2).map(|pair| pair as f64);
        let plain = |pair: f64| theta.powf(-2.0 * pair / width);
        if factor == 1.0 {
            return Ok(Self { inv_freq: pairs.map(|pair| plain(pair) as f32).collect(), mscale: 1.0 });
        }

        let original_length = call.settings.count("original_length")? as f64;
        let beta_fast = number("beta_fast")?;
        let beta_slow = number("beta_slow")?;
        let positive = original_length > 0.0 && beta_fast > 0.0 && beta_slow > 0.0;
        ensure!(positive, "YaRN needs a positive `original_length`, `beta_fast` and `beta_slow`");
        // YaRN's correction dimension: the pair that makes this many rotations over the original length.
        let correction_dim =
            |rotations: f64| width * (original_length / (TAU * rotations)).ln() / (2.0 * theta.ln());
        let low = correction_dim(beta_fast).floor().max(0.0);
        let high = correction_dim(beta_slow).ceil().min(width - 1.0);
        let span = if low == high { 0.001 } else { high - low };
        let interpolated = |pair: f64| {
            let ramp = ((pair - low) / span).clamp(0.0, 1.0);
            (plain(pair) * (1.0 - ramp + ramp / factor)) as f32
        };
        let gain = |mscale: f64| if factor > 1.0 { 1.0 + 0.1 * mscale * factor.ln() } else { 1.0 };
        let mscale = gain(number("mscale")?) / gain(number("mscale_all_dim")?);
        Ok(Self { inv_freq: pairs.map(interpolated).collect(), mscale: mscale as f32 })
    }
}
