//! One module for each command, and what they share.

pub mod check;
pub mod output;
pub mod ptx;
