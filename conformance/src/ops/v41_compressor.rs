//! `v41/compress`: V4.1's compressor up to its norm, from which both the KV entry and the indexer's key follow.

use std::collections::BTreeMap;
use std::ops::Range;

use dsconform_reference::blocks::norm::learned_norm;
use dsconform_reference::blocks::shared_entries::pool_blocks;
use dsconform_reference::{CompressorState, Probe, Scope, Tensor};

use super::prelude::*;
use super::rings::{self, GATES, Tokens};

pub(super) struct Compress;

#[derive(Clone, Debug)]
struct Chunks {
    ratio: usize,
    width: usize,
    tokens: Tokens,
    epsilon: f64,
}

fn chunks(ratio: usize, width: usize, positions: &[Range<usize>]) -> Chunks {
    Chunks { ratio, width, tokens: Tokens::at(positions), epsilon: 1e-20 }
}

impl Shape for Chunks {
    fn build(&self, call: &mut CallBuilder) {
        let count = self.tokens.count();
        if self.ratio == 1 {
            call.draw("values", DType::F32, &[count, self.width], 0, |_, z| self.tokens.magnitude * z);
        } else {
            self.tokens.draw(call, self.ratio, self.width);
        }
        call.draw("norm_weight", call.dtype, &[self.width], 0, |_, z| 1.0 + 0.3 * z);
        call.set("ratio", self.ratio);
        call.set("epsilon", self.epsilon);
        call.output("entries", call.dtype, &[count, self.width], 0);
    }
}

fn ratio(call: &Call) -> Result<usize> {
    Ok(call.settings.count("ratio")?)
}

