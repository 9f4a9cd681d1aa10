//! The hooks of the exact pass and of the replicas, and the ledger that they fill.

use std::cell::RefCell;
use std::collections::HashMap;

use dsconform_reference::math::{map, tensor, values};
use dsconform_reference::{Error, GroupChoice, Hook, Point, Result, Tensor};
use dsconform_tensor::{FloatFormat, Generator};

use super::choices::ChoiceTally;
use super::noise::{dither, perturb};
use super::precision::has_ending;
use super::values::ValueTally;
use super::{Evidence, Finding, Observation, Precision, Storage};

/// What the passes have learnt about each stage.
pub(super) struct Ledger<'a> {
    evidence: &'a Evidence,
    precision: &'a Precision,
    values: HashMap<&'a str, RefCell<ValueTally<'a>>>,
    /// Every choice, observed or not: replicas must repeat them all.
    choices: RefCell<HashMap<String, ChoiceTally<'a>>>,
    /// Names in the order that the exact pass first reached them.
    order: RefCell<Vec<String>>,
}

impl<'a> Ledger<'a> {
    pub(super) fn new(evidence: &'a Evidence, precision: &'a Precision) -> Self {
        let tally = |observation: &'a Observation| {
            (observation.name.as_str(), RefCell::new(ValueTally::new(observation)))
        };
        let values = evidence.values.iter().map(tally).collect();
        Self { evidence, precision, values, choices: RefCell::default(), order: RefCell::default() }
    }

    /// A stage of the evidence that the exact pass did not cover whole.
    pub(super) fn unreached(&self) -> Option<&'a str> {
        let choices = self.choices.borrow();
        let values = self.evidence.values.iter().map(|value| value.name.as_str());
        let chosen = self.evidence.choices.iter().map(|choice| choice.name.as_str());
        (values.filter(|name| !self.values[name].borrow().is_complete()))
            .chain(chosen.filter(|&name| !choices.get(name).is_some_and(ChoiceTally::is_complete)))
            .next()
    }

    pub(super) fn findings(&self) -> Vec<Finding> {
        let choices = self.choices.borrow();
        let finding = |name: &String| match self.values.get(name.as_str()) {
            Some(tally) => Some(tally.borrow().finding(self.precision)),
            None => choices[name].finding(),
        };
        self.order.borrow().iter().filter_map(finding).collect()
    }

    pub(super) fn findings_within(&self, limit: f64) -> Vec<Finding> {
        let finding = |name: &String| Some(self.values.get(name.as_str())?.borrow().finding_within(limit));
        self.order.borrow().iter().filter_map(finding).collect()
    }

    /// An engine that shows its frequencies forms `t · ω` in float32, a rounding that can be followed exactly.
    fn rounds_angles(&self, name: &str) -> bool {
        matches!(self.precision.storage, Storage::Eager { .. })
            && has_ending(name, "rope.angles")
            && self.values.contains_key(name.replace("angles", "frequencies").as_str())
    }
}

/// One run of the computation.
pub(super) struct Pass<'l, 'a> {
    ledger: &'l Ledger<'a>,
    /// The source of a replica's noise; the exact pass has none.
    noise: Option<RefCell<Generator>>,
    /// How many elements or rows of each name this pass has seen.
    seen: RefCell<HashMap<String, usize>>,
}

impl<'l, 'a> Pass<'l, 'a> {
    pub(super) fn exact(ledger: &'l Ledger<'a>) -> Self {
        Self { ledger, noise: None, seen: RefCell::default() }
    }

    pub(super) fn replica(ledger: &'l Ledger<'a>, generator: Generator) -> Self {
        ledger.values.values().for_each(|tally| tally.borrow_mut().start_replica());
        ledger.choices.borrow_mut().values_mut().for_each(ChoiceTally::start_replica);
        Self { noise: Some(RefCell::new(generator)), ..Self::exact(ledger) }
    }

    /// Where this visit's `count` items start among all those of `name`.
    fn advance(&self, name: &str, count: usize) -> usize {
        let mut seen = self.seen.borrow_mut();
        if self.noise.is_none() && !seen.contains_key(name) {
            self.ledger.order.borrow_mut().push(name.to_owned());
        }
        let seen = seen.entry(name.to_owned()).or_default();
        std::mem::replace(seen, *seen + count)
    }

    fn observe(&self, tally: &mut ValueTally, value: Tensor) -> Result<Tensor> {
        let (observation, mut computed) = (tally.observation, values(&value)?);
        let start = self.advance(&observation.name, computed.len());
        // A constant, such as a table of frequencies, comes whole at every visit.
        let repeats = start > 0 && computed.len() == observation.values.len() && observation.shape.len() == 1;
        let start = if repeats { 0 } else { start };
        let observed = observation.values.get(start..start + computed.len()).ok_or_else(|| {
            Error::Msg(format!(
                "`{}` has shape {:?}, but the model computes more",
                observation.name, observation.shape
            ))
        })?;
        match (&self.noise, repeats) {
            (_, true) => {}
            (None, _) => tally.add_exact(&computed),
            (Some(_), _) => tally.add_replica(start, &computed),
        }
        if !observation.followed {
            return Ok(value);
        }
        // A NaN fails at its own stage; following it would only bury the later ones.
        computed
            .iter_mut()
            .zip(observed)
            .filter(|(_, got)| got.is_finite())
            .for_each(|(own, &got)| *own = got);
        let recorded = observation.dtype.float_format();
        let coarser = recorded.filter(|format| format.epsilon() > self.ledger.precision.format().epsilon());
        if let (Some(generator), Some(format)) = (&self.noise, coarser) {
            dither(&mut computed, format, &mut generator.borrow_mut());
        }
        tensor(computed, value.shape())
    }
}

impl Hook for Pass<'_, '_> {
    fn value(&self, point: Point<'_>, mut value: Tensor) -> Result<Tensor> {
        if self.ledger.rounds_angles(point.name) {
            value = map(&value, |angle| FloatFormat::F32.round(angle))?;
        }
        if let Some(generator) = &self.noise {
            value = perturb(point, value, self.ledger.precision, &mut generator.borrow_mut())?;
        }
        match self.ledger.values.get(point.name) {
            Some(tally) => self.observe(&mut tally.borrow_mut(), value),
            None => Ok(value),
        }
    }

    fn choice(
        &self,
        name: &str,
        ranking: &Tensor,
        groups: Option<GroupChoice<'_>>,
        chosen: Vec<Vec<usize>>,
    ) -> Result<Vec<Vec<usize>>> {
        let start = self.advance(name, chosen.len());
        let mut choices = self.ledger.choices.borrow_mut();
        let observed = || self.ledger.evidence.choices.iter().find(|choice| choice.name == name);
        let tally = choices.entry(name.to_owned()).or_insert_with(|| ChoiceTally::new(observed()));
        let rows = start..start + chosen.len();
        match self.noise {
            None => tally.add_exact(ranking, groups, chosen)?,
            Some(_) => tally.add_replica(start, ranking, groups)?,
        }
        Ok(tally.followed(rows))
    }
}
