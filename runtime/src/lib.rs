//! Stand-ins for libcuda, libcudart and NVML. A program that loads them finds one GPU, whose kernels run on the emulator
//! in the program's own process and at its own addresses.
//!
//! `api` has the entry points, which act on the one `device`. `submission` runs work, and
//! `stream_order` finds races between streams. `image` finds the PTX in what a program loads. Each launch
//! and each gap of ours goes to the `journal`, from which `summary` gives the verdict.
//!
//! Internal to `dsconform`: this API may change in any release.

#[cfg(target_os = "linux")]
mod allocations;
#[cfg(target_os = "linux")]
mod api;
#[cfg(target_os = "linux")]
mod device;
#[cfg(target_os = "linux")]
mod error;
#[cfg(target_os = "linux")]
mod hardware;
#[cfg(target_os = "linux")]
mod host_view;
#[cfg(target_os = "linux")]
mod image;
#[cfg(target_os = "linux")]
mod installation;
mod journal;
#[cfg(target_os = "linux")]
mod kernels;
#[cfg(target_os = "linux")]
mod program;
#[cfg(target_os = "linux")]
mod redirect;
mod settings;
#[cfg(target_os = "linux")]
mod stream_order;
#[cfg(target_os = "linux")]
mod streams;
#[cfg(target_os = "linux")]
mod strided;
#[cfg(target_os = "linux")]
mod submission;
mod summary;
#[cfg(target_os = "linux")]
mod work;

#[cfg(target_os = "linux")]
pub use installation::{LIBRARY_VARIABLE, find_library};
pub use journal::Event;
#[cfg(target_os = "linux")]
pub use program::run_emulated;
pub use settings::{Settings, read_waivers};
pub use summary::Summary;
