//! The cases on which an operation's kernels are timed and profiled.

use dsconform_tensor::DType;

use super::case::{Case, Shape};

/// A case on which the emulator counts a CUDA kernel's memory traffic. It has a published model's widths, and so few
/// SMs that each block does as much work as it does at full size.
pub struct Profile {
    /// The case.
    pub case: Case,
    /// Whether the kernel is bound by bandwidth on this case, so that it must not waste any.
    pub is_memory_bound: bool,
    /// A tensor that the kernel's second launch reads again by design.
    pub reread: Option<&'static str>,
}

/// An operation's benchmarks and profiled cases, which all have one activation type.
pub struct Workloads {
    op: &'static str,
    dtype: DType,
    pub(super) benchmarks: Vec<Case>,
    pub(super) gpu_benchmarks: Vec<Case>,
    pub(super) profiles: Vec<Profile>,
}

impl Workloads {
    pub(super) fn new(op: &'static str, dtype: DType) -> Self {
        Self { op, dtype, benchmarks: Vec::new(), gpu_benchmarks: Vec::new(), profiles: Vec::new() }
    }

    pub(super) fn benchmark(mut self, label: &str, shape: impl Shape) -> Self {
        self.benchmarks.push(Case::new(self.op, label, self.dtype, shape));
        self
    }

    pub(super) fn gpu_benchmark(mut self, label: &str, shape: impl Shape) -> Self {
        self.gpu_benchmarks.push(Case::new(self.op, label, self.dtype, shape));
        self
    }

    pub(super) fn memory_bound(mut self, label: &str, shape: impl Shape) -> Self {
        let case = Case::new(self.op, label, self.dtype, shape);
        self.profiles.push(Profile { case, is_memory_bound: true, reread: None });
        self
    }

    /// Says of the latest profile that a second launch reads this tensor again.
    pub(super) fn rereading(mut self, tensor: Option<&'static str>) -> Self {
        self.profiles.last_mut().into_iter().for_each(|profile| profile.reread = tensor);
        self
    }

    pub(super) fn compute_bound(mut self, label: &str, shape: impl Shape) -> Self {
        let case = Case::new(self.op, label, self.dtype, shape);
        self.profiles.push(Profile { case, is_memory_bound: false, reread: None });
        self
    }
}
