//! Tracks the top-k selections that the trace does not record, from the step that makes them to the first recorded
//! stage that depends on them.

mod search;

use std::collections::BTreeMap;

use dsconform_reference::stage::Kind;
use serde::{Deserialize, Serialize};

pub(crate) use search::Search;

use crate::driver::Driver;
use crate::steps::{Activations, Step};
use dsconform_judge::{Evidence, Exact, Replica, Spread};

/// An unrecorded top-k selection. Rows count among those of its step.
#[derive(Clone, Serialize, Deserialize)]
struct OpenTopK {
    name: String,
    /// The index of its step in the span.
    step: usize,
    spreads: BTreeMap<usize, Spread>,
    /// The tokens with a near-tie.
    tied: Vec<usize>,
    /// By token, the selection that fits the trace better than the exact one does.
    flips: BTreeMap<usize, Vec<usize>>,
    /// Whether a recorded stage has determined it, so that it is no longer searched.
    settled: bool,
}

/// The steps since the earliest selection that no recorded stage has determined yet.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct UnrecordedSpan {
    steps: Vec<Step>,
    choices: Vec<OpenTopK>,
    /// The exact input of the first step.
    #[serde(skip)]
    pub(crate) start: Option<Activations>,
}

/// A stage of the span's last step, and the choices that lead to it.
pub(crate) struct RecordedStage<'a> {
    pub(crate) stage: &'a str,
    pub(crate) evidence: &'a Evidence,
    /// Indices into the span's selections.
    pub(crate) choices: Vec<usize>,
}

impl UnrecordedSpan {
    /// Extends the span by a judged step, whose input was `flow`.
    pub(crate) fn enter(
        &mut self,
        driver: &Driver,
        step: &Step,
        flow: &Activations,
        evidence: &Evidence,
        judged: (&Exact, &[Replica]),
    ) {
        let (exact, replicas) = judged;
        if self.steps.is_empty() {
            self.start = Some(flow.clone());
        }
        let tokens = step.rows(driver.tokens());
        for name in exact
            .order
            .iter()
            .filter(|name| exact.choices.contains_key(*name) && evidence.choice(name).is_none())
        {
            let spreads = exact.spreads(name, replicas);
            let rows = &exact.choices[name];
            let is_tied =
                |&row: &usize| !rows[row].alternatives(&rows[row].exact, spreads[row], 1).sets.is_empty();
            self.choices.push(OpenTopK {
                name: name.clone(),
                step: self.steps.len(),
                tied: (0..tokens.len()).filter(is_tied).map(|row| tokens[row]).collect(),
                spreads: tokens.iter().copied().zip(spreads).collect(),
                flips: BTreeMap::new(),
                settled: false,
            });
        }
        self.steps.push(step.clone());
    }

    /// Drops the steps that no open choice needs any more. `flow` was the input of the last step.
    pub(crate) fn leave(&mut self, flow: &Activations) {
        let last = self.steps.len() - 1;
        if !self.steps[last].advances() {
            self.steps.pop();
            self.choices.retain(|choice| choice.step < last);
        }
        match self
            .choices
            .iter()
            .find(|choice| !choice.settled && !choice.tied.is_empty())
            .map(|choice| choice.step)
        {
            None => *self = Self::default(),
            Some(first)
                if first == last
                    && self.choices.iter().all(|choice| choice.step == last || choice.flips.is_empty()) =>
            {
                self.steps.drain(..last);
                self.choices.retain(|choice| choice.step == last);
                self.choices.iter_mut().for_each(|choice| choice.step = 0);
                self.start = Some(flow.clone());
            }
            Some(_) => {}
        }
    }

    /// The open choices that the last step's `exact` pass made, or inherited, before it reached `stage`.
    pub(crate) fn choices_before(&self, stage: &str, exact: &Exact) -> Vec<usize> {
        let earlier = &exact.order[..exact.order.iter().position(|name| name == stage).unwrap_or(0)];
        let leads_there =
            |choice: &OpenTopK| choice.step + 1 < self.steps.len() || earlier.contains(&choice.name);
        (0..self.choices.len())
            .filter(|&index| !self.choices[index].settled && leads_there(&self.choices[index]))
            .collect()
    }

    /// Whether any of these choices has a near-tie.
    pub(crate) fn has_ties(&self, choices: &[usize]) -> bool {
        choices.iter().any(|&index| !self.choices[index].tied.is_empty())
    }

    /// Whether any of these choices was made before the last step.
    pub(crate) fn inherits(&self, choices: &[usize]) -> bool {
        choices.iter().any(|&index| self.choices[index].step + 1 < self.steps.len())
    }

    /// The names of those with a near-tie.
    pub(crate) fn names(&self, choices: &[usize]) -> Vec<&str> {
        let tied = choices.iter().map(|&index| &self.choices[index]).filter(|choice| !choice.tied.is_empty());
        tied.map(|choice| choice.name.as_str()).collect()
    }

    /// Closes the choices that `recorded` shows in full: all, for a stage that holds the whole stream.
    pub(crate) fn settle(&mut self, recorded: &RecordedStage) {
        let kind = Kind::of(recorded.stage);
        let last = self.steps.len() - 1;
        // The head runs in batches, and each must be able to search.
        let shows_stream =
            self.steps[last].layer().is_some() && matches!(kind, Kind::SublayerInput | Kind::Stream);
        let shows_sublayer = matches!(kind, Kind::SublayerOutput | Kind::Heads | Kind::Stream);
        for &index in &recorded.choices {
            let choice = &mut self.choices[index];
            choice.settled = shows_stream || (choice.step == last && shows_sublayer);
        }
    }
}
