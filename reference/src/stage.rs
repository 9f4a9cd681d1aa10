//! The stages of a model: the probed values that a trace may hold, and what each one is.

/// The stage that holds a few log-probabilities for each token, as a server returns them.
pub const TOP_LOG_PROBABILITIES: &str = "top_log_probabilities";
/// The stage that holds all of them, for an engine that shows no logits.
pub const LOG_PROBABILITIES: &str = "log_probabilities";

/// The module that computes a stage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    /// The embedding or the head.
    Model,
    /// `layers.L.`
    Layer(usize),
    /// `mtp.K.`: draft step `K`, or in a weight's name the multi-token prediction module `K`.
    Prediction(usize),
}

/// The part of its module that computes a stage.
#[allow(missing_docs, reason = "the variants are the parts' names")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Embedding,
    Attention,
    FeedForward,
    Head,
}

/// The block whose result a stage is.
#[allow(missing_docs, reason = "the variants are the blocks' names")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Block {
    Embedding,
    Norm,
    Rope,
    Attention,
    Indexer,
    Router,
    FeedForward,
    Residual,
    HyperConnections,
    Engram,
    Head,
}

/// What a stage holds. `T` counts tokens, and `d` is the hidden size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// `[T, d]`: rows of the embedding.
    Embedding,
    /// `[T, d]`: the normalised input of a sublayer.
    SublayerInput,
    /// `[T, d]`: the output of a sublayer, before the residual sum.
    SublayerOutput,
    /// `[T, d]`, or `[T, streams, d]`: the whole residual stream.
    Stream,
    /// `[T, streams]`: the coefficients with which V4.1's next sublayer reads the streams.
    LatePre,
    /// What V4.1 caches or scores, after the rounding that is part of the model.
    Rounded,
    /// `[T, d]`: the input of the output matrix.
    FinalNorm,
    /// `[T, vocabulary]`: logits or log-probabilities. A trace may hold them for some tokens only.
    Logits,
    /// `[T, k]`: some of the log-probabilities.
    TopLogits,
    /// `[T, k]`: a top-k selection.
    Ids,
    /// `[T, k]`: the selected experts' weights, in the order of their ids.
    RouterWeights,
    /// A table or a scalar that does not depend on the tokens.
    Constant,
    /// `[T, rank]`: the normalised output of a down-projection of attention, which only the next matrix reads.
    Latent,
    /// Queries or keys after RoPE, which engines may write in another layout.
    Rotated,
    /// Keys or values that only the expanded form of MLA computes.
    ExpandedKv,
    /// `[T, heads, width]`: attention's output before its projection.
    Heads,
    /// Any other probed value.
    Intermediate,
}

/// Each name without its owner's prefix. A name that is not listed is an intermediate of its first dotted part's row.
const TABLE: &[(&str, Part, Block, Kind)] = &[
    ("embed", Part::Embedding, Block::Embedding, Kind::Embedding),
    ("previous", Part::Embedding, Block::Embedding, Kind::Intermediate),
    ("enorm", Part::Embedding, Block::Norm, Kind::Intermediate),
    ("hnorm", Part::Embedding, Block::Norm, Kind::Intermediate),
    ("e_proj", Part::Embedding, Block::Embedding, Kind::Intermediate),
    ("h_proj", Part::Embedding, Block::Embedding, Kind::Intermediate),
    ("eh_proj", Part::Embedding, Block::Embedding, Kind::Intermediate),
    ("in", Part::Embedding, Block::Embedding, Kind::Intermediate),
    ("engram", Part::Attention, Block::Engram, Kind::Intermediate),
    ("engram.streams", Part::Attention, Block::Engram, Kind::Stream),
    ("attn_hc", Part::Attention, Block::HyperConnections, Kind::Intermediate),
    ("attn_norm", Part::Attention, Block::Norm, Kind::Intermediate),
    ("attn_in", Part::Attention, Block::Norm, Kind::SublayerInput),
    ("rope", Part::Attention, Block::Rope, Kind::Intermediate),
    ("rope.frequencies", Part::Attention, Block::Rope, Kind::Constant),
    ("indexer", Part::Attention, Block::Indexer, Kind::Intermediate),
    ("indexer.ids", Part::Attention, Block::Indexer, Kind::Ids),
    ("indexer.queries", Part::Attention, Block::Indexer, Kind::Rounded),
    ("indexer.shared_keys", Part::Attention, Block::Indexer, Kind::Rounded),
    ("attn", Part::Attention, Block::Attention, Kind::Intermediate),
    ("attn.compressor.rope.frequencies", Part::Attention, Block::Rope, Kind::Constant),
    ("indexer.compressor.rope.frequencies", Part::Attention, Block::Rope, Kind::Constant),
    ("attn.softmax_scale", Part::Attention, Block::Attention, Kind::Constant),
    ("attn.q_latent", Part::Attention, Block::Attention, Kind::Latent),
    ("attn.latent", Part::Attention, Block::Attention, Kind::Latent),
    ("attn.q_rope", Part::Attention, Block::Attention, Kind::Rotated),
    ("attn.k_rope", Part::Attention, Block::Attention, Kind::Rotated),
    ("attn.k_nope", Part::Attention, Block::Attention, Kind::ExpandedKv),
    ("attn.values", Part::Attention, Block::Attention, Kind::ExpandedKv),
    ("attn.window_entries", Part::Attention, Block::Attention, Kind::Rounded),
    ("attn.shared_entries", Part::Attention, Block::Attention, Kind::Rounded),
    ("attn.heads", Part::Attention, Block::Attention, Kind::Heads),
    ("attn_out", Part::Attention, Block::Attention, Kind::SublayerOutput),
    ("attn_residual", Part::Attention, Block::Residual, Kind::Intermediate),
    ("mid_pre", Part::Attention, Block::HyperConnections, Kind::LatePre),
    ("mid", Part::Attention, Block::Residual, Kind::Stream),
    ("ffn_hc", Part::FeedForward, Block::HyperConnections, Kind::Intermediate),
    ("ffn_norm", Part::FeedForward, Block::Norm, Kind::Intermediate),
    ("ffn_in", Part::FeedForward, Block::Norm, Kind::SublayerInput),
    ("router", Part::FeedForward, Block::Router, Kind::Intermediate),
    ("router.ids", Part::FeedForward, Block::Router, Kind::Ids),
    ("router.weights", Part::FeedForward, Block::Router, Kind::RouterWeights),
    ("ffn", Part::FeedForward, Block::FeedForward, Kind::Intermediate),
    ("ffn_out", Part::FeedForward, Block::FeedForward, Kind::SublayerOutput),
    ("ffn_residual", Part::FeedForward, Block::Residual, Kind::Intermediate),
    ("out_pre", Part::FeedForward, Block::HyperConnections, Kind::LatePre),
    ("out", Part::FeedForward, Block::Residual, Kind::Stream),
    ("head_hc", Part::Head, Block::HyperConnections, Kind::Intermediate),
    ("norm", Part::Head, Block::Norm, Kind::Intermediate),
    ("final_norm", Part::Head, Block::Norm, Kind::FinalNorm),
    ("logits", Part::Head, Block::Head, Kind::Logits),
    (LOG_PROBABILITIES, Part::Head, Block::Head, Kind::Logits),
    (TOP_LOG_PROBABILITIES, Part::Head, Block::Head, Kind::TopLogits),
];

