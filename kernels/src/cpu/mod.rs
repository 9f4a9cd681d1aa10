//! SIMD, threaded CPU kernels.
//!
//! Each kernel is written once against `simd::Isa`, and compiled for every instruction set and activation
//! type. Arithmetic is float32. The order of every sum depends on the call and the instruction set alone, so
//! the number of threads never changes a bit of the result.

mod add_norm;
mod experts;
mod fp8_tile;
mod hyper;
mod indexer;
mod mla;
pub mod roofs;
mod rope;
mod routing;
mod simd;
#[cfg(test)]
mod tests;

use dsconform_tensor::{Call, DType, Tensor};
use half::{bf16, f16};

use crate::KernelError;
use crate::contract::{
    AddNorm, HcHead, HcPost, HcPre, IndexerScores, IndexerTopK, MlaDecode, Product, RopeAppend, RoutingTopK,
};
use simd::{Element, Isa, Level, WithIsa};

/// A CPU kernel for one operation.
pub struct CpuKernel {
    /// The operation, such as `mla/decode`.
    pub op: &'static str,
    /// Whether it takes the call.
    pub check: fn(&Call) -> Result<(), KernelError>,
    /// Computes the call's outputs on the current rayon pool.
    pub run: fn(&mut Call) -> Result<(), KernelError>,
    /// The same with the given instruction set in place of the fastest.
    pub run_with: fn(InstructionSet, &mut Call) -> Result<(), KernelError>,
}

impl CpuKernel {
    const fn of<K: Kernel>(op: &'static str) -> Self {
        Self { op, check: |call| K::prepare(call).map(drop), run: run::<K>, run_with: run_with::<K> }
    }
}

/// Every CPU kernel.
pub const KERNELS: &[CpuKernel] = &[
    CpuKernel::of::<MlaDecode>("mla/decode"),
    CpuKernel::of::<RopeAppend>("rope/append"),
    CpuKernel::of::<AddNorm>("fp16/add_norm"),
    CpuKernel::of::<RoutingTopK>("routing/topk"),
    CpuKernel::of::<HcPre>("hc/pre"),
    CpuKernel::of::<HcPost>("hc/post"),
    CpuKernel::of::<HcHead>("hc/head"),
    CpuKernel::of::<Product>("moe/matmul"),
    CpuKernel::of::<IndexerScores>("indexer/scores"),
    CpuKernel::of::<IndexerTopK>("indexer/topk"),
];

/// The kernel for `op`.
pub fn kernel(op: &str) -> Result<&'static CpuKernel, KernelError> {
    let kernel = KERNELS.iter().find(|kernel| kernel.op == op);
    kernel.ok_or_else(|| KernelError::Unsupported(format!("there is no kernel for {op}")))
}

/// The frequencies and the amplitude of a `rope/append` call.
pub fn rotation(call: &Call) -> Result<(Vec<f32>, f32), KernelError> {
    let rotation = RopeAppend::check(call)?.rotation;
    Ok((rotation.frequencies, rotation.amplitude))
}

/// The instruction set that the kernels use on this processor: `AVX-512`, `AVX2`, `NEON` or `portable`.
pub fn instruction_set() -> &'static str {
    Level::best().name()
}

/// An instruction set that this processor has.
#[derive(Clone, Copy)]
pub struct InstructionSet(Level);

impl InstructionSet {
    /// All that this processor has, the fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        Level::available().map(Self)
    }

    /// As [`instruction_set`] spells it.
    pub fn name(self) -> &'static str {
        self.0.name()
    }
}

/// A checked call that the CPU can compute.
trait Kernel: Sized {
    /// Checks the call, and gives its activation type.
    fn prepare(call: &Call) -> Result<(Self, DType), KernelError>;

    fn compute<S: Isa, T: Element>(&self, isa: S, call: &mut Call) -> Result<(), KernelError>;
}

fn run<K: Kernel>(call: &mut Call) -> Result<(), KernelError> {
    run_with::<K>(InstructionSet(Level::best()), call)
}

fn run_with<K: Kernel>(InstructionSet(level): InstructionSet, call: &mut Call) -> Result<(), KernelError> {
    let (kernel, dtype) = K::prepare(call)?;
    level.dispatch(Job { kernel, dtype, call })
}

struct Job<'a, K> {
    kernel: K,
    dtype: DType,
    call: &'a mut Call,
}

impl<K: Kernel> WithIsa for Job<'_, K> {
    type Output = Result<(), KernelError>;

    fn with<S: Isa>(self, isa: S) -> Self::Output {
        match self.dtype {
            DType::BF16 => self.kernel.compute::<S, bf16>(isa, self.call),
            DType::F16 => self.kernel.compute::<S, f16>(isa, self.call),
            DType::F32 => self.kernel.compute::<S, f32>(isa, self.call),
            other => Err(KernelError::Unsupported(format!("{other} activations"))),
        }
    }
}

/// The fewest items to hand to a thread, if each costs about as much as streaming `elements` elements.
///
/// A task then outlasts the waking of a thread, and a tiny call stays on the caller's.
fn items_per_task(elements: usize) -> usize {
    const TASK_ELEMENTS: usize = 1 << 17;
    TASK_ELEMENTS.div_ceil(elements.max(1))
}

/// An output's first `count` runs of `stride` elements, for threads to share out.
fn runs<T: bytemuck::Pod + Send>(
    output: &mut Tensor,
    count: usize,
    stride: usize,
) -> rayon::slice::ChunksMut<'_, T> {
    rayon::slice::ParallelSliceMut::par_chunks_mut(&mut output.elements_mut()[..count * stride], stride)
}

/// What an RMS norm multiplies by.
fn norm_factor(sum_of_squares: f32, count: usize, epsilon: f32) -> f32 {
    (f64::from(sum_of_squares) / count as f64 + f64::from(epsilon)).sqrt().recip() as f32
}
