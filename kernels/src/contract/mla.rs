//! `mla/decode`.

use dsconform_tensor::{Call, CallError, DType};

use super::{activation, contiguous, ensure, finite, first_page, strided};

const MAX_QUERIES: usize = 4;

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
    /// 0 lets the kernel choose.
    pub splits: usize,
}

impl MlaDecode {
    pub fn check(call: &Call) -> Result<Self, CallError> {
        let (inputs, outputs) = (&call.inputs, &call.outputs);
        let dtype = activation(call, "q")?;
        let [batch, queries, heads, entry_width] = inputs.dims("q")?;
        let [pages, page_size, _] = inputs.dims("cache")?;
        let [_, max_pages] = inputs.dims("page_table")?;
        let [_, _, _, latent_width] = outputs.dims("out")?;
        ensure!((1..=MAX_QUERIES).contains(&queries), "`q` has {queries} queries, not 1 to {MAX_QUERIES}");
        ensure!(heads > 0, "`q` has no heads");
        ensure!(page_size.is_power_of_two(), "the page size is {page_size}, not a power of two");
        ensure!(
            (1..=entry_width).contains(&latent_width),
            "`out` is {latent_width} wide, but a cache entry is {entry_width} wide"
        );
        contiguous(inputs, "cache", dtype, &[pages, page_size, entry_width])?;
        contiguous(outputs, "lse", DType::F32, &[batch, queries, heads])?;

        let table: &[i32] = contiguous(inputs, "page_table", DType::I32, &[batch, max_pages])?.elements();
        let lengths: &[i32] = contiguous(inputs, "lengths", DType::I32, &[batch])?.elements();
        let first_page = first_page(call)?;
        let capacity = max_pages.saturating_mul(page_size);
        for (sequence, &length) in lengths[..batch].iter().enumerate() {
            let fits = usize::try_from(length).is_ok_and(|length| length <= capacity);
            ensure!(
                fits,
                "`lengths[{sequence}]` is {length}, but the page table holds 0 to {capacity} tokens"
            );
            let used = &table[sequence * max_pages..][..(length as usize).div_ceil(page_size)];
            for (index, &page) in used.iter().enumerate() {
                let exists =
                    usize::try_from(page).is_ok_and(|page| (first_page..first_page + pages).contains(&page));
                ensure!(
                    exists,
                    "`page_table[{sequence}, {index}]` is {page}, but the cache has {pages} pages from {first_page} on"
                );
            }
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
            splits: call.settings.count("splits")?,
        })
    }
}
