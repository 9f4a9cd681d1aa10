//! candle's operators.

use anyhow::Result;
use candle_core::{D, Device, Tensor};
use candle_nn::{ops, rotary_emb};
use dsconform_tensor::DType;

use crate::array::{Array, Function};

impl Array for Tensor {
    fn new(values: &[f32], shape: &[usize], dtype: DType) -> Result<Self> {
        Self::from_slice(values, shape, &Device::Cpu)?.cast(dtype)
    }

    fn indices(values: &[i64], shape: &[usize]) -> Result<Self> {
        Ok(Self::from_slice(values, shape, &Device::Cpu)?)
    }

    fn values(&self) -> Result<Vec<f32>> {
        Ok(self.cast(DType::F32)?.flatten_all()?.to_vec1()?)
    }

    fn cast(&self, dtype: DType) -> Result<Self> {
        Ok(self.to_dtype(match dtype {
            DType::BF16 => candle_core::DType::BF16,
            DType::F16 => candle_core::DType::F16,
            _ => candle_core::DType::F32,
        })?)
    }

    fn dims(&self) -> Vec<usize> {
        self.shape().dims().to_vec()
    }

    fn reshaped(&self, shape: &[usize]) -> Result<Self> {
        Ok(self.reshape(shape)?)
    }

    fn narrowed(&self, start: usize, len: usize) -> Result<Self> {
        Ok(self.narrow(D::Minus1, start, len)?)
    }

    fn transposed(&self) -> Result<Self> {
        Ok(self.t()?)
    }

    fn concatenated(&self, other: &Self) -> Result<Self> {
        Ok(Self::cat(&[self, other], D::Minus1)?)
    }

    fn plus(&self, other: &Self) -> Result<Self> {
        Ok(self.broadcast_add(other)?)
    }

    fn times(&self, other: &Self) -> Result<Self> {
        Ok(self.broadcast_mul(other)?)
    }

    fn divided_by(&self, other: &Self) -> Result<Self> {
        Ok(self.broadcast_div(other)?)
    }

    fn linear(&self, factor: f64, addend: f64) -> Result<Self> {
        Ok(if (factor, addend) == (1.0, 0.0) { self.clone() } else { self.affine(factor, addend)? })
    }

    fn plus_product(&self, a: &Self, b: &Self) -> Result<Self> {
        match b.elem_count() {
            1 => self.plus(&a.linear(b.values()?[0].into(), 0.0)?),
            _ => self.plus(&a.times(b)?),
        }
    }

    fn clamped(&self, low: f64, high: f64) -> Result<Self> {
        Ok(self.clamp(low, high)?)
    }

    fn apply(&self, function: Function) -> Result<Self> {
        Ok(match function {
            Function::Sigmoid => ops::sigmoid(&self.contiguous()?)?,
            // candle has no log1p. Where 1 + t rounds to 1 the logarithm is t, and elsewhere the quotient corrects it.
            Function::Softplus => {
                let tail = self.abs()?.neg()?.exp()?;
                let sum = tail.affine(1.0, 1.0)?;
                let kept = tail.affine(1.0, 1.0)?.affine(1.0, -1.0)?;
                (self.relu()? + kept.eq(0.0)?.where_cond(&tail, &(sum.log()? * (&tail / &kept)?)?)?)?
            }
            Function::Silu => self.silu()?,
            Function::Relu => self.relu()?,
            Function::Sqrt => self.sqrt()?,
            Function::InverseSqrt => self.sqrt()?.recip()?,
            Function::Log => self.log()?,
            Function::Softmax => ops::softmax_last_dim(&self.contiguous()?)?,
        })
    }

    fn matmul(&self, other: &Self) -> Result<Self> {
        // It takes some strided operands as they are, and refuses others.
        Ok(self.matmul(other).or_else(|_| self.contiguous()?.matmul(&other.contiguous()?))?)
    }

    fn sum_over(&self, axis: usize) -> Result<Self> {
        Ok(self.sum_keepdim(axis)?)
    }

    fn amax(&self) -> Result<Self> {
        Ok(self.max_keepdim(D::Minus1)?)
    }

    fn sum_of_squares(&self) -> Result<Self> {
        Ok(self.sqr()?.sum_keepdim(D::Minus1)?)
    }

    fn rms_normed(&self, weight: &Self, epsilon: f64) -> Result<Self> {
        Ok(ops::rms_norm(&self.contiguous()?, weight, epsilon as f32)?)
    }

    fn topk_indices(&self, k: usize) -> Result<Self> {
        Ok(self.contiguous()?.arg_sort_last_dim(false)?.narrowed(0, k)?.contiguous()?)
    }

    fn gathered(&self, indices: &Self) -> Result<Self> {
        Ok(self.contiguous()?.gather(indices, D::Minus1)?)
    }

    fn zeroed_at(&self, indices: &Self) -> Result<Self> {
        Ok(self.scatter(indices, &Self::zeros(indices.shape(), self.dtype(), &Device::Cpu)?, D::Minus1)?)
    }

    fn with_rope(&self, cos: &Self, sin: &Self, is_interleaved: bool) -> Result<Self> {
        let rotate = if is_interleaved { rotary_emb::rope_i } else { rotary_emb::rope };
        Ok(rotate(&self.contiguous()?.unsqueeze(2)?, cos, sin)?.squeeze(2)?)
    }

    fn fused_attention(&self, _: &Self, _: Option<&Self>, _: f64) -> Result<Option<[Self; 2]>> {
        Ok(None)
    }
}
