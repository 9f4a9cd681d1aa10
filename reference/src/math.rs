//! The few float64 helpers that candle lacks.

use candle_core::{D, DType, Device, Result, Shape, Storage, Tensor};

/// A float64 tensor from row-major values.
pub fn tensor(values: Vec<f64>, shape: impl Into<Shape>) -> Result<Tensor> {
    Tensor::from_vec(values, shape.into(), &Device::Cpu)
}

/// A tensor's values in row-major order.
pub fn values(x: &Tensor) -> Result<Vec<f64>> {
    x.to_dtype(DType::F64)?.flatten_all()?.to_vec1()
}

/// Calls `read` with a tensor's values in row-major order, which are copied only if they are stored otherwise.
pub fn with_values<T>(x: &Tensor, read: impl FnOnce(&[f64]) -> T) -> Result<T> {
    let x = x.to_dtype(DType::F64)?.contiguous()?;
    let (storage, layout) = x.storage_and_layout();
    let Storage::Cpu(storage) = &*storage else { candle_core::bail!("the reference runs on the CPU") };
    Ok(read(&storage.as_slice()?[layout.start_offset()..][..x.elem_count()]))
}

/// Stored values of any type, widened to float64.
pub fn widen(stored: &dsconform_tensor::Tensor) -> Result<Tensor> {
    tensor(stored.to_f64(), stored.shape())
}

/// Converts to float32, to store the values in half the memory.
pub fn narrow(x: &Tensor) -> Result<Tensor> {
    x.to_dtype(DType::F32)
}

/// Applies `function` to each element.
pub fn map(x: &Tensor, function: impl FnMut(f64) -> f64) -> Result<Tensor> {
    tensor(with_values(x, |values| values.iter().copied().map(function).collect())?, x.shape())
}

/// A `[rows, columns]` tensor of `entry(row, column)`.
pub fn matrix(rows: usize, columns: usize, entry: impl Fn(usize, usize) -> f64) -> Result<Tensor> {
    tensor(
        (0..rows * columns).map(|index| entry(index / columns, index % columns)).collect(),
        (rows, columns),
    )
}

/// Cuts the last axis in two, after `first` channels.
pub fn split(x: &Tensor, first: usize) -> Result<(Tensor, Tensor)> {
    Ok((x.narrow(D::Minus1, 0, first)?, x.narrow(D::Minus1, first, x.dim(D::Minus1)? - first)?))
}

/// `[a; b]`: joins two tensors along their last axis.
pub fn join(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    Tensor::cat(&[a, b], D::Minus1)?.contiguous()
}

/// `σ(z) = 1 / (1 + e^-z)`.
pub fn sigmoid(z: f64) -> f64 {
    1.0 / (1.0 + (-z).exp())
}

/// `ln(1 + e^z)`, without overflow or cancellation.
pub fn softplus(z: f64) -> f64 {
    z.max(0.0) + (-z.abs()).exp().ln_1p()
}

/// The indices of the `k` largest values, largest first. Ties go to the lower index; `-∞` is never selected.
pub fn top_k(values: &[f64], k: usize) -> Vec<usize> {
    let mut order: Vec<usize> =
        (0..values.len()).filter(|&index| values[index] > f64::NEG_INFINITY).collect();
    order.sort_by(|&a, &b| (values[b] + 0.0).total_cmp(&(values[a] + 0.0))); // adding 0 makes -0 equal 0
    order.truncate(k);
    order
}

/// [`top_k`] of each row of `[rows, options]`.
pub fn top_k_rows(ranking: &Tensor, k: usize) -> Result<Vec<Vec<usize>>> {
    Ok(ranking.to_vec2::<f64>()?.iter().map(|row| top_k(row, k)).collect())
}
