//! Model configs, tensor names and weights.
//!
//! Internal to `dsconform`: this API may change in any release.

mod census;
mod checkpoint;
mod config;
mod declared;
mod diff;
mod error;
mod findings;
mod format;
mod hexadecimal;
mod hub;
mod inspect;
mod layout;
mod matrix;
mod names;
pub mod presets;
mod progress;
mod seeded;
mod store;
mod stored;
mod tokenizer;
mod weights;
pub mod writer;

pub use checkpoint::Checkpoint;
pub use config::{Config, ConfigError, parse_config};
pub use diff::{Agreement, Comparison};
pub use error::CheckpointError;
pub use findings::Findings;
pub use format::WeightFormat;
pub use inspect::{Depth, Inspection, Inventory, LayerKind, Parameters};
pub use names::published_name;
pub use progress::Progress;
pub use seeded::{Recipe, SeededWeights};
pub use weights::CheckpointWeights;
