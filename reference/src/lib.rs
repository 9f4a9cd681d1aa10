//! Each DeepSeek block in float64.
//!
//! Internal to `dsconform`: this API may change in any release.

pub mod blocks;
mod layout;
pub mod math;
mod model;
mod probe;
pub mod profile;
mod settings;
mod state;
mod weights;

pub use candle_core::{Error, Result, Tensor};
pub use layout::{Role, WeightSpec, weight_specs};
pub use model::{Model, Output};
pub use probe::{GroupChoice, Hook, Origin, Point, Probe};
pub use settings::{Attention, Family, FeedForward, LayerSettings, ModelSettings};
pub use state::{Chunk, LayerState, Rows, State};
pub use weights::{Linear, Scope, Weights};
