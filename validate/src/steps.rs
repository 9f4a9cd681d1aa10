//! A model cut into steps that each fit in memory.

use std::ops::Range;

use dsconform_reference::stage::{Owner, Part, Stage};
use dsconform_reference::{Result, Tensor};
use serde::{Deserialize, Serialize};

use crate::tokens::Tokens;

/// The most tokens in one call of a block.
pub(crate) const MAX_CHUNK: usize = 256;

/// The keys that an indexer chose for each token.
pub(crate) type Selection = Option<Vec<Vec<usize>>>;

/// A part of the model.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Step {
    Embed,
    Attention(usize),
    FeedForward(usize),
    /// The head, for these tokens: logits are too wide to hold for all.
    Head(Vec<usize>),
    /// The first prediction module.
    Predict,
}

/// What one step hands to the next.
#[derive(Clone)]
pub(crate) struct Activations {
    /// One row for each token that the step runs on; after a head, its logits.
    pub(crate) stream: Tensor,
    pub(crate) selection: Selection,
}

impl Step {
    /// Both halves of each of `layers`.
    pub(crate) fn of_layers(layers: Range<usize>) -> impl Iterator<Item = Self> {
        layers.flat_map(|layer| [Self::Attention(layer), Self::FeedForward(layer)])
    }

    pub(crate) fn layer(&self) -> Option<usize> {
        match *self {
            Self::Attention(layer) | Self::FeedForward(layer) => Some(layer),
            _ => None,
        }
    }

    /// Whether a token's result depends on other tokens.
    pub(crate) fn mixes_tokens(&self) -> bool {
        matches!(self, Self::Attention(_) | Self::Predict)
    }

    /// Whether the steps after this one go on from its result.
    pub(crate) fn advances(&self) -> bool {
        !matches!(self, Self::Head(_) | Self::Predict)
    }

    /// Whether this step computes the stage `name`.
    pub(crate) fn owns(&self, name: &str) -> bool {
        let module = match *self {
            Self::Embed => (Owner::Model, Part::Embedding),
            Self::Attention(layer) => (Owner::Layer(layer), Part::Attention),
            Self::FeedForward(layer) => (Owner::Layer(layer), Part::FeedForward),
            Self::Head(_) => (Owner::Model, Part::Head),
            Self::Predict => {
                return Stage::parse(name).is_some_and(|stage| stage.owner == Owner::Prediction(0));
            }
        };
        Stage::parse(name).is_some_and(|stage| (stage.owner, stage.part) == module)
    }

    /// The tokens that its stages have rows for.
    pub(crate) fn rows(&self, tokens: &Tokens) -> Vec<usize> {
        match self {
            Self::Head(rows) => rows.clone(),
            Self::Predict => tokens.all_but_last(),
            _ => (0..tokens.len()).collect(),
        }
    }
}

impl Activations {
    /// The input of the embedding, which reads only token ids.
    pub(crate) fn empty(tokens: usize) -> Result<Self> {
        Ok(Self { stream: dsconform_reference::math::tensor(vec![0.0; tokens], tokens)?, selection: None })
    }

    /// These activations with `rows` taken from `other`, which has one for each of them.
    pub(crate) fn with_rows(&self, rows: &[usize], other: &Self) -> Result<Self> {
        let count = self.stream.dim(0)?;
        let mut sources = Vec::from_iter(0..count);
        rows.iter().enumerate().for_each(|(place, &row)| sources[row] = count + place);
        let both = Self { stream: Tensor::cat(&[&self.stream, &other.stream], 0)?, selection: None };
        Ok(Self { selection: self.selection.clone(), ..both.gather(&sources)? })
    }

    /// The rows of these tokens, out of the activations of all tokens.
    pub(crate) fn gather(&self, rows: &[usize]) -> Result<Self> {
        if rows.iter().copied().eq(0..self.stream.dim(0)?) {
            return Ok(self.clone());
        }
        let indices = Tensor::from_iter(rows.iter().map(|&row| row as u32), self.stream.device())?;
        Ok(Self { stream: self.stream.contiguous()?.index_select(&indices, 0)?, selection: None })
    }
}
