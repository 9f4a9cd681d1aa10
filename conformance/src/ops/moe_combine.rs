//! `moe/combine`: the weighted sum of each token's experts.

use dsconform_reference::Origin;
use dsconform_reference::math::tensor;

use super::prelude::*;

pub(super) struct Combine;

/// Which of the tokens' experts are on another rank. Their weights, and the rows that no token reads, hold NaN.
#[derive(Clone, Copy, Debug)]
enum OtherRanks {
    Nothing,
    EveryThird,
    /// All but each token's last expert.
    Leading,
    /// All experts of every other token.
    WholeTokens,
}

#[derive(Clone, Debug)]
struct Rows {
    tokens: usize,
    hidden: usize,
    top_k: usize,
    /// The factor of the shared experts' output, if there is one.
    shared: Option<f64>,
    other_ranks: OtherRanks,
    /// The permutation indices point to at most this many distinct rows.
    distinct_rows: usize,
}

const V3: Rows = Rows {
    tokens: 3,
    hidden: 7168,
    top_k: 8,
    shared: Some(1.0),
    other_ranks: OtherRanks::Nothing,
    distinct_rows: usize::MAX,
};

impl Shape for Rows {
    fn build(&self, call: &mut CallBuilder) {
        let &Self { tokens, hidden, top_k, .. } = self;
        let dtype = call.dtype;
        let is_absent = |choice: usize| match self.other_ranks {
            OtherRanks::Nothing => false,
            OtherRanks::EveryThird => choice % 3 == 1,
            OtherRanks::Leading => choice % top_k + 1 < top_k,
            OtherRanks::WholeTokens => (tokens - choice / top_k).is_multiple_of(2),
        };
        let order = call.distinct(tokens * top_k, tokens * top_k);
        let order = Vec::from_iter(order.into_iter().map(|row| row % self.distinct_rows));
        let permutation = Vec::from_iter(
            order.iter().enumerate().map(|(choice, &row)| if is_absent(choice) { -1 } else { row as i64 }),
        );
        let mut is_taken = vec![false; order.len()];
        order.iter().enumerate().for_each(|(choice, &row)| is_taken[row] = !is_absent(choice));
        call.integers("places", DType::I32, &[tokens, top_k], &permutation);
        call.draw("rows", dtype, &[order.len(), hidden], 0, |index, z| {
            if is_taken[index / hidden] { z } else { f64::NAN }
        });
        call.draw("weights", DType::F32, &[tokens, top_k], 0, |choice, z| {
            if is_absent(choice) { f64::NAN } else { 0.3 * (0.5 * z).exp() }
        });
        if let Some(scale) = self.shared {
            call.draw("shared", dtype, &[tokens, hidden], 0, |_, z| z / scale);
            call.set("shared_scale", scale);
        }
        call.output("out", dtype, &[tokens, hidden], 0);
    }
}

