//! A model cut into steps that each fit in memory.

use std::collections::BTreeMap;
use std::ops::Range;

use dsconform_reference::math::narrow;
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
    /// The draft step of this number. It runs the earlier ones again, on its own tokens.
    Predict(usize),
}

/// What one step hands to the next.
#[derive(Clone)]
pub(crate) struct Activations {
    /// One row for each token that the step runs on; after a head, its logits.
    pub(crate) stream: Tensor,
    pub(crate) selection: Selection,
    /// See [`dsconform_reference::Chunk::inputs`].
    pub(crate) inputs: BTreeMap<usize, Tensor>,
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
        matches!(self, Self::Attention(_) | Self::Predict(_))
    }

    /// Whether the steps after this one go on from its result.
    pub(crate) fn advances(&self) -> bool {
        !matches!(self, Self::Head(_) | Self::Predict(_))
    }

    /// Whether this step computes the stage `name`.
    pub(crate) fn owns(&self, name: &str) -> bool {
        let module = match *self {
            Self::Embed => (Owner::Model, Part::Embedding),
            Self::Attention(layer) => (Owner::Layer(layer), Part::Attention),
            Self::FeedForward(layer) => (Owner::Layer(layer), Part::FeedForward),
            Self::Head(_) => (Owner::Model, Part::Head),
            Self::Predict(depth) => {
                return Stage::parse(name).is_some_and(|stage| stage.owner == Owner::Prediction(depth));
            }
        };
        Stage::parse(name).is_some_and(|stage| (stage.owner, stage.part) == module)
    }

    /// Whether it passes through the stage `name`, which may be another step's.
    pub(crate) fn reaches(&self, name: &str) -> bool {
        match *self {
            Self::Predict(depth) => {
                name == "final_norm" || (0..=depth).any(|step| Self::Predict(step).owns(name))
            }
            _ => self.owns(name),
        }
    }

    /// The tokens that its stages have rows for.
    pub(crate) fn rows(&self, tokens: &Tokens) -> Vec<usize> {
        match self {
            Self::Head(rows) => rows.clone(),
            &Self::Predict(depth) => tokens.all_but_last(depth + 1),
            _ => (0..tokens.len()).collect(),
        }
    }
}

impl Activations {
    /// A residual `stream`, and nothing else.
    pub(crate) fn of(stream: Tensor) -> Self {
        Self { stream, selection: None, inputs: BTreeMap::new() }
    }

    /// The input of the embedding, which reads only token ids.
    pub(crate) fn empty(tokens: usize) -> Result<Self> {
        Ok(Self::of(dsconform_reference::math::tensor(vec![0.0; tokens], tokens)?))
    }

    fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        [&self.stream].into_iter().chain(self.inputs.values())
    }

    /// The same with `change` applied to each of [`Self::tensors`] in turn.
    fn changed(&self, mut change: impl FnMut(&Tensor) -> Result<Tensor>) -> Result<Self> {
        let stream = change(&self.stream)?;
        let inputs = self.inputs.iter().map(|(&layer, input)| Ok((layer, change(input)?)));
        Ok(Self { stream, selection: self.selection.clone(), inputs: inputs.collect::<Result<_>>()? })
    }

    /// Whether every value and selection is that of `other`.
    pub(crate) fn equals(&self, other: &Self) -> Result<bool> {
        let all =
            |own: &Self| own.tensors().map(dsconform_reference::math::values).collect::<Result<Vec<_>>>();
        Ok(self.selection == other.selection && all(self)? == all(other)?)
    }

    /// How far each value is from `exact`, in float32 and with one row for each token, unless none differs.
    pub(crate) fn deviation_from(&self, exact: &Self) -> Result<Option<Tensor>> {
        let parts =
            self.tensors().zip(exact.tensors()).map(|(own, exact)| narrow(&(own - exact)?)?.flatten_from(1));
        let deviation = Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, 1)?;
        Ok((deviation.abs()?.max_all()?.to_scalar::<f32>()? != 0.0).then_some(deviation))
    }

    /// These activations, moved by a result of [`Self::deviation_from`].
    pub(crate) fn deviated(&self, deviation: &Tensor) -> Result<Self> {
        let mut end = 0;
        self.changed(|own| {
            let width = own.elem_count() / own.dim(0)?;
            end += width;
            own + deviation.narrow(1, end - width, width)?.to_dtype(own.dtype())?.reshape(own.shape())?
        })
    }

    /// These activations with the stream's `rows` taken from `other`, which has one for each of them.
    pub(crate) fn with_rows(&self, rows: &[usize], other: &Self) -> Result<Self> {
        let count = self.stream.dim(0)?;
        let mut sources = Vec::from_iter(0..count);
        rows.iter().enumerate().for_each(|(place, &row)| sources[row] = count + place);
        let both = Self::of(Tensor::cat(&[&self.stream, &other.stream], 0)?);
        Ok(Self { stream: both.gather(&sources)?.stream, ..self.clone() })
    }

    /// The rows of these tokens, out of the activations of all tokens.
    pub(crate) fn gather(&self, rows: &[usize]) -> Result<Self> {
        if rows.iter().copied().eq(0..self.stream.dim(0)?) {
            return Ok(self.clone());
        }
        let indices = Tensor::from_iter(rows.iter().map(|&row| row as u32), self.stream.device())?;
        Ok(Self { selection: None, ..self.changed(|own| own.contiguous()?.index_select(&indices, 0))? })
    }
}
