//! One stage of a dump: its ranks merged, its padding dropped, and its steps concatenated.

use std::collections::BTreeMap;

use dsconform_tensor::Tensor;

use super::name_map::{Entry, Sharding};
use super::ranks::{RankFacts, Split, ranks_in_words};
use super::scan::{Dump, RankTensor, Stage};
use super::sequences::StepTokens;
use super::tensors::{concatenate, index_select, reshaped, summed};
use crate::cause::{Cause, bail, ensure};

/// Engines keep these only for the tokens that they sample from.
pub(super) fn is_logits(name: &str) -> bool {
    name == "logits" || name == "log_probabilities"
}

/// The stage's tensor, and the trace's row for each of its rows.
pub(super) fn assemble(
    dump: &Dump,
    name: &str,
    steps: &[StepTokens],
    facts: &mut RankFacts,
) -> Result<(Tensor, Vec<usize>), Cause> {
    let stage = &dump.stages[name];
    let mut parts = Vec::new();
    let mut rows = Vec::new();
    for step in steps.iter().filter(|step| !is_logits(name) || stage.tensors.contains_key(&step.step)) {
        let assembled = StageStep { dump, name, stage, step }.assemble(facts);
        let (tensor, own_rows) = assembled.map_err(|cause| format!("in step {}, {cause}", step.step))?;
        parts.push(tensor);
        rows.extend(own_rows);
    }
    ensure!(!parts.is_empty(), "no step that has tokens contains it");
    Ok((concatenate(&parts, 0)?, rows))
}

struct StageStep<'a> {
    dump: &'a Dump,
    name: &'a str,
    stage: &'a Stage,
    step: &'a StepTokens,
}

impl StageStep<'_> {
    fn assemble(&self, facts: &mut RankFacts) -> Result<(Tensor, Vec<usize>), Cause> {
        let Entry { ranks: sharding, scale, .. } = self.stage.entry;
        let (tensor, rows) = self.merged(self.stage.tensors.get(&self.step.step), sharding, facts)?;
        if self.stage.residual.is_none() && scale.is_none() {
            return Ok((tensor, rows));
        }
        let mut terms = vec![tensor];
        if let Some(residual) = &self.stage.residual {
            // The residual is replicated even where the tensor that it is added to awaits an all-reduce.
            let sharding = if sharding == Sharding::Summed { Sharding::Replicated } else { sharding };
            let merged = self.merged(residual.get(&self.step.step), sharding, facts);
            terms.push(merged.map_err(|cause| format!("of its residual: {cause}"))?.0);
        }
        Ok((summed(&terms, scale.unwrap_or(1.0))?, rows))
    }

    /// Merges the ranks' `tensors` into one.
    fn merged(
        &self,
        tensors: Option<&BTreeMap<usize, RankTensor>>,
        sharding: Sharding,
        facts: &mut RankFacts,
    ) -> Result<(Tensor, Vec<usize>), Cause> {
        let tensors = tensors.ok_or("it is missing")?;
        let missing = Vec::from_iter((0..self.dump.ranks).filter(|rank| !tensors.contains_key(rank)));
        let is_complete = sharding == Sharding::Gathered || missing.is_empty();
        ensure!(is_complete, "it is missing on {}", ranks_in_words(missing));
        let all = || tensors.values().map(RankTensor::read).collect::<Result<Vec<_>, _>>();
        match sharding {
            Sharding::Summed if tensors.len() > 1 => {
                facts.sums.insert(self.name.to_owned());
                self.rows(&summed(&all()?, 1.0)?)
            }
            Sharding::Concatenated => self.concatenated(&all()?, facts),
            _ => {
                let judged = tensors.get_key_value(&self.dump.judged_rank).or(tensors.first_key_value());
                let (judged, dumped) = judged.ok_or("it is missing")?;
                let (own, rows) = self.rows(&dumped.read()?)?;
                for (&rank, dumped) in tensors.iter().filter(|(rank, _)| *rank != judged) {
                    let (other, _) = self.rows(&dumped.read()?)?;
                    if (own.shape(), own.dtype()) != (other.shape(), other.dtype()) {
                        bail!(
                            "it is {own:?} on rank {judged} and {other:?} on rank {rank}, so it is not replicated"
                        );
                    }
                    facts.compare(self.name, rank, [&own, &other], &rows);
                }
                Ok((own, rows))
            }
        }
    }

    fn concatenated(&self, parts: &[Tensor], facts: &mut RankFacts) -> Result<(Tensor, Vec<usize>), Cause> {
        let asked = self.stage.entry.axis.unwrap_or(-1);
        let axes = parts[0].shape().len();
        let axis = if asked < 0 { axes.checked_add_signed(asked) } else { Some(asked as usize) };
        let axis =
            axis.filter(|&axis| axis < axes).ok_or_else(|| format!("{:?} has no axis {asked}", parts[0]))?;
        let (whole, rows) = self.rows(&concatenate(parts, axis)?)?;
        let axis_from_end = axes - 1 - axis;
        if parts.len() > 1 && axis_from_end < whole.shape().len() - 1 {
            let ends = parts
                .iter()
                .scan(0, |end, part| Some(*end + part.shape()[axis]).inspect(|&next| *end = next));
            facts.splits.insert(self.name.to_owned(), Split { axis_from_end, ends: ends.collect() });
        }
        Ok((whole, rows))
    }

    /// `tensor` with one row for each of the step's tokens and no padding, and the trace's rows for those.
    fn rows(&self, tensor: &Tensor) -> Result<(Tensor, Vec<usize>), Cause> {
        let step = self.step;
        let Entry { padded_rows, width, .. } = &self.stage.entry;
        let mut tensor = match tensor.shape() {
            [batch, length, rest @ ..] if !rest.is_empty() && self.has_batch_axis([*batch, *length]) => {
                reshaped(tensor, &[&[batch * length], rest].concat())?
            }
            [_, _, ..] => tensor.clone(),
            _ => bail!("{tensor:?} has no row for each token"),
        };
        let last = Vec::from_iter((0..step.tokens.len()).filter(|&index| step.ends_sequence(index)));
        let (given, tokens) = match tensor.shape()[0] {
            rows if rows == step.slots || (*padded_rows && rows > step.slots) => (
                Vec::from_iter(step.tokens.iter().map(|token| token.slot)),
                Vec::from_iter(0..step.tokens.len()),
            ),
            rows if is_logits(self.name)
                && step.last_slots_are_tokens()
                && (rows == last.len() || (*padded_rows && rows > last.len())) =>
            {
                (Vec::from_iter(0..last.len()), last)
            }
            _ => {
                bail!("it is {tensor:?}, for {} tokens; a map can say that it is padded or split", step.slots)
            }
        };
        tensor = index_select(&tensor, 0, &given)?;
        if let Some(width) = *width {
            ensure!(width <= tensor.row_len(), "{tensor:?} is narrower than its `width` of {width}");
            tensor = index_select(&tensor, tensor.shape().len() - 1, &Vec::from_iter(0..width))?;
        }
        Ok((tensor, tokens.into_iter().map(|index| step.first_row + index).collect()))
    }

    fn has_batch_axis(&self, leading: [usize; 2]) -> bool {
        match self.step.batch {
            Some([batch, length]) => {
                leading == [batch, length] || (is_logits(self.name) && leading == [batch, 1])
            }
            None => leading == [1, self.step.slots],
        }
    }
}
