//! What the operations take from a user's model, for `check --config`.

use dsconform_reference::blocks::compressed_attention::CompressedAttention;
use dsconform_reference::blocks::engram::Engram;
use dsconform_reference::blocks::indexer::Indexer;
use dsconform_reference::blocks::mla::{LatentAttention, Sparsity};
use dsconform_reference::blocks::moe::Experts;
use dsconform_reference::{Attention, FeedForward, LayerSettings, ModelSettings};

/// The usual tensor-parallel size: the GPUs of one node.
const RANKS: usize = 8;

fn layers(model: &ModelSettings) -> impl Iterator<Item = &LayerSettings> {
    model.layers.iter().chain(&model.prediction_layers)
}

pub(super) fn latent_attention(model: &ModelSettings) -> impl Iterator<Item = &LatentAttention> {
    layers(model).filter_map(|layer| match &layer.attention {
        Attention::Latent(attention) => Some(attention),
        _ => None,
    })
}

fn windowed_attention(model: &ModelSettings) -> impl Iterator<Item = &CompressedAttention> {
    layers(model).filter_map(|layer| match &layer.attention {
        Attention::Compressed(attention) => Some(attention),
        _ => None,
    })
}

/// V4's attention.
pub(super) fn compressed_attention(model: &ModelSettings) -> impl Iterator<Item = &CompressedAttention> {
    windowed_attention(model).filter(|attention| attention.normalizes_heads)
}

/// V4.1's attention.
pub(super) fn shared_attention(model: &ModelSettings) -> impl Iterator<Item = &CompressedAttention> {
    windowed_attention(model).filter(|attention| !attention.normalizes_heads)
}

pub(super) fn engrams(model: &ModelSettings) -> impl Iterator<Item = &Engram> {
    layers(model).filter_map(|layer| layer.engram.as_ref())
}

/// Lists each indexer with the attention block that it selects keys for.
pub(super) fn indexers(model: &ModelSettings) -> impl Iterator<Item = (&Indexer, &Attention)> {
    layers(model).filter_map(|layer| match &layer.attention {
        Attention::Latent(LatentAttention { sparsity: Sparsity::Indexed(indexer), .. })
        | Attention::Compressed(CompressedAttention { indexer: Some(indexer), .. }) => {
            Some((indexer, &layer.attention))
        }
        _ => None,
    })
}

pub(super) fn experts(model: &ModelSettings) -> impl Iterator<Item = &Experts> {
    layers(model).filter_map(|layer| match &layer.feed_forward {
        FeedForward::Experts(experts) => Some(experts),
        FeedForward::Dense { .. } => None,
    })
}

/// One rank's share of `heads`, or all of them if the ranks cannot split them evenly.
pub(super) fn rank_heads(heads: usize) -> usize {
    if heads.is_multiple_of(RANKS) { heads / RANKS } else { heads }
}
