//! CUDA and SIMD kernels, and the devices that run them.
//!
//! Internal to `dsconform`: this API may change in any release.

mod contract;
pub mod cpu;
mod error;

pub use error::KernelError;
