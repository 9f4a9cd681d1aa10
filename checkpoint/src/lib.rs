//! Model configs, tensor names and weights.
//!
//! Internal to `dsconform`: this API may change in any release.

mod config;
mod names;
pub mod presets;
mod seeded;

pub use config::{Config, ConfigError, parse_config};
pub use names::published_name;
pub use seeded::{Recipe, SeededWeights};
