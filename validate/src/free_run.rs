//! A quantised copy that runs on its own, taking no value from the trace, and how far its formats should take it.
//!
//! Each stage's own test starts from the trace, and must allow for quantised activations. A fault that is smaller than
//! that in every stage still adds up. So the copy also runs freely, beside a few replicas of itself whose weights have
//! their formats' error once more. The trace should be about as far from the copy as those replicas are.

use std::cell::RefCell;
use std::collections::BTreeMap;

use anyhow::Result;
use dsconform_checkpoint::WeightFormat;
use dsconform_judge::{Evidence, Exact, Finding, Precision, SelectionRow};
use dsconform_reference::math::{tensor, values};
use dsconform_reference::stage::Kind;
use dsconform_reference::{Chosen, Hook, Model, Point, Probe, Tensor, TopK};

use crate::agreement::{AgreementTally, median};
use crate::driver::Driver;
use crate::forward::Forward;
use crate::noisy_weights::{FormatError, NoisyWeights};
use crate::steps::{Activations, Step};

/// The fewest replicas whose median is safe from one that flips a near-tie.
const REPLICAS: usize = 3;

/// The residual streams of the passes.
pub(crate) struct FreeRun {
    /// The copy, wholly on its own. KL divergence and top-1 agreement are of this pass.
    pub(crate) own: Activations,
    /// The copy with the top-k selections that the trace records, and then its replicas with the same. A flipped
    /// near-tie moves a token further than all rounding does, and would hide what is looked for. These passes also go on
    /// from the trace's latents, once their own have been compared: see `lost_columns.rs`.
    pub(crate) steered: Vec<Activations>,
    /// Whether the trace's engine quantised the inputs of its GEMMs. The copy here never does.
    pub(crate) has_quantized_activations: bool,
}

/// What the walk found in a step, starting from the trace's own values.
pub(crate) struct Judged<'a> {
    pub(crate) input: &'a Activations,
    pub(crate) evidence: &'a Evidence,
    pub(crate) exact: &'a Exact,
    pub(crate) findings: &'a [Finding],
}

impl FreeRun {
    pub(crate) fn new(flow: &Activations) -> Self {
        Self {
            own: flow.clone(),
            steered: vec![flow.clone(); 1 + REPLICAS],
            has_quantized_activations: false,
        }
    }

    /// Takes `step` in every pass, and adds what it shows to `tally`.
    pub(crate) fn take(
        &mut self,
        driver: &Driver,
        step: &Step,
        judged: &Judged,
        tally: &mut AgreementTally,
    ) -> Result<()> {
        if matches!(step, Step::Predict(_)) {
            return Ok(());
        }
        let Judged { evidence, exact, findings, .. } = *judged;
        let watcher = |precision, is_steered| Watcher::new(judged, precision, is_steered);
        let own = watcher(None, false);
        let out = own.run(driver, None, step, &mut self.own)?;
        for (name, chosen) in own.chosen.borrow().iter().filter(|(name, _)| name.ends_with("router.ids")) {
            tally.add_routing(&exact.choices[name], chosen);
        }
        if let Some(golden) = evidence.value("logits").or(evidence.value("log_probabilities")) {
            tally.add_logits(&golden.values, &values(&out)?, driver.settings.vocabulary);
        }
        if let Some(layer) = step.layer() {
            let across = findings_across_attention(driver, step, judged)?;
            tally.add_cost(layer, added_error(across.as_deref().unwrap_or(findings), &out)?);
        }

        let copy = watcher(None, true);
        copy.run(driver, None, step, &mut self.steered[0])?;
        let copy = copy.values.into_inner();
        let format_error = |name: &str| match (driver.format_error)(name) {
            error if self.has_quantized_activations => error,
            error => FormatError { input: None, ..error },
        };
        let mut explained: BTreeMap<String, Vec<Vec<f64>>> = BTreeMap::new();
        for (seed, stream) in (0..).zip(&mut self.steered[1..]) {
            let weights = NoisyWeights { weights: driver.weights, format_error: &format_error, seed };
            let replica = watcher(Some(&driver.precision), true);
            replica.run(driver, Some(&weights), step, stream)?;
            for (name, values) in replica.values.into_inner() {
                let distances = distances(&name, &copy[&name], &values, out.dim(0)?);
                explained.entry(name).or_default().push(distances);
            }
        }
        for stage in exact.order.iter().filter_map(|name| evidence.value(name)) {
            let Some((copy, explained)) = copy.get(&stage.name).zip(explained.get(&stage.name)) else {
                continue;
            };
            let observed = distances(&stage.name, copy, &stage.values, out.dim(0)?);
            let norms = distances(&stage.name, copy, &vec![0.0; copy.len()], out.dim(0)?);
            // The replicas do not model a GEMM's accumulation. So small a difference is left to the stage's own test.
            let least = WeightFormat::BF16.relative_error();
            let ratio = |token: usize| {
                observed[token] / median(explained.iter().map(|own| own[token])).hypot(least * norms[token])
            };
            let positions = step.rows(driver.tokens()).into_iter().map(|row| driver.tokens().positions[row]);
            tally.add_drift(&stage.name, positions.zip((0..observed.len()).map(ratio)), step.advances());
        }
        Ok(())
    }
}

