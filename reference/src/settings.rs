//! A whole model's settings, resolved layer by layer. Each block's own settings sit beside its equations.

use dsconform_tensor::{Quantizer, ScaleRule};
use serde::Serialize;

use crate::Family;
use crate::blocks::compressed_attention::CompressedAttention;
use crate::blocks::engram::Engram;
use crate::blocks::hyper::HyperConnections;
use crate::blocks::indexer::Indexer;
use crate::blocks::mha::MultiHeadAttention;
use crate::blocks::mla::{LatentAttention, Sparsity};
use crate::blocks::moe::Experts;
use crate::blocks::overflow::OverflowScaling;
use crate::blocks::rope::Rotary;
use crate::blocks::shared_entries::SharedEntries;

/// A layer's attention.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Attention {
    /// V1.
    MultiHead(MultiHeadAttention),
    /// V2 to V3.2.
    Latent(LatentAttention),
    /// V4 and V4.1.
    Compressed(CompressedAttention),
}

impl Attention {
    /// `H`.
    pub fn heads(&self) -> usize {
        match self {
            Self::MultiHead(attention) => attention.heads,
            Self::Latent(attention) => attention.heads,
            Self::Compressed(attention) => attention.heads,
        }
    }

    /// This layer's RoPE settings.
    pub fn rotary(&self) -> &Rotary {
        match self {
            Self::MultiHead(attention) => &attention.rotary,
            Self::Latent(attention) => &attention.rotary,
            Self::Compressed(attention) => &attention.rotary,
        }
    }

    /// The same, to change it.
    pub fn rotary_mut(&mut self) -> &mut Rotary {
        match self {
            Self::MultiHead(attention) => &mut attention.rotary,
            Self::Latent(attention) => &mut attention.rotary,
            Self::Compressed(attention) => &mut attention.rotary,
        }
    }

    /// This layer's own indexer, if it has one.
    pub fn indexer_mut(&mut self) -> Option<&mut Indexer> {
        match self {
            Self::Latent(LatentAttention { sparsity: Sparsity::Indexed(indexer), .. }) => Some(indexer),
            Self::Compressed(attention) => attention.indexer.as_mut(),
            _ => None,
        }
    }

    /// V4.1's source of compressed KV entries, if this layer has one.
    pub fn sharing(&self) -> Option<&SharedEntries> {
        if let Self::Compressed(attention) = self { attention.sharing.as_ref() } else { None }
    }

    /// The layers whose normalised input this one reads through [`crate::Chunk::inputs`].
    pub fn sources(&self) -> impl Iterator<Item = usize> {
        let candidates = self.sharing().and_then(|sharing| Some(sharing.candidates.as_ref()?.source));
        self.sharing().map(|sharing| sharing.source).into_iter().chain(candidates)
    }

    /// The layer whose input makes the compressed KV entries that this one attends to, if that need not be its own.
    pub fn cache_source(&self) -> Option<usize> {
        self.sharing().map(|sharing| sharing.source)
    }

    /// The stages of its [`Self::sources`] that it computes again, each as a layer and a name within that.
    pub fn borrowed_stages(&self) -> Vec<(usize, &'static str)> {
        let Some(shared) = self.sharing() else { return Vec::new() };
        let of_candidates = shared.candidates.iter().map(|candidates| (candidates.source, "indexer.queries"));
        [(shared.source, "attn.shared_entries"), (shared.source, "indexer.shared_keys")]
            .into_iter()
            .chain(of_candidates)
            .collect()
    }

    /// The stages that the attention of `layer` reads after they were rounded to FP4 as a part of the model.
    pub fn fp4_stages(&self, layer: usize) -> Vec<(usize, &'static str)> {
        let Self::Compressed(CompressedAttention { sharing: Some(shared), indexer, .. }) = self else {
            return Vec::new();
        };
        let mut stages = vec![(shared.source, "attn.shared_entries")];
        if indexer.as_ref().is_some_and(|indexer| indexer.quantizer.is_some()) {
            stages.extend([(shared.source, "indexer.shared_keys"), (layer, "indexer.queries")]);
        }
        stages.retain(|_| shared.quantizer.is_some());
        stages
    }

    /// The parts that change no value of a short sequence, each with the length from which it does.
    pub fn late_parts(&self) -> Vec<(&'static str, usize)> {
        let Self::Compressed(attention) = self else { return Vec::new() };
        let candidates = attention.sharing.iter().filter_map(|shared| shared.candidates.as_ref());
        // The first blocks to be dropped hardly ever hold a selected entry, so a fifth of them must be.
        let tokens = candidates
            .map(|own| ((own.kept + own.kept.div_ceil(4)) * own.block).saturating_mul(attention.ratio));
        let window = ("the sliding window", attention.window.saturating_add(1));
        [window].into_iter().chain(tokens.map(|tokens| ("the candidate blocks", tokens))).collect()
    }

