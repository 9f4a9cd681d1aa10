//! Model configs, tensor names and weights.
//!
//! Internal to `dsconform`: this API may change in any release.

mod arrangement;
mod census;
mod channels;
mod checkpoint;
mod config;
mod declared;
mod diff;
mod error;
mod exclusions;
mod findings;
mod formats;
mod ggml;
mod gguf;
mod hexadecimal;
mod hub;
mod inspect;
mod layout;
mod matrix;
mod module;
mod names;
pub mod presets;
mod progress;
mod rounding;
mod search;
mod seeded;
mod sketch;
mod store;
mod stored;
mod token_classes;
mod tokenizer;
mod weights;
pub mod writer;

pub use checkpoint::Checkpoint;
pub use config::{Config, ConfigError, parse_config};
pub use diff::{Agreement, Comparison, ResolvedSettings};
pub use error::CheckpointError;
pub use findings::Findings;
pub use formats::{Activations, Calibrated, WeightFormat};
pub use ggml::BlockType;
pub use gguf::GgufError;
pub use inspect::{Depth, Inspection, Inventory, LayerKind, Parameters};
pub use module::Module;
pub use names::published_name;
pub use progress::Progress;
pub use rounding::ColumnError;
pub use seeded::{Recipe, SeededWeights};
pub use sketch::{Derivation, Sketch};
pub use weights::{CheckpointWeights, InputScale};