/// A stage's name, looked up in the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stage<'a> {
    /// The module that computes it.
    pub owner: Owner,
    /// The name without that module's prefix.
    pub leaf: &'a str,
    /// The part of the module.
    pub part: Part,
    /// The block.
    pub block: Block,
    /// What it holds.
    pub kind: Kind,
}

impl<'a> Stage<'a> {
    /// The stage called `name`, unless no model has one.
    pub fn parse(name: &'a str) -> Option<Self> {
        let (owner, leaf) = Owner::split(name);
        let row = |leaf: &str| TABLE.iter().find(|row| row.0 == leaf);
        let listed = row(leaf);
        let &(_, part, block, kind) = listed.or_else(|| row(leaf.split_once('.')?.0))?;
        let is_in_layer = matches!(part, Part::Attention | Part::FeedForward);
        let has_part = match owner {
            Owner::Model => !is_in_layer,
            Owner::Layer(_) => is_in_layer,
            Owner::Prediction(_) => true,
        };
        let kind = if listed.is_some() { kind } else { Kind::Intermediate };
        has_part.then_some(Self { owner, leaf, part, block, kind })
    }

    /// Whether every engine can record it, because it lies between two modules of the model or in a cache.
    pub fn is_at_module_boundary(&self) -> bool {
        match self.kind {
            Kind::Embedding
            | Kind::SublayerInput
            | Kind::SublayerOutput
            | Kind::FinalNorm
            | Kind::Rounded => true,
            Kind::Stream | Kind::LatePre => self.part == Part::FeedForward || self.block == Block::Engram,
            Kind::Logits => self.leaf != LOG_PROBABILITIES,
            _ => false,
        }
    }
}

impl Kind {
    /// The kind of the stage `name`. A name that is no stage counts as an intermediate.
    pub fn of(name: &str) -> Self {
        Stage::parse(name).map_or(Self::Intermediate, |stage| stage.kind)
    }
}

impl Owner {
    /// The owner of the stage or weight `name`, and the rest of the name.
    pub fn split(name: &str) -> (Self, &str) {
        let numbered = |prefix: &str, owner: fn(usize) -> Self| {
            let (number, leaf) = name.strip_prefix(prefix)?.split_once('.')?;
            Some((owner(number.parse().ok()?), leaf))
        };
        numbered("layers.", Self::Layer)
            .or_else(|| numbered("mtp.", Self::Prediction))
            .unwrap_or((Self::Model, name))
    }

    /// The main layer that has the stage or weight `name`.
    pub fn layer_of(name: &str) -> Option<usize> {
        if let (Self::Layer(layer), _) = Self::split(name) { Some(layer) } else { None }
    }
}

/// Whether the last dotted parts of the probed value's `name` are `ending`.
pub fn has_ending(name: &str, ending: &str) -> bool {
    name.strip_suffix(ending).is_some_and(|start| start.is_empty() || start.ends_with('.'))
}

/// Whether `part` is one of the dotted parts of the weight's or probed value's `name`.
pub fn has_part(name: &str, part: &str) -> bool {
    name.split('.').any(|own| own == part)
}
