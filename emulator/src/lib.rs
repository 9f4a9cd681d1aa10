//! Runs PTX on the CPU, warp by warp, with sanitizers.
//!
//! `syntax` parses a file, `decode` turns an entry into a `kernel`, and `machine` executes that on `registers`
//! and `memory`, with the GPU's arithmetic from `numeric`.
//!
//! Internal to `dsconform`: this API may change in any release.

mod card;
mod chosen_blocks;
mod counters;
mod decode;
mod emulator;
mod error;
mod hazard;
mod im2col;
mod kernel;
mod launch;
mod launch_error;
mod launch_file;
mod location;
mod machine;
mod memory;
mod module;
mod numeric;
mod options;
mod printing;
mod registers;
mod simd;
mod syntax;
mod target;
mod tensor_map;
mod tensor_map_encoding;
mod tensor_map_fields;
mod touched;
pub mod trace;
mod tracing;

pub use card::{Card, Datasheet, Rates};
pub use chosen_blocks::{ChosenBlocks, Ends};
pub use counters::Counters;
pub use emulator::Emulator;
pub use error::{AddressError, Fault, FaultKind, ParseError};
pub use hazard::{Hazard, HazardKind, Hazards, Waiver};
pub use launch::{Argument, Launch};
pub use launch_error::LaunchError;
pub use launch_file::{LaunchFile, Outcome};
pub use location::{Location, SourceLine};
pub use module::{Module, Parameter, Resources};
pub use numeric::approximation_bound;
pub use options::Options;
pub use tensor_map_encoding::{DriverIm2col, DriverTensorMap, TensorMap};
pub use touched::Touched;
