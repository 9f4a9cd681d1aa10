//! Estimates how long a launch would take on a GPU, from the emulator's trace of a few of its blocks.
//!
//! `schedule` finds the SM that gets the most work. `replay` runs that SM's warps against its `pipe`s, with the `cost` of
//! each instruction and the card's `speeds`. `docs/estimates.md` describes the model and its error.
//!
//! Internal to `dsconform`: this API may change in any release.

mod cost;
mod launch;
mod pipe;
mod replay;
mod result;
mod schedule;
mod speeds;

pub use launch::estimate;
pub use result::{Estimate, HotLine, Resource};
