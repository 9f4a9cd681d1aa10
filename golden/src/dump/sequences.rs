//! Which sequence each token of a dump belongs to. Engines record a flat batch, and rarely record the sequence ids.

use std::collections::BTreeMap;

use super::scan::Dump;
use crate::cause::{Cause, bail, ensure};
use crate::trace_file::MAX_TOKENS;

pub(super) struct Token {
    /// Its row in the step's tensors.
    pub slot: usize,
    pub id: usize,
    pub position: usize,
    pub sequence: usize,
}

/// One forward pass.
pub(super) struct StepTokens {
    pub step: usize,
    /// The rows of its tensors, masked ones too.
    pub slots: usize,
    /// The shape of its `input_ids`, if they have a row for each sequence.
    pub batch: Option<[usize; 2]>,
    pub tokens: Vec<Token>,
    /// The trace's row for its first token.
    pub first_row: usize,
}

impl StepTokens {
    /// Whether the token at `index` is its sequence's last in this step.
    pub fn ends_sequence(&self, index: usize) -> bool {
        self.tokens.get(index + 1).is_none_or(|next| next.sequence != self.tokens[index].sequence)
    }

    /// Whether each sequence ends in its row's last slot, which is false in a right-padded batch.
    pub fn last_slots_are_tokens(&self) -> bool {
        let mut last = (0..self.tokens.len()).filter(|&index| self.ends_sequence(index));
        self.batch
            .is_none_or(|[_, length]| last.all(|index| (self.tokens[index].slot + 1).is_multiple_of(length)))
    }
}

/// The columns of one step. Each but the last two has a value for every slot.
struct Columns {
    batch: Option<[usize; 2]>,
    ids: Vec<i64>,
    positions: Option<Vec<i64>>,
    sequence_ids: Option<Vec<i64>>,
    mask: Option<Vec<i64>>,
    /// One for each sequence of the step: its length so far, and the engine's own number for it.
    lengths: Option<Vec<i64>>,
    requests: Option<Vec<i64>>,
}

/// A sequence that a later step may continue.
struct ActiveSequence {
    next_position: usize,
    latest_step: usize,
    request: Option<i64>,
}

/// The tokens of every step that has any.
pub(super) fn tokens(dump: &Dump) -> Result<Vec<StepTokens>, Cause> {
    let ids = dump.stages.get("input_ids").ok_or("no tensor is `input_ids`; --map says which is")?;
    let mut dumped =
        dump.stages.iter().flat_map(|(name, stage)| stage.tensors.keys().map(move |step| (name, step)));
    if let Some((name, step)) = dumped.find(|(_, step)| !ids.tensors.contains_key(step)) {
        bail!("step {step} has `{name}`, but no `input_ids`");
    }
    let mut steps = Vec::new();
    let mut active = BTreeMap::new();
    let mut first_row = 0;
    for &step in ids.tensors.keys() {
        let found =
            Columns::of(dump, step).and_then(|columns| Ok((columns.tokens(step, &mut active)?, columns)));
        let (tokens, columns) = found.map_err(|cause| format!("in step {step}, {cause}"))?;
        let count = tokens.len();
        if count > 0 {
            let slots = columns.ids.len();
            steps.push(StepTokens { step, slots, batch: columns.batch, tokens, first_row });
        }
        first_row += count;
        ensure!(first_row <= MAX_TOKENS, "it has more than the limit of {MAX_TOKENS} tokens");
    }
    if let Some(planned) = dump.planned_tokens {
        ensure!(first_row == planned, "it has {first_row} of the {planned} tokens that were captured");
    }
    Ok(steps)
}

/// Values, and their shape.
type Integers = (Vec<i64>, Vec<usize>);

/// The column `name`, which all ranks must agree on.
fn column(dump: &Dump, name: &str, step: usize) -> Result<Option<Integers>, Cause> {
    let mut found: Option<Integers> = None;
    let ranks = dump.stages.get(name).and_then(|stage| stage.tensors.get(&step));
    for (rank, dumped) in ranks.into_iter().flatten() {
        let tensor = dumped.read()?;
        let is_allowed = !tensor.dtype().is_float() || name == "token_mask";
        ensure!(is_allowed, "`{name}` is {tensor:?}, but must be integers");
        let values = tensor.to_i64();
        if found.get_or_insert_with(|| (values.clone(), tensor.shape().to_vec())).0 != values {
            bail!(
                "rank {rank} has different `{name}` from the first rank; data-parallel ranks cannot be merged"
            );
        }
    }
    Ok(found)
}

impl Columns {
    fn of(dump: &Dump, step: usize) -> Result<Self, Cause> {
        let (ids, shape) = column(dump, "input_ids", step)?.unwrap_or_default();
        let batch = <[usize; 2]>::try_from(shape).ok().filter(|_| !ids.is_empty());
        let per_slot = |name: &str| {
            let Some((values, shape)) = column(dump, name, step)? else { return Ok(None) };
            match (batch, &shape[..]) {
                _ if values.len() == ids.len() => Ok(Some(values)),
                (Some([rows, length]), [1, own] | [own]) if *own == length => Ok(Some(values.repeat(rows))),
                // A mask also covers the tokens in the KV cache.
                (Some([rows, length]), &[own_rows, own])
                    if name == "token_mask" && own_rows == rows && own > length =>
                {
                    Ok(Some(values.chunks(own).flat_map(|row| &row[own - length..]).copied().collect()))
                }
                _ => Err(Cause::from(format!("`{name}` has the shape {shape:?}, for {} tokens", ids.len()))),
            }
        };
        let per_sequence = |name| column(dump, name, step).map(|found| found.map(|(values, _)| values));
        let positions = per_slot("positions")?;
        let sequence_ids = per_slot("sequence_ids")?;
        let mask = per_slot("token_mask")?;
        let lengths = per_sequence("sequence_lengths")?;
        let requests = per_sequence("request_ids")?;
        Ok(Self { batch, ids, positions, sequence_ids, mask, lengths, requests })
    }

