//! A candidate written in Rust, and the public view of a call that it gets.

use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Result, ensure};
use dsconform_kernels::KernelError;
use dsconform_kernels::device::Clock;
use dsconform_tensor::{Call, Settings, Tensor, Tensors};
use rayon::ThreadPoolBuilder;

use crate::runner::{Earlier, Plan, Runner};
use crate::{Device, Ran, Site, Timer};

/// A kernel in Rust. `dsconform list OP` names the tensors and settings of each operation.
pub trait Kernel: Send {
    /// Fills the outputs.
    ///
    /// # Errors
    /// [`Unsupported`] skips the case. Any other error fails it, and so does a panic.
    fn run(&mut self, inputs: &Inputs<'_>, outputs: &mut Outputs<'_>) -> Result<()>;
}

/// The error by which a [`Kernel`] declines a call, with its reason.
#[derive(Debug, thiserror::Error)]
#[error("unsupported: {0}")]
pub struct Unsupported(pub String);

/// The input tensors and the settings of a call. Asking for one that it lacks is an error.
#[derive(Debug)]
pub struct Inputs<'a>(&'a Tensors, &'a Settings);

impl Inputs<'_> {
    /// The input called `name`.
    pub fn tensor(&self, name: &str) -> Result<View<'_>> {
        Ok(View(self.0.require(name)?))
    }

    /// A setting that is a size.
    pub fn count(&self, name: &str) -> Result<usize> {
        Ok(self.1.count(name)?)
    }

    /// A setting that is a real number.
    pub fn number(&self, name: &str) -> Result<f64> {
        Ok(self.1.number(name)?)
    }

    /// A setting that is a boolean.
    pub fn flag(&self, name: &str) -> Result<bool> {
        Ok(self.1.flag(name)?)
    }

    /// A setting that is one of a few names.
    pub fn text(&self, name: &str) -> Result<&str> {
        Ok(self.1.text(name)?)
    }
}

/// The output tensors of a call, which start as NaN.
#[derive(Debug)]
pub struct Outputs<'a>(&'a mut Tensors);

impl Outputs<'_> {
    /// The outputs with these distinct names.
    ///
    /// # Errors
    /// If the call lacks one.
    pub fn tensors<const N: usize>(&mut self, names: [&str; N]) -> Result<[Output<'_>; N]> {
        Ok(self.0.require_mut(names)?.map(Output))
    }
}

/// A tensor to read.
#[derive(Clone, Copy, Debug)]
pub struct View<'a>(&'a Tensor);

impl<'a> View<'a> {
    /// The element type: `bf16`, `fp16`, `fp32`, `e4m3`, `ue8m0`, `i32`, `i64` or `u8`.
    pub fn dtype(self) -> &'static str {
        self.0.dtype().short_name()
    }

    /// The extent of each axis.
    pub fn shape(self) -> &'a [usize] {
        self.0.shape()
    }

    /// The step along each axis, in elements.
    pub fn strides(self) -> &'a [usize] {
        self.0.strides()
    }

    /// The memory from its first element on, little-endian and 16-byte aligned.
    pub fn bytes(self) -> &'a [u8] {
        &self.0.storage()[self.0.byte_offset()..]
    }

    /// The elements in row-major order.
    pub fn values(self) -> Vec<f64> {
        self.0.to_f64()
    }
}

/// A tensor to write.
#[derive(Debug)]
pub struct Output<'a>(&'a mut Tensor);

impl Output<'_> {
    /// Its layout, and what it holds.
    pub fn view(&self) -> View<'_> {
        View(self.0)
    }

    /// The memory from its first element on. Writing between its rows, or past the last, fails the case.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        let start = self.0.byte_offset();
        &mut self.0.storage_mut()[start..]
    }

    /// Rounds `values`, which are in row-major order, into it.
    ///
    /// # Errors
    /// If they are not as many as its elements.
    pub fn fill(&mut self, values: &[f64]) -> Result<()> {
        ensure!(values.len() == self.0.element_count(), "{} values do not fill {:?}", values.len(), self.0);
        self.0.rewrite(|index, _| values[index]);
        Ok(())
    }
}

/// A [`Kernel`] that takes one call at a time.
#[derive(Clone)]
pub(crate) struct Native(Arc<Mutex<dyn Kernel>>);

impl Native {
    pub fn new(kernel: impl Kernel + 'static) -> Self {
        Self(Arc::new(Mutex::new(kernel)))
    }
}

impl std::fmt::Debug for Native {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("Native")
    }
}

impl Runner for Native {
    fn site(&self) -> Site {
        Site { device: Device::Cpu, hardware: None, software: None, threads: None }
    }

    fn run(&self, earlier: Earlier, plan: Plan, call: &mut Call) -> Result<Ran, KernelError> {
        if plan.placement.alignment.is_some_and(|bytes| bytes > 64) {
            return Err(KernelError::Unavailable("in Rust, `alignment` is at most 64 bytes".into()));
        }
        let threads = call.settings.count("threads").ok();
        let mut kernel = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let kernel = &mut *kernel;
        let run_all = || {
            let mut run = |call: &mut Call| {
                kernel.run(&Inputs(&call.inputs, &call.settings), &mut Outputs(&mut call.outputs))
            };
            earlier.calls.into_iter().try_for_each(|(_, mut own)| run(&mut own)).and_then(|()| run(call))
        };
        let pool = threads.map(|threads| ThreadPoolBuilder::new().num_threads(threads).build()).transpose();
        let result = match pool.map_err(|error| KernelError::Unavailable(error.to_string()))? {
            Some(pool) => pool.install(run_all),
            None => run_all(),
        };
        result.map(|()| Ran::default()).map_err(|error| match error.downcast() {
            Ok(Unsupported(reason)) => KernelError::Unsupported(reason),
            Err(error) => KernelError::Fault(format!("{error:#}")),
        })
    }

    fn timer(&mut self, _: Plan, _: Call, _: Clock) -> Result<Timer<'_>, KernelError> {
        Err(KernelError::Unsupported("a candidate in Rust can be checked, but not timed".into()))
    }
}
