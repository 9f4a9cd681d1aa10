//! Attention's scale, mask, cache and sinks.

use std::f64::consts::LN_2;

use super::edits::*;

const DECODE: &str = "mla/decode";
const SPARSE: &str = "mla/sparse";
/// The keys that a kernel takes at a time.
const TILE: usize = 32;

pub(super) const FAULTS: &[Fault] = &[
    fault(
        "softmax-scale-divided",
        DECODE,
        "The logits are divided by the softmax scale rather than multiplied by it.",
        "The scale is already `d^-0.5`; multiply.",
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
        "Only the total length is masked, so earlier queries of a step see the later ones' keys.",
        "Query `i` of `n` sees the first `length - n + i + 1` keys.",
    )
    .from(&["lightseekorg/tokenspeed/pull/469", "ROCm/aiter/pull/3046"])
    .in_each_call()
    .by(&[Edit::Value("attn.mask", zeros)]),
    fault(
        "own-key-masked",
        DECODE,
        "The causal mask is one short, so a token does not see its own key.",
        "Mask with `key > query`, not `key >= query`.",
    )
    .by(&[Edit::Value("attn.mask", |_, mask| {
        each_row(&mask, |_, row| row.iter_mut().rfind(|entry| **entry == 0.0).into_iter().for_each(|last| *last = f64::NEG_INFINITY))
    })]),
    fault(
        "tail-tile-skipped",
        DECODE,
        "The keys after the last whole tile of 32 are left out.",
        "Round the number of tiles up, and mask the last.",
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
        "Unused slots of the last page are multiplied by a weight of zero, so a NaN in them spreads.",
        "Zero the values past the length, as well as their weights.",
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
        "Slots past the end of a token's list are multiplied by a weight of zero, so a NaN in them spreads.",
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
        "A page's offset is computed in 32 bits, so far pages are read from other memory.",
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
        "A padding token's slot of -1 is taken as an index from the end, and overwrites the cache's last entry.",
        "Skip negative slots.",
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
        "Keep a running maximum.",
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
        "The FP8 latent is written with `k_scale`, but read as a value with `v_scale`.",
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
        "The checkpoint's cache scale is applied although the cache is not quantised.",
        "Apply cache scales to an FP8 cache only.",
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
        "The two norms inside MLA use an epsilon of 1e-6 whatever the config says; engines dispute which is meant.",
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
        "Both splits of the keys add the sink, so it counts twice.",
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
        "The float32 sinks are indexed as bfloat16, so each head reads half of some other head's.",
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
