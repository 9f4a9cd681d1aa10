//! `mla/prefill`, `mla/merge`, `mla/sparse`, `v4/attention` and `v41/attention`.

use dsconform_tensor::Fp8Cache;

use super::*;

/// A valid `mla/prefill` call. The widths are free here: a kernel refuses those that it was not built for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MlaPrefill {
    pub dtype: DType,
    pub batch: usize,
    /// The query tokens of all sequences together.
    pub queries: usize,
    pub keys: usize,
    pub heads: usize,
    pub qk_head_dim: usize,
    pub v_head_dim: usize,
    /// The strides of `q`, `k` and `v` from one head to the next.
    pub strides: [usize; 3],
    pub out_stride: usize,
    pub is_causal: bool,
    pub softmax_scale: f32,
}

impl MlaPrefill {
    pub fn check(call: &Call) -> Result<Self, CallError> {
        let inputs = &call.inputs;
        let dtype = activation(call, "q")?;
        let [queries, heads, qk_head_dim] = inputs.dims("q")?;
        let [keys, _, v_head_dim] = inputs.dims("v")?;
        let batch = inputs.require("q_starts")?.element_count().saturating_sub(1);
        let covered = starts(call, "q_starts", batch, queries)?;
        ensure!(covered == queries, "`q_starts` ends at {covered}, but `q` has {queries} tokens");
        starts(call, "k_starts", batch, keys)?;
        contiguous(&call.outputs, "lse", DType::F32, &[queries, heads])?;
        Ok(Self {
            dtype,
            batch,
            queries,
            keys,
            heads,
            qk_head_dim,
            v_head_dim,
            strides: [
                strided(inputs, "q", dtype, &[queries, heads, qk_head_dim])?,
                strided(inputs, "k", dtype, &[keys, heads, qk_head_dim])?,
                strided(inputs, "v", dtype, &[keys, heads, v_head_dim])?,
            ],
            out_stride: strided(&call.outputs, "out", dtype, &[queries, heads, v_head_dim])?,
            is_causal: call.settings.flag("causal")?,
            softmax_scale: finite(call, "softmax_scale")?,
        })
    }
}

/// A valid `mla/merge` call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MlaMerge {
    pub dtype: DType,
    pub parts: usize,
    /// Tokens times heads.
    pub rows: usize,
    pub width: usize,
    pub part_stride: usize,
    pub out_stride: usize,
}

impl MlaMerge {
    pub fn check(call: &Call) -> Result<Self, CallError> {
        let dtype = activation(call, "parts")?;
        let shape @ [parts, tokens, heads, width] = call.inputs.dims("parts")?;
        check_hidden(width, 1024)?;
        ensure!(parts > 0, "`parts` has no parts");
        contiguous(&call.inputs, "part_lse", DType::F32, &shape[..3])?;
        contiguous(&call.outputs, "lse", DType::F32, &[tokens, heads])?;
        Ok(Self {
            dtype,
            parts,
            rows: tokens * heads,
            width,
            part_stride: strided(&call.inputs, "parts", dtype, &shape)?,
            out_stride: strided(&call.outputs, "out", dtype, &shape[1..])?,
        })
    }
}

/// The format of a KV cache.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum CacheFormat {
    /// In the activation type.
    Plain,
    /// In e4m3, with this one scale.
    E4m3(f32),
    /// In the model's own FP8 layout.
    Packed,
}

/// A KV cache, and each token's list of slots in it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SlotList {
    /// The names of the cache, the lists and their optional lengths.
    pub names: [&'static str; 3],
    pub width: usize,
    pub page_size: usize,
    pub page_bytes: usize,
}

impl SlotList {
    fn check(
        call: &Call,
        names @ [cache, indices, counts]: [&'static str; 3],
        tokens: usize,
        page_size: usize,
    ) -> Result<Self, CallError> {
        let cache = call.inputs.require(cache)?;
        let [_, width] = call.inputs.dims(indices)?;
        let held = held_slots(call, cache.shape()[0], page_size)?;
        let slots = integers::<i32>(call, indices, &[tokens, width])?;
        let counts =
            call.inputs.contains_key(counts).then(|| lengths(call, counts, &[tokens], width)).transpose()?;
        for (token, list) in slots.chunks(width.max(1)).enumerate() {
            for &slot in &list[..counts.map_or(width, |counts| counts[token] as usize)] {
                let exists = slot == -1 || is_within(slot, &held);
                ensure!(exists, "`{indices}[{token}]` lists slot {slot}, but its cache holds {held:?}");
            }
        }
        let page_bytes = cache.shape()[1..].iter().product::<usize>() * cache.dtype().size();
        Ok(Self { names, width, page_size, page_bytes })
    }
}

/// A valid `mla/sparse`, `v4/attention` or `v41/attention` call.
#[derive(Clone, Debug)]
pub(crate) struct ListedAttention {
    pub dtype: DType,
    pub tokens: usize,
    pub heads: usize,
    pub format: CacheFormat,
    /// One list, or in V4 those of the sliding window and of the compressed KV entries.
    pub lists: Vec<SlotList>,
    pub first_page: usize,
    pub q_stride: usize,
    pub out_stride: usize,
    pub softmax_scale: f32,
    /// The number of KV splits, or 0 to let the kernel choose.
    pub splits: usize,
}

impl ListedAttention {
    const V_HEAD_DIM: usize = 512;

