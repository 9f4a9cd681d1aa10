//! Faults in attention's scale, mask, KV cache and sinks.

use std::f64::consts::LN_2;

use super::edits::*;

const DECODE: &str = "mla/decode";
const SPARSE: &str = "mla/sparse";
/// The number of keys in a kernel's tile.
const TILE: usize = 32;

pub(super) const FAULTS: &[Fault] = &[
    fault(
        "softmax-scale-divided",
        DECODE,
        "The logits are divided by the softmax scale rather than multiplied by it.",
        "The scale is already `d^-0.5`, so multiply the logits by it.",
    )
    .from(&["AI-Hypercomputer/maxtext/issues/1370"])
    .by(&[Edit::Value("attn.softmax_scale", |_, scale| Ok(scale.recip()?))]),
    fault(
        "exp2-without-log2e",
        DECODE,
        "The softmax uses `exp2` on logits that were not multiplied by `log2(e)`.",
        "Fold `log2(e)` into the scale.",
    )
    .from(&["flashinfer-ai/flashinfer/pull/787"])
    .by(&[Edit::Value("attn.softmax_scale", |_, scale| Ok((scale * LN_2)?))]),
    fault(
        "queries-see-later-keys",
        DECODE,
        "The mask uses only the sequence length, so a step's earlier queries attend to the keys of its later ones.",
        "Query `i` of `n` sees the first `length - n + i + 1` keys.",
    )
    .from(&["lightseekorg/tokenspeed/pull/469", "ROCm/aiter/pull/3046"])
    .in_each_call()
    .by(&[Edit::Value("attn.mask", zeros)]),
    fault(
        "own-key-masked",
        DECODE,
        "The causal mask is off by one, so a token does not attend to its own key.",
        "Mask with `key > query`, not `key >= query`.",
    )
    .by(&[Edit::Value("attn.mask", |_, mask| {
        each_row(&mask, |_, row| row.iter_mut().rfind(|entry| **entry == 0.0).into_iter().for_each(|last| *last = f64::NEG_INFINITY))
    })]),
    fault(
        "tail-tile-skipped",
        DECODE,
        "The kernel skips the keys after the last full tile of 32.",
        "Round the number of tiles up, and mask the last tile.",
    )
    .by(&[Edit::Value("attn.mask", |_, mask| {
        each_row(&mask, |_, row| {
            let whole = (row.len() / TILE).max(1) * TILE;
            row.iter_mut().skip(whole).for_each(|entry| *entry = f64::NEG_INFINITY);
        })
    })]),
    fault(
        "unused-slots-loaded",
        DECODE,
        "The kernel multiplies the unused slots of the last KV cache page by a probability of zero, so a NaN in them spreads.",
        "Zero the V tile past the sequence length, as well as the probabilities.",
    )
    .from(&["flashinfer-ai/flashinfer/pull/942", "flashinfer-ai/flashinfer/issues/941"])
    .by(&[Edit::Value("attn.mix", |site, mix| {
        let cache = here(site.call()?.inputs.get("cache").filter(|cache| cache.shape().len() == 3))?;
        only_if(!site.latest("attn.mask")?.dim(1)?.is_multiple_of(cache.shape()[1]))?;
        spoiled_by_nan(cache, mix)
    })]),
    fault(
        "unlisted-slots-loaded",
        SPARSE,
        "The kernel multiplies the slots past the end of a token's top-k list by a probability of zero, so a NaN in them spreads.",
        "Do not load past the valid length.",
    )
    .from(&["flashinfer-ai/flashinfer/pull/5193"])
    .by(&[Edit::Value("attn.mix", |site, mix| {
        here(site.call()?.inputs.get("indices"))?;
        only_if(values(site.latest("attn.mask")?)?.contains(&f64::NEG_INFINITY))?;
        spoiled_by_nan(site.call()?.inputs.require("cache")?, mix)
    })]),
    fault(
        "page-offset-wraps",
        DECODE,
        "A KV cache page's offset is computed in 32 bits, so pages past 2^31 elements are read from the wrong address.",
        "Widen the page number to 64 bits before multiplying.",
    )
    .from(&["flashinfer-ai/flashinfer/pull/3136", "vllm-project/vllm/pull/30754"])
    .by(&[Edit::Inputs(|call| {
        let [_, page_size, width] = call.inputs.dims("cache")?;
        let start = call.settings.count("first_page").unwrap_or(0) * page_size * width;
        let [cache] = call.inputs.require_mut(["cache"])?;
        cache.rewrite(|index, value| if i32::try_from(start + index).is_ok() { value } else { 0.0 });
        Ok(())
    })]),
    fault(
        "padding-slot-written",
        "rope/append",
        "A padding token's slot of -1 is used as an index from the end, and overwrites the last KV entry of the cache.",
        "Skip the tokens whose slot is negative.",
    )
    .by(&[Edit::Finished(|call| {
        if call.inputs.require("slots")?.to_i64().contains(&-1) {
            let [cache] = call.outputs.require_mut(["cache"])?;
            let last = cache.element_count() - cache.row_len();
            cache.rewrite(|index, value| if index < last { value } else { 1.0 });
        }
        Ok(())
    })]),
    fault(
        "softmax-without-maximum",
        DECODE,
        "The largest logit is not subtracted, so the exponential overflows above 88.7.",
        "Subtract a running maximum before the exponential.",
    )
    .by(&[Edit::Value("attn.softmax.exponentials", |site, exponentials| {
        each_with(&exponentials, site.latest("attn.logits")?, |own, logit| {
            if in_f32(logit.exp()).is_infinite() { f64::INFINITY } else { own }
        })
    })]),
    fault(
        "softmax-summed-in-bf16",
        DECODE,
        "The softmax's denominator is accumulated in bfloat16.",
        "Accumulate in float32.",
    )
    .by(&[Edit::Value("attn.softmax.total", summed_in_bf16)]),
    fault(
        "latent-read-with-v-scale",
        SPARSE,
        "The FP8 KV cache is quantised with `k_scale`, but dequantised with `v_scale` when it is read as V.",
        "MLA's keys and values are one tensor: read both with `k_scale`.",
    )
    .from(&["vllm-project/vllm/pull/37054"])
    .by(&[Edit::Value("attn.mix", |site, mix| {
        let call = site.call()?;
        here(call.inputs.get("cache").filter(|cache| cache.dtype() == DType::F8E4M3))?;
        Ok((mix * (call.settings.number("v_scale")? / call.settings.number("k_scale")?))?)
    })]),
    fault(
        "cache-scale-on-plain-cache",
        SPARSE,
        "The checkpoint's `k_scale` is applied although the KV cache is not quantised.",
        "Apply `k_scale` only to an FP8 KV cache.",
    )
    .from(&["vllm-project/vllm/pull/37054"])
    .by(&[Edit::Inputs(|call| {
        let scale = call.settings.number("k_scale")?;
        let [cache] = call.inputs.require_mut(["cache"])?;
        if cache.dtype() != DType::F8E4M3 {
            cache.rewrite(|_, value| scale * value);
        }
        Ok(())
    })]),
    fault(
        "latent-norm-fixed-epsilon",
        MODEL,
        "MLA's `q_a_layernorm` and `kv_a_layernorm` use an epsilon of 1e-6 whatever the config says. Engines disagree on which is right.",
        "Pass `rms_norm_eps` to both, or validate under a profile that declares this.",
    )
    .from(&["huggingface/transformers/pull/44346", "huggingface/transformers/pull/48762"])
    .by(&[Edit::Model(|model| model.latent_attention_mut().for_each(|mla| mla.epsilon = 1e-6))]),
    fault(
        "attention-bias-ignored",
        MODEL,
        "MLA's projections lack their biases, though the config has `attention_bias`.",
        "Load and add the biases of `q_a_proj`, `kv_a_proj_with_mqa` and `o_proj`.",
    )
    .from(&["vllm-project/vllm (read in deepseek_v2.py)"])
    .by(&[Edit::Model(|model| model.latent_attention_mut().for_each(|mla| mla.biased = false))]),
    fault(
        "sink-dropped",
        SPARSE,
        "The attention sink is missing from the softmax's denominator.",
        "Add `exp(sink)` of each head to the denominator.",
    )
    .by(&[Edit::Value("attn.softmax.sink", zeros)]),
    fault(
        "sink-counted-per-split",
        SPARSE,
        "Both KV splits add the attention sink, so it is counted twice.",
        "Add the sink once, when the splits are merged.",
    )
    .by(&[Edit::Value("attn.softmax.sink", |_, sink| Ok((sink * 2.0)?))]),
    fault(
        "sinks-of-first-rank",
        SPARSE,
        "The second of two tensor-parallel ranks uses the first one's sinks.",
        "Slice the sinks by rank, like the heads.",
    )
    .from(&["sgl-project/sglang/pull/35092"])
    .by(&[Edit::Value("attn.sinks", |_, sinks| {
        each_row(&sinks, |_, row| row.copy_within(..row.len() / 2, row.len() / 2))
    })]),
    fault(
        "sinks-read-as-bf16",
        SPARSE,
        "The float32 sinks are read as bfloat16, so each head gets half of the bits of another head's sink.",
        "Read the sinks as float32.",
    )
    .from(&["Avarok-Cybersecurity/atlas/pull/341"])
    .by(&[Edit::Value("attn.sinks", |_, sinks| {
        let words = Vec::from_iter(values(&sinks)?.into_iter().map(|sink| (sink as f32).to_bits()));
        let half = |head: usize| FloatFormat::BF16.decode(words[head / 2] >> (16 * (head % 2)) & 0xffff);
        Ok(tensor((0..words.len()).map(half).collect(), sinks.shape())?)
    })]),
];

/// `0 · NaN` in every channel, if the unused slots of `cache` hold NaN.
fn spoiled_by_nan(cache: &dsconform_tensor::Tensor, mix: Tensor) -> Result<Tensor> {
    let starts_with_nan = |row: std::ops::Range<usize>| {
        cache.dtype().decode(&cache.storage()[row][..cache.dtype().size()]).is_nan()
    };
    only_if(cache.row_ranges().any(starts_with_nan))?;
    each(&mix, |_| f64::NAN)
}
