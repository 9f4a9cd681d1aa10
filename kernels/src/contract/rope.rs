//! `rope/append` and `rope/heads`, and the frequencies and amplitude that their settings imply.

use std::f64::consts::TAU;

use super::*;

/// Positions below this are exact in float32.
const POSITION_LIMIT: i64 = 1 << 24;

/// Which channels form a pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RopeLayout {
    /// `2i` and `2i + 1`.
    Interleaved,
    /// `i` and `i + rotary_width / 2`.
    HalfSplit,
}

/// A valid `rope/append` call. The widths are free here: a kernel refuses those that it was not built for.
#[derive(Clone, Debug)]
pub(crate) struct RopeAppend {
    pub dtype: DType,
    pub tokens: usize,
    pub heads: usize,
    /// Even; 64 in the published models.
    pub rotary_width: usize,
    /// 512 in the published models.
    pub latent_width: usize,
    /// From one head to the next; tokens follow with no further gap.
    pub q_stride: usize,
    pub q_out_stride: usize,
    pub kv_stride: usize,
    /// The slot that the cache tensor starts with.
    pub first_slot: usize,
    pub epsilon: f32,
    pub layout: RopeLayout,
    pub rotation: Rotation,
}

impl RopeAppend {
    pub fn check(call: &Call) -> Result<Self, CallError> {
        let inputs = &call.inputs;
        let outputs = &call.outputs;
        let dtype = activation(call, "q")?;
        let q_shape @ [tokens, heads, rotary_width] = inputs.dims("q")?;
        let [latent_width] = inputs.dims("norm_weight")?;
        let [pages, page_size, _] = outputs.dims("cache")?;
        let is_pairs = rotary_width > 0 && rotary_width.is_multiple_of(2);
        ensure!(is_pairs, "`q` is {rotary_width} wide, but rotation needs whole pairs");
        ensure!(heads > 0, "`q` has no heads");
        ensure!(latent_width > 0, "`norm_weight` is empty");
        contiguous(inputs, "norm_weight", dtype, &[latent_width])?;
        contiguous(outputs, "cache", dtype, &[pages, page_size, latent_width + rotary_width])?;
        positions(call, tokens)?;
        let held = held_slots(call, pages, page_size)?;
        check_slots(call, tokens, held.clone())?;
        Ok(Self {
            dtype,
            tokens,
            heads,
            rotary_width,
            latent_width,
            q_stride: strided(inputs, "q", dtype, &q_shape)?,
            q_out_stride: strided(outputs, "q_out", dtype, &q_shape)?,
            kv_stride: strided(inputs, "kv", dtype, &[tokens, latent_width + rotary_width])?,
            first_slot: held.start,
            epsilon: epsilon(call, "epsilon")?,
            layout: layout(call)?,
            rotation: Rotation::new(call, rotary_width)?,
        })
    }
}

/// What is done to a head before it is rotated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum HeadNorm {
    None,
    Rms,
    Layer,
}

/// A valid `rope/heads` call.
#[derive(Clone, Debug)]
pub(crate) struct RopeHeads {
    pub dtype: DType,
    pub tokens: usize,
    pub heads: usize,
    /// A multiple of [`Self::ROTARY`].
    pub width: usize,
    pub x_stride: usize,
    pub out_stride: usize,
    pub norm: HeadNorm,
    pub epsilon: f32,
    /// Whether the last channels turn, or the first.
    pub rotates_last: bool,
    pub is_inverse: bool,
    pub layout: RopeLayout,
    pub rotation: Rotation,
}

impl RopeHeads {
    /// The channels that turn.
    pub const ROTARY: usize = 64;
    const MAX_WIDTH: usize = 512;

    pub fn check(call: &Call) -> Result<Self, CallError> {
        let dtype = activation(call, "x")?;
        let shape @ [tokens, heads, width] = call.inputs.dims("x")?;
        check_count("the width of a head", width, Self::MAX_WIDTH)?;
        ensure!(
            width.is_multiple_of(Self::ROTARY),
            "`x` is {width} wide, not a multiple of {}",
            Self::ROTARY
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
            norm: choice(call, "norm", &norms)?,
            epsilon: epsilon(call, "epsilon")?,
            rotates_last: choice(call, "rotated", &[("first", false), ("last", true)])?,
            is_inverse: call.settings.flag("inverse")?,
            layout: layout(call)?,
            rotation: Rotation::new(call, Self::ROTARY)?,
        })
    }
}

pub(super) fn layout(call: &Call) -> Result<RopeLayout, CallError> {
    choice(call, "layout", &[("interleaved", RopeLayout::Interleaved), ("half_split", RopeLayout::HalfSplit)])
}

/// Checks and gives `positions`.
pub(super) fn positions(call: &Call, tokens: usize) -> Result<&[i64], CallError> {
    let positions = integers(call, "positions", &[tokens])?;
    for (token, position) in positions.iter().enumerate() {
        let exact = (0..POSITION_LIMIT).contains(position);
        ensure!(exact, "`positions[{token}]` is {position}, but must be from 0 to below 2^24");
    }
    Ok(positions)
}

/// What a call's rotary settings come to.
#[derive(Clone, Debug)]
pub(crate) struct Rotation {
    /// Radians per position for each pair, YaRN included.
    pub frequencies: Vec<f32>,
    /// Multiplies the cosine and the sine.
    pub amplitude: f32,
}

impl Rotation {
    pub(super) fn new(call: &Call, rotary_width: usize) -> Result<Self, CallError> {
        rotation(call, rotary_width).map(|(frequencies, amplitude)| Self { frequencies, amplitude })
    }
}

/// The frequencies and the amplitude, computed in float64 and rounded once.
fn rotation(call: &Call, rotary_width: usize) -> Result<(Vec<f32>, f32), CallError> {
    let number = |name| finite(call, name).and_then(|_| call.settings.number(name));
    let theta = number("theta")?;
    let factor = number("factor")?;
    ensure!(theta > 1.0, "`theta` is {theta}, but must be above 1");
    ensure!(factor > 0.0, "`factor` is {factor}, but must be positive");
    let width = rotary_width as f64;
    let pairs = (0..rotary_width / 2).map(|pair| pair as f64);
    let plain = |pair: f64| theta.powf(-2.0 * pair / width);
    if factor == 1.0 {
        return Ok((pairs.map(|pair| plain(pair) as f32).collect(), 1.0));
    }

    let original_length = call.settings.count("original_length")? as f64;
    let beta_fast = number("beta_fast")?;
    let beta_slow = number("beta_slow")?;
    let positive = original_length > 0.0 && beta_fast > 0.0 && beta_slow > 0.0;
    ensure!(positive, "YaRN needs a positive `original_length`, `beta_fast` and `beta_slow`");
    // The pair that makes this many turns over the original length.
    let pair_turning = |turns: f64| width * (original_length / (TAU * turns)).ln() / (2.0 * theta.ln());
    let low = pair_turning(beta_fast).floor().max(0.0);
    let high = pair_turning(beta_slow).ceil().min(width - 1.0);
    let span = if low == high { 0.001 } else { high - low };
    let stretched = |pair: f64| {
        let ramp = ((pair - low) / span).clamp(0.0, 1.0);
        (plain(pair) * (1.0 - ramp + ramp / factor)) as f32
    };
    let gain = |mscale: f64| if factor > 1.0 { 1.0 + 0.1 * mscale * factor.ln() } else { 1.0 };
    let amplitude = gain(number("mscale")?) / gain(number("mscale_all_dim")?);
    Ok((pairs.map(stretched).collect(), amplitude as f32))
}
