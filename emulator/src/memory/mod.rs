//! The state spaces, and the sanitizers that watch them.

mod global;

pub(crate) use global::GlobalMemory;
