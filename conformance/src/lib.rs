//! Cases, the judge and the laws.
//!
//! Internal to `dsconform`: this API may change in any release.

mod candidate;
mod check;
mod goldens;
mod job;
pub mod judge;
pub mod laws;
mod ops;
mod outcome;
mod record;
pub mod replay;
mod trace_diff;
mod trial;
mod validate;

pub use candidate::{Backend, Candidate, Card, CpuKernels, CudaKernels};
pub use check::{CaseList, CheckOptions, Shard, check, check_op};
pub use goldens::{GoldenModel, engine_table};
pub use job::{Event, Job};
pub use ops::{Case, Draw, OPS, Op, Work};
pub use outcome::Outcome;
pub use record::{Prompt, record};
pub use trace_diff::diff_traces;
pub use trial::try_call;
pub use validate::{LayerRange, ValidateOptions, validate};
