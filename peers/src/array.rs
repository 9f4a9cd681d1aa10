//! What the operations need of a tensor library. Each library answers with the best operator that it has.

use anyhow::Result;
use dsconform_tensor::DType;

/// A library's tensor. Elementwise operators broadcast, and reductions keep their axis.
pub(crate) trait Array: Sized + 'static {
    fn new(values: &[f32], shape: &[usize], dtype: DType) -> Result<Self>;
    /// Indices for [`Self::gathered`].
    fn indices(values: &[i64], shape: &[usize]) -> Result<Self>;
    fn values(&self) -> Result<Vec<f32>>;
    fn cast(&self, dtype: DType) -> Result<Self>;
    fn dims(&self) -> Vec<usize>;

    fn reshaped(&self, shape: &[usize]) -> Result<Self>;
    /// A slice of the last axis.
    fn narrowed(&self, start: usize, len: usize) -> Result<Self>;
    /// With its last two axes exchanged.
    fn transposed(&self) -> Result<Self>;
    /// `[self; other]` along the last axis.
    fn concatenated(&self, other: &Self) -> Result<Self>;

    fn plus(&self, other: &Self) -> Result<Self>;
    fn times(&self, other: &Self) -> Result<Self>;
    fn divided_by(&self, other: &Self) -> Result<Self>;
    /// `self · factor + addend`. A step that would change nothing is left out.
    fn linear(&self, factor: f64, addend: f64) -> Result<Self>;
    /// `self + a · b`.
    fn plus_product(&self, a: &Self, b: &Self) -> Result<Self>;
    fn clamped(&self, low: f64, high: f64) -> Result<Self>;
    fn apply(&self, function: Function) -> Result<Self>;

    /// The matmul of two tensors of one rank.
    fn matmul(&self, other: &Self) -> Result<Self>;
    fn sum_over(&self, axis: usize) -> Result<Self>;
    /// Along the last axis, as are those below.
    fn amax(&self) -> Result<Self>;
    fn sum_of_squares(&self) -> Result<Self>;
    fn rms_normed(&self, weight: &Self, epsilon: f64) -> Result<Self>;
    /// The indices of the `k` largest, in any order.
    fn topk_indices(&self, k: usize) -> Result<Self>;
    fn gathered(&self, indices: &Self) -> Result<Self>;
    /// With zeros at `indices`.
    fn zeroed_at(&self, indices: &Self) -> Result<Self>;

    /// RoPE on `[tokens, heads, width]`, with cosines and sines of `[tokens, 1, width / 2]`.
    fn with_rope(&self, cos: &Self, sin: &Self, is_interleaved: bool) -> Result<Self>;
    /// The output and log-sum-exp of queries `[batch, rows, width]` over KV entries that are both key and value, if the
    /// library has a fused operator for that.
    fn fused_attention(&self, entries: &Self, mask: Option<&Self>, scale: f64) -> Result<Option<[Self; 2]>>;
}

/// A function of one tensor.
#[derive(Clone, Copy)]
pub(crate) enum Function {
    Sigmoid,
    Softplus,
    Silu,
    /// It may overwrite its argument.
    Relu,
    Sqrt,
    InverseSqrt,
    Log,
    /// Along the last axis.
    Softmax,
}
