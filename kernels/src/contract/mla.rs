//! `mla/decode`.

use super::*;

/// A valid `mla/decode` call. The widths are free here: a kernel refuses those that it was not built for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MlaDecode {
    pub dtype: DType,
    pub batch: usize,
    pub queries: usize,
    pub heads: usize,
    /// The width of a query and of a cache entry: 576 in the published models.
    pub entry_width: usize,
    /// The leading part of an entry that is also the value: 512 in the published models.
    pub latent_width: usize,
    pub page_size: usize,
    /// The page that the cache tensor starts with.
    pub first_page: usize,
    /// The width of the page table.
    pub max_pages: usize,
    /// From one head to the next; queries and sequences follow with no further gap.
    pub q_stride: usize,
    pub out_stride: usize,
    pub softmax_scale: f32,
    /// What the codes of an e4m3 cache are multiplied by; `None` for a cache of `dtype`.
    pub cache_scale: Option<f32>,
    /// 0 lets the kernel choose.
    pub splits: usize,
}

impl MlaDecode {
    pub fn check(call: &Call) -> Result<Self, CallError> {
        let inputs = &call.inputs;
        let outputs = &call.outputs;
        let dtype = activation(call, "q")?;
        let [batch, queries, heads, entry_width] = inputs.dims("q")?;
        let [pages, page_size, _] = inputs.dims("cache")?;
        let [_, max_pages] = inputs.dims("page_table")?;
        let [_, _, _, latent_width] = outputs.dims("out")?;
        ensure!(queries > 0, "`q` has no queries");
        ensure!(heads > 0, "`q` has no heads");
        check_page_size(page_size)?;
        ensure!(
            (1..=entry_width).contains(&latent_width),
            "`out` is {latent_width} wide, but a cache entry is {entry_width} wide"
        );
        let is_fp8 = inputs.require("cache")?.dtype() == DType::F8E4M3;
        contiguous(
            inputs,
            "cache",
            if is_fp8 { DType::F8E4M3 } else { dtype },
            &[pages, page_size, entry_width],
        )?;
        contiguous(outputs, "lse", DType::F32, &[batch, queries, heads])?;

        let table = integers(call, "page_table", &[batch, max_pages])?;
        let first_page = first_page(call)?;
        let lengths = lengths(call, "lengths", &[batch], max_pages.saturating_mul(page_size))?;
        for (sequence, &length) in lengths.iter().enumerate() {
            let row = (sequence, &table[sequence * max_pages..]);
            check_pages(row, length as usize, page_size, &(first_page..first_page + pages))?;
        }
        Ok(Self {
            dtype,
            batch,
            queries,
            heads,
            entry_width,
            latent_width,
            page_size,
            first_page,
            max_pages,
            q_stride: strided(inputs, "q", dtype, &[batch, queries, heads, entry_width])?,
            out_stride: strided(outputs, "out", dtype, &[batch, queries, heads, latent_width])?,
            softmax_scale: finite(call, "softmax_scale")?,
            cache_scale: is_fp8.then(|| finite_or(call, "k_scale", 1.0)).transpose()?,
            splits: call.settings.count("splits")?,
        })
    }
}
