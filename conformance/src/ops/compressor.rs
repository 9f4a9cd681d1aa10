//! `v4/compress`: V4's compressor, with the state that it carries from call to call.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use dsconform_reference::CompressorState;
use dsconform_reference::blocks::compressor::Compressor;
use dsconform_reference::blocks::rope::{Layout, Rotary};
use dsconform_reference::math::split;
use dsconform_reference::{Scope, Tensor};

use super::prelude::*;
use super::rope::{self, ROPE_HEAD_DIM, rotary, set_rotary, v4_rotary};
use super::slices::take_along;
use super::store::write_rows;

pub(super) struct Compress;

#[derive(Clone, Debug)]
struct Chunks {
    ratio: usize,
    width: usize,
    /// Each sequence's positions in this call.
    positions: Vec<Range<usize>>,
    /// The mean and the standard deviation of the gates.
    gates: (f64, f64),
    /// The magnitude of the values. At 1e-3, epsilon matters.
    magnitude: f64,
    rotary: Rotary,
    epsilon: f64,
}

fn chunks(ratio: usize, width: usize, positions: &[Range<usize>]) -> Chunks {
    Chunks {
        ratio,
        width,
        positions: positions.to_vec(),
        gates: (0.0, 1.0),
        magnitude: 1.0,
        rotary: v4_rotary(Layout::Interleaved),
        epsilon: 1e-6,
    }
}

impl Shape for Chunks {
    fn build(&self, call: &mut CallBuilder) {
        let overlap = if self.ratio == 4 { 2 } else { 1 };
        let slots = overlap * self.ratio;
        let projected = overlap * self.width;
        // One ring buffer belongs to no sequence.
        let rings = call.random.permutation(self.positions.len() + 1);
        let sequences = Vec::from_iter(
            self.positions.iter().zip(&rings).flat_map(|(own, &ring)| own.clone().map(move |_| ring)),
        );
        let tokens = sequences.len();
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
        call.draw("ape", DType::F32, &[self.ratio, projected], 0, |_, z| z);
        call.draw("norm_weight", call.dtype, &[self.width], 0, |_, z| 1.0 + 0.3 * z);
        set_rotary(&mut call.call, &self.rotary);
        call.set("epsilon", self.epsilon);
        call.output("entries", call.dtype, &[tokens, self.width], 0);
        call.output("state_out", DType::F32, &shape, 0);
    }
}

/// The tokens that complete a block.
fn closing(call: &Call) -> Result<Vec<usize>> {
    let [ratio, _] = call.inputs.dims("ape")?;
    let positions = counts(call, "positions")?;
    Ok((0..positions.len()).filter(|&token| (positions[token] + 1).is_multiple_of(ratio)).collect())
}

/// The tokens that remain in a ring buffer after the call, each with its slot counted over all ring buffers.
fn kept(call: &Call) -> Result<Vec<(usize, usize)>> {
    let [_, slots, _, _] = call.inputs.dims("state")?;
    let sequences = counts(call, "sequences")?;
    let positions = counts(call, "positions")?;
    let last = (0..sequences.len()).filter(|&token| sequences.get(token + slots) != Some(&sequences[token]));
    Ok(last.map(|token| (token, sequences[token] * slots + positions[token] % slots)).collect())
}

fn kept_rows(call: &Call) -> Result<impl Iterator<Item = usize>> {
    Ok(kept(call)?.into_iter().flat_map(|(_, slot)| [2 * slot, 2 * slot + 1]))
}

/// Rebuilds the state of `compressor` before position `next` from a ring buffer `[slots, 2, projected]`.
fn resume(compressor: &Compressor, ring: &Tensor, ape: &Tensor, next: usize) -> Result<CompressorState> {
    let m = compressor.ratio;
    let slots = ring.dim(0)?;
    let open = next - next % compressor.ratio;
    let members = |positions: Range<usize>| {
        let member = |at: usize| {
            let slot = ring.get(at % slots)?;
            Tensor::stack(&[slot.get(0)?, (slot.get(1)? + ape.get(at % m)?)?], 0)
        };
        Tensor::stack(&positions.map(member).collect::<Result<Vec<_>, _>>()?, 0)
    };
    let mut state = CompressorState { open_positions: (open..next).collect(), ..Default::default() };
    if open < next {
        state.open.append(&members(open..next)?)?;
    }
    if slots > m && open > 0 {
        state.overlap = Some(split(&members(open - m..open)?, compressor.width)?.0);
    }
    Ok(state)
}

