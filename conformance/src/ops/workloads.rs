//! The cases on which an operation's kernels are timed and profiled.

use dsconform_tensor::DType;

use super::case::{Case, Shape};

/// A case on which a CUDA kernel's use of memory is counted. It has a published model's widths, and few enough
/// multiprocessors that each block has a long run of work, as it has at full size.
pub struct Profile {
    /// The case.
    pub case: Case,
    /// Whether bandwidth bounds the kernel there, so that it must waste none.
    pub is_memory_bound: bool,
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
        self.profiles.push(Profile { case, is_memory_bound: true });
        self
    }

    pub(super) fn compute_bound(mut self, label: &str, shape: impl Shape) -> Self {
        let case = Case::new(self.op, label, self.dtype, shape);
        self.profiles.push(Profile { case, is_memory_bound: false });
        self
    }
}
