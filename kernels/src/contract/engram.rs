//! `engram/hash`, `engram/lookup` and `engram/gate`.

use super::hyper::check_streams;
use super::*;

/// A valid `engram/hash` call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct EngramHash {
    pub tokens: usize,
    pub batch: usize,
    /// The tokens of the longest n-gram.
    pub ngram: usize,
    pub heads: usize,
    pub pad_token: usize,
    pub image_token: Option<usize>,
}

impl EngramHash {
    const MAX_LOOKUPS: usize = 32;

    pub fn check(call: &Call) -> Result<Self, CallError> {
        let [tokens] = call.inputs.dims("token_ids")?;
        let [batch, lookback] = call.inputs.dims("history")?;
        let [_, heads] = call.inputs.dims("primes")?;
        let [vocabulary] = call.inputs.dims("classes")?;
        check_count("the number of rows that a token looks up", lookback * heads, Self::MAX_LOOKUPS)?;
        check_count("the length of the longest n-gram", lookback + 1, Self::MAX_LOOKUPS)?;
        let covered = starts(call, "starts", batch, tokens)?;
        ensure!(covered == tokens, "`starts` ends at {covered}, but there are {tokens} tokens");
        let pad_token = call.settings.count("pad_token")?;
        ensure!(pad_token < vocabulary, "`pad_token` is {pad_token}, but `classes` has {vocabulary} tokens");
        lengths(call, "token_ids", &[tokens], vocabulary - 1)?;
        for &id in integers::<i32>(call, "history", &[batch, lookback])? {
            ensure!(id == -1 || is_within(id, &(0..vocabulary)), "`history` has {id}, which is no token");
        }
        lengths(call, "classes", &[vocabulary], i32::MAX as usize)?;
        integers::<i64>(call, "multipliers", &[lookback + 1])?;
        let primes = integers::<i64>(call, "primes", &[lookback, heads])?;
        let rows = primes.iter().try_fold(0i32, |rows, &prime| {
            rows.checked_add(i32::try_from(prime).ok().filter(|&own| own > 0)?)
        });
        ensure!(rows.is_some(), "`primes` must be positive, and sum to less than 2^31");
        contiguous(&call.outputs, "rows", DType::I32, &[tokens, lookback * heads])?;
        let image_token = call.settings.count("image_token").ok().filter(|&id| id < vocabulary);
        Ok(Self { tokens, batch, ngram: lookback + 1, heads, pad_token, image_token })
    }
}

/// A valid `engram/lookup` call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct EngramLookup {
    pub dtype: DType,
    /// The looked-up rows of all tokens together.
    pub count: usize,
    /// The scales of a row.
    pub groups: usize,
    pub first_row: usize,
    pub table_rows: usize,
}

impl EngramLookup {
    pub fn check(call: &Call) -> Result<Self, CallError> {
        let dtype = activation_among(&call.outputs, "out")?;
        let [table_rows, width] = call.inputs.dims("table")?;
        let [tokens, lookups] = call.inputs.dims("rows")?;
        ensure!(
            width > 0 && width.is_multiple_of(MX_GROUP),
            "a row has {width} channels, not a multiple of {MX_GROUP}"
        );
        contiguous(&call.inputs, "table", DType::F8E4M3, &[table_rows, width])?;
        contiguous(&call.inputs, "scales", DType::F8E8M0, &[table_rows, width / MX_GROUP])?;
        lengths(call, "rows", &[tokens, lookups], i32::MAX as usize)?;
        contiguous(&call.outputs, "out", dtype, &[tokens, lookups, width])?;
        let first_row = call.settings.count("first_row")?;
        Ok(Self { dtype, count: tokens * lookups, groups: width / MX_GROUP, first_row, table_rows })
    }
}

/// A valid `engram/gate` call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct EngramGate {
    pub dtype: DType,
    pub tokens: usize,
    pub hidden: usize,
    pub kv_stride: usize,
    pub epsilon: f32,
}

impl EngramGate {
    pub fn check(call: &Call) -> Result<Self, CallError> {
        let (dtype, tokens, hidden) = check_streams(call)?;
        for weight in ["q_weight", "k_weight"] {
            contiguous(&call.inputs, weight, dtype, &[STREAMS, hidden])?;
        }
        optional(&call.inputs, "is_text", DType::Bool, &[tokens])?;
        contiguous(&call.outputs, "out", dtype, &[tokens, STREAMS, hidden])?;
        let kv_stride = strided(&call.inputs, "kv", dtype, &[tokens, (STREAMS + 1) * hidden])?;
        Ok(Self { dtype, tokens, hidden, kv_stride, epsilon: epsilon(call, "epsilon")? })
    }
}
