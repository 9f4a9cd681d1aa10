//! CUDA and SIMD kernels, and the devices that run them.
//!
//! Internal to `dsconform`: this API may change in any release.

mod contract;
pub mod cpu;
pub mod cuda;
pub mod device;
mod error;
pub mod ptx;

pub use error::KernelError;
