//! Model configs, tensor names and weights.
//!
//! Internal to `dsconform`: this API may change in any release.

mod checkpoint;
mod config;
mod declared;
mod error;
mod format;
mod hub;
mod layout;
mod matrix;
mod names;
pub mod presets;
mod seeded;
mod store;
mod stored;
mod tokenizer;
mod weights;
pub mod writer;

pub use checkpoint::Checkpoint;
pub use config::{Config, ConfigError, parse_config};
pub use error::CheckpointError;
pub use format::WeightFormat;
pub use names::published_name;
pub use seeded::{Recipe, SeededWeights};
pub use weights::CheckpointWeights;
