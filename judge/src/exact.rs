//! The exact pass: it runs in float64, and continues from the observed values and top-k selections.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};

use anyhow::ensure;
use dsconform_reference::math::{map, tensor, values};
use dsconform_reference::stage::has_ending;
use dsconform_reference::{Chosen, Hook, Point, Probe, Result, Tensor, TopK};
use dsconform_tensor::FloatFormat;

use crate::bias::Contribution;
use crate::{Evidence, Judge, ObservedSelection, SelectionRow, Sensitivity};

/// The experts' contributions are kept for the first tokens of a stage, up to this many elements.
const SHARE_ELEMENTS: usize = 1 << 26;

/// May override a top-k selection that was not observed, given its name, the row and its scores.
pub type Chooser<'a> = &'a dyn Fn(&str, usize, &SelectionRow) -> Option<Vec<usize>>;

/// What the exact pass computed.
#[derive(Default)]
pub struct Exact {
    /// The observed stages and all top-k selections, in the order in which they were first reached.
    pub order: Vec<String>,
    /// The exact values of the observed stages.
    pub values: HashMap<String, Vec<f64>>,
    /// Every top-k selection, observed or not, since the replicas must repeat them all.
    pub choices: HashMap<String, Vec<SelectionRow>>,
    /// How the stages change with each setting. The errors are regressed on these too.
    pub sensitivities: Vec<Sensitivity>,
    /// The rows in which an injected fault ties the options of rejected groups, and the engine's pick among them is not observed.
    pub undetermined: BTreeSet<usize>,
    /// The stage that the experts add to, and each expert's contribution.
    shares: Option<(String, Vec<Contribution>)>,
}

impl Exact {
    /// Each token's L2 distance from its row of `stage` in `evidence`.
    pub fn distances(&self, stage: &str, evidence: &Evidence) -> Vec<f64> {
        evidence
            .value(stage)
            .map_or(Vec::new(), |observed| self.distances_from(stage, &observed.values, observed.shape[0]))
    }

    /// The same distances from `other`, which has `tokens` rows.
    pub fn distances_from(&self, stage: &str, other: &[f64], tokens: usize) -> Vec<f64> {
        let distance = |(own, other): (&[f64], &[f64])| {
            own.iter()
                .zip(other)
                .map(|(own, other)| (own - other).powi(2))
                .filter(|square| square.is_finite())
                .sum::<f64>()
                .sqrt()
        };
        let width = (other.len() / tokens.max(1)).max(1);
        self.values[stage].chunks(width).zip(other.chunks(width)).map(distance).collect()
    }

    /// Takes `rows` from `other`, a pass of the same step over those rows alone.
    pub fn replace_rows(&mut self, rows: &[usize], other: Self) {
        for (name, own) in &mut self.values {
            let width = other.values[name].len() / rows.len();
            for (&row, values) in rows.iter().zip(other.values[name].chunks(width)) {
                own[row * width..][..width].copy_from_slice(values);
            }
        }
        for (name, own) in &mut self.choices {
            rows.iter().zip(&other.choices[name]).for_each(|(&row, choice)| own[row] = choice.clone());
        }
        let Some(((_, shares), (_, new))) = self.shares.as_mut().zip(other.shares) else { return };
        shares.iter_mut().for_each(|share| share.rows.retain(|(row, _)| !rows.contains(row)));
        for Contribution { label, rows: parts } in new {
            labelled(shares, label).rows.extend(parts.into_iter().map(|(place, part)| (rows[place], part)));
        }
    }

    /// What each expert adds to `stage`, if that was kept.
    pub fn contributions_to(&self, stage: &str) -> &[Contribution] {
        self.shares.as_ref().filter(|(name, _)| name == stage).map_or(&[], |(_, shares)| shares)
    }
}

impl Judge<'_> {
    /// Runs `computation` exactly. If `expert_scale`, the factor from the stored residual stream to the true one, is
    /// given, it also keeps each expert's contribution to the one layer that it computes.
    pub fn exact(
        &self,
        chooser: Chooser,
        expert_scale: Option<f64>,
        computation: impl FnOnce(&Probe) -> Result<()>,
    ) -> anyhow::Result<Exact> {
        let hook = ExactHook {
            judge: *self,
            chooser,
            expert_scale,
            exact: RefCell::default(),
            visit_start: 0.into(),
            eligible: RefCell::default(),
        };
        computation(&Probe::new(&hook))?;
        let exact = hook.exact.into_inner();
        for observation in &self.evidence.values {
            let Some(computed) = exact.values.get(&observation.name) else { continue };
            ensure!(computed.len() == observation.values.len(), observation.misfit("fewer"));
        }
        for ObservedSelection { name, rows, .. } in &self.evidence.choices {
            let Some(computed) = exact.choices.get(name) else { continue };
            ensure!(computed.len() == rows.len(), "`{name}` has {} rows, not {}", rows.len(), computed.len());
        }
        Ok(exact)
    }

    /// The value that every pass starts from at `point`, before any noise.
    pub(crate) fn as_engine_rounds(&self, point: Point<'_>, value: Tensor) -> Result<Tensor> {
        if self.rounds_angles(point.name) {
            map(&value, |angle| FloatFormat::F32.round(angle))
        } else {
            Ok(value)
        }
    }
}

