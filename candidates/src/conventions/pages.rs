//! Converts a paged KV cache to the page size and the padding that a kernel needs.

use dsconform_tensor::{Call, CallError, DType, Tensor};

use crate::shape_only::rewrite_held;
use crate::signature::first_page;

/// The inputs whose unused rows hold NaN.
pub(super) const PADDED: [&str; 6] = ["cache", "window_cache", "compressed_cache", "k", "v", "parts"];
/// Replaces that NaN under `finite_padding`. It is large enough to show in the output if a kernel attends to it.
const STALE_VALUE: f64 = 7.0;

/// Moves the KV entries of `call` into pages of `size`. The new pages lie in the order of the old, so they stay scattered.
pub(super) fn repage(call: &mut Call, size: usize) -> Result<(), CallError> {
    let [_, old_size, width] = call.inputs.dims("cache")?;
    let first = first_page(call, "cache");
    if old_size == size {
        return Ok(());
    }
    let [cache, table, lengths] = call.inputs.require_mut(["cache", "page_table", "lengths"])?;
    let lengths = Vec::from_iter(lengths.to_i64().into_iter().map(|length| length as usize));
    let old_table = table.to_i64();
    let old_columns = table.row_len();
    let old_slot = |sequence: usize, key: usize| {
        (old_table[sequence * old_columns + key / old_size] as usize - first) * old_size + key % old_size
    };
    // Each new page as its sequence and its first key.
    let starts =
        |(sequence, &length): (usize, &usize)| (0..length).step_by(size).map(move |key| (sequence, key));
    let mut pages = Vec::from_iter(lengths.iter().enumerate().flat_map(starts));
    pages.sort_by_key(|&(sequence, key)| old_slot(sequence, key));

    let entry_bytes = width * cache.dtype().size();
    let old_bytes = cache.to_bytes();
    let new_first = first * old_size / size;
    let columns = (old_columns * old_size).div_ceil(size);
    // The first page belongs to no sequence.
    let mut new_cache = Tensor::poisoned(cache.dtype(), &[pages.len() + 1, size, width]);
    let mut new_table = vec![-1.0; lengths.len() * columns];
    for (page, &(sequence, start)) in (1..).zip(&pages) {
        new_table[sequence * columns + start / size] = (new_first + page) as f64;
        for key in start..lengths[sequence].min(start + size) {
            new_cache.storage_mut()[(page * size + key - start) * entry_bytes..][..entry_bytes]
                .copy_from_slice(&old_bytes[old_slot(sequence, key) * entry_bytes..][..entry_bytes]);
        }
    }
    let guard = cache.byte_offset() / cache.dtype().size();
    *cache = new_cache.padded(0, guard);
    *table = Tensor::from_fn(DType::I32, &[lengths.len(), columns], |at| new_table[at]).padded(0, guard);
    call.settings.set("first_page", new_first);
    Ok(())
}

/// Puts a finite value in place of the NaN in unused rows, and a real page in place of -1 in the page table.
pub(super) fn make_padding_finite(call: &mut Call) {
    let first = first_page(call, "cache") as f64;
    for (name, tensor) in call.inputs.iter_mut() {
        if name == "page_table" {
            tensor.rewrite(|_, page| page.max(first));
        } else if PADDED.contains(&name.as_str()) && tensor.dtype().is_float() {
            rewrite_held(tensor, |value| if value.is_nan() { STALE_VALUE } else { value });
        }
    }
}

/// Gives each query of a decode that sees no key the outputs that the contract has for it.
pub(super) fn define_empty_queries(call: &mut Call) -> Result<(), CallError> {
    let [_, queries, heads, latent] = call.outputs.dims("out")?;
    let lengths = call.inputs.require("lengths")?.to_i64();
    let is_empty = |row: usize| lengths[row / heads / queries] as usize + row / heads % queries < queries;
    let [out, lse] = call.outputs.require_mut(["out", "lse"])?;
    out.rewrite(|at, value| if is_empty(at / latent) { 0.0 } else { value });
    lse.rewrite(|row, value| if is_empty(row) { f64::NEG_INFINITY } else { value });
    Ok(())
}
