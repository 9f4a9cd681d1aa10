//! Runs PTX on the CPU, warp by warp, with sanitizers.
//!
//! Internal to `dsconform`: this API may change in any release.

mod card;
mod counters;
mod emulator;
mod error;
mod launch;
mod launch_file;
mod memory;
mod module;

pub use card::Card;
pub use counters::Counters;
pub use emulator::{Emulator, Options};
pub use error::{AddressError, Fault, FaultKind, LaunchError, ParseError};
pub use launch::{Argument, Launch};
pub use launch_file::{LaunchFile, Outcome};
pub use module::Module;
