//! One module for each command, and what they share.

pub mod bench;
pub mod candidates;
pub mod check;
pub mod colour;
pub mod completions;
pub mod diff;
pub mod diff_checkpoints;
pub mod emulate;
pub mod faults;
pub mod import;
pub mod inputs;
pub mod inspect;
pub mod interrupt;
pub mod judge;
pub mod list;
pub mod new;
pub mod output;
pub mod progress;
pub mod ptx;
pub mod record;
pub mod report;
pub mod results;
pub mod selftest;
pub mod validate;
