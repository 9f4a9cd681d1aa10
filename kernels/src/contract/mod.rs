//! The contracts of `docs/ops.md`, checked once for every kernel.
//!
//! Each `check` validates a call's types, shapes, strides, settings and indices, and returns its dimensions and
//! settings. Strides are in elements. A kernel may index a call that passes here without further checks.

mod add_norm;
mod attention;
mod compressor;
mod engram;
mod fp8;
mod gemm;
mod hyper;
mod indexer;
mod mla;
mod moe;
mod rope;
mod routing;

use std::ops::Range;

use dsconform_tensor::{Call, CallError, DType, Tensor, Tensors};

pub(crate) use add_norm::AddNorm;
pub(crate) use attention::{CacheFormat, ListedAttention, MlaMerge, MlaPrefill, SlotList};
pub(crate) use compressor::{Compress, PairCompress};
pub(crate) use engram::{EngramGate, EngramHash, EngramLookup};
pub(crate) use fp8::{CacheLayout, CacheWrite, GROUP, MX_GROUP, Quantize, V41CacheWrite, V41Layout};
pub(crate) use gemm::{Gemm, Operand};
pub(crate) use hyper::{HcHead, HcLate, HcPost, HcPostPre, HcPre, MIXES, STREAMS};
pub(crate) use indexer::{Hadamard, IndexerScores, IndexerTopK, LevelTopK};
pub(crate) use mla::MlaDecode;
pub(crate) use moe::{Combine, Dispatch};
pub(crate) use rope::{Rope, RopeAppend, RopeHeads, RopeLayout};
pub(crate) use routing::{Method, RoutingTopK, Scoring};

/// Tensors start, and rows are padded, on multiples of this many bytes.
const ALIGNMENT: usize = 16;

/// Returns a [`CallError`] with the message unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err(dsconform_tensor::CallError(format!($($message)+)));
        }
    };
}
use ensure;

/// The call's `T`: the type of the input called `name`.
fn activation(call: &Call, name: &str) -> Result<DType, CallError> {
    activation_among(&call.inputs, name)
}

fn activation_among(tensors: &Tensors, name: &str) -> Result<DType, CallError> {
    let dtype = tensors.require(name)?.dtype();
    let is_activation = matches!(dtype, DType::BF16 | DType::F16 | DType::F32);
    ensure!(is_activation, "`{name}` is {dtype}, but must be BF16, F16 or F32");
    Ok(dtype)
}

/// Checks a tensor whose rows may be padded, and returns the step from one row to the next.
fn strided(tensors: &Tensors, name: &str, dtype: DType, shape: &[usize]) -> Result<usize, CallError> {
    let tensor = tensors.require(name)?;
    let matches = tensor.dtype() == dtype && tensor.shape() == shape;
    ensure!(matches, "`{name}` is {tensor:?}, but must be {dtype}{shape:?}");
    ensure!(
        tensor.byte_offset().is_multiple_of(ALIGNMENT),
        "`{name}` must start on a {ALIGNMENT}-byte boundary"
    );
    let stride = shape.len().checked_sub(2).map_or(tensor.row_len(), |axis| tensor.strides()[axis]);
    let gap = (stride - tensor.row_len()) * dtype.size();
    ensure!(
        gap.is_multiple_of(ALIGNMENT),
        "`{name}` has {gap} bytes between rows, not a multiple of {ALIGNMENT}"
    );
    Ok(stride)
}

/// Checks a tensor that must have no gaps.
fn contiguous<'a>(
    tensors: &'a Tensors,
    name: &str,
    dtype: DType,
    shape: &[usize],
) -> Result<&'a Tensor, CallError> {
    strided(tensors, name, dtype, shape)?;
    let tensor = tensors.require(name)?;
    ensure!(tensor.is_contiguous(), "`{name}` must be contiguous");
    Ok(tensor)
}

/// Checks a contiguous tensor that may be left out, and says whether it is there.
fn optional(tensors: &Tensors, name: &str, dtype: DType, shape: &[usize]) -> Result<bool, CallError> {
    let present = tensors.contains_key(name);
    if present {
        contiguous(tensors, name, dtype, shape)?;
    }
    Ok(present)
}

/// Checks a contiguous input of I32 or I64, and returns its elements.
fn integers<'a, T: bytemuck::Pod>(call: &'a Call, name: &str, shape: &[usize]) -> Result<&'a [T], CallError> {
    let dtype = if size_of::<T>() == 4 { DType::I32 } else { DType::I64 };
    Ok(&contiguous(&call.inputs, name, dtype, shape)?.elements()[..shape.iter().product()])
}

fn is_within(value: impl TryInto<usize>, range: &Range<usize>) -> bool {
    value.try_into().is_ok_and(|value| range.contains(&value))
}

/// Checks an I32 input of counts, none of which may exceed `largest`.
fn lengths<'a>(call: &'a Call, name: &str, shape: &[usize], largest: usize) -> Result<&'a [i32], CallError> {
    let lengths = integers(call, name, shape)?;
    for (index, &length) in lengths.iter().enumerate() {
        let fits = is_within(length, &(0..largest.saturating_add(1)));
        ensure!(fits, "`{name}[{index}]` is {length}, but must be from 0 to {largest}");
    }
    Ok(lengths)
}

