//! The catalogue of known faults, their injection into the reference, and diagnosis. See `docs/faults.md`.
//!
//! Internal to `dsconform`: this API may change in any release.

mod catalogue;
mod description;
mod diagnosis;
mod fault;
mod injection;
mod site;

pub use description::FailedStage;
pub use diagnosis::{Failure, diagnose};
pub use fault::{Fault, MODEL};
pub use site::{Scene, Seen};
