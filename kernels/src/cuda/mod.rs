//! The launchers of the kernels in `cuda/`.
//!
//! Each launcher's `params!` mirrors a struct of its source file, field by field, and its constants mirror those of the
//! source. A nested struct is the concatenation of its parts.

mod add_norm;
mod compressor;
mod engram;
mod fp8;
mod hyper;
mod indexer;
mod launch;
mod matmul;
mod memory;
mod moe;
mod prefill;
mod prepared;
mod probes;
mod registry;
mod roofline;
mod rope;
mod routing;
mod split_attention;
#[cfg(test)]
mod tests;

pub use launch::pool_start;
pub use memory::{Memory, workspace_bytes};
pub use prepared::{LAUNCHED_BLOCKS, Prepared};
pub use probes::Probe;
pub use registry::{Architecture, CudaKernel, KERNELS, kernels_for};
pub use roofline::RooflinePeak;
