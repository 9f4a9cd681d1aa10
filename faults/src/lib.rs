//! The catalogue of known faults, their injection into the reference, and diagnosis. See `docs/faults.md`.
//!
//! Internal to `dsconform`: this API may change in any release.

mod catalogue;
mod description;
mod diagnosis;
mod failure;
mod fault;
mod fit;
mod injection;
mod nudge;
mod site;

pub use description::FailedStage;
pub use diagnosis::diagnose;
pub use failure::{Cause, Failure};
pub use fault::{Fault, MODEL};
pub use nudge::{Nudge, Reach, Setting};
pub use site::{Scene, Seen};
