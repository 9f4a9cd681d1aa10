//! What the compressors share: the tokens of a call, and the ring buffers that keep them for later calls.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use dsconform_reference::{Probe, Tensor};

use super::prelude::*;
use super::slices::take_along;
use super::store::write_rows;

pub(super) const GATES: Feature = Feature::of_values("gates", &["usual", "near-100", "below-0"]);

#[derive(Clone, Debug)]
pub(super) struct Tokens {
    /// Each sequence's positions in this call.
    pub positions: Vec<Range<usize>>,
    /// The mean and the standard deviation of the gates.
    pub gates: (f64, f64),
    /// The magnitude of the values. At 1e-3, epsilon matters.
    pub magnitude: f64,
}

impl Tokens {
    pub fn at(positions: &[Range<usize>]) -> Self {
        Self { positions: positions.to_vec(), gates: (0.0, 1.0), magnitude: 1.0 }
    }

    pub fn gates_at(point: &Point) -> (f64, f64) {
        point.pick("gates", &[(0.0, 1.0), (100.0, 8.0), (-200.0, 1.0)])
    }

    pub fn count(&self) -> usize {
        self.positions.iter().map(Range::len).sum()
    }

    /// Adds their `projected` values and gates, and the ring buffers of `slots` positions before and after the call.
    pub fn draw(&self, call: &mut CallBuilder, slots: usize, projected: usize) {
        // One ring buffer belongs to no sequence.
        let rings = call.random.permutation(self.positions.len() + 1);
        let sequences = Vec::from_iter(
            self.positions.iter().zip(&rings).flat_map(|(own, &ring)| own.clone().map(move |_| ring)),
        );
        let tokens = self.count();
        let positions = Vec::from_iter(self.positions.iter().cloned().flatten().map(|at| at as i64));
        call.counts("sequences", &[tokens], &sequences);
        call.integers("positions", DType::I64, &[tokens], &positions);
        let draw = |is_gate: bool, z: f64| {
            if is_gate { self.gates.0 + self.gates.1 * z } else { self.magnitude * z }
        };
        call.draw("values", DType::F32, &[tokens, projected], 0, |_, z| draw(false, z));
        call.draw("gates", DType::F32, &[tokens, projected], 0, |_, z| draw(true, z));
        // A slot that its sequence has not reached yet holds stale data, which the kernel must not read.
        let mut reached = vec![0; rings.len()];
        self.positions.iter().zip(&rings).for_each(|(own, &ring)| reached[ring] = own.start);
        let shape = [rings.len(), slots, 2, projected];
        call.draw("state", DType::F32, &shape, 0, |index, z| {
            let row = index / projected;
            if row / 2 % slots < reached[row / 2 / slots] { draw(row % 2 == 1, z) } else { f64::NAN }
        });
        call.output("state_out", DType::F32, &shape, 0);
    }
}

/// Each sequence's ring buffer, and its tokens in the call.
pub(super) fn sequence_runs(call: &Call) -> Result<Vec<(usize, Range<usize>)>> {
    let mut end = 0;
    let run = |run: &[usize]| {
        end += run.len();
        (run[0], end - run.len()..end)
    };
    Ok(counts(call, "sequences")?.chunk_by(usize::eq).map(run).collect())
}

/// The tokens that complete a block.
fn closing(call: &Call, ratio: usize) -> Result<Vec<usize>> {
    let positions = counts(call, "positions")?;
    Ok((0..positions.len()).filter(|&token| (positions[token] + 1).is_multiple_of(ratio)).collect())
}

/// The tokens that remain in a ring buffer after the call, each with its slot counted over all ring buffers.
pub(super) fn kept(call: &Call) -> Result<Vec<(usize, usize)>> {
    let [_, slots, _, _] = call.inputs.dims("state")?;
    let sequences = counts(call, "sequences")?;
    let positions = counts(call, "positions")?;
    let last = (0..sequences.len()).filter(|&token| sequences.get(token + slots) != Some(&sequences[token]));
    Ok(last.map(|token| (token, sequences[token] * slots + positions[token] % slots)).collect())
}

