//! Which weight makes the channels that a matrix takes in.
//!
//! AWQ and SmoothQuant divide a channel by some factor where it is made, and multiply every matrix's column for it by the same.
//! That changes both weights, and leaves the model as it was.

use dsconform_reference::stage::{Owner, has_ending};
use dsconform_reference::{Attention, FeedForward, Role, WeightSpec};

use crate::layout::Layout;

impl Layout {
    /// The norm, or the matrix, whose outputs reach the inputs of the matrix `name` through linear steps alone.
    pub fn source_of(&self, name: &str) -> Option<&WeightSpec> {
        let (owner, leaf) = Owner::split(name);
        let layer = match owner {
            Owner::Layer(index) => self.settings.layers.get(index)?,
            Owner::Prediction(depth) => self.settings.prediction_layers.get(depth)?,
            Owner::Model => return None,
        };
        let at = name.strip_suffix(leaf)?;
        let find = |leaf: &str| self.spec(&format!("{at}{leaf}"));
        let is_clamped = matches!(&layer.feed_forward, FeedForward::Experts(moe) if moe.limit.is_some());
        match (leaf, &layer.attention) {
            (
                "attn.wq"
                | "attn.wq_a"
                | "attn.wk"
                | "attn.wv"
                | "attn.wkv"
                | "attn.wkv_a"
                | "indexer.weights_proj",
                _,
            ) => find("attn_norm"),
            ("indexer.wk", Attention::Latent(_)) => find("attn_norm"),
            ("attn.wq_b" | "indexer.wq_b", _) => find("attn.q_norm").or(find("attn_norm")),
            ("attn.wkv_b", _) => find("attn.kv_norm"),
            ("attn.wo", Attention::MultiHead(mha)) if mha.heads == mha.key_heads && !mha.biased => {
                find("attn.wv")
            }
            _ if has_ending(leaf, "compressor.wkv") || has_ending(leaf, "compressor.wgate") => {
                find("attn_norm")
            }
            _ if leaf == "router.gate" || has_ending(leaf, "w1") || has_ending(leaf, "w3") => {
                find("ffn_norm")
            }
            _ => self.spec(&format!("{}.w3", name.strip_suffix(".w2").filter(|_| !is_clamped)?)),
        }
    }

    /// The matrix that takes in the outputs of the matrix `name` so, if there is one.
    pub fn sink_of(&self, name: &str) -> Option<&WeightSpec> {
        let (block, leaf) = name.rsplit_once('.')?;
        let sink = self.spec(&format!("{block}.{}", if leaf == "wv" { "wo" } else { "w2" }))?;
        self.source_of(&sink.name)
            .is_some_and(|source| source.role == Role::Matrix && source.name == name)
            .then_some(sink)
    }
}