    pub fn check_sparse(call: &Call) -> Result<Self, CallError> {
        const WIDTH: usize = 576;
        let [slots, _] = call.inputs.dims("cache")?;
        let dtype = activation(call, "q")?;
        let (format, stored, row) = match call.inputs.require("cache")?.dtype() {
            DType::U8 => (CacheFormat::Packed, DType::U8, CacheLayout::V32.page_bytes(1)),
            DType::F8E4M3 => (CacheFormat::E4m3(finite_or(call, "k_scale", 1.0)?), DType::F8E4M3, WIDTH),
            _ => (CacheFormat::Plain, dtype, WIDTH),
        };
        contiguous(&call.inputs, "cache", stored, &[slots, row])?;
        let mut op = Self::check_queries(call, WIDTH, format)?;
        op.lists.push(SlotList::check(call, ["cache", "indices", "lengths"], op.tokens, 1)?);
        Ok(op)
    }

    pub fn check_v4(call: &Call) -> Result<Self, CallError> {
        let is_packed = call.inputs.require("window_cache")?.dtype() == DType::U8;
        let format = if is_packed { CacheFormat::Packed } else { CacheFormat::Plain };
        Self::check_two_lists(call, format, |op, _, page_size| match is_packed {
            true => (DType::U8, vec![Fp8Cache::V4.page_bytes(page_size)]),
            false => (op.dtype, vec![page_size, Self::V_HEAD_DIM]),
        })
    }

    /// The sliding window is in FP8, and the compressed KV entries in FP8 or FP4.
    pub fn check_v41(call: &Call) -> Result<Self, CallError> {
        Self::check_two_lists(call, CacheFormat::Packed, |op, cache, page_size| {
            let is_fp4 = !op.lists.is_empty() && cache.row_len() == V41Layout::FP4.row_bytes;
            (DType::U8, vec![page_size, if is_fp4 { V41Layout::FP4 } else { V41Layout::FP8 }.row_bytes])
        })
    }

    /// `page` gives the type and the shape that a page of a cache must have, from the lists so far and its page size.
    fn check_two_lists(
        call: &Call,
        format: CacheFormat,
        page: impl Fn(&Self, &Tensor, usize) -> (DType, Vec<usize>),
    ) -> Result<Self, CallError> {
        call.inputs.require("window_cache")?;
        let mut op = Self::check_queries(call, Self::V_HEAD_DIM, format)?;
        let lists = [
            (["window_cache", "window_indices", "window_lengths"], "window_page_size"),
            (["compressed_cache", "compressed_indices", "compressed_lengths"], "compressed_page_size"),
        ];
        for (names, page_size) in lists.into_iter().filter(|(names, _)| call.inputs.contains_key(names[0])) {
            let page_size = call.settings.count(page_size)?;
            check_page_size(page_size)?;
            let cache = call.inputs.require(names[0])?;
            let (stored, mut shape) = page(&op, cache, page_size);
            shape.insert(0, cache.shape().first().copied().unwrap_or(0));
            contiguous(&call.inputs, names[0], stored, &shape)?;
            op.lists.push(SlotList::check(call, names, op.tokens, page_size)?);
        }
        Ok(op)
    }

    fn check_queries(call: &Call, width: usize, format: CacheFormat) -> Result<Self, CallError> {
        let dtype = activation(call, "q")?;
        let [tokens, heads, _] = call.inputs.dims("q")?;
        ensure!(heads > 0, "`q` has no heads");
        optional(&call.inputs, "sinks", DType::F32, &[heads])?;
        contiguous(&call.outputs, "lse", DType::F32, &[tokens, heads])?;
        Ok(Self {
            dtype,
            tokens,
            heads,
            format,
            lists: Vec::new(),
            first_page: first_page(call)?,
            q_stride: strided(&call.inputs, "q", dtype, &[tokens, heads, width])?,
            out_stride: strided(&call.outputs, "out", dtype, &[tokens, heads, Self::V_HEAD_DIM])?,
            softmax_scale: finite(call, "softmax_scale")?,
            splits: call.settings.count("splits").unwrap_or(0),
        })
    }
}
