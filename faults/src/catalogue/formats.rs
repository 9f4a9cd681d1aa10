//! Faults in FP8 scales, blocks and encodings.

use super::edits::*;

const QUANTIZE: &str = "fp8/quantize";
const MATMUL: &str = "fp8/matmul";

pub(super) const FAULTS: &[Fault] = &[
    fault(
        "scale-rounded-after-quantizing",
        QUANTIZE,
        "The values are quantised with the exact scale, which is only then rounded up to a power of two.",
        "Round the scale first, and divide by the rounded one.",
    )
    .from(&["huggingface/transformers/issues/47030", "sgl-project/sglang/pull/26766", "sgl-project/sglang/pull/28307"])
    .by(&[Edit::Value("fp8.quotients", |site, codes| {
        only_if(site.call()?.settings.flag("power_of_two")?)?;
        each_row(&codes, |_, group| {
            let largest = group.iter().fold(f64::MIN_POSITIVE, |largest, code| largest.max(code.abs()));
            group.iter_mut().for_each(|code| *code = *code / largest * FloatFormat::E4M3.largest());
        })
    })]),
    fault(
        "scale-without-floor",
        QUANTIZE,
        "A group's scale has no floor, so a group of zeros divides 0 by 0.",
        "Clamp the group's amax to at least 1e-4.",
    )
    .from(&["deepseek-ai/DeepSeek-V3/commit/adecc0efbe2fda18945734168fce6e0df0d804c3"])
    .by(&[Edit::Inputs(|call| set(call, "floor", 0.0))]),
    fault(
        "scale-format-ignored",
        QUANTIZE,
        "Scales are not rounded to powers of two, though the config says `ue8m0`.",
        "Pass `scale_fmt` on from every kind of linear layer.",
    )
    .from(&["deepseek-ai/DeepSeek-V3 (read in inference/model.py)"])
    .by(&[Edit::Inputs(|call| set(call, "power_of_two", false))]),
    fault(
        "negative-zero-read-as-nan",
        QUANTIZE,
        "A tiny negative value is encoded as 0x80, which is NaN in e4m3fnuz.",
        "Clear the sign of a zero on hardware that uses e4m3fnuz.",
    )
    .from(&["sgl-project/sglang/pull/28455"])
    .by(&[Edit::Value("fp8.quotients", |_, codes| {
        each(&codes, |code| if code < 0.0 && FloatFormat::E4M3.round(code) == 0.0 { f64::NAN } else { code })
    })]),
    fault(
        "fp8-imitation-does-nothing",
        QUANTIZE,
        "The in-place fake quantisation casts to bfloat16 rather than FP8, so it leaves the values unchanged.",
        "Cast to e4m3 and back.",
    )
    .from(&["deepseek-ai (read in the first release of V4's inference/kernel.py)"])
    .by(&[Edit::Value("fp8.rounded", |site, _| site.latest("fp8.x").cloned())]),
    fault(
        "cache-read-as-fnuz",
        "mla/sparse",
        "A KV cache that was written as e4m3fn is read as e4m3fnuz, which halves every value.",
        "Write and read the KV cache in the same format.",
    )
    .from(&["sgl-project/sglang/pull/28455"])
    .by(&[Edit::Inputs(|call| set(call, "k_scale", call.settings.number("k_scale")? / 2.0))]),
    fault(
        "block-size-inferred-from-grid",
        MATMUL,
        "The block size is inferred by dividing the weight's shape by its scales' shape, which is wrong if the last block is partial.",
        "Read `weight_block_size` from the config.",
    )
    .from(&["NVIDIA/TensorRT-Model-Connect/pull/1115"])
    .by(&[Edit::Inputs(|call| {
        let [rows, columns] = call.inputs.dims("codes")?;
        let [down, across] = call.inputs.dims("scales")?;
        set(call, "block_rows", rows.div_ceil(down))?;
        set(call, "block_columns", columns.div_ceil(across))
    })]),
    fault(
        "grid-taken-for-block-size",
        MATMUL,
        "The shape of the scales tensor is used as the block size.",
        "Read `weight_block_size` from the config.",
    )
    .from(&["vllm-project/compressed-tensors/pull/411"])
    .by(&[Edit::Inputs(|call| {
        let [rows, columns] = call.inputs.dims("codes")?;
        let [down, across] = call.inputs.dims("scales")?;
        // There are now more blocks than scales, so the scales repeat.
        let scales = call.inputs.require("scales")?.to_f64();
        let shape = [rows.div_ceil(down), columns.div_ceil(across)];
        let repeated = |at: usize| scales[at / shape[1] % down * across + at % shape[1] % across];
        call.inputs.set("scales", dsconform_tensor::Tensor::from_fn(DType::F32, &shape, repeated));
        set(call, "block_rows", down)?;
        set(call, "block_columns", across)
    })]),
];
