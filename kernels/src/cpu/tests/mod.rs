//! What the conformance checks cannot see: refusals, and the order of experts that tie.

mod calls;
mod contracts;
mod ties;
