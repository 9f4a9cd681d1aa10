//! One module for each command, and what they share.

pub mod bench;
pub mod check;
pub mod diff;
pub mod diff_checkpoints;
pub mod faults;
pub mod import;
pub mod inspect;
pub mod output;
pub mod ptx;
pub mod record;
pub mod report;
pub mod results;
pub mod validate;
