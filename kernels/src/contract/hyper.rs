//! `hc/pre`, `hc/post`, `hc/post_pre`, `hc/head` and the late steps. All of their tensors are contiguous.

use dsconform_tensor::{Call, CallError, DType};

use super::{activation, check_hidden, contiguous, ensure, epsilon, optional};

/// The residual streams of a token.
pub(crate) const STREAMS: usize = 4;
/// The rows of `hc/pre`'s projection: pre, post, then comb.
pub(crate) const MIXES: usize = (2 + STREAMS) * STREAMS;
const MAX_HIDDEN: usize = 8192;

/// Checks `streams`, and returns its type, tokens and hidden size.
pub(super) fn check_streams(call: &Call) -> Result<(DType, usize, usize), CallError> {
    let dtype = activation(call, "streams")?;
    let [tokens, _, hidden] = call.inputs.dims("streams")?;
    check_hidden(hidden, MAX_HIDDEN)?;
    contiguous(&call.inputs, "streams", dtype, &[tokens, STREAMS, hidden])?;
    Ok((dtype, tokens, hidden))
}

/// A valid `hc/head` call, or the part of an `hc/pre` call that is like one.
#[derive(Clone, Copy, Debug)]
pub(crate) struct HcHead {
    pub dtype: DType,
    pub tokens: usize,
    pub hidden: usize,
    pub norm_epsilon: f32,
    pub hc_epsilon: f32,
}

impl HcHead {
    pub fn check(call: &Call) -> Result<Self, CallError> {
        Self::check_with(call, STREAMS, 1)
    }

    fn check_with(call: &Call, mixes: usize, alphas: usize) -> Result<Self, CallError> {
        let (dtype, tokens, hidden) = check_streams(call)?;
        contiguous(&call.inputs, "projection", DType::F32, &[mixes, STREAMS * hidden])?;
        contiguous(&call.inputs, "base", DType::F32, &[mixes])?;
        contiguous(&call.inputs, "alpha", DType::F32, &[alphas])?;
        contiguous(&call.outputs, "out", dtype, &[tokens, hidden])?;
        let norm_epsilon = epsilon(call, "norm_epsilon")?;
        let hc_epsilon = epsilon(call, "hc_epsilon")?;
        Ok(Self { dtype, tokens, hidden, norm_epsilon, hc_epsilon })
    }
}

/// A valid `hc/pre` call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct HcPre {
    /// The dimensions and epsilons.
    pub read: HcHead,
    pub iterations: usize,
}

impl HcPre {
    pub fn check(call: &Call) -> Result<Self, CallError> {
        Self::check_with(call, ["post", "comb"])
    }

    fn check_with(call: &Call, [post, comb]: [&str; 2]) -> Result<Self, CallError> {
        let read = HcHead::check_with(call, MIXES, 3)?;
        contiguous(&call.outputs, post, DType::F32, &[read.tokens, STREAMS])?;
        contiguous(&call.outputs, comb, DType::F32, &[read.tokens, STREAMS, STREAMS])?;
        let iterations = call.settings.count("iterations")?;
        ensure!(iterations >= 1, "`iterations` must be at least 1");
        optional(&call.inputs, "norm_factor", DType::F32, &[read.tokens])?;
        Ok(Self { read, iterations })
    }
}

/// A valid `hc/post` call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct HcPost {
    pub dtype: DType,
    pub tokens: usize,
    pub hidden: usize,
    pub norm_epsilon: f32,
}

impl HcPost {
    pub fn check(call: &Call) -> Result<Self, CallError> {
        let op = Self::check_mixing(call, "out")?;
        contiguous(&call.outputs, "norm_factor", DType::F32, &[op.tokens])?;
        Ok(op)
    }

    fn check_mixing(call: &Call, out: &str) -> Result<Self, CallError> {
        let (dtype, tokens, hidden) = check_streams(call)?;
        contiguous(&call.inputs, "update", dtype, &[tokens, hidden])?;
        contiguous(&call.inputs, "post", DType::F32, &[tokens, STREAMS])?;
        contiguous(&call.inputs, "comb", DType::F32, &[tokens, STREAMS, STREAMS])?;
        contiguous(&call.outputs, out, dtype, &[tokens, STREAMS, hidden])?;
        Ok(Self { dtype, tokens, hidden, norm_epsilon: epsilon(call, "norm_epsilon")? })
    }
}

/// A valid `hc/post_pre` call: its pre step, whose dimensions the post step shares.
#[derive(Clone, Copy, Debug)]
pub(crate) struct HcPostPre(pub HcPre);

impl HcPostPre {
    pub fn check(call: &Call) -> Result<Self, CallError> {
        HcPost::check_mixing(call, "streams_out")?;
        let pre = HcPre::check_with(call, ["next_post", "next_comb"])?;
        ensure!(!call.inputs.contains_key("norm_factor"), "the fused step takes no `norm_factor`");
        Ok(Self(pre))
    }
}

/// A valid `hc/late_pre` or `hc/late_post_pre` call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct HcLate {
    pub pre: HcPre,
    /// The names of the outputs `pre`, `post` and `comb`.
    pub coefficients: [&'static str; 3],
}

impl HcLate {
    pub fn check_pre(call: &Call) -> Result<Self, CallError> {
        ensure!(!call.inputs.contains_key("norm_factor"), "the late step takes no `norm_factor`");
        Self::check_with(call, HcPre::check(call)?, ["pre", "post", "comb"])
    }

    pub fn check_post_pre(call: &Call) -> Result<Self, CallError> {
        Self::check_with(call, HcPostPre::check(call)?.0, ["next_pre", "next_post", "next_comb"])
    }

    fn check_with(call: &Call, pre: HcPre, coefficients: [&'static str; 3]) -> Result<Self, CallError> {
        contiguous(&call.inputs, "earlier_pre", DType::F32, &[pre.read.tokens, STREAMS])?;
        contiguous(&call.outputs, coefficients[0], DType::F32, &[pre.read.tokens, STREAMS])?;
        Ok(Self { pre, coefficients })
    }
}
