//! Faults in RoPE and YaRN.

use dsconform_reference::blocks::rope::{Layout, Rotary, Yarn};
use dsconform_reference::{Attention, Probe};

use super::edits::*;

const APPEND: &str = "rope/append";

pub(super) const FAULTS: &[Fault] = &[
    fault(
        "softmax-scale-without-mscale",
        MODEL,
        "The softmax scale lacks YaRN's factor, the square of mscale.",
        "Multiply `qk_head_dim^-0.5` by `(0.1 * mscale_all_dim * ln(factor) + 1)^2`.",
    )
    .from(&["huggingface/transformers/pull/47435", "onnxruntime/mobius/pull/548"])
    .by(&[Edit::Rotary(|rotary| yarn(rotary, |yarn| yarn.scales_softmax = false))]),
    fault(
        "softmax-scale-reads-mscale",
        MODEL,
        "YaRN's factor in the softmax scale is taken from `mscale` rather than `mscale_all_dim`.",
        "Read `mscale_all_dim` for the softmax scale.",
    )
    .from(&["NVIDIA/Megatron-LM/issues/1429"])
    .by(&[Edit::Rotary(|rotary| with_softmax_mscale(rotary, |yarn| yarn.mscale))]),
    fault(
        "mscale-applied-twice",
        MODEL,
        "YaRN's factor enters the softmax scale twice.",
        "Apply it once, either to the scale or to the queries.",
    )
    .by(&[Edit::Rotary(|rotary| {
        with_softmax_mscale(rotary, |yarn| yarn.mscale_all_dim * (1.0 + yarn.gain(yarn.mscale_all_dim)))
    })]),
    fault(
        "mscale-defaults-to-one",
        MODEL,
        "The config that the engine reads lacks the model's mscale, so the default of 1 applies.",
        "Copy `mscale` and `mscale_all_dim` into that config; V2 has 0.707.",
    )
    .from(&["deepseek-ai/DeepSeek-V3 (read in inference/configs/config_236B.json)"])
    .by(&[Edit::Rotary(|rotary| yarn(rotary, |yarn| (yarn.mscale, yarn.mscale_all_dim) = (1.0, 1.0)))]),
    fault(
        "softmax-mscale-not-switched-off",
        MODEL,
        "The softmax scale has YaRN's factor although the config turns it off.",
        "Honour both `apply_yarn_scaling: false` and `attention_factor: 1`.",
    )
    .from(&["vllm-project/vllm (read in deepseek_v2.py)"])
    .by(&[Edit::Model(|model| {
        model.latent_attention_mut().for_each(|mla| yarn(&mut mla.rotary, |yarn| yarn.scales_softmax = true))
    })]),
    fault(
        "yarn-ignored",
        APPEND,
        "YaRN is not applied at all, neither to the RoPE frequencies nor to the softmax scale.",
        "Apply `rope_scaling` whatever the maximum length is.",
    )
    .from(&["deepseek-ai/DeepSeek-V3 (read in inference/model.py)"])
    .by(&[Edit::Rotary(|rotary| rotary.yarn = rotary.yarn.take().filter(|yarn| !yarn.scales_softmax))]),
    fault(
        "yarn-betas-swapped",
        APPEND,
        "`beta_fast` and `beta_slow` are swapped, so YaRN interpolates the wrong frequencies.",
        "The ramp starts at the dimension given by `beta_fast`, and ends at the one given by `beta_slow`.",
    )
    .by(&[Edit::Rotary(|rotary| {
        yarn(rotary, |yarn| std::mem::swap(&mut yarn.beta_fast, &mut yarn.beta_slow))
    })]),
    fault(
        "rotary-amplitude-dropped",
        APPEND,
        "Cosine and sine lack the ratio of YaRN's two mscale factors.",
        "Multiply both by `G(mscale) / G(mscale_all_dim)`.",
    )
    .by(&[Edit::Rotary(|rotary| yarn(rotary, |yarn| yarn.amplitude = Some(1.0)))]),
    fault(
        "rotary-layout-swapped",
        APPEND,
        "Attention applies RoPE in the half-split (NeoX) layout where it should be interleaved (GPT-J), or the reverse.",
        "Pair `2i` with `2i + 1` for DeepSeek's weights, or permute the weights.",
    )
    .from(&["NVIDIA-NeMo/Automodel/pull/2039", "hw-native-sys/pypto-lib/pull/244"])
    .by(&[Edit::Rotary(|rotary| rotary.layout = other_layout(rotary.layout))]),
    fault(
        "rotated-twice",
        APPEND,
        "RoPE is applied to queries and keys twice, by the caller and again by the kernel.",
        "Apply RoPE in one place only.",
    )
    .from(&["flashinfer-ai/flashinfer/pull/793"])
    .by(&[
        Edit::Value("rope.positions", |_, positions| Ok((positions * 2.0)?)),
        Edit::Rotary(|rotary| {
            let amplitude = rotary.amplitude();
            yarn(rotary, |yarn| yarn.amplitude = Some(amplitude * amplitude))
        }),
    ]),
    fault(
        "rotation-reversed",
        APPEND,
        "RoPE rotates each pair of channels in the wrong direction.",
        "Compute `(a cos - b sin, a sin + b cos)`.",
    )
    .by(&[Edit::Value("rope.sin", |_, sin| Ok(sin.neg()?))]),
    fault(
        "positions-off-by-one",
        APPEND,
        "RoPE uses each token's position plus one.",
        "A decode step's position is the number of earlier tokens.",
    )
    .by(&[Edit::Value("rope.positions", |_, positions| Ok((positions + 1.0)?))]),
    fault(
        "frequencies-in-bf16",
        APPEND,
        "The RoPE frequencies are rounded to bfloat16, so the angle's error grows with the position.",
        "Keep `inv_freq` in float32, where casting the whole model does not reach it.",
    )
    .from(&["tenstorrent/tt-metal/issues/54516", "sgl-project/sglang-jax/issues/1472"])
    .by(&[Edit::Value("rope.frequencies", in_bf16)]),
    fault(
        "query-rotated-by-row",
        MODEL,
        "The RoPE kernel uses the stride between heads as the stride between tokens.",
        "Pass the kernel contiguous queries and keys, or both strides.",
    )
    .from(&["vllm-project/vllm (run: 0.9.0 on a CPU)"])
    .in_each_call()
    .by(&[
        Edit::Value("attn.q_rope", rows_taken_for_tokens),
        Edit::Value("attn.k_rope", rows_taken_for_tokens),
    ]),
    fault(
        "llama-4-scaling-dropped",
        MODEL,
        "Queries are not scaled by their position, although the config has `llama_4_scaling`.",
        "Multiply them by `1 + beta * ln(1 + floor(position / original_length))`.",
    )
    .by(&[Edit::Model(|model| model.latent_attention_mut().for_each(|mla| mla.query_growth = None))]),
];

