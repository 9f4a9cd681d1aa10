//! SIMD, threaded CPU kernels.

use dsconform_tensor::Call;

use crate::KernelError;

/// A CPU kernel for one operation.
pub struct CpuKernel {
    /// The operation, such as `mla/decode`.
    pub op: &'static str,
    /// Computes the call's outputs on the current rayon pool.
    pub run: fn(&mut Call) -> Result<(), KernelError>,
}

/// Every CPU kernel.
pub const KERNELS: &[CpuKernel] = &[];
