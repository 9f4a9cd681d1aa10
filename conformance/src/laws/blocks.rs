//! Laws of single blocks. Each takes the probe that its blocks run under, through which a test can inject a fault.

use anyhow::Result;
use dsconform_reference::blocks::hyper::{HyperConnections, HyperWeights};
use dsconform_reference::blocks::quantize::hadamard;
use dsconform_reference::blocks::rope::{Layout, Rotary};
use dsconform_reference::math::widen;
use dsconform_reference::{Probe, Tensor};
use dsconform_tensor::{DType, Generator};

use super::agree;
use crate::Outcome;

const TOKENS: usize = 7;

fn random(seed: u64, name: &str, shape: &[usize]) -> Result<Tensor> {
    Ok(widen(&Generator::new(seed, name).tensor(DType::F64, shape, 0.0, 1.0))?)
}

/// Applies RoPE to `[TOKENS, 1, r]`, at positions from `start` on.
fn rotate(probe: &Probe, rotary: &Rotary, x: &Tensor, start: usize) -> Result<Tensor> {
    let positions = Vec::from_iter((0..TOKENS).map(|token| start + token * token));
    Ok(rotary.at(probe, &positions)?.apply(probe, "rotated", x)?.squeeze(1)?)
}

/// Shifting every position by `shift` changes no dot product of a query and a key.
pub fn scores_are_relative(probe: &Probe, rotary: &Rotary, shift: usize, seed: u64) -> Result<Outcome> {
    let shape = [TOKENS, 1, rotary.width];
    let q = random(seed, "q", &shape)?;
    let k = random(seed, "k", &shape)?;
    let scores = |start| {
        anyhow::Ok(rotate(probe, rotary, &q, start)?.matmul(&rotate(probe, rotary, &k, start)?.t()?)?)
    };
    agree("scores", &scores(0)?, &scores(shift)?)
}

/// The two RoPE layouts differ only by a permutation of the channels.
pub fn layouts_agree(probe: &Probe, rotary: &Rotary, seed: u64) -> Result<Outcome> {
    let in_layout = |layout| Rotary { layout, ..rotary.clone() };
    let to_halves =
        |x: &Tensor| Layout::Interleaved.unpair(x).and_then(|(a, b)| Layout::HalfSplit.pair(&a, &b));
    let x = random(seed, "x", &[TOKENS, 1, rotary.width])?;
    let interleaved = rotate(probe, &in_layout(Layout::Interleaved), &x, 3)?;
    let half_split = rotate(probe, &in_layout(Layout::HalfSplit), &to_halves(&x)?, 3)?;
    agree("rotated", &to_halves(&interleaved)?, &half_split)
}

/// A pre step that gets `ν` from the preceding post step equals one that normalises the streams itself.
pub fn handed_norm_factor(probe: &Probe, n: usize, hidden: usize, seed: u64) -> Result<Outcome> {
    let hyper =
        HyperConnections { streams: n, norm_epsilon: 1e-2, epsilon: 1e-4, iterations: 3, is_late: false };
    let weights = HyperWeights {
        projection: (random(seed, "projection", &[(2 + n) * n, n * hidden])? / ((n * hidden) as f64).sqrt())?,
        base: random(seed, "base", &[(2 + n) * n])?,
        alpha: random(seed, "alpha", &[3])?,
    };
    let before = random(seed, "streams", &[TOKENS, n, hidden])?;
    let first = hyper.pre(probe, &weights, &before, None)?;
    let streams = HyperConnections::post(probe, &before, &first.mixed, &first.post, &first.comb)?;
    let read = |handed: Option<&Tensor>| {
        let read = hyper.pre(probe, &weights, &streams, handed)?;
        Tensor::cat(&[read.mixed, read.post, read.comb.flatten_from(1)?], 1)
    };
    agree("read", &read(None)?, &read(Some(&hyper.norm_factor(&probe.enter("handed"), &streams)?))?)
}

/// The Hadamard transform of `width` channels changes no dot product of a query and a key.
pub fn hadamard_keeps_products(probe: &Probe, width: usize, seed: u64) -> Result<Outcome> {
    let q = random(seed, "q", &[TOKENS, width])?;
    let k = random(seed, "k", &[TOKENS, width])?;
    agree("scores", &q.matmul(&k.t()?)?, &hadamard(probe, "q", &q)?.matmul(&hadamard(probe, "k", &k)?.t()?)?)
}
