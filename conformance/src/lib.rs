//! Operations and their domains, `check`, the laws, the fault scorecard and mutation testing.
//!
//! Internal to `dsconform`: this API may change in any release.

mod assembly;
mod backend;
mod candidate;
mod case_file;
mod check;
mod diagnosis;
pub mod domain;
mod estimates;
mod generate;
mod goldens;
mod injection;
pub mod laws;
mod mutation;
mod ops;
mod outcome;
mod own;
mod passes;
mod profile;
mod same_bytes;
mod scorecard;
mod signature;
mod simulated_kernel;
mod support;
mod threads;
mod tier;
mod trial;
mod tunings;
mod user_kernel;
mod zero_prefix;

pub use backend::{Backend, with_architecture};
pub use candidate::{Architecture, Candidate, Card, CpuKernels, CudaKernels};
pub use check::{Baseline, CaseList, CheckOptions, Shard, check, check_op, check_user_kernel};
pub use diagnosis::explain_call;
pub use estimates::{EstimatedCase, estimated_cases};
pub use generate::{Draw, Effort, Generated, Plan, Support, generate, sample};
pub use goldens::{Judgement, WHOLE_MODEL, check_cast};
pub use mutation::{MutationOptions, try_mutants};
pub use ops::{Case, OPS, Op, Profile, op_named};
pub use outcome::Outcome;
pub use passes::Passes;
pub use profile::{Emulation, ProfiledCase, emulate, kernel_table, machine_code};
pub use scorecard::score_faults;
pub use signature::{candidate_op, candidate_ops, describe};
pub use simulated_kernel::SimulatedKernel;
pub use tier::Tier;
pub use trial::{try_call, try_large_call};
pub use user_kernel::UserKernel;
