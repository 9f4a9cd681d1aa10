//! A stand-in for libcuda and for NVML. It refuses what the real driver refuses, and runs kernels on the emulator.
//!
//! It shows that the host's calls fit together, and nothing about a GPU. Its clock is made up: a kernel on a stream of
//! its own only takes 3 µs, a fill there 40 µs, and an event 2 µs.

mod api;
mod gpu;
mod parameters;

pub use parameters::parameter_layout;

/// `a100` or `h100`, which is the default.
pub const CARD: &str = "MOCK_CUDA_CARD";
/// Names a file that gets a line for each new context, and `module TARGET` for each module that is loaded.
pub const LOG: &str = "MOCK_CUDA_LOG";
/// `hang:ENTRY`, `fault:ENTRY` or `crash:ENTRY` for each launch of a kernel, or `reject:ENTRY` for its module.
pub const MISBEHAVE: &str = "MOCK_CUDA_MISBEHAVE";
/// A larger buffer does not fit.
pub const MAX_BUFFER_BYTES: usize = 512 << 20;

/// Makes `folder` one that, as `LD_LIBRARY_PATH`, gives a process this library in place of NVIDIA's. Cargo builds it
/// beside the tests that depend on it.
#[cfg(target_os = "linux")]
pub fn install(folder: &std::path::Path) -> std::io::Result<()> {
    let library = std::env::current_exe()?.with_file_name("libdsconform_mock_driver.so").canonicalize()?;
    let names = ["libcuda.so", "libnvidia-ml.so", "libnvidia-ml.so.1"];
    names.iter().try_for_each(|name| std::os::unix::fs::symlink(&library, folder.join(name)))
}
