//! `v4/compress`: V4's compressor, with the state that it carries from call to call.

use std::collections::BTreeMap;
use std::ops::Range;

use dsconform_reference::CompressorState;
use dsconform_reference::blocks::compressor::Compressor;
use dsconform_reference::blocks::rope::{Layout, Rotary};
use dsconform_reference::math::split;
use dsconform_reference::{Scope, Tensor};

use super::prelude::*;
use super::rings::{self, GATES, Tokens};
use super::rope::{self, ROPE_HEAD_DIM, rotary, set_rotary, v4_rotary};

pub(super) struct Compress;

#[derive(Clone, Debug)]
struct Chunks {
    ratio: usize,
    width: usize,
    tokens: Tokens,
    rotary: Rotary,
    epsilon: f64,
}

fn chunks(ratio: usize, width: usize, positions: &[Range<usize>]) -> Chunks {
    Chunks {
        ratio,
        width,
        tokens: Tokens::at(positions),
        rotary: v4_rotary(Layout::Interleaved),
        epsilon: 1e-6,
    }
}

impl Chunks {
    fn drawn(self, gates: (f64, f64), magnitude: f64) -> Self {
        Self { tokens: Tokens { gates, magnitude, ..self.tokens }, ..self }
    }
}

impl Shape for Chunks {
    fn build(&self, call: &mut CallBuilder) {
        let overlap = if self.ratio == 4 { 2 } else { 1 };
        let slots = overlap * self.ratio;
        let projected = overlap * self.width;
        self.tokens.draw(call, slots, projected);
        call.draw("ape", DType::F32, &[self.ratio, projected], 0, |_, z| z);
        call.draw("norm_weight", call.dtype, &[self.width], 0, |_, z| 1.0 + 0.3 * z);
        set_rotary(&mut call.call, &self.rotary);
        call.set("epsilon", self.epsilon);
        call.output("entries", call.dtype, &[self.tokens.count(), self.width], 0);
    }
}

fn ratio(call: &Call) -> Result<usize> {
    Ok(call.inputs.dims::<2>("ape")?[0])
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
        let own = [EPSILON, Feature::one_of("phase", &["chunk", "prefill"]), GATES];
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
        let tokens = Tokens { gates: Tokens::gates_at(at), ..Tokens::at(&positions) };
        let reach = rope::last_position(at.number("factor"), at.number("original_length") as usize);
        (end <= reach + 1).then(|| Case::at(at, Chunks { tokens, ..chunks(ratio, at.size("width"), &[]) }))?
    }

    fn excerpt(&self, call: &Call, picker: &RowPicker) -> Result<Call> {
        rings::excerpt(call, ratio(call)?, picker)
    }

    fn cases(&self) -> Vec<Case> {
        let decode = [3..4, 7..8, 0..1, 65_535..65_536, 9..10, 2..12];
        let shapes = [
            ("ratio-4", chunks(4, 512, &[0..13, 6..9])),
            ("ratio-4-decode", chunks(4, 128, &decode).drawn((0.0, 1.0), 1e-3)),
            ("ratio-128", chunks(128, 128, &[0..129, 250..257])),
            ("gates-near-100", chunks(4, 256, &[5..17]).drawn((100.0, 8.0), 1.0)),
            ("ratio-3-gates-below-0", chunks(3, 384, &[1..7, 0..3]).drawn((-200.0, 1.0), 1.0)),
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
        let ratio = ratio(call)?;
        let [width] = call.inputs.dims("norm_weight")?;
        let epsilon = call.settings.number("epsilon")?;
        let positions = counts(call, "positions")?;
        let kept = rings::kept(call)?;
        let mut runs = Vec::new();
        for (ring, tokens) in rings::sequence_runs(call)? {
            let compressor = Compressor { ratio, width, rotary: &rotary, epsilon };
            let state = resume(&compressor, &rings.get(ring)?, &ape, positions[tokens.start])?;
            runs.push((tokens.start, tokens.len(), state));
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
            rings::show_kept(probe, &kept, [&values, &gates])
        }))
    }

    fn precision(&self, call: &Call) -> Result<Precision> {
        Ok(Precision::fused(call.inputs.require("norm_weight")?.dtype(), &["entries"]))
    }

    fn evidence(&self, call: &Call) -> Result<Evidence> {
        rings::evidence(call, ratio(call)?)
    }

    fn written(&self, call: &Call, output: &str) -> Result<Vec<Range<usize>>> {
        rings::written(call, ratio(call)?, output)
    }

    fn work(&self, call: &Call) -> Result<Work> {
        rings::work(self, call)
    }
}
