//! What the conformance checks cannot see: the other instruction sets, thread counts and refusals.

mod agreement;
mod calls;
mod contracts;