impl Op for Combine {
    fn name(&self) -> &'static str {
        "moe/combine"
    }

    fn domain(&self) -> Domain {
        let tensors = vec![
            dense("rows", "choices hidden"),
            dense("places", "tokens top_k").holding(Indices::Into("choices")),
            dense("weights", "tokens top_k"),
            dense("shared", "tokens hidden"),
            dense("out", "tokens hidden"),
        ];
        let axes = vec![
            TOKENS,
            Axis::width("hidden", 8, [&[8, 264, 2056], &HIDDEN_SIZES], 16_384),
            Axis::width("top_k", 1, [&[2, 1, 9], &[6, 8]], 32),
        ];
        let features = vec![
            Feature::one_of("shared", &["no", "yes", "scaled"]),
            Feature::one_of("other_ranks", &["none", "every-third", "leading", "whole-tokens"]),
        ];
        Domain {
            far: vec![Far::rows(&["tokens", "choices"], "tokens=3")],
            independent: &["tokens", "hidden"],
            published_cases: &["v3"],
            ..Domain::new(tensors, axes, features)
        }
    }

    fn case_at(&self, at: &Point) -> Option<Case> {
        use OtherRanks::{EveryThird, Leading, Nothing, WholeTokens};
        let shape = Rows {
            tokens: at.size("tokens"),
            hidden: at.size("hidden"),
            top_k: at.size("top_k"),
            shared: at.pick("shared", &[None, Some(1.0), Some(0.4)]),
            other_ranks: at.pick("other_ranks", &[Nothing, EveryThird, Leading, WholeTokens]),
            ..V3
        };
        Case::at(at, shape)
    }

    fn cases(&self) -> Vec<Case> {
        let split = Rows { other_ranks: OtherRanks::EveryThird, ..V3 };
        let shapes = [
            ("v3", Rows { tokens: 2, ..V3 }),
            ("v2-scaled", Rows { hidden: 520, top_k: 6, shared: Some(1.0 / 16.0), ..V3 }),
            ("other-ranks", Rows { tokens: 7, hidden: 136, top_k: 5, shared: None, ..split }),
            ("top-32", Rows { hidden: 8, top_k: 32, ..split }),
            ("two-rows-for-all", Rows { tokens: 9, hidden: 8, distinct_rows: 2, ..V3 }),
            ("top-1", Rows { hidden: 2056, top_k: 1, ..split }),
        ];
        Case::table(self.name(), &DTYPES, &shapes)
    }

    fn model_cases(&self, model: &ModelSettings) -> Vec<Case> {
        let shapes = model_parts::experts(model).flat_map(|experts| {
            let shared = (experts.shared > 0).then_some(1.0);
            let own = Rows { hidden: model.hidden, top_k: experts.router.top_k, shared, ..V3 };
            [("usual", own.clone()), ("other-ranks", Rows { other_ranks: OtherRanks::EveryThird, ..own })]
        });
        Case::of_model(self.name(), &DTYPES, shapes)
    }

    fn workloads(&self) -> Workloads {
        Workloads::new(self.name(), DType::BF16)
            .gpu_benchmark("v3-32-tokens", Rows { tokens: 32, ..V3 })
            .gpu_benchmark("v3-4096-tokens", Rows { tokens: 4096, ..V3 })
            .memory_bound("v3", V3)
    }

    fn reference(&self, call: &Call, _: &'static Fault) -> Result<Computation<'static>> {
        let [tokens, top_k] = call.inputs.dims("places")?;
        let stored = call.inputs.require("rows")?;
        let mut weights = call.inputs.require("weights")?.to_f64();
        let mut rows = Vec::new();
        for (row, weight) in call.inputs.require("places")?.to_i64().into_iter().zip(&mut weights) {
            match usize::try_from(row) {
                Ok(row) => rows.extend(row_values(stored, row)),
                Err(_) => {
                    *weight = 0.0;
                    rows.resize(rows.len() + stored.row_len(), 0.0);
                }
            }
        }
        let weights = tensor(weights, (tokens, 1, top_k))?;
        let rows = tensor(rows, (tokens, top_k, stored.row_len()))?;
        let shared = optional_input(call, "shared")?;
        let scale = call.settings.number("shared_scale").unwrap_or(1.0);
        Ok(Box::new(move |probe| {
            let mut out = probe.product("routed", &weights, &rows)?.squeeze(1)?;
            if let Some(shared) = &shared {
                // The scale is a float32 constant too.
                let shared = probe.value("scaled_shared", (shared * scale)?)?;
                // An accumulator that starts from the shared experts' output rounds it again at each step.
                let shared = probe.visit("shared", Origin::Product(top_k), shared)?;
                out = probe.add("sum", &out, &shared)?;
            }
            probe.given("out", out).map(drop)
        }))
    }

    fn work(&self, call: &Call) -> Result<Work> {
        let [tokens, top_k] = call.inputs.dims("places")?;
        Ok(streaming_work(call, &[], 0, 2 * top_k * call.outputs.require("out")?.element_count(), tokens))
    }
}