    fn tokens(&self, step: usize, active: &mut BTreeMap<usize, ActiveSequence>) -> Result<Vec<Token>, Cause> {
        let natural =
            |name: &str, value: i64| usize::try_from(value).map_err(|_| format!("`{name}` holds {value}"));
        let mut tokens = Vec::new();
        for (index, run) in self.runs(active).iter().enumerate() {
            let given = |column: &Option<Vec<i64>>, name, slot: usize| {
                column.as_ref().map(|values| natural(name, values[slot])).transpose()
            };
            let request = match self.batch {
                Some([_, length]) => Some((run[0] / length) as i64),
                None => self.requests.as_ref().and_then(|requests| requests.get(index).copied()),
            };
            // After padding on the left, positions may count the padding too.
            let is_padded = self.batch.is_some_and(|[_, length]| !run[0].is_multiple_of(length));
            let sequence = match given(&self.sequence_ids, "sequence_ids", run[0])? {
                Some(sequence) => sequence,
                None if is_padded => active.len(),
                None => continued(active, given(&self.positions, "positions", run[0])?, request, step)?,
            };
            let new = ActiveSequence { next_position: 0, latest_step: step, request };
            let state = active.entry(sequence).or_insert(new);
            let start = given(&self.positions, "positions", run[0])?;
            if let Some(position) = start.filter(|&start| start != state.next_position && !is_padded) {
                return Err(lost_tokens(position));
            }
            for &slot in run {
                let position = given(&self.positions, "positions", slot)?.unwrap_or(state.next_position);
                state.next_position = position + 1;
                state.latest_step = step;
                tokens.push(Token { slot, id: natural("input_ids", self.ids[slot])?, position, sequence });
            }
        }
        Ok(tokens)
    }

    /// The slots of each sequence in the step.
    fn runs(&self, active: &BTreeMap<usize, ActiveSequence>) -> Vec<Vec<usize>> {
        let latest = active.values().map(|own| own.latest_step).max();
        let is_expected = |position: i64| {
            active.values().any(|own| Some(own.latest_step) == latest && own.next_position as i64 == position)
        };
        let mut runs: Vec<Vec<usize>> = Vec::new();
        for slot in (0..self.ids.len()).filter(|&slot| self.mask.as_ref().is_none_or(|mask| mask[slot] != 0))
        {
            let continues = runs.last().is_some_and(|run| {
                let last = run[run.len() - 1];
                match (&self.sequence_ids, self.batch, &self.positions, &self.lengths) {
                    (Some(ids), ..) => ids[slot] == ids[last],
                    (_, Some([_, length]), ..) => slot / length == last / length,
                    (_, _, None, _) => true,
                    (_, _, Some(positions), _) if positions[slot].checked_sub(1) != Some(positions[last]) => {
                        false
                    }
                    (_, _, Some(positions), Some(lengths)) => {
                        lengths.get(runs.len() - 1) != Some(&positions[slot])
                    }
                    // Two sequences may decode at neighbouring positions.
                    (_, _, Some(positions), None) => {
                        !(run.len() == 1 && positions[last] > 0 && is_expected(positions[slot]))
                    }
                }
            });
            match runs.last_mut().filter(|_| continues) {
                Some(run) => run.push(slot),
                None => runs.push(vec![slot]),
            }
        }
        runs
    }
}

/// The sequence that continues at `position` in `step`, or the number of a new one.
fn continued(
    active: &BTreeMap<usize, ActiveSequence>,
    position: Option<usize>,
    request: Option<i64>,
    step: usize,
) -> Result<usize, Cause> {
    let fits = |own: &ActiveSequence| {
        own.latest_step < step
            && own.request == request
            && position.is_none_or(|position| position == own.next_position)
    };
    // A dump does not record that a sequence has finished, so the most recently active one is taken.
    let latest = active.values().filter(|own| fits(own)).map(|own| own.latest_step).max();
    let mut candidates = active.iter().filter(|(_, own)| fits(own) && Some(own.latest_step) == latest);
    match (candidates.next(), candidates.next(), position.unwrap_or(0)) {
        (Some((&sequence, _)), None, _) => Ok(sequence),
        (None, _, 0) => Ok(active.len()),
        (None, _, position) => Err(lost_tokens(position)),
        (.., position) => bail!(
            "two sequences could continue at position {position}; use prompts of different lengths, or dump `sequence_ids`"
        ),
    }
}

fn lost_tokens(position: usize) -> Cause {
    let advice = "dump every step, with prefix caching off";
    let cause =
        format!("a sequence continues at position {position}, but its earlier tokens are not in the dump");
    format!("{cause}; {advice}").into()
}
