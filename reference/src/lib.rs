//! Each DeepSeek block in float64.
//!
//! Internal to `dsconform`: this API may change in any release.

pub mod blocks;
mod draft;
mod family;
mod layout;
mod linear;
pub mod math;
mod model;
mod number_format;
mod probe;
pub mod profile;
mod settings;
pub mod stage;
mod state;
mod weights;

pub use candle_core::{Error, Result, Tensor};
pub use family::{AttentionKind, Family, KvCache, PublishedWeights, Residual, RouterKind};
pub use layout::{Role, WeightSpec, weight_specs};
pub use linear::Linear;
pub use model::{Model, Output};
pub use number_format::NumberFormat;
pub use probe::{Chosen, GroupSelection, Hook, Origin, Point, Probe, TopK};
pub use settings::{Attention, FeedForward, LayerSettings, ModelSettings};
pub use state::{Chunk, CompressorState, LayerState, Rows, State};
pub use weights::{Scope, Weights};
