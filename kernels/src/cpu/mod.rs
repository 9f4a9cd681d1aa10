//! SIMD, threaded CPU kernels.
//!
//! Each kernel is written once against `simd::Isa`, and compiled for every instruction set and activation
//! type. Sums are float32, and three kernels multiply on a `bf16` unit if there is one. The order of every sum
//! depends on the call and the instruction set alone, so the number of threads never changes a bit of the result.

mod add_norm;
mod bf16;
mod experts;
mod fp8_tile;
mod hyper;
mod indexer;
mod mla;
mod parallel;
pub mod roofline;
mod rope;
mod routing;
mod simd;
#[cfg(test)]
mod tests;

use std::sync::LazyLock;

use dsconform_tensor::{Call, DType};

use crate::KernelError;
use crate::contract::{
    AddNorm, Gemm, HcHead, HcPost, HcPre, IndexerScores, IndexerTopK, MlaDecode, RopeAppend, RoutingTopK,
};
use bf16::Bf16Unit;
pub use simd::InstructionSet;
use simd::{Element, Isa, with_isa};

/// A CPU kernel for one operation.
pub struct CpuKernel {
    /// The operation, such as `mla/decode`.
    pub op: &'static str,
    /// Whether it takes the call.
    pub check: fn(&Call) -> Result<(), KernelError>,
    /// Computes the call's outputs on the current rayon pool.
    pub run: fn(&mut Call) -> Result<(), KernelError>,
    /// The same with the given instruction set in place of the chosen one.
    pub run_with: fn(InstructionSet, &mut Call) -> Result<(), KernelError>,
}

impl CpuKernel {
    const fn of<K: Kernel>(op: &'static str) -> Self {
        Self {
            op,
            check: |call| K::prepare(call).map(drop),
            run: |call| run_with::<K>(chosen_set()?, call),
            run_with: run_with::<K>,
        }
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
    CpuKernel::of::<Gemm>("moe/matmul"),
    CpuKernel::of::<IndexerScores>("indexer/scores"),
    CpuKernel::of::<IndexerTopK>("indexer/topk"),
];

/// The kernel for `op`.
pub fn kernel(op: &str) -> Result<&'static CpuKernel, KernelError> {
    let kernel = KERNELS.iter().find(|kernel| kernel.op == op);
    kernel.ok_or_else(|| KernelError::Unsupported(format!("there is no kernel for {op}")))
}

/// RoPE's inverse frequencies for a `rope/append` call, and YaRN's factor on the cosine and sine.
pub fn rotation(call: &Call) -> Result<(Vec<f32>, f32), KernelError> {
    let rope = RopeAppend::check(call)?.rope;
    Ok((rope.inv_freq, rope.mscale))
}

/// The name of the instruction set that the kernels use on this CPU.
pub fn instruction_set() -> &'static str {
    chosen_set().map_or("no instruction set", InstructionSet::name)
}

/// The fastest instruction set, unless the environment names another.
fn chosen_set() -> Result<InstructionSet, KernelError> {
    const VARIABLE: &str = "DSCONFORM_INSTRUCTION_SET";
    static CHOSEN: LazyLock<Result<InstructionSet, String>> = LazyLock::new(|| {
        let Some(name) = std::env::var_os(VARIABLE).filter(|name| !name.is_empty()) else {
            return Ok(InstructionSet::best());
        };
        InstructionSet::available().find(|set| name.eq_ignore_ascii_case(set.name())).ok_or_else(|| {
            let names = Vec::from_iter(InstructionSet::available().map(InstructionSet::name));
            format!("{VARIABLE} is {name:?}, but this processor has only {}", names.join(", "))
        })
    });
    CHOSEN.clone().map_err(KernelError::Unavailable)
}

/// A checked call that the CPU can compute.
trait Kernel: Sized {
    /// Checks the call, and returns its activation type.
    fn prepare(call: &Call) -> Result<(Self, DType), KernelError>;

    fn compute<S: Isa, T: Element>(
        &self,
        isa: S,
        unit: Option<&dyn Bf16Unit>,
        call: &mut Call,
    ) -> Result<(), KernelError>;
}

fn run_with<K: Kernel>(set: InstructionSet, call: &mut Call) -> Result<(), KernelError> {
    let (kernel, dtype) = K::prepare(call)?;
    let unit = set.bf16_unit();
    match dtype {
        DType::BF16 => with_isa!(set, |isa| kernel.compute::<_, half::bf16>(isa, unit, call)),
        DType::F16 => with_isa!(set, |isa| kernel.compute::<_, half::f16>(isa, unit, call)),
        DType::F32 => with_isa!(set, |isa| kernel.compute::<_, f32>(isa, unit, call)),
        other => Err(KernelError::Unsupported(format!("{other} activations"))),
    }
}

/// The factor that an RMS norm multiplies by.
fn norm_factor(sum_of_squares: f32, count: usize, epsilon: f32) -> f32 {
    (f64::from(sum_of_squares) / count as f64 + f64::from(epsilon)).sqrt().recip() as f32
}