/// Checks an I32 input of cumulative offsets, which divides up to `rows` rows into `segments`. Returns the last offset.
fn starts(call: &Call, name: &str, segments: usize, rows: usize) -> Result<usize, CallError> {
    let starts = lengths(call, name, &[segments + 1], rows)?;
    ensure!(starts[0] == 0 && starts.is_sorted(), "`{name}` must start at 0 and never fall");
    Ok(starts[segments] as usize)
}

/// Checks `page_table`: the pages that hold the first `lengths[i]` keys of its row `i` must be among the `held` ones.
fn check_page_table(
    call: &Call,
    lengths: &[i32],
    page_size: usize,
    held: Range<usize>,
) -> Result<(), CallError> {
    let [_, max_pages] = call.inputs.dims("page_table")?;
    let table: &[i32] = integers(call, "page_table", &[lengths.len(), max_pages])?;
    let pages = held.len();
    let first = held.start;
    for (sequence, &length) in lengths.iter().enumerate() {
        let row = &table[sequence * max_pages..][..(length as usize).div_ceil(page_size)];
        for (index, &page) in row.iter().enumerate() {
            ensure!(
                is_within(page, &held),
                "`page_table[{sequence}, {index}]` is {page}, but the cache has {pages} pages from {first} on"
            );
        }
    }
    Ok(())
}

/// Checks `slots`. Two tokens with one slot would race, so slots other than -1 must be distinct.
fn check_slots(call: &Call, tokens: usize, held: Range<usize>) -> Result<(), CallError> {
    let slots = integers::<i64>(call, "slots", &[tokens])?;
    let count = held.len();
    let first = held.start;
    for (token, &slot) in slots.iter().enumerate() {
        let exists = slot == -1 || is_within(slot, &held);
        ensure!(exists, "`slots[{token}]` is {slot}, but the cache has {count} slots from {first} on");
    }
    let mut sorted = slots.to_vec();
    sorted.sort_unstable();
    for pair in sorted.windows(2) {
        ensure!(pair[0] == -1 || pair[0] != pair[1], "`slots` names slot {} twice", pair[0]);
    }
    Ok(())
}

/// The slots of a KV cache that holds `pages` pages from the call's `first_page` on.
fn held_slots(call: &Call, pages: usize, page_size: usize) -> Result<Range<usize>, CallError> {
    let first = first_page(call)?.saturating_mul(page_size);
    Ok(first..first.saturating_add(pages.saturating_mul(page_size)))
}

fn check_page_size(page_size: usize) -> Result<(), CallError> {
    let fits = page_size.is_power_of_two() && page_size <= 1 << 20;
    ensure!(fits, "the page size is {page_size}, not a power of two up to 2^20");
    Ok(())
}

fn check_count(what: &str, count: usize, largest: usize) -> Result<(), CallError> {
    ensure!((1..=largest).contains(&count), "{what} is {count}, but must be from 1 to {largest}");
    Ok(())
}

/// The number of the first page that the call's cache holds; 0 unless it is set.
fn first_page(call: &Call) -> Result<usize, CallError> {
    let first = call.settings.count("first_page").unwrap_or(0);
    ensure!(i32::try_from(first).is_ok(), "`first_page` is {first}, but must be below 2^31");
    Ok(first)
}

/// A number that is finite in float32.
fn finite(call: &Call, name: &str) -> Result<f32, CallError> {
    let value = call.settings.number(name)?;
    ensure!((value as f32).is_finite(), "`{name}` is {value}, but must be finite in float32");
    Ok(value as f32)
}

/// A finite number that may be left out.
fn finite_or(call: &Call, name: &str, default: f32) -> Result<f32, CallError> {
    if call.settings.contains(name) { finite(call, name) } else { Ok(default) }
}

/// A finite number that is not negative.
fn epsilon(call: &Call, name: &str) -> Result<f32, CallError> {
    let value = finite(call, name)?;
    ensure!(value >= 0.0, "`{name}` is {value}, but must not be negative");
    Ok(value)
}

/// Parses a text setting that must be one of `options`.
fn parse_option<T: Copy>(call: &Call, name: &str, options: &[(&str, T)]) -> Result<T, CallError> {
    let text = call.settings.text(name)?;
    options.iter().find(|(spelling, _)| *spelling == text).map(|&(_, meaning)| meaning).ok_or_else(|| {
        let spellings: Vec<_> = options.iter().map(|&(spelling, _)| spelling).collect();
        CallError(format!("`{name}` is `{text}`, but must be one of {}", spellings.join(", ")))
    })
}

/// Checks a hidden size, which is a whole number of 16-byte loads.
fn check_hidden(hidden: usize, largest: usize) -> Result<(), CallError> {
    let fits = (8..=largest).contains(&hidden) && hidden.is_multiple_of(8);
    ensure!(fits, "the hidden size is {hidden}, but must be a multiple of 8 from 8 to {largest}");
    Ok(())
}