/// The L2 distance between the rows of two versions of the stage `name`. A shift of all logits changes nothing.
fn distances(name: &str, a: &[f64], b: &[f64], tokens: usize) -> Vec<f64> {
    let width = a.len() / tokens;
    let distance = |(a, b): (&[f64], &[f64])| {
        let differences = || a.iter().zip(b).map(|(a, b)| a - b);
        let shift =
            if Kind::of(name) == Kind::Logits { differences().sum::<f64>() / width as f64 } else { 0.0 };
        differences().map(|difference| (difference - shift).powi(2)).sum::<f64>().sqrt()
    };
    a.chunks(width).zip(b.chunks(width)).map(distance).collect()
}

/// The walk goes on from each recorded stage within attention, so its findings show only the last matrices' errors. If
/// `step` has such stages, this computes it again without them.
fn findings_across_attention(driver: &Driver, step: &Step, judged: &Judged) -> Result<Option<Vec<Finding>>> {
    let is_within =
        |name: &str| matches!(Kind::of(name), Kind::Latent | Kind::Rotated | Kind::ExpandedKv | Kind::Heads);
    if !judged.evidence.names().any(is_within) {
        return Ok(None);
    }
    let rows = step.rows(driver.tokens());
    let is_kept = |name: &str| judged.evidence.names().any(|own| own == name) && !is_within(name);
    let evidence = driver.stages.evidence_of(&rows, is_kept)?;
    let (exact, _) = driver.exact(step, &rows, judged.input, &evidence, &|_, _, _| None)?;
    Ok(Some(driver.judge(&evidence).findings_within(&exact, f64::INFINITY)))
}

/// The square of the error that a sublayer adds to the median token, over that token's residual `stream`.
fn added_error(findings: &[Finding], stream: &Tensor) -> Result<Option<f64>> {
    let squares = values(&stream.flatten_from(1)?.sqr()?.sum(1)?)?;
    let is_added =
        |finding: &&Finding| matches!(Kind::of(&finding.stage), Kind::SublayerOutput | Kind::Stream);
    let square = |finding: &Finding| median(finding.tokens.iter().map(|token| token.distance.powi(2)));
    let added = findings.iter().filter(is_added).map(square).reduce(|sum, square| sum + square);
    Ok(added.map(|added| added / median(squares.into_iter())))
}

/// Keeps one pass's values of the recorded stages, and its top-k selections.
struct Watcher<'a> {
    evidence: &'a Evidence,
    /// Where values are rounded, as the trace's engine rounds them.
    precision: Option<&'a Precision>,
    /// The selections to make in place of the pass's own.
    steering: BTreeMap<&'a str, &'a [SelectionRow]>,
    is_steered: bool,
    values: RefCell<BTreeMap<String, Vec<f64>>>,
    chosen: RefCell<BTreeMap<String, Chosen>>,
}

impl<'a> Watcher<'a> {
    fn new(judged: &Judged<'a>, precision: Option<&'a Precision>, is_steered: bool) -> Self {
        let Judged { evidence, exact, .. } = *judged;
        let recorded = exact.choices.iter().filter(|(name, _)| is_steered && evidence.choice(name).is_some());
        let steering = recorded.map(|(name, rows)| (name.as_str(), &rows[..])).collect();
        Self {
            evidence,
            precision,
            steering,
            is_steered,
            values: RefCell::default(),
            chosen: RefCell::default(),
        }
    }

    /// Advances `flow`, and returns the step's output.
    fn run(
        &self,
        driver: &Driver,
        noisy: Option<&NoisyWeights>,
        step: &Step,
        flow: &mut Activations,
    ) -> Result<Tensor> {
        let model =
            Model { settings: &driver.settings, weights: noisy.map_or(driver.weights, |noisy| noisy) };
        let forward = Forward { noisy, ..Forward::new(model, driver.tokens()) };
        let rows = step.rows(driver.tokens());
        let (out, _) = forward.run(step, &rows, &flow.gather(&rows)?, &Probe::new(self))?;
        let output = out.stream.clone();
        if step.advances() {
            *flow = out;
        }
        Ok(output)
    }
}

impl Hook for Watcher<'_> {
    fn value(&self, point: Point<'_>, mut value: Tensor) -> dsconform_reference::Result<Tensor> {
        let is_compared = matches!(
            Kind::of(point.name),
            Kind::Latent
                | Kind::SublayerOutput
                | Kind::Stream
                | Kind::FinalNorm
                | Kind::Logits
                | Kind::TopLogits
        );
        let recorded = self.evidence.value(point.name).filter(|_| is_compared);
        if let Some(precision) = self.precision {
            value = precision.round(point, recorded.map(|stage| stage.format()), value)?;
        }
        let Some(recorded) = recorded else { return Ok(value) };
        let mut all = self.values.borrow_mut();
        let earlier = all.entry(point.name.to_owned()).or_default();
        let visit = recorded.next_visit(earlier.len(), value.elem_count())?;
        if visit.start == earlier.len() {
            earlier.extend(values(&value)?);
        }
        match self.is_steered && Kind::of(point.name) == Kind::Latent {
            true => tensor(recorded.values[visit].to_vec(), value.shape()),
            false => Ok(value),
        }
    }

    fn choice(&self, top_k: TopK<'_>, mut chosen: Chosen) -> dsconform_reference::Result<Chosen> {
        let mut earlier = self.chosen.borrow_mut();
        let earlier = earlier.entry(top_k.name.to_owned()).or_default();
        if let Some(rows) = self.steering.get(top_k.name) {
            chosen = rows[earlier.len()..][..chosen.len()].iter().map(|row| row.followed.clone()).collect();
        }
        earlier.extend(chosen.iter().cloned());
        Ok(chosen)
    }
}
