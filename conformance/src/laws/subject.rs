//! The model that a law is tried on.

use std::cell::RefCell;
use std::collections::HashMap;

use anyhow::Result;
use dsconform_checkpoint::{Recipe, SeededWeights};
use dsconform_reference::math::join;
use dsconform_reference::{Chosen, Chunk, Hook, Model, ModelSettings, Point, Probe, State, Tensor, TopK};
use dsconform_tensor::Generator;

/// A model with seeded weights and tokens.
#[derive(Clone)]
pub struct Subject<'a> {
    pub(super) settings: ModelSettings,
    pub(super) weights: SeededWeights,
    pub(super) tokens: Vec<usize>,
    /// The sequence from its second token on, as far ahead as the MTP modules look.
    following: Vec<usize>,
    first_position: usize,
    pub(super) seed: u64,
    fault: Option<&'a dyn Hook>,
}

impl<'a> Subject<'a> {
    /// The model of `settings`, on a sequence of `tokens`.
    pub fn new(settings: ModelSettings, tokens: usize, seed: u64) -> Result<Self> {
        let mut generator = Generator::new(seed, "tokens");
        let sequence =
            (0..tokens + settings.prediction_layers.len()).map(|_| generator.below(settings.vocabulary));
        let sequence = Vec::from_iter(sequence);
        Ok(Self {
            weights: SeededWeights::new(&settings, &Recipe::exposing(seed))?,
            settings,
            tokens: sequence[..tokens].to_vec(),
            following: sequence[1..].to_vec(),
            first_position: 0,
            seed,
            fault: None,
        })
    }

    /// The same model with `fault` injected into every run, to test whether a law detects it.
    pub fn with_fault(self, fault: &'a dyn Hook) -> Self {
        Self { fault: Some(fault), ..self }
    }

    pub(super) fn model(&self) -> Model<'_> {
        Model { settings: &self.settings, weights: &self.weights }
    }

    /// The same model, with another id for each token from `start` on.
    pub(super) fn diverging_at(&self, start: usize) -> Self {
        let mut other = self.clone();
        other.tokens[start..].iter_mut().for_each(|token| *token = (*token + 1) % self.settings.vocabulary);
        other
    }

    pub(super) fn starting_at(&self, first_position: usize) -> Self {
        Self { first_position, ..self.clone() }
    }

    pub(super) fn recorder(&self) -> Recorder<'a> {
        Recorder { fault: self.fault, ..Recorder::default() }
    }

    /// The logits of `length` tokens from `start` on, each row followed by those of the MTP modules.
    pub(super) fn step(
        &self,
        start: usize,
        length: usize,
        state: &mut State,
        recorder: &Recorder,
    ) -> Result<Tensor> {
        let model = self.model();
        let probe = Probe::new(recorder);
        let chunk = Chunk::at(self.first_position + start, &self.tokens[start..start + length]);
        let output = model.forward(&chunk, state, &probe)?;
        let modules = self.settings.prediction_layers.len();
        let predictions =
            model.predictions(modules, &output, &chunk.positions, &self.following[start..], state, &probe)?;
        Ok(predictions
            .iter()
            .try_fold(output.logits, |logits, prediction| join(&logits, &prediction.logits))?)
    }

    /// The logits of all tokens in one forward call, recorded by `recorder`.
    pub(super) fn prefill_through(&self, recorder: &Recorder) -> Result<Tensor> {
        self.step(0, self.tokens.len(), &mut State::default(), recorder)
    }

    pub(super) fn prefill(&self) -> Result<Tensor> {
        self.prefill_through(&self.recorder())
    }

    /// The start and length of each chunk, cycling through `lengths` until the tokens run out.
    pub(super) fn chunks(&self, lengths: &[usize]) -> Vec<(usize, usize)> {
        let mut end = 0;
        let spans = lengths.iter().cycle().map(|&length| {
            let start = end;
            end = self.tokens.len().min(start + length);
            (start, end - start)
        });
        spans.take_while(|&(_, length)| length > 0).collect()
    }
}

/// Applies the fault, overrides some values, and records the latest value and top-k selection under every name.
#[derive(Default)]
pub(super) struct Recorder<'a> {
    fault: Option<&'a dyn Hook>,
    pub(super) imposed: HashMap<String, Tensor>,
    pub(super) values: RefCell<HashMap<String, Tensor>>,
    pub(super) choices: RefCell<HashMap<String, Vec<Vec<usize>>>>,
}

impl Hook for Recorder<'_> {
    fn value(&self, point: Point<'_>, value: Tensor) -> dsconform_reference::Result<Tensor> {
        let value = match (self.imposed.get(point.name), self.fault) {
            (Some(imposed), _) => imposed.clone(),
            (None, Some(fault)) => fault.value(point, value)?,
            (None, None) => value,
        };
        self.values.borrow_mut().insert(point.name.to_owned(), value.clone());
        Ok(value)
    }

    fn choice(&self, top_k: TopK<'_>, chosen: Chosen) -> dsconform_reference::Result<Chosen> {
        self.choices.borrow_mut().insert(top_k.name.to_owned(), chosen.clone());
        Ok(chosen)
    }
}