    /// Makes it keep its KV cache in groups. `quantizer` is given what DeepSeek's code does for this block in FP8.
    pub fn quantize_cache(&mut self, quantizer: impl Fn(Quantizer) -> Quantizer) {
        match self {
            Self::Latent(mla) => {
                mla.cache_quantizer = Some(quantizer(Quantizer::fp8(128, ScaleRule::Reciprocal)))
            }
            Self::Compressed(v4) => {
                v4.cache_quantizer = Some(quantizer(Quantizer::fp8(64, ScaleRule::PowerOfTwo)));
                v4.sharing
                    .iter_mut()
                    .for_each(|shared| shared.quantizer = shared.quantizer.or(v4.cache_quantizer));
            }
            Self::MultiHead(_) => {}
        }
    }

    /// `τ`, the factor of the attention logits.
    pub fn softmax_scale(&self) -> f64 {
        self.rotary().softmax_scale(match self {
            Self::MultiHead(attention) => attention.head_width,
            Self::Latent(attention) => attention.query_width(),
            Self::Compressed(attention) => attention.head_width,
        })
    }
}

/// A layer's feed-forward part.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum FeedForward {
    /// One SwiGLU.
    Dense {
        /// Its inner width.
        width: usize,
    },
    /// A mixture of experts.
    Experts(Experts),
}

/// One layer.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct LayerSettings {
    /// What V4.1 adds to the streams ahead of some layers.
    pub engram: Option<Engram>,
    /// The first sublayer.
    pub attention: Attention,
    /// The second sublayer.
    pub feed_forward: FeedForward,
}

impl LayerSettings {
    /// Whether all that comes before its feed-forward part is as in `other`.
    pub fn attends_as(&self, other: &Self) -> bool {
        (&self.engram, &self.attention) == (&other.engram, &other.attention)
    }

    /// What it does by token id, as a verb, if it needs more than the residual stream.
    pub fn use_of_token_ids(&self) -> Option<&'static str> {
        let routes_by_id = matches!(&self.feed_forward, FeedForward::Experts(moe) if moe.hashed || moe.image_token.is_some());
        self.engram.as_ref().map(|_| "looks up Engram's rows").or(routes_by_id.then_some("routes"))
    }
}

/// Everything but the weights.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ModelSettings {
    /// The architecture, for profiles and reports. No block branches on it.
    pub family: Family,
    /// The number of token ids.
    pub vocabulary: usize,
    /// `d`, the width of the residual stream.
    pub hidden: usize,
    /// `ε` of the norms on the residual stream.
    pub epsilon: f64,
    /// Whether the embedding is also the output matrix.
    pub tied_embeddings: bool,
    /// The main layers.
    pub layers: Vec<LayerSettings>,
    /// The layer of each multi-token prediction module.
    pub prediction_layers: Vec<LayerSettings>,
    /// Whether those modules take the embedding at position 0 as zero.
    pub blanks_first_embedding: bool,
    /// The id of the tokens whose embeddings come from an image encoder.
    pub image_token: Option<usize>,
    /// V4's streams, in place of the plain residual.
    pub hyper_connections: Option<HyperConnections>,
    /// The factor by which the residual stream is divided when it is stored.
    pub overflow_scaling: OverflowScaling,
}

impl ModelSettings {
    /// Whether the residual stream carries [a late `pre`](crate::blocks::late_hyper).
    pub fn has_late_streams(&self) -> bool {
        self.hyper_connections.as_ref().is_some_and(|hyper| hyper.is_late)
    }

    /// The stages of a layer that together hold what it hands to the next.
    pub fn stream_stages(&self) -> &'static [&'static str] {
        if self.has_late_streams() { &["out", "out_pre"] } else { &["out"] }
    }

    /// The [`Attention::sources`] of the main layers from `first` on.
    pub fn sources_from(&self, first: usize) -> impl Iterator<Item = usize> {
        self.layers.iter().skip(first).flat_map(|layer| layer.attention.sources())
    }

    /// The last layer up to `layer` from which on the model needs nothing of earlier layers but the residual stream.
    pub fn independent_layer(&self, layer: usize) -> usize {
        let shares_selection = |layer: &LayerSettings| matches!(&layer.attention, Attention::Latent(mla) if mla.sparsity == Sparsity::Shared);
        let is_independent = |&first: &usize| {
            !self.layers.get(first).is_some_and(shares_selection)
                && self.sources_from(first).all(|source| source >= first)
        };
        (0..=layer).rev().find(is_independent).unwrap_or(0)
    }

    /// The main layers, then those of the prediction modules.
    pub fn all_layers_mut(&mut self) -> impl Iterator<Item = &mut LayerSettings> {
        self.layers.iter_mut().chain(&mut self.prediction_layers)
    }

    /// The latent attention of each layer that has it.
    pub fn latent_attention_mut(&mut self) -> impl Iterator<Item = &mut LatentAttention> {
        self.all_layers_mut().filter_map(|layer| match &mut layer.attention {
            Attention::Latent(attention) => Some(attention),
            _ => None,
        })
    }

    /// The experts of each layer that has them.
    pub fn experts_mut(&mut self) -> impl Iterator<Item = &mut Experts> {
        self.all_layers_mut().filter_map(|layer| match &mut layer.feed_forward {
            FeedForward::Experts(experts) => Some(experts),
            FeedForward::Dense { .. } => None,
        })
    }
}