pub(super) fn other_layout(layout: Layout) -> Layout {
    if layout == Layout::Interleaved { Layout::HalfSplit } else { Layout::Interleaved }
}

pub(super) fn yarn(rotary: &mut Rotary, edit: impl FnOnce(&mut Yarn)) {
    rotary.yarn.as_mut().map(edit);
}

/// Gives the softmax scale another mscale, and leaves the amplitude as it is.
fn with_softmax_mscale(rotary: &mut Rotary, mscale: fn(&Yarn) -> f64) {
    let amplitude = rotary.amplitude();
    yarn(rotary, |yarn| (yarn.mscale_all_dim, yarn.amplitude) = (mscale(yarn), Some(amplitude)));
}

/// Returns the current tokens' positions, and `rotated` as it was before RoPE.
pub(super) fn unrotated(site: &Site, rotary: &Rotary, rotated: &Tensor) -> Result<(Vec<usize>, Tensor)> {
    let positions =
        Vec::from_iter(values(site.latest("layers.rope.positions")?)?.into_iter().map(|t| t as usize));
    let probe = Probe::default();
    let turned_back = rotary.at(&probe, &positions)?.inverse()?.apply(&probe, "", rotated)?;
    Ok((positions, (turned_back / rotary.amplitude().powi(2))?))
}

/// In a call of `T` tokens, the first `T` rows at the heads' stride get RoPE at the positions of tokens 0 to `T − 1`,
/// and the other rows get none.
fn rows_taken_for_tokens(site: &Site, rotated: Tensor) -> Result<Tensor> {
    let mla = here(if let Attention::Latent(mla) = &site.layer()?.attention { Some(mla) } else { None })?;
    let is_query = dsconform_reference::stage::has_ending(site.point.name, "q_rope");
    let rows_per_token = if is_query { mla.heads } else { 1 + mla.kv_lora_rank / mla.rotary.width };
    let (positions, plain) = unrotated(site, &mla.rotary, &rotated)?;
    let (tokens, heads, _) = rotated.dims3()?;
    let rows = (0..tokens).flat_map(|token| (0..heads).map(move |head| token * rows_per_token + head));
    let taken = Vec::from_iter(rows.map(|row| positions.get(row).copied().unwrap_or(0)));
    let probe = Probe::default();
    let turned =
        mla.rotary.at(&probe, &taken)?.apply(&probe, "", &plain.reshape((tokens * heads, 1, ()))?)?;
    Ok(turned.reshape(rotated.shape())?)
}
