//! Copies that rearrange elements without arithmetic, where an engine would take a view.

use std::ops::Range;

use dsconform_tensor::{DType, Tensor};

use crate::ops::run_starts;
use crate::ops::slices::take;

fn of_bytes(dtype: DType, shape: &[usize], bytes: &[u8]) -> Tensor {
    Tensor::from_bytes(dtype, shape, bytes).expect("a view keeps the count of elements")
}

pub(super) fn reshaped(x: &Tensor, shape: &[usize]) -> Tensor {
    of_bytes(x.dtype(), shape, &x.to_bytes())
}

/// Slices the last axis.
pub(super) fn channels(x: &Tensor, range: Range<usize>) -> Tensor {
    take(x, x.shape().len() - 1, &Vec::from_iter(range))
}

/// Concatenates `a` and `b` along the last axis.
pub(super) fn joined(a: &Tensor, b: &Tensor) -> Tensor {
    let rows = a
        .row_ranges()
        .zip(b.row_ranges())
        .flat_map(|(left, right)| [&a.storage()[left], &b.storage()[right]]);
    let shape = [&a.shape()[..a.shape().len() - 1], &[a.row_len() + b.row_len()]].concat();
    of_bytes(a.dtype(), &shape, &Vec::from_iter(rows).concat())
}

/// Stacks `a` and `b` along a new first axis.
pub(super) fn stacked(a: &Tensor, b: &Tensor) -> Tensor {
    of_bytes(a.dtype(), &[&[2], a.shape()].concat(), &[a.to_bytes(), b.to_bytes()].concat())
}

/// Each matrix of `[groups, rows, columns]`, transposed.
pub(super) fn transposed(x: &Tensor) -> Tensor {
    let values = x.to_f64();
    let rows = x.shape()[1];
    let columns = x.row_len();
    let at =
        |index: usize| index - index % (rows * columns) + index % rows * columns + index / rows % columns;
    Tensor::from_fn(x.dtype(), &[x.shape()[0], columns, rows], |index| values[at(index)])
}

/// A vector of integers.
pub(super) fn integers(dtype: DType, values: impl IntoIterator<Item = i64>) -> Tensor {
    let values = Vec::from_iter(values);
    Tensor::from_fn(dtype, &[values.len()], |index| values[index] as f64)
}

/// Builds an I32 matrix from lists, padding the shorter ones with -1.
pub(super) fn lists(lists: impl IntoIterator<Item = Vec<i64>>) -> Tensor {
    let lists = Vec::from_iter(lists);
    let width = lists.iter().map(Vec::len).max().unwrap_or(0).max(1);
    Tensor::from_fn(DType::I32, &[lists.len(), width], |at| {
        lists[at / width].get(at % width).map_or(-1.0, |&value| value as f64)
    })
}

/// The I32 prefix sums of `sizes`, as in `cu_seqlens`.
pub(super) fn starts(sizes: impl IntoIterator<Item = usize>) -> Tensor {
    integers(DType::I32, run_starts(sizes).into_iter().map(|start| start as i64))
}
