//! Unusable input, and kernels that misbehave.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::location::Location;

/// Text that is not well-formed PTX.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("PTX line {line}: {message}")]
pub struct ParseError {
    /// The line, from 1.
    pub line: u32,
    /// What is wrong there.
    pub message: String,
}

/// A host copy that does not lie within one buffer.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct AddressError(pub(crate) String);

/// The ways a kernel can misbehave.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum FaultKind {
    /// An access outside every buffer or variable.
    OutOfBounds,
    /// An address that is not a multiple of the access size.
    Misaligned,
    /// Conflicting accesses that nothing orders, or data of an asynchronous copy touched before its wait.
    Race,
    /// A read of memory that nothing has written.
    Uninitialized,
    /// Threads wait for others that can never come.
    Deadlock,
    /// A block ran past [`Options::step_limit`](crate::Options::step_limit).
    StepLimit,
    /// The kernel executed `trap`, failed an assertion, or broke an instruction's precondition.
    Trap,
}

impl fmt::Display for FaultKind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// What a kernel did wrong.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{kind}: {message}")]
pub struct Fault {
    /// The kind of fault.
    pub kind: FaultKind,
    /// What happened, with the block, the thread, the instruction and the memory involved.
    pub message: String,
    /// The instruction. In a race it is the later access, and in a deadlock the first wait.
    pub location: Location,
}
