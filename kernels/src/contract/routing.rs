//! `routing/topk`.

use super::*;

/// The function that turns a logit into a score. The values are those of the CUDA kernel's enum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scoring {
    Softmax = 0,
    Sigmoid = 1,
    SqrtSoftplus = 2,
}

/// How the group score is computed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Method {
    /// There are no groups.
    Greedy,
    /// The group's largest biased score.
    GroupLimitedGreedy,
    /// The sum of its two largest.
    NoAuxTc,
}

/// A valid `routing/topk` call. With [`Method::Greedy`], `groups` and `kept_groups` are 1.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RoutingTopK {
    pub dtype: DType,
    pub tokens: usize,
    pub experts: usize,
    /// At most the number of experts in the kept groups.
    pub top_k: usize,
    pub logits_stride: usize,
    pub scoring: Scoring,
    pub method: Method,
    /// Divides `experts`.
    pub groups: usize,
    pub kept_groups: usize,
    pub normalize: bool,
    pub scale: f32,
}

impl RoutingTopK {
    pub const MAX_EXPERTS: usize = 1024;
    pub const MAX_GROUPS: usize = 32;
    pub const MAX_TOP_K: usize = 32;

    pub fn check(call: &Call) -> Result<Self, CallError> {
        let dtype = activation(call, "logits")?;
        let [tokens, experts] = call.inputs.dims("logits")?;
        let [_, top_k] = call.outputs.dims("ids")?;
        contiguous(&call.outputs, "ids", DType::I32, &[tokens, top_k])?;
        contiguous(&call.outputs, "weights", DType::F32, &[tokens, top_k])?;

        let scorings = [
            ("softmax", Scoring::Softmax),
            ("sigmoid", Scoring::Sigmoid),
            ("sqrtsoftplus", Scoring::SqrtSoftplus),
        ];
        let methods = [
            ("greedy", Method::Greedy),
            ("group_limited_greedy", Method::GroupLimitedGreedy),
            ("noaux_tc", Method::NoAuxTc),
        ];
        let method = parse_option(call, "method", &methods)?;
        let (groups, kept_groups) = match method {
            Method::Greedy => (1, 1),
            _ => (call.settings.count("groups")?, call.settings.count("kept_groups")?),
        };
        check_count("the number of experts", experts, Self::MAX_EXPERTS)?;
        check_count("`groups`", groups, Self::MAX_GROUPS)?;
        check_count("`kept_groups`", kept_groups, groups)?;
        ensure!(experts.is_multiple_of(groups), "{experts} experts do not make {groups} equal groups");
        let group_size = experts / groups;
        check_count("`top_k`", top_k, Self::MAX_TOP_K.min(kept_groups * group_size))?;
        ensure!(method != Method::NoAuxTc || group_size >= 2, "`noaux_tc` needs two experts in a group");
        optional(&call.inputs, "bias", DType::F32, &[experts])?;
        if call.inputs.contains_key("table") {
            check_table(call, tokens, experts, top_k)?;
        }
        Ok(Self {
            dtype,
            tokens,
            experts,
            top_k,
            logits_stride: strided(&call.inputs, "logits", dtype, &[tokens, experts])?,
            scoring: parse_option(call, "scoring", &scorings)?,
            method,
            groups,
            kept_groups,
            normalize: call.settings.flag("normalize")?,
            scale: finite(call, "scale")?,
        })
    }
}

/// For hash routing, checks the rows of `table` that the tokens name. Each lists a token id's experts.
fn check_table(call: &Call, tokens: usize, experts: usize, top_k: usize) -> Result<(), CallError> {
    let [vocabulary, _] = call.inputs.dims("table")?;
    let table: &[i32] = integers(call, "table", &[vocabulary, top_k])?;
    for (token, &id) in integers::<i64>(call, "token_ids", &[tokens])?.iter().enumerate() {
        ensure!(
            is_within(id, &(0..vocabulary)),
            "`token_ids[{token}]` is {id}, but `table` has {vocabulary} rows"
        );
        let exist =
            table[id as usize * top_k..][..top_k].iter().all(|&expert| is_within(expert, &(0..experts)));
        ensure!(exist, "row {id} of `table` names an expert that is not among the {experts}");
    }
    Ok(())
}
