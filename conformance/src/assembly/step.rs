//! A builder for one kernel call.

use anyhow::{Context, Result};
use dsconform_kernels::KernelError;
use dsconform_reference::blocks::rope::Rotary;
use dsconform_tensor::{Call, DType, Setting, Tensor};

use crate::ops::{GUARD, set_rotary};

/// Runs the kernel of the named operation on a call.
pub(crate) type RunKernel<'a> = &'a mut dyn FnMut(&str, &mut Call) -> Result<(), KernelError>;

pub(super) struct Step<'a> {
    kernels: RunKernel<'a>,
    op: &'static str,
    /// The activation type.
    dtype: DType,
    call: Call,
}

impl<'a> Step<'a> {
    pub fn new(kernels: RunKernel<'a>, op: &'static str, dtype: DType) -> Self {
        Self { kernels, op, dtype, call: Call::default() }
    }

    pub fn input(mut self, name: &str, tensor: &Tensor) -> Self {
        self.call.inputs.set(name, tensor.clone());
        self
    }

    pub fn optional(self, name: &str, tensor: Option<&Tensor>) -> Self {
        tensor.into_iter().fold(self, |step, tensor| step.input(name, tensor))
    }

    /// Adds an output that the kernel updates in place, such as a KV cache.
    pub fn updating(mut self, name: &str, tensor: &Tensor) -> Self {
        self.call.outputs.set(name, tensor.clone());
        self
    }

    pub fn typed_output(self, name: &str, dtype: DType, shape: &[usize]) -> Self {
        self.updating(name, &Tensor::poisoned(dtype, shape).padded(0, GUARD))
    }

    /// Adds an output in the activation type.
    pub fn output(self, name: &str, shape: &[usize]) -> Self {
        let dtype = self.dtype;
        self.typed_output(name, dtype, shape)
    }

    /// Adds an output in float32.
    pub fn fp32_output(self, name: &str, shape: &[usize]) -> Self {
        self.typed_output(name, DType::F32, shape)
    }

    pub fn set(mut self, name: &str, value: impl Into<Setting>) -> Self {
        self.call.settings.set(name, value);
        self
    }

    pub fn rotary(mut self, rotary: &Rotary) -> Self {
        set_rotary(&mut self.call, rotary);
        self
    }

    /// Runs the kernel, and returns the named outputs.
    pub fn run<const N: usize>(mut self, outputs: [&str; N]) -> Result<[Tensor; N]> {
        (self.kernels)(self.op, &mut self.call).context(self.op)?;
        Ok(self.call.outputs.require_mut(outputs)?.map(|output| output.clone()))
    }

    pub fn run_for(self, output: &str) -> Result<Tensor> {
        self.run([output]).map(|[output]| output)
    }
}
