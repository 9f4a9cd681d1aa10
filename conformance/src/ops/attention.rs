//! What the attention operations share.

use anyhow::Result;
use dsconform_judge::{Accumulator, Evidence, Precision, Storage};
use dsconform_reference::math::tensor;
use dsconform_reference::{Probe, Tensor as Exact};
use dsconform_tensor::{Call, DType};

use super::reading::observed;
use crate::domain::{Axis, Feature, HEAD_COUNTS, Point};

pub(super) const LATENT: usize = 512;
pub(super) const ENTRY: usize = 576;
/// V3's softmax scale.
pub(super) const SOFTMAX_SCALE: f64 = 0.135_233_778_861;

/// The longest context with dense attention, which is V3's.
pub(super) const DENSE_CONTEXT: usize = 163_840;

/// The softmax scales of V3 and V2, and one without YaRN.
pub(super) const SOFTMAX_SCALES: Feature =
    Feature::setting("softmax_scale", &["0.135233778861", "0.114721386792", "0.0625"]);

pub(super) const LOGITS: Feature =
    Feature::of_values("logits", &["usual", "peaked", "flat", "near-100", "near-8000"]);

/// The standard deviation of the scaled logits at `point`, and their offset from 0. At an offset of 100 their
/// exponentials overflow float32. At 8000 the unscaled logits pass the finite values that kernels use for -inf.
pub(super) fn logits_at(point: &Point) -> (f64, f64) {
    point.pick("logits", &[(1.5, 0.0), (8.0, 0.0), (0.01, 0.0), (1.5, 100.0), (1.5, 8000.0)])
}

/// The last channel of every key when the logits have an offset. It fits in e4m3 under each of the cache's scales.
pub(super) const CARRIER: f64 = 8.0;

/// The query's last channel that adds `offset` to each scaled logit. Its sign alternates from row to row.
pub(super) fn carried(offset: f64, row: usize) -> f64 {
    offset / CARRIER * if row.is_multiple_of(2) { -1.0 } else { 1.0 }
}

/// The scale of an e4m3 KV cache: an arbitrary number, a power of two, or 1.
pub(super) const CACHE_SCALES: Feature = Feature::setting("k_scale", &["0.037", "0.03125", "1.0"]);

/// No model has one head on a rank, and some kernels take a slow path for it, so the smallest count is two.
pub(super) const HEADS: Axis = Axis::width("heads", 1, [&[2, 16, 21], &HEAD_COUNTS], 128);

/// The dequantisation scale of the call's KV cache.
pub(super) fn cache_scale(call: &Call) -> Result<f64> {
    let is_scaled = call.inputs.get("cache").is_some_and(|cache| cache.dtype() == DType::F8E4M3);
    Ok(if is_scaled && call.settings.contains("k_scale") { call.settings.number("k_scale")? } else { 1.0 })
}

/// Probes the `out` and `lse` of `rows` rows. `attend` computes them, unless there are no keys.
pub(super) fn show_attention(
    probe: &Probe,
    [rows, keys, width]: [usize; 3],
    attend: impl FnOnce() -> dsconform_reference::Result<(Exact, Exact)>,
) -> dsconform_reference::Result<()> {
    let (out, lse) = match keys {
        0 => (tensor(vec![0.0; rows * width], (rows, width))?, tensor(vec![f64::NEG_INFINITY; rows], rows)?),
        _ => attend()?,
    };
    // Merging splits rescales both once more.
    probe.value("out", out)?;
    probe.value("lse", lse).map(drop)
}

/// More sequences than a warp has lanes, most of them empty.
pub(super) fn many_short_lengths() -> Vec<usize> {
    (0..35).map(|sequence| if sequence % 11 == 1 { 2 + sequence } else { 0 }).collect()
}

/// An even and an odd length in each group of eight keys, up to `longest`. Kernels unroll their masks by eight.
pub(super) fn lengths_in_every_run(longest: usize) -> Vec<usize> {
    (0..longest).filter(|length| length % 8 >= 6).collect()
}

/// The precision of attention on tensor cores, which may round P before the PV matmul.
pub(super) fn attention_precision(call: &Call) -> Result<Precision> {
    Ok(Precision {
        storage: Storage::Fused { outputs: &["out"], intermediates: &["probabilities"] },
        accumulator: Accumulator::TensorCore,
        ..Precision::fused(call.inputs.require("q")?.dtype(), &[])
    })
}

/// The outputs `out` and `lse`.
pub(super) fn attention_evidence(call: &Call) -> Result<Evidence> {
    Ok([observed(call, "out")?, observed(call, "lse")?.elementwise()].into())
}
