//! The backends that `bench` times.

mod candidate;
mod cpu;
mod gpu;
mod peer;

pub(crate) use cpu::Cpu;
pub(crate) use gpu::Gpu;
pub(crate) use peer::Peer;
