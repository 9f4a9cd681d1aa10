//! Cases, the judge and the laws.
//!
//! Internal to `dsconform`: this API may change in any release.

mod assembly;
mod backend;
mod candidate;
mod check;
mod diagnosis;
pub mod domain;
mod entrant;
mod faults;
mod fingerprint;
mod generate;
mod goldens;
mod hollow;
mod job;
pub mod judge;
pub mod laws;
mod mutation;
mod ops;
mod outcome;
mod profile;
mod record;
pub mod replay;
mod signature;
mod support;
mod threads;
mod trace_diff;
mod trial;
mod tunings;
mod validate;
mod vocabulary;

pub use backend::{Backend, with_architecture};
pub use candidate::{Architecture, Candidate, Card, CpuKernels, CudaKernels};
pub use check::{Baseline, CaseList, CheckOptions, Shard, Tier, check, check_entrant, check_op};
pub use diagnosis::diagnose;
pub use entrant::Entrant;
pub use faults::{Fault, Imitation, score_faults};
pub use generate::{Effort, Generated, Plan, Support, generate, sample};
pub use goldens::{GoldenModel, engine_table};
pub use job::{Event, Job};
pub use mutation::{MutationOptions, try_mutants};
pub use ops::{Case, Draw, OPS, Op, Profile, op_named};
pub use outcome::Outcome;
pub use profile::{Emulation, ProfiledCase, emulate, kernel_table, machine_code};
pub use record::{Prompt, record};
pub use signature::{candidate_op, candidate_ops, describe};
pub use trace_diff::diff_traces;
pub use trial::{Picker, try_call, try_large_call};
pub use validate::{LayerRange, ValidateOptions, validate};
pub use vocabulary::CheckpointVocabulary;
