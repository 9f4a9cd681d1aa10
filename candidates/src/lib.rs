//! The kernels that users bring: Python, Triton, CUDA, any program, or Rust. `docs/candidates.md` describes their manifest.
//!
//! Internal to `dsconform`: this API may change in any release.

mod allowances;
mod conventions;
mod cuda;
mod external;
mod formula;
mod manifest;
mod native;
mod process;
mod runner;
mod shape_only;
mod signature;
mod starter;
mod supports;
mod syntax;
mod timer;
mod traits;
mod tunings;

pub use allowances::{Allowances, Operands, Sums};
pub use external::External;
pub use manifest::Manifest;
pub use native::{Inputs, Kernel, Output, Outputs, Unsupported, View};
pub use process::Reference;
pub use runner::{Conditions, Device, HAZARDS, Launched, Ran, Site, Timed, Timer};
pub use signature::{Role, Signature, TensorSignature, is_in_place};
pub use starter::{Language, starter_files};
pub use tunings::Tunings;
