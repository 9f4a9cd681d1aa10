//! Cases, the judge and the laws.
//!
//! Internal to `dsconform`: this API may change in any release.

mod candidate;
mod check;
mod goldens;
pub mod judge;
pub mod laws;
mod ops;
mod outcome;
pub mod replay;
mod trial;

pub use candidate::{Backend, Candidate, Card, CpuKernels, CudaKernels};
pub use check::{CaseList, CheckOptions, Shard, check, check_op};
pub use goldens::GoldenModel;
pub use ops::{Case, Draw, OPS, Op, Work};
pub use outcome::Outcome;
pub use trial::try_call;
