//! CUDA and SIMD kernels, and the devices that run them.
//!
//! Internal to `dsconform`: this API may change in any release.

#[allow(dead_code, unused_imports, reason = "no kernel uses the contracts yet")]
mod contract;
pub mod cpu;
mod error;

pub use error::KernelError;
