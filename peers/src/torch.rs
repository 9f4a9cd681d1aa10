//! libtorch's operators.

use anyhow::Result;
use dsconform_tensor::DType;
use tch::{Kind, Tensor};

use crate::array::{Array, Function};

fn sizes(shape: &[usize]) -> Vec<i64> {
    shape.iter().map(|&size| size as i64).collect()
}

fn width(x: &Tensor) -> i64 {
    x.size().last().copied().unwrap_or(1)
}

impl Array for Tensor {
    fn new(values: &[f32], shape: &[usize], dtype: DType) -> Result<Self> {
        Self::f_from_slice(values)?.reshaped(shape)?.cast(dtype)
    }

    fn indices(values: &[i64], shape: &[usize]) -> Result<Self> {
        Self::f_from_slice(values)?.reshaped(shape)
    }

    fn values(&self) -> Result<Vec<f32>> {
        Ok(self.cast(DType::F32)?.f_contiguous()?.f_view(-1)?.try_into()?)
    }

    fn cast(&self, dtype: DType) -> Result<Self> {
        Ok(self.f_to_kind(match dtype {
            DType::BF16 => Kind::BFloat16,
            DType::F16 => Kind::Half,
            _ => Kind::Float,
        })?)
    }

    fn dims(&self) -> Vec<usize> {
        self.size().into_iter().map(|size| size as usize).collect()
    }

    fn reshaped(&self, shape: &[usize]) -> Result<Self> {
        Ok(self.f_reshape(sizes(shape))?)
    }

    fn narrowed(&self, start: usize, len: usize) -> Result<Self> {
        Ok(self.f_narrow(-1, start as i64, len as i64)?)
    }

    fn transposed(&self) -> Result<Self> {
        Ok(self.f_transpose(-1, -2)?)
    }

    fn concatenated(&self, other: &Self) -> Result<Self> {
        Ok(Self::f_cat(&[self, other], -1)?)
    }

    fn plus(&self, other: &Self) -> Result<Self> {
        Ok(self.f_add(other)?)
    }

    fn times(&self, other: &Self) -> Result<Self> {
        Ok(self.f_mul(other)?)
    }

    fn divided_by(&self, other: &Self) -> Result<Self> {
        Ok(self.f_div(other)?)
    }

    fn linear(&self, factor: f64, addend: f64) -> Result<Self> {
        let scaled = if factor == 1.0 { self.shallow_clone() } else { self.f_mul_scalar(factor)? };
        Ok(if addend == 0.0 { scaled } else { scaled.f_add_scalar(addend)? })
    }

    fn plus_product(&self, a: &Self, b: &Self) -> Result<Self> {
        Ok(self.f_addcmul(a, b)?)
    }

    fn clamped(&self, low: f64, high: f64) -> Result<Self> {
        Ok(self.f_clamp(low, high)?)
    }

    fn apply(&self, function: Function) -> Result<Self> {
        Ok(match function {
            Function::Sigmoid => self.f_sigmoid(),
            Function::Softplus => self.f_softplus(),
            Function::Silu => self.f_silu(),
            Function::Relu => self.shallow_clone().f_relu_(),
            Function::Sqrt => self.f_sqrt(),
            Function::InverseSqrt => self.f_rsqrt(),
            Function::Log => self.f_log(),
            Function::Softmax => self.f_softmax(-1, None),
        }?)
    }

    fn matmul(&self, other: &Self) -> Result<Self> {
        Ok(self.f_matmul(other)?)
    }

    fn sum_over(&self, axis: usize) -> Result<Self> {
        Ok(self.f_sum_dim_intlist(axis as i64, true, None)?)
    }

    fn amax(&self) -> Result<Self> {
        Ok(self.f_amax(-1, true)?)
    }

    fn sum_of_squares(&self) -> Result<Self> {
        Ok(self.f_linalg_norm(2.0, -1, true, None)?.f_square()?)
    }

    fn rms_normed(&self, weight: &Self, epsilon: f64) -> Result<Self> {
        Ok(self.f_rms_norm([width(self)], Some(weight), epsilon)?)
    }

    fn topk_indices(&self, k: usize) -> Result<Self> {
        Ok(self.f_topk(k as i64, -1, true, false)?.1)
    }

    fn gathered(&self, indices: &Self) -> Result<Self> {
        Ok(self.f_gather(-1, indices, false)?)
    }

    fn zeroed_at(&self, indices: &Self) -> Result<Self> {
        Ok(self.f_scatter_value(-1, indices, 0.0)?)
    }

    fn with_rope(&self, cos: &Self, sin: &Self, is_interleaved: bool) -> Result<Self> {
        let (pairs, axis) = if is_interleaved { ([-1, 2], -1) } else { ([2, -1], -2) };
        let pairs = self.f_unflatten(-1, pairs)?;
        // One complex multiplication, as in DeepSeek's own code.
        if is_interleaved && self.kind() == Kind::Float {
            let rotated = pairs.f_view_as_complex()?.f_mul(&Self::f_complex(cos, sin)?)?;
            return Ok(rotated.f_view_as_real()?.f_flatten(-2, -1)?);
        }
        let a = pairs.f_select(axis, 0)?;
        let b = pairs.f_select(axis, 1)?;
        let rotated = [a.times(cos)?.plus_product(&b, &sin.f_neg()?)?, b.times(cos)?.plus_product(&a, sin)?];
        Ok(Self::f_stack(&rotated, axis)?.f_flatten(-2, -1)?)
    }

    fn fused_attention(&self, entries: &Self, mask: Option<&Self>, scale: f64) -> Result<Option<[Self; 2]>> {
        let q = self.f_unsqueeze(1)?;
        let entries = entries.f_unsqueeze(1)?;
        let (out, lse) = Self::f_internal_scaled_dot_product_flash_attention_for_cpu(
            &q, &entries, &entries, 0.0, false, mask, scale,
        )?;
        Ok(Some([out, lse]))
    }
}