/// Finds or adds the contribution called `label`.
fn labelled(shares: &mut Vec<Contribution>, label: String) -> &mut Contribution {
    let index = shares.iter().position(|share| share.label == label).unwrap_or(shares.len());
    if index == shares.len() {
        shares.push(Contribution { label, rows: Vec::new() });
    }
    &mut shares[index]
}

struct ExactHook<'a> {
    judge: Judge<'a>,
    chooser: Chooser<'a>,
    expert_scale: Option<f64>,
    exact: RefCell<Exact>,
    /// The first row of the latest visit to a top-k selection.
    visit_start: std::cell::Cell<usize>,
    /// Under an injected fault, the scores `[rows, options]` that the next top-k selection really ranks.
    eligible: RefCell<Vec<Vec<f64>>>,
}

impl ExactHook<'_> {
    /// Keeps `value` if it is what one expert, or the shared ones, add to an observed stage.
    fn keep_share(&self, name: &str, value: &Tensor, scale: f64) -> Result<()> {
        let Some((layer, part)) = name.split_once(".ffn.") else { return Ok(()) };
        let expert = part
            .strip_prefix("experts.")
            .and_then(|rest| rest.strip_suffix(".weighted")?.parse::<usize>().ok());
        if expert.is_none() && part != "shared" {
            return Ok(());
        }
        let stages = ["ffn_out", "out"].map(|leaf| self.judge.evidence.value(&format!("{layer}.{leaf}")));
        let Some(stage) = stages.into_iter().flatten().find(|stage| stage.shape.len() == 2) else {
            return Ok(());
        };
        let Exact { choices, shares, .. } = &mut *self.exact.borrow_mut();
        let Some(chosen) = choices.get(&format!("{layer}.router.ids")) else { return Ok(()) };
        let rows = (self.visit_start.get()..chosen.len())
            .filter(|&row| expert.is_none_or(|id| chosen[row].followed.contains(&id)));

        let label = expert.map_or("the shared experts".to_owned(), |id| format!("expert {id}"));
        let share = labelled(&mut shares.get_or_insert_with(|| (stage.name.clone(), Vec::new())).1, label);
        for (row, part) in rows.zip(value.to_vec2::<f64>()?) {
            if row * stage.row_len * (chosen[row].followed.len() + 1) < SHARE_ELEMENTS {
                share.rows.push((row, part.into_iter().map(|element| (element * scale) as f32).collect()));
            }
        }
        Ok(())
    }
}

impl Hook for ExactHook<'_> {
    fn value(&self, point: Point<'_>, value: Tensor) -> Result<Tensor> {
        let value = self.judge.as_engine_rounds(point, value)?;
        if let Some(scale) = self.expert_scale {
            self.keep_share(point.name, &value, scale)?;
        }
        if self.judge.precision.predicts_nan && has_ending(point.name, "eligible") {
            self.eligible.replace(value.to_vec2()?);
        }
        let Some(observation) = self.judge.evidence.value(point.name) else { return Ok(value) };
        let Exact { order, values: recorded, .. } = &mut *self.exact.borrow_mut();
        let recorded = recorded.entry(observation.name.clone()).or_insert_with(|| {
            order.push(observation.name.clone());
            Vec::new()
        });
        let mut computed = values(&value)?;
        let visit = observation.next_visit(recorded.len(), computed.len())?;
        observation.break_ties(point.origin, visit.clone(), &mut computed)?;
        if visit.start == recorded.len() {
            recorded.extend(computed.iter().map(|&value| observation.expected(value)));
        }
        if observation.followed {
            observation.substitute(visit, &mut computed);
        }
        tensor(computed, value.shape())
    }

    fn choice(&self, top_k: TopK<'_>, chosen: Chosen) -> Result<Chosen> {
        let Exact { order, choices, undetermined, .. } = &mut *self.exact.borrow_mut();
        let rows = choices.entry(top_k.name.to_owned()).or_insert_with(|| {
            order.push(top_k.name.to_owned());
            Vec::new()
        });
        self.visit_start.set(rows.len());
        let mut eligible = self.eligible.take().into_iter();
        for mut row in SelectionRow::all(top_k, chosen)? {
            // A malformed row fails its own test, and the computation continues with the exact selection.
            let observed =
                self.judge.evidence.choice(top_k.name).filter(|choice| rows.len() < choice.rows.len());
            let observed = observed.and_then(|choice| row.parse(&choice.ids(rows.len(), &row.scores)).ok());
            match (eligible.next(), &observed) {
                (Some(ranked), Some(choice)) => row.break_ties_as(choice, &ranked),
                (Some(ranked), None) if row.takes_tied_outsider(&ranked) => {
                    undetermined.insert(rows.len());
                }
                _ => {}
            }
            if let Some(choice) = observed.or_else(|| (self.chooser)(top_k.name, rows.len(), &row)) {
                row.followed = choice;
            }
            rows.push(row);
        }
        Ok(rows[self.visit_start.get()..].iter().map(|row| row.followed.clone()).collect())
    }
}
