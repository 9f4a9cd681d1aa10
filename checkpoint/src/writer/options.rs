//! The choices in writing a checkpoint.

use crate::WeightFormat;

/// How tensors are named and grouped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Naming {
    /// As on the model hub.
    Published,
    /// As in DeepSeek's own inference code.
    Native,
    /// With each layer's experts in two tensors, as transformers holds them.
    Stacked,
    /// With stacked experts and every fused matrix of vLLM.
    Fused,
}

/// The layout and format of a checkpoint.
#[derive(Clone, Debug)]
pub struct WriteOptions {
    /// The names.
    pub naming: Naming,
    /// FP8 applies to the matrices that published checkpoints quantise, and FP4 to the feed-forward ones. The rest
    /// is then bfloat16. Float32 tensors stay so.
    pub format: WeightFormat,
    /// The most data in a shard. A checkpoint that fits in one has no index.
    pub shard_bytes: usize,
    /// Whether the MTP modules are stored.
    pub prediction_modules: bool,
}

impl Default for WriteOptions {
    fn default() -> Self {
        Self {
            naming: Naming::Published,
            format: WeightFormat::BF16,
            shard_bytes: usize::MAX,
            prediction_modules: true,
        }
    }
}
