//! Faults in V4's and V4.1's hyper-connections.

use super::edits::*;

const PRE: &str = "hc/pre";

pub(super) const FAULTS: &[Fault] = &[
    fault(
        "comb-transposed",
        "hc/post",
        "The hyper-connection streams are mixed with `comb` rather than with its transpose.",
        "Sum over the first index: `out[j] = post[j] * y + sum_i comb[i, j] * streams[i]`.",
    )
    .from(&["NVIDIA-NeMo/Automodel/pull/2159", "NVIDIA/Megatron-LM/issues/4957"])
    .by(&[Edit::Value("hc.carried.input", transposed)]),
    fault(
        "post-without-factor-2",
        PRE,
        "The post coefficient is a plain sigmoid, so each sublayer adds half of what it should.",
        "Use `2 * sigmoid`, with no epsilon.",
    )
    .from(&["NVIDIA-NeMo/Automodel/pull/2039"])
    .by(&[Edit::Value("hc.post", |_, post| Ok((post / 2.0)?))]),
    fault(
        "sinkhorn-axes-swapped",
        PRE,
        "Sinkhorn normalises the columns first and the rows last, which changes the result unless it has converged.",
        "Start with a softmax over each row, and end with a column step.",
    )
    .from(&["NVIDIA-NeMo/Automodel/pull/2039"])
    .by(&[
        Edit::Value("hc.comb_logits", |site, logits| {
            let streams = logits.dim(1)?.isqrt();
            Ok(transposed(site, logits.reshape(((), streams, streams))?)?.reshape(logits.shape())?)
        }),
        Edit::Value("hc.comb", transposed),
    ]),
    fault(
        "sinkhorn-cut-short",
        PRE,
        "Sinkhorn runs half of its iterations, as happens with a library's default of 10.",
        "Pass `hc_sinkhorn_iters`.",
    )
    .from(&["deepseek-ai/TileKernels (read: its defaults)"])
    .by(&[Edit::HyperConnections(|hyper| hyper.iterations = hyper.iterations.div_ceil(2))]),
    fault(
        "mixing-coefficients-in-bf16",
        PRE,
        "The hyper-connection coefficients are held in bfloat16.",
        "Keep pre, post and comb in float32.",
    )
    .from(&["NVIDIA/Megatron-LM/pull/6172"])
    .by(&[
        Edit::Value("hc.pre", in_bf16),
        Edit::Value("hc.post", in_bf16),
        Edit::Value("hc.comb", in_bf16),
    ]),
    fault(
        "stream-norm-uses-hc-epsilon",
        PRE,
        "The norm of the streams uses `hc_eps` rather than `rms_norm_eps`.",
        "Use `hc_eps` only in the sigmoid and in Sinkhorn.",
    )
    .from(&["osaurus-ai/vmlx-swift/pull/381"])
    .by(&[Edit::HyperConnections(|hyper| hyper.norm_epsilon = hyper.epsilon)]),
    fault(
        "hc-epsilon-dropped",
        PRE,
        "`hc_eps` is missing from the pre coefficients and from Sinkhorn.",
        "Add it to pre, to the first softmax and to every divisor.",
    )
    .by(&[Edit::HyperConnections(|hyper| hyper.epsilon = 0.0)]),
    fault(
        "handed-norm-factor-ignored",
        PRE,
        "The pre step computes the norm factor again, and ignores the one that the post step passed to it.",
        "Use `norm_factor` when it is given.",
    )
    .by(&[Edit::Inputs(|call| {
        call.inputs.remove("norm_factor");
        Ok(())
    })]),
    fault(
        "pre-not-late",
        MODEL,
        "A V4.1 sublayer reads the streams with its own pre coefficients, as V4's does.",
        "Use those of the previous sublayer, and `(1, 0, 0, 0)` in the first.",
    )
    .by(&[Edit::Value("hc.earlier_pre", |site, _| Ok(site.latest("hc.pre")?.clone()))]),
];

fn transposed(_: &Site, matrices: Tensor) -> Result<Tensor> {
    Ok(matrices.t()?.contiguous()?)
}
