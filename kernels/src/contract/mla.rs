//! `mla/decode`.

use super::*;

/// A valid `mla/decode` call. The widths are free here: a kernel refuses those that it was not built for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MlaDecode {
    pub dtype: DType,
    pub batch: usize,
    pub queries: usize,
    pub heads: usize,
    /// `kv_lora_rank + qk_rope_head_dim`, the width of a query and of a KV entry: 576 in the published models.
    pub head_dim: usize,
    /// The leading channels of a KV entry, which are also the value: 512 in the published models.
    pub kv_lora_rank: usize,
    pub page_size: usize,
    /// The page that the cache tensor starts with.
    pub first_page: usize,
    /// The width of the page table, which engines call `block_table`.
    pub max_pages: usize,
    /// The stride from one head to the next. Queries and sequences follow with no further gap.
    pub q_stride: usize,
    pub out_stride: usize,
    pub softmax_scale: f32,
    /// The scale of an e4m3 KV cache, or `None` for a KV cache of `dtype`.
    pub cache_scale: Option<f32>,
    /// The number of KV splits, or 0 to let the kernel choose.
    pub splits: usize,
}

impl MlaDecode {
    pub fn check(call: &Call) -> Result<Self, CallError> {
        let inputs = &call.inputs;
        let outputs = &call.outputs;
        let dtype = activation(call, "q")?;
        let [batch, queries, heads, head_dim] = inputs.dims("q")?;
        let [pages, page_size, _] = inputs.dims("cache")?;
        let [_, max_pages] = inputs.dims("page_table")?;
        let [_, _, _, kv_lora_rank] = outputs.dims("out")?;
        ensure!(queries > 0, "`q` has no queries");
        ensure!(heads > 0, "`q` has no heads");
        check_page_size(page_size)?;
        ensure!(
            (1..=head_dim).contains(&kv_lora_rank),
            "`out` is {kv_lora_rank} wide, but a KV entry is {head_dim} wide"
        );
        let is_fp8 = inputs.require("cache")?.dtype() == DType::F8E4M3;
        let cache_type = if is_fp8 { DType::F8E4M3 } else { dtype };
        contiguous(inputs, "cache", cache_type, &[pages, page_size, head_dim])?;
        contiguous(outputs, "lse", DType::F32, &[batch, queries, heads])?;

        let first_page = first_page(call)?;
        let lengths = lengths(call, "lengths", &[batch], max_pages.saturating_mul(page_size))?;
        check_page_table(call, lengths, page_size, first_page..first_page + pages)?;
        Ok(Self {
            dtype,
            batch,
            queries,
            heads,
            head_dim,
            kv_lora_rank,
            page_size,
            first_page,
            max_pages,
            q_stride: strided(inputs, "q", dtype, &[batch, queries, heads, head_dim])?,
            out_stride: strided(outputs, "out", dtype, &[batch, queries, heads, kv_lora_rank])?,
            softmax_scale: finite(call, "softmax_scale")?,
            cache_scale: is_fp8.then(|| finite_or(call, "k_scale", 1.0)).transpose()?,
            splits: call.settings.count("splits")?,
        })
    }
}
