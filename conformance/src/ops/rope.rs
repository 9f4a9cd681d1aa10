//! The RoPE settings of a call, which all operations that apply RoPE share.

use anyhow::Result;
use dsconform_reference::blocks::rope::{Layout, Rotary, Yarn};
use dsconform_tensor::Call;

use super::reading::variant;
use crate::domain::{Axis, Feature, LONGEST_CONTEXT, Point};

pub(super) const ROPE_HEAD_DIM: usize = 64;

pub(super) const V3_YARN: Yarn = Yarn {
    factor: 40.0,
    original_length: 4096,
    beta_fast: 32.0,
    beta_slow: 1.0,
    mscale: 1.0,
    mscale_all_dim: 1.0,
    amplitude: None,
    scales_softmax: true,
};

/// The RoPE settings as features, each with a published value first.
pub(super) const FEATURES: [Feature; 8] = [
    Feature::setting("layout", &["interleaved", "half_split"]),
    Feature::setting("theta", &["10000.0", "160000.0"]),
    Feature::setting("factor", &["40.0", "1.0", "16.0"]),
    Feature::setting("original_length", &["4096", "65536"]),
    Feature::setting("beta_fast", &["32.0", "8.0"]),
    Feature::setting("beta_slow", &["1.0", "2.0"]),
    Feature::setting("mscale", &["1.0", "0.707"]),
    Feature::setting("mscale_all_dim", &["1.0", "0.0"]),
];

/// One more than the last position of a call.
pub(super) const CONTEXT: Axis = Axis::width("context", 1, [&[300, 5000], &[163_840]], LONGEST_CONTEXT)
    .needing("factor=16.0,original_length=65536");

/// The last position at `point`, if YaRN reaches it.
pub(super) fn last_position_at(point: &Point) -> Option<usize> {
    let reach = last_position(point.number("factor"), point.number("original_length") as usize);
    Some(point.size("context") - 1).filter(|&last| last <= reach)
}

/// Reads the RoPE settings of `call`.
pub(crate) fn rotary(call: &Call) -> Result<Rotary> {
    let settings = &call.settings;
    let yarn = Yarn {
        factor: settings.number("factor")?,
        original_length: settings.count("original_length")?,
        beta_fast: settings.number("beta_fast")?,
        beta_slow: settings.number("beta_slow")?,
        mscale: settings.number("mscale")?,
        mscale_all_dim: settings.number("mscale_all_dim")?,
        ..V3_YARN
    };
    let width = call.inputs.get("q").map_or(ROPE_HEAD_DIM, |q| q.row_len());
    Ok(Rotary { width, theta: settings.number("theta")?, layout: variant(call, "layout")?, yarn: Some(yarn) })
}

/// The last position of YaRN's context, where a cos/sin table ends. Without YaRN, the last that float32 holds exactly.
pub(super) fn last_position(factor: f64, original_length: usize) -> usize {
    let length = if factor > 1.0 { (factor * original_length as f64) as usize } else { usize::MAX };
    length.clamp(2, 1 << 24) - 1
}

/// The `mscale` that gives the amplitude of `yarn`, since a config may state the amplitude instead.
fn mscale(yarn: &Yarn) -> f64 {
    match yarn.amplitude {
        None => yarn.mscale,
        Some(amplitude) if amplitude == 1.0 || yarn.factor <= 1.0 => yarn.mscale_all_dim,
        Some(amplitude) => (amplitude * yarn.gain(yarn.mscale_all_dim) - 1.0) / (0.1 * yarn.factor.ln()),
    }
}

/// The inverse of [`rotary`].
pub(crate) fn set_rotary(call: &mut Call, rotary: &Rotary) {
    let settings = &mut call.settings;
    let of_yarn = |field: fn(&Yarn) -> f64| rotary.yarn.as_ref().map_or(1.0, field);
    settings.set("theta", rotary.theta);
    settings.set("layout", if rotary.layout == Layout::Interleaved { "interleaved" } else { "half_split" });
    settings.set("factor", of_yarn(|yarn| yarn.factor));
    settings.set("original_length", of_yarn(|yarn| yarn.original_length as f64) as usize);
    settings.set("beta_fast", of_yarn(|yarn| yarn.beta_fast));
    settings.set("beta_slow", of_yarn(|yarn| yarn.beta_slow));
    settings.set("mscale", of_yarn(mscale));
    settings.set("mscale_all_dim", of_yarn(|yarn| yarn.mscale_all_dim));
}

/// The RoPE settings of V4's compressed layers, but with an amplitude other than 1, so that it is tested.
pub(super) fn v4_rotary(layout: Layout) -> Rotary {
    let yarn =
        Yarn { factor: 16.0, original_length: 65_536, mscale_all_dim: 0.5, scales_softmax: false, ..V3_YARN };
    Rotary { width: ROPE_HEAD_DIM, theta: 160_000.0, layout, yarn: Some(yarn) }
}