#[allow(clippy::single_range_in_vec_init, reason = "a list of sequences may have one")]
impl Op for Compress {
    fn name(&self) -> &'static str {
        "v4/compress"
    }

    fn domain(&self) -> Domain {
        let tensors = vec![
            dense("values", "tokens overlapped"),
            dense("gates", "tokens overlapped"),
            dense("ape", "ratio overlapped"),
            dense("norm_weight", "width"),
            dense("sequences", "tokens"),
            dense("positions", "tokens"),
            dense("state", "batch ring halves overlapped"),
            dense("entries", "tokens width"),
            dense("state_out", "batch ring halves overlapped"),
        ];
        let axes = vec![
            Axis::count("tokens", &[1, 13, 40], LONGEST_CONTEXT),
            Axis::count("batch", &[1, 3], 2048),
            Axis::width("ratio", 1, [&[4, 3, 128], &[4, 128]], 128),
            Axis::width("width", 128, [&[128, 256], &[128, 512]], 512),
            rope::CONTEXT,
        ];
        let own = [
            EPSILON,
            Feature::one_of("phase", &["chunk", "prefill"]),
            Feature::of_values("gates", &["usual", "near-100", "below-0"]),
        ];
        Domain {
            main_outputs: &["entries"],
            published_cases: &["ratio-4", "ratio-128"],
            resident: &["ape", "norm_weight", "turns"],
            ..Domain::new(tensors, axes, [&rope::FEATURES[..], &own].concat())
        }
    }

    /// The last sequence has `tokens` tokens. In a chunk it ends at the end of the context, unless it is longer.
    fn case_at(&self, at: &Point) -> Option<Case> {
        let [tokens, batch, ratio] = ["tokens", "batch", "ratio"].map(|name| at.size(name));
        let context = rope::last_position_at(at)? + 1;
        let end =
            if at.text("phase") == "prefill" { tokens } else { (context - context % ratio).max(tokens) };
        let others = (1..batch).map(|sequence| {
            let start = sequence * 31 % (context - 1);
            start..context.min(start + 1 + sequence % tokens.min(6))
        });
        let positions = Vec::from_iter(others.chain(Some(end - tokens..end)));
        let gates = at.pick("gates", &[(0.0, 1.0), (100.0, 8.0), (-200.0, 1.0)]);
        let reach = rope::last_position(at.number("factor"), at.number("original_length") as usize);
        (end <= reach + 1)
            .then(|| Case::at(at, Chunks { gates, ..chunks(ratio, at.size("width"), &positions) }))?
    }

    /// Each picked token becomes a sequence of its own, with the ring buffer that the tokens before it leave.
    fn excerpt(&self, call: &Call, picker: &RowPicker) -> Result<Call> {
        let [_, slots, _, projected] = call.inputs.dims("state")?;
        let [tokens, _] = call.inputs.dims("values")?;
        let closing = closing(call)?;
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

    fn cases(&self) -> Vec<Case> {
        let decode = [3..4, 7..8, 0..1, 65_535..65_536, 9..10, 2..12];
        let shapes = [
            ("ratio-4", chunks(4, 512, &[0..13, 6..9])),
            ("ratio-4-decode", Chunks { magnitude: 1e-3, ..chunks(4, 128, &decode) }),
            ("ratio-128", chunks(128, 128, &[0..129, 250..257])),
            ("gates-near-100", Chunks { gates: (100.0, 8.0), ..chunks(4, 256, &[5..17]) }),
            ("ratio-3-gates-below-0", Chunks { gates: (-200.0, 1.0), ..chunks(3, 384, &[1..7, 0..3]) }),
        ];
        Case::table(self.name(), &DTYPES, &shapes)
    }

    fn model_cases(&self, model: &ModelSettings) -> Vec<Case> {
        let compressed = model_parts::compressed_attention(model)
            .filter(|own| own.ratio > 0 && own.rotary.width == ROPE_HEAD_DIM);
        let shapes = compressed.map(|own| {
            let positions = [0..own.ratio + 3, 3 * own.ratio - 2..3 * own.ratio + 1];
            let plain = chunks(own.ratio, own.head_width, &positions);
            ("chunks", Chunks { rotary: own.rotary.clone(), epsilon: own.epsilon, ..plain })
        });
        Case::of_model(self.name(), &[DType::BF16], shapes)
    }

    fn workloads(&self) -> Workloads {
        Workloads::new(self.name(), DType::BF16)
            .gpu_benchmark("ratio-4-4096-tokens", chunks(4, 512, &[0..4096]))
            .gpu_benchmark("ratio-128-4096-tokens", chunks(128, 512, &[0..4096]))
            .memory_bound("ratio-4", chunks(4, 512, &[0..4096]))
            .memory_bound("ratio-128", chunks(128, 512, &[0..4096]))
    }

    fn reference(&self, call: &Call, fault: &'static Fault) -> Result<Computation<'static>> {
        let values = exact_input(call, "values")?;
        let gates = exact_input(call, "gates")?;
        let rings = exact_input(call, "state")?;
        let ape = exact_input(call, "ape")?;
        let mut rotary = rotary(call)?;
        fault.edit_rotary(&mut rotary);
        let [ratio, _] = call.inputs.dims("ape")?;
        let [width] = call.inputs.dims("norm_weight")?;
        let epsilon = call.settings.number("epsilon")?;
        let sequences = counts(call, "sequences")?;
        let positions = counts(call, "positions")?;
        let kept = kept(call)?;
        let mut runs = Vec::new();
        let mut first = 0;
        for run in sequences.chunk_by(usize::eq) {
            let compressor = Compressor { ratio, width, rotary: &rotary, epsilon };
            runs.push((first, run.len(), resume(&compressor, &rings.get(run[0])?, &ape, positions[first])?));
            first += run.len();
        }
        let weights =
            BTreeMap::from([("ape".to_owned(), ape), ("norm".to_owned(), exact_input(call, "norm_weight")?)]);
        Ok(Box::new(move |probe| {
            let at = Scope::new(&weights, probe);
            let compressor = Compressor { ratio, width, rotary: &rotary, epsilon };
            for (first, tokens, mut state) in runs.iter().cloned() {
                let values = values.narrow(0, first, tokens)?;
                let gates = gates.narrow(0, first, tokens)?;
                compressor.pool(&at, values, &gates, &positions[first..first + tokens], &mut state)?;
            }
            let mut rows = kept.iter().flat_map(|&(token, _)| [values.get(token), gates.get(token)]);
            rows.try_for_each(|row| probe.given("state_out", row?).map(drop))
        }))
    }

    fn precision(&self, call: &Call) -> Result<Precision> {
        Ok(Precision::fused(call.inputs.require("norm_weight")?.dtype(), &["entries"]))
    }

    fn evidence(&self, call: &Call) -> Result<Evidence> {
        let stages = [
            observed(call, "entries")?.of_rows(closing(call)?),
            observed(call, "state_out")?.of_rows(kept_rows(call)?),
        ];
        Ok(stages.into_iter().filter(|stage| !stage.values.is_empty()).collect())
    }

    fn written(&self, call: &Call, output: &str) -> Result<Vec<Range<usize>>> {
        if output == "entries" {
            whole_rows(call, output, closing(call)?)
        } else {
            whole_rows(call, output, kept_rows(call)?)
        }
    }

    /// Assumes that every sequence starts in this call.
    fn work(&self, call: &Call) -> Result<Work> {
        let [tokens, projected] = call.inputs.dims("values")?;
        let written = written_bytes(self, call, "entries")? + written_bytes(self, call, "state_out")?;
        Ok(streaming_work(call, &["state", "state_out", "entries"], written, 6 * tokens * projected, tokens))
    }
}