#[allow(clippy::single_range_in_vec_init, reason = "a list of sequences may have one")]
impl Op for Compress {
    fn name(&self) -> &'static str {
        "v41/compress"
    }

    fn domain(&self) -> Domain {
        let tensors = vec![
            dense("values", "tokens width"),
            dense("gates", "tokens width"),
            dense("norm_weight", "width"),
            dense("sequences", "tokens"),
            dense("positions", "tokens"),
            dense("state", "batch ring halves width"),
            dense("entries", "tokens width"),
            dense("state_out", "batch ring halves width"),
        ];
        let axes = vec![
            Axis::count("tokens", &[1, 6, 37], LONGEST_CONTEXT),
            Axis::count("batch", &[1, 3], 2048),
            Axis::width("width", 128, [&[128, 384], &[512]], 512),
        ];
        let features = vec![
            Feature::setting("ratio", &["2", "1"]),
            Feature::setting("epsilon", &["1e-20", "1e-2"]),
            Feature::one_of("phase", &["chunk", "prefill"]),
            GATES,
        ];
        Domain {
            main_outputs: &["entries"],
            published_cases: &["ratio-1", "ratio-2"],
            resident: &["norm_weight"],
            ..Domain::new(tensors, axes, features)
        }
    }

    /// The last sequence has `tokens` tokens. In a chunk it starts with the second token of a pair.
    fn case_at(&self, at: &Point) -> Option<Case> {
        let tokens = at.size("tokens");
        let start = if at.text("phase") == "prefill" {
            0
        } else {
            (LONGEST_CONTEXT - tokens.min(LONGEST_CONTEXT)) | 1
        };
        let others =
            (1..at.size("batch")).map(|sequence| sequence * 31..sequence * 31 + 1 + sequence % tokens.min(6));
        let positions = Vec::from_iter(others.chain(Some(start..start + tokens)));
        let mut shape = chunks(at.number("ratio") as usize, at.size("width"), &positions);
        shape.tokens.gates = Tokens::gates_at(at);
        Case::at(at, shape)
    }

    fn excerpt(&self, call: &Call, picker: &RowPicker) -> Result<Call> {
        match ratio(call)? {
            1 => Ok(picker.take(call, "tokens", &picker.indices(call, "tokens"))),
            ratio => rings::excerpt(call, ratio, picker),
        }
    }

    fn cases(&self) -> Vec<Case> {
        let with = |mut shape: Chunks, gates, magnitude| {
            (shape.tokens.gates, shape.tokens.magnitude) = (gates, magnitude);
            shape
        };
        let decode = chunks(2, 128, &[3..4, 8..9, 0..1, 65_535..65_536, 1..2, 2..4]);
        let shapes = [
            ("ratio-1", chunks(1, 512, &[0..5])),
            ("ratio-2", chunks(2, 512, &[0..7, 5..9, 3..8])),
            // V4.1's epsilon is so small that V4's would show here.
            ("ratio-2-decode", with(decode, (0.0, 1.0), 1e-3)),
            ("gates-near-100", with(chunks(2, 256, &[5..17]), (100.0, 8.0), 1.0)),
            ("gates-below-0", with(chunks(2, 384, &[1..7, 0..3]), (-200.0, 1.0), 1.0)),
            ("large-epsilon", Chunks { epsilon: 1e-2, ..with(chunks(1, 384, &[0..3]), (0.0, 1.0), 0.1) }),
        ];
        Case::table(self.name(), &DTYPES, &shapes)
    }

    fn model_cases(&self, model: &ModelSettings) -> Vec<Case> {
        let compressed = model_parts::shared_attention(model).filter(|own| (1..=2).contains(&own.ratio));
        let shapes = compressed.map(|own| {
            ("chunks", Chunks { epsilon: own.epsilon, ..chunks(own.ratio, own.head_width, &[0..5, 3..7]) })
        });
        Case::of_model(self.name(), &[DType::BF16], shapes)
    }

    fn workloads(&self) -> Workloads {
        [1, 2].into_iter().fold(Workloads::new(self.name(), DType::BF16), |all, ratio| {
            all.gpu_benchmark(&format!("ratio-{ratio}-8192-tokens"), chunks(ratio, 512, &[0..8192]))
                .memory_bound(&format!("ratio-{ratio}"), chunks(ratio, 512, &[0..512]))
        })
    }

    fn reference(&self, call: &Call, _: &'static Fault) -> Result<Computation<'static>> {
        let values = exact_input(call, "values")?;
        let weights = BTreeMap::from([("norm".to_owned(), exact_input(call, "norm_weight")?)]);
        let epsilon = call.settings.number("epsilon")?;
        let show = move |probe: &Probe, pooled: &Tensor| {
            let at = Scope::new(&weights, probe);
            at.given("entries", learned_norm(&at, "norm", pooled, epsilon)?).map(drop)
        };
        let m = ratio(call)?;
        if m == 1 {
            return Ok(Box::new(move |probe| show(probe, &values)));
        }
        let (gates, rings) = (exact_input(call, "gates")?, exact_input(call, "state")?);
        let (positions, kept) = (counts(call, "positions")?, rings::kept(call)?);
        let mut runs = Vec::new();
        for (ring, tokens) in rings::sequence_runs(call)? {
            let next = positions[tokens.start];
            let mut state =
                CompressorState { open_positions: (next - next % m..next).collect(), ..Default::default() };
            if next % m > 0 {
                state.open.append(&rings.get(ring)?.narrow(0, 0, next % m)?)?;
            }
            runs.push((tokens, state));
        }
        Ok(Box::new(move |probe| {
            for (tokens, mut state) in runs.iter().cloned() {
                let [values, gates] = [&values, &gates].map(|all| all.narrow(0, tokens.start, tokens.len()));
                if let Some((pooled, _)) =
                    pool_blocks(probe, m, &values?, &gates?, &positions[tokens], &mut state)?
                {
                    show(probe, &pooled)?;
                }
            }
            rings::show_kept(probe, &kept, [&values, &gates])
        }))
    }

    fn precision(&self, call: &Call) -> Result<Precision> {
        Ok(Precision::fused(call.inputs.require("norm_weight")?.dtype(), &["entries"]))
    }

    fn evidence(&self, call: &Call) -> Result<Evidence> {
        match ratio(call)? {
            1 => Ok([observed(call, "entries")?].into()),
            ratio => rings::evidence(call, ratio),
        }
    }

    fn written(&self, call: &Call, output: &str) -> Result<Vec<Range<usize>>> {
        match ratio(call)? {
            1 => all_rows(call, output),
            ratio => rings::written(call, ratio, output),
        }
    }

    fn work(&self, call: &Call) -> Result<Work> {
        rings::work(self, call)
    }
}
