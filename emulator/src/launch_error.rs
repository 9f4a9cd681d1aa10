//! Why a launch did not succeed.

use crate::hazard::{Hazard, in_lines};
use crate::{Counters, Fault};

/// Why a launch did not succeed. Only [`LaunchError::Fault`], [`LaunchError::Hazards`] and [`LaunchError::Refused`] are
/// verdicts on the kernel.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LaunchError {
    /// The kernel misbehaved.
    #[error(transparent)]
    Fault(#[from] Fault),
    /// The kernel broke a rule that no waiver covers. It ran to its end all the same, and memory holds its results.
    #[error("{}", in_lines(hazards))]
    Hazards {
        /// At least one.
        hazards: Vec<Hazard>,
        /// Of the whole launch.
        counters: Box<Counters>,
    },
    /// The kernel has an instruction that is malformed, or that the emulator lacks.
    #[error("PTX line {line}: cannot run `{instruction}`: {reason}")]
    Instruction {
        /// The line, from 1.
        line: u32,
        /// The instruction as written.
        instruction: String,
        /// Why it cannot run.
        reason: String,
    },
    /// A driver would refuse the grid or the block.
    #[error("{0}")]
    Refused(String),
    /// The [chosen blocks](crate::ChosenBlocks) cannot stand for the launch.
    #[error("{0}")]
    OutOfReach(String),
    /// The target, the entry or the arguments are unusable.
    #[error("{0}")]
    Invalid(String),
}