fn kept_rows(call: &Call) -> Result<impl Iterator<Item = usize>> {
    Ok(kept(call)?.into_iter().flat_map(|(_, slot)| [2 * slot, 2 * slot + 1]))
}

/// Probes the values and the gates of the [`kept`] tokens.
pub(super) fn show_kept(
    probe: &Probe,
    kept: &[(usize, usize)],
    inputs: [&Tensor; 2],
) -> dsconform_reference::Result<()> {
    let mut rows = kept.iter().flat_map(|&(token, _)| inputs.map(|input| input.get(token)));
    rows.try_for_each(|row| probe.given("state_out", row?).map(drop))
}

/// Each picked token becomes a sequence of its own, with the ring buffer that the tokens before it leave.
pub(super) fn excerpt(call: &Call, ratio: usize, picker: &RowPicker) -> Result<Call> {
    let [_, slots, _, projected] = call.inputs.dims("state")?;
    let [tokens, _] = call.inputs.dims("values")?;
    let closing = closing(call, ratio)?;
    let kept = BTreeMap::from_iter(kept(call)?);
    let defined = Vec::from_iter(BTreeSet::from_iter(closing.iter().chain(kept.keys()).copied()));
    let picked = picker.among(defined.len(), 2 * slots * projected, BTreeSet::new());
    if picked.len() == defined.len() && tokens <= 2 * slots * picked.len() {
        return Ok(call.clone());
    }
    let picked = Vec::from_iter(picked.into_iter().map(|index| defined[index]));
    let sequences = counts(call, "sequences")?;
    let positions = counts(call, "positions")?;
    let rings = Vec::from_iter(picked.iter().map(|&token| sequences[token]));
    let by_token = ["values", "gates", "sequences", "positions", "entries"].map(|name| (name, 0));
    let mut part =
        take_along(&take_along(call, &by_token, &picked), &[("state", 0), ("state_out", 0)], &rings);
    part.inputs.require_mut(["sequences"])?[0].rewrite(|ring, _| ring as f64);
    let [values, gates] = [call.inputs.require("values")?, call.inputs.require("gates")?];
    for (ring, &token) in picked.iter().enumerate() {
        let put = |target: &mut dsconform_tensor::Tensor, token: usize| {
            let rows = Vec::from_iter(row_values(values, token).chain(row_values(gates, token)));
            write_rows(target, 2 * (ring * slots + positions[token] % slots).., &rows);
        };
        let before =
            (token.saturating_sub(slots)..token).filter(|&other| sequences[other] == sequences[token]);
        for other in before {
            put(part.inputs.require_mut(["state"])?[0], other);
        }
        // A later token overwrote its slot in the real ring buffer, so fill in the expected value.
        if !kept.contains_key(&token) {
            put(part.outputs.require_mut(["state_out"])?[0], token);
        }
    }
    Ok(part)
}

pub(super) fn evidence(call: &Call, ratio: usize) -> Result<Evidence> {
    let stages = [
        observed(call, "entries")?.of_rows(closing(call, ratio)?),
        observed(call, "state_out")?.of_rows(kept_rows(call)?),
    ];
    Ok(stages.into_iter().filter(|stage| !stage.values.is_empty()).collect())
}

pub(super) fn written(call: &Call, ratio: usize, output: &str) -> Result<Vec<Range<usize>>> {
    match output {
        "entries" => whole_rows(call, output, closing(call, ratio)?),
        _ => whole_rows(call, output, kept_rows(call)?),
    }
}

/// Assumes that every sequence starts in this call.
pub(super) fn work(op: &dyn Op, call: &Call) -> Result<Work> {
    let [tokens, projected] = call.inputs.dims("values")?;
    let written = call.outputs.keys().map(|name| written_bytes(op, call, name)).sum::<Result<usize>>()?;
    Ok(streaming_work(call, &["state", "state_out", "entries"], written, 6 * tokens * projected, tokens))
}
