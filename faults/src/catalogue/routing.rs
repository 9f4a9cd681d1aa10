//! Faults in the router's scores, groups, top-k selection and weights.

use dsconform_reference::blocks::routing::{Method, Scoring};
use dsconform_reference::math::{top_k, top_k_rows};

use super::edits::*;

const TOPK: &str = "routing/topk";

pub(super) const FAULTS: &[Fault] = &[
    fault(
        "bias-in-weights",
        TOPK,
        "The router adds its correction bias to the routing weights, although the bias should only affect the top-k selection.",
        "Gather the weights from the scores without the bias.",
    )
    .from(&["vllm-project/vllm/pull/12002"])
    .by(&[Edit::Value("router.chosen_scores", |site, scores| {
        each_with(&scores, &of_chosen(site, site.latest("router.bias")?, &scores)?, |score, bias| score + bias)
    })]),
    fault(
        "groups-ranked-by-best-expert",
        TOPK,
        "Under `noaux_tc`, a group's score is its best expert's score rather than the sum of its best two.",
        "Sum each group's two largest biased scores.",
    )
    .from(&["vllm-project/vllm/pull/13474"])
    .by(&[Edit::Router(|router| {
        if router.method == Method::NoauxTc {
            router.method = Method::GroupLimitedGreedy;
        }
    })]),
    fault(
        "groups-ranked-by-best-two",
        TOPK,
        "Under `group_limited_greedy`, a group's score is the sum of its best two experts' scores, as in V3.",
        "Take each group's largest score.",
    )
    .by(&[Edit::Router(|router| {
        if router.method == Method::GroupLimitedGreedy {
            router.method = Method::NoauxTc;
        }
    })]),
    fault(
        "groups-ignored",
        TOPK,
        "The router selects experts from all groups.",
        "Keep the best `topk_group` groups, and select experts only within them.",
    )
    .by(&[Edit::Router(|router| router.method = Method::Greedy)]),
    fault(
        "rejected-groups-rank-as-zero",
        TOPK,
        "The experts of rejected groups are masked with 0, so they outrank valid experts whose biased score is negative.",
        "Mask with -inf.",
    )
    .from(&[
        "deepseek-ai/DeepSeek-V3/commit/1398800ebfcd49c048737e8b1aae69dee46ffefc",
        "sgl-project/sglang/pull/3705",
        "huggingface/transformers/pull/45441",
    ])
    .by(&[Edit::Value("router.eligible", |_, ranking| each(&ranking, |rank| if rank.is_infinite() { 0.0 } else { rank }))]),
    fault(
        "removed-marker-positive",
        TOPK,
        "A selected group's score is overwritten with the smallest positive float, so it again outranks every group with a negative score.",
        "Mark with -inf, not `numeric_limits::min()`.",
    )
    .from(&["vllm-project/vllm/pull/24146"])
    .by(&[Edit::Value("router.group_worth", |_, group_scores| {
        each_row(&group_scores, |_, row| {
            let best = row.iter().copied().fold(f64::NEG_INFINITY, f64::max);
            row.iter_mut().filter(|own| **own < best.min(0.0)).for_each(|own| *own = f64::NEG_INFINITY);
        })
    })]),
    fault(
        "groups-chosen-by-expert-scores",
        TOPK,
        "Under `group_limited_greedy` the top-k that picks groups runs over the experts' scores.",
        "Reduce each group to its best score first.",
    )
    .from(&["EricLBuehler/mistral.rs/pull/1278"])
    .by(&[Edit::Value("router.group_worth", |site, group_scores| {
        let router = site.router()?;
        let scores = site.latest("router.scores")?;
        only_if(router.method == Method::GroupLimitedGreedy)?;
        let best = top_k_rows(scores, router.kept_groups)?;
        let size = scores.dim(1)? / router.groups;
        each_row(&group_scores, |token, row| {
            let is_passed_over = |group: usize| best[token].iter().all(|expert| expert / size != group);
            (0..row.len()).filter(|&group| is_passed_over(group)).for_each(|group| row[group] = f64::NEG_INFINITY);
        })
    })]),
    fault(
        "experts-chosen-by-group-mask",
        TOPK,
        "The final top-k runs over the group mask rather than over the masked scores.",
        "Multiply the scores by the mask, and rank those.",
    )
    .from(&["EricLBuehler/mistral.rs (read in deepseek2.rs)", "huggingface/candle (read in deepseek2.rs)"])
    .by(&[Edit::Value("router.eligible", |_, ranking| each(&ranking, |rank| f64::from(rank.is_finite())))]),
    fault(
        "routed-weights-zero",
        TOPK,
        "Under `group_limited_greedy` every routing weight is 0, so only the shared experts contribute.",
        "Do not invert the group mask as `1 - mask` on unsigned bytes.",
    )
    .from(&["EricLBuehler/mistral.rs (run: 0.9.5 on a CPU)"])
    .by(&[Edit::Router(|router| {
        if router.method == Method::GroupLimitedGreedy {
            router.scale = 0.0;
        }
    })]),
    fault(
        "bias-in-bf16",
        TOPK,
        "The correction bias is rounded to bfloat16, which merges the biases of many experts.",
        "Load `e_score_correction_bias` as float32.",
    )
    .from(&["deepseek-ai/DeepSeek-V3/commit/4592be48c07f036b32ef971474068aebc489e3e7", "vllm-project/vllm/pull/23640"])
    .by(&[Edit::Value("router.bias", in_bf16)]),
    fault(
        "router-logits-in-bf16",
        TOPK,
        "The router's float32 logits are rounded to bfloat16.",
        "Have the gate's GEMM write float32.",
    )
    .from(&["sgl-project/sglang/issues/34857", "sgl-project/sglang/pull/31213"])
    .only_in(DType::F32, "bfloat16 logits are rounded already")
    .by(&[Edit::Value("router.scores.argument", in_bf16)]),
    fault(
        "routed-scale-twice",
        TOPK,
        "`routed_scaling_factor` is applied in the router, and again to the experts' output.",
        "Apply it in one place.",
    )
    .from(&["vllm-project/vllm/pull/24119", "vllm-project/vllm/pull/45037"])
    .by(&[Edit::Router(|router| router.scale *= router.scale)]),
    fault(
        "routed-scale-dropped",
        TOPK,
        "`routed_scaling_factor` is never applied.",
        "Apply it on every expert backend.",
    )
    .from(&["sgl-project/sglang/pull/8511"])
    .by(&[Edit::Router(|router| router.scale = 1.0)]),
    fault(
        "routed-scale-only-if-normalized",
        TOPK,
        "`routed_scaling_factor` is applied only when the weights are normalised.",
        "Scale outside the branch on `norm_topk_prob`.",
    )
    .from(&["sgl-project/sglang-jax/pull/1282"])
    .by(&[Edit::Router(|router| router.scale = if router.normalize { router.scale } else { 1.0 })]),
    fault(
        "weights-not-normalized",
        TOPK,
        "`norm_topk_prob` is ignored, and the weights are not divided by their sum.",
        "Divide by the sum of the selected scores when the config says so.",
    )
    .from(&["huggingface/transformers (read in modeling_deepseek_v2.py)"])
    .by(&[Edit::Router(|router| router.normalize = false)]),
    fault(
        "weights-always-normalized",
        TOPK,
        "The weights are divided by their sum although `norm_topk_prob` is false.",
        "Normalise only when the config says so.",
    )
    .by(&[Edit::Router(|router| router.normalize = true)]),
    fault(
        "shared-expert-evicts-any",
        TOPK,
        "The fused shared expert takes the last slot of an unsorted top-k, and so may evict a strong expert.",
        "Sort the top-k, or append the shared expert.",
    )
    .from(&["sgl-project/sglang/pull/8125"])
    .by(&[Edit::Choice("router.ids", |site, ranking, chosen| {
        let rows = site.latest("router.eligible").unwrap_or(ranking).to_vec2::<f64>()?;
        let unsorted = |(row, own): (Vec<f64>, Vec<usize>)| {
            let mut wider = top_k(&row, own.len() + 1);
            wider.sort_unstable();
            wider.truncate(own.len());
            wider
        };
        Ok(rows.into_iter().zip(chosen).map(unsorted).collect())
    })]),
    fault(
        "score-recovered-by-subtraction",
        TOPK,
        "A routing weight is recovered as `(score + bias) - bias`, which loses a small score to cancellation.",
        "Keep the unbiased score.",
    )
    .from(&["flashinfer-ai/flashinfer/pull/3875"])
    .by(&[Edit::Value("router.chosen_scores", |site, scores| {
        let biases = of_chosen(site, site.latest("router.bias")?, &scores)?;
        each_with(&scores, &biases, |score, bias| in_f32(in_f32(score) + bias) - bias)
    })]),
    fault(
        "weight-sum-without-floor",
        TOPK,
        "The selected scores are divided by their sum, which can be 0.",
        "Add 1e-20 to the sum.",
    )
    .from(&["flashinfer-ai/flashinfer/pull/3803", "sgl-project/sglang/pull/34459"])
    .by(&[Edit::Value("router.weights", |site, weights| {
        let sums = site.latest("router.sum")?.broadcast_as(weights.shape())?;
        each_with(&weights, &sums, |weight, sum| if in_f32(sum) == 0.0 { f64::NAN } else { weight })
    })]),
    fault(
        "nan-row-chooses-expert-0",
        TOPK,
        "A padding token whose logits are NaN selects expert 0 in every top-k slot.",
        "Replace NaN scores before ranking, so that the ids stay distinct.",
    )
    .from(&["vllm-project/vllm/pull/39391"])
    .by(&[Edit::Choice("router.padding.ids", |_, _, chosen| Ok(chosen.iter().map(|row| vec![0; row.len()]).collect()))]),
    fault(
        "softplus-underflows",
        TOPK,
        "Softplus is computed as `log(1 + exp(x))`, which loses its digits for negative `x` and is 0 below -16.6.",
        "Use `max(x, 0) + log1p(exp(-|x|))`.",
    )
    .from(&["sgl-project/sglang/pull/34459"])
    .by(&[Edit::Value("router.scores", |site, scores| {
        with_softplus(site, &scores, |x| if x > 20.0 { x } else { in_f32(1.0 + x.exp()).ln() })
    })]),
    fault(
        "softplus-overflows",
        TOPK,
        "Softplus is computed as `log1p(exp(x))`, which is infinite above 88.7.",
        "Use `max(x, 0) + log1p(exp(-|x|))`.",
    )
    .from(&["sgl-project/sglang/pull/34459"])
    .by(&[Edit::Value("router.scores", |site, scores| with_softplus(site, &scores, |x| in_f32(x.exp()).ln_1p()))]),
    fault(
        "image-bias-unused",
        MODEL,
        "The tokens of an image are routed with the correction bias of text.",
        "Rank their experts with `gate.bias_vl`.",
    )
    .from(&["MiaAI-Lab/DeepSeek-v4-Flash-DSpark-2x-DGX-Spark/issues/175"])
    .by(&[Edit::Model(|model| model.experts_mut().for_each(|experts| experts.image_token = None))]),
];

/// Gathers the entry of `table` for each selected expert, in the shape of `like`.
fn of_chosen(site: &Site, table: &Tensor, like: &Tensor) -> Result<Tensor> {
    let table = values(table)?;
    each_row(like, |token, row| {
        row.iter_mut().zip(&site.seen.chosen[token]).for_each(|(own, &expert)| *own = table[expert])
    })
}

fn with_softplus(site: &Site, scores: &Tensor, softplus: fn(f64) -> f64) -> Result<Tensor> {
    only_if(site.router()?.scoring == Scoring::SqrtSoftplus)?;
    each_with(scores, site.latest("router.scores.argument")?, |_, logit| softplus(logit).sqrt())
}
