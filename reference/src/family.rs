//! The model families, each described by the blocks that it has and the way that it is published.

use serde::{Serialize, Serializer};

use crate::blocks::routing::{Method, Scoring};

/// A generation of the architecture. Kimi-K2 and Mistral's MLA models are V3; GLM-5 is V3.2.
///
/// Code should ask a family what it has. Only config dialects, presets and engine profiles list families by name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Family {
    /// The name in reports.
    pub name: &'static str,
    /// The attention block.
    pub attention: AttentionKind,
    /// The router, where a config does not say otherwise.
    pub router: RouterKind,
    /// Whether experts may clamp their SwiGLU inputs.
    pub clamps_swiglu: bool,
    /// How a sublayer's output joins the residual stream.
    pub residual: Residual,
    /// Whether the prediction modules take the embedding at position 0 as zero.
    pub blanks_first_embedding: bool,
    /// The KV cache that DeepSeek's code keeps.
    pub cache: KvCache,
    /// The format of the published weights.
    pub weights: PublishedWeights,
    /// Whether published checkpoints use the tensor names of DeepSeek's own code, and not those of transformers.
    pub has_native_names: bool,
}

/// A kind of attention block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AttentionKind {
    /// Multi-head or grouped-query attention.
    MultiHead,
    /// MLA over all earlier tokens.
    Latent,
    /// MLA over the tokens that an indexer selects.
    SparseLatent,
    /// A sliding window and compressed KV entries.
    Compressed,
    /// The same, with entries and top-k selections that layers share, and with Engram.
    SharedCompressed,
}

/// A kind of residual stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Residual {
    /// One stream, to which each sublayer adds.
    Sum,
    /// Hyper-connections.
    Streams,
    /// Hyper-connections that are one step late.
    LateStreams,
}

/// A family's default routing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RouterKind {
    /// How logits become scores.
    pub scoring: Scoring,
    /// How experts are selected.
    pub method: Method,
    /// Whether the selected experts' weights are normalised.
    pub normalizes: bool,
    /// Whether the leading layers route by token id. Otherwise they are dense.
    pub hashes_leading_layers: bool,
}

/// What the KV cache and the indexer's cache hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KvCache {
    /// Values in the activation type.
    Unquantized,
    /// Quantised MLA latents and indexer keys.
    QuantizedLatents,
    /// A quantised window, compressed KV entries and indexer keys.
    QuantizedEntries,
    /// The same, in formats that are part of the model.
    RoundedEntries,
}

/// The format of a published checkpoint's large matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PublishedWeights {
    /// bfloat16.
    Plain,
    /// FP8 with float32 block scales.
    Fp8,
    /// FP8 with power-of-two (ue8m0) block scales.
    Fp8PowerOfTwo,
    /// The same, but the routed experts are MXFP4.
    Fp4Experts,
}

impl Family {
    /// DeepSeek-MoE.
    pub const V1: Self = Self {
        name: "V1",
        attention: AttentionKind::MultiHead,
        router: RouterKind {
            scoring: Scoring::Softmax,
            method: Method::Greedy,
            normalizes: false,
            hashes_leading_layers: false,
        },
        clamps_swiglu: false,
        residual: Residual::Sum,
        blanks_first_embedding: true,
        cache: KvCache::Unquantized,
        weights: PublishedWeights::Plain,
        has_native_names: false,
    };
    /// DeepSeek-V2.
    pub const V2: Self = Self { name: "V2", attention: AttentionKind::Latent, ..Self::V1 };
    /// DeepSeek-V3 and R1.
    pub const V3: Self = Self {
        name: "V3",
        router: RouterKind {
            scoring: Scoring::Sigmoid,
            method: Method::NoauxTc,
            normalizes: true,
            ..Self::V2.router
        },
        weights: PublishedWeights::Fp8,
        ..Self::V2
    };
    /// DeepSeek-V3.2.
    pub const V32: Self = Self {
        name: "V3.2",
        attention: AttentionKind::SparseLatent,
        cache: KvCache::QuantizedLatents,
        weights: PublishedWeights::Fp8PowerOfTwo,
        ..Self::V3
    };
    /// DeepSeek-V4.
    pub const V4: Self = Self {
        name: "V4",
        attention: AttentionKind::Compressed,
        router: RouterKind { scoring: Scoring::SqrtSoftplus, hashes_leading_layers: true, ..Self::V3.router },
        clamps_swiglu: true,
        residual: Residual::Streams,
        blanks_first_embedding: false,
        cache: KvCache::QuantizedEntries,
        weights: PublishedWeights::Fp4Experts,
        has_native_names: true,
    };
    /// DeepSeek-V4.1.
    pub const V41: Self = Self {
        name: "V4.1",
        attention: AttentionKind::SharedCompressed,
        router: RouterKind { hashes_leading_layers: false, ..Self::V4.router },
        residual: Residual::LateStreams,
        cache: KvCache::RoundedEntries,
        ..Self::V4
    };
}

impl Serialize for Family {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name)
    }
}
