//! The rest of a trace, while only some of its tokens are computed. The others still fill the KV cache, from the
//! residual stream that the trace holds for them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use dsconform_judge::Evidence;
use dsconform_reference::stage::Kind;
use dsconform_reference::{Chunk, LayerState, Model, Probe, Tensor};

use crate::plan::stream_before;
use crate::stages::Stages;
use crate::steps::Step;
use crate::tokens::renumbered;

/// One layer's caches, and the token that they reach up to.
#[derive(Default)]
pub(crate) struct Filled {
    pub(crate) caches: LayerState,
    pub(crate) end: usize,
}

/// Each layer's caches, for passes that go through the tokens in order.
#[derive(Default)]
pub(crate) struct KeptCaches(Mutex<BTreeMap<usize, Filled>>);

pub(crate) struct Context<'a> {
    /// The stages of all tokens.
    pub(crate) whole: Arc<Stages<'a>>,
    /// The index there of each token that is computed.
    pub(crate) tokens: Vec<usize>,
    /// Without it, each pass fills the caches from the start.
    pub(crate) kept: Option<Arc<KeptCaches>>,
}

/// What the trace holds for tokens that only fill one layer's caches.
pub(crate) struct Filler {
    pub(crate) evidence: Evidence,
    layer: usize,
    /// The embeddings of the tokens of images, by their indices in the chunk.
    images: BTreeMap<usize, Tensor>,
    /// The recorded input of attention, if there is one.
    normalised: Option<Tensor>,
    /// Otherwise the stream ahead of the layer, unless the embedding makes it.
    stream: Option<Tensor>,
}

impl Context<'_> {
    pub(crate) fn take_caches(&self, layer: usize) -> Option<Filled> {
        self.kept.as_ref()?.0.lock().unwrap_or_else(PoisonError::into_inner).remove(&layer)
    }

    pub(crate) fn keep_caches(&self, layer: usize, filled: Filled) {
        if let Some(kept) = &self.kept {
            kept.0.lock().unwrap_or_else(PoisonError::into_inner).insert(layer, filled);
        }
    }

    pub(crate) fn filler(&self, model: Model, layer: usize, tokens: Range<usize>) -> Result<Filler> {
        let input = format!("layers.{layer}.attn_in");
        let normalised =
            self.whole.has(&input).then(|| self.whole.read(&input, tokens.clone())).transpose()?;
        let stream = match normalised {
            Some(_) => None,
            None => stream_before(model, &self.whole, layer, tokens.clone())?,
        };
        let leads_to_cache = |name: &str| match Kind::of(name) {
            Kind::Embedding => layer == 0 && normalised.is_none(),
            Kind::SublayerOutput | Kind::Stream | Kind::LatePre | Kind::Ids | Kind::Heads => false,
            _ => {
                Step::Attention(layer).owns(name) || self.whole.is_shared_with(&Step::Attention(layer), name)
            }
        };
        let evidence = self.whole.evidence_of(&Vec::from_iter(tokens.clone()), leads_to_cache)?;
        let images = renumbered(&self.whole.tokens.images, &Vec::from_iter(tokens));
        Ok(Filler { evidence, layer, images, normalised, stream })
    }
}

impl Filler {
    /// The normalised input of attention for the tokens of `chunk`, which follow those in `caches`.
    pub(crate) fn input(
        &self,
        model: Model,
        chunk: &Chunk,
        caches: &LayerState,
        probe: &Probe,
    ) -> dsconform_reference::Result<Tensor> {
        let stream = match (&self.normalised, &self.stream) {
            (Some(x), _) => return Ok(x.clone()),
            (None, Some(stream)) => stream.clone(),
            (None, None) => {
                model.embed_with_images(&chunk.tokens, |index| self.images.get(&index).cloned(), probe)?
            }
        };
        model.attention_input(self.layer, &stream, chunk, caches, probe)
    }
}
