//! `moe/dispatch`: permutes the tokens' rows so that they are sorted by expert.

use std::ops::Range;

use dsconform_reference::math::tensor;
use dsconform_tensor::Tensor;

use super::prelude::*;

/// The name of each input that is permuted, and of its permuted copy.
const COPIES: [(&str, &str); 2] = [("x", "out"), ("x_scales", "out_scales")];

pub(super) struct Dispatch;

#[derive(Clone, Debug)]
struct Assignments {
    tokens: usize,
    hidden: usize,
    top_k: usize,
    /// The number of experts in the whole model.
    experts: usize,
    /// The experts on this rank.
    own: Range<usize>,
    /// Whether the rows are e4m3, with a scale for each 128 channels.
    fp8: bool,
    /// The tokens whose ids are -1.
    padding: Padding,
    /// Whether every token selects the same experts.
    same_experts: bool,
    row_gap: usize,
}

const V3: Assignments = Assignments {
    tokens: 37,
    hidden: 256,
    top_k: 8,
    experts: 256,
    own: 0..256,
    fp8: true,
    padding: Padding::None,
    same_experts: false,
    row_gap: 0,
};

impl Shape for Assignments {
    fn build(&self, call: &mut CallBuilder) {
        let stored = if self.fp8 { DType::F8E4M3 } else { call.dtype };
        let choices = self.tokens * self.top_k;
        let mut ids = Vec::new();
        let mut order = Vec::new();
        for token in 0..self.tokens {
            if token == 0 || !self.same_experts {
                order = call.distinct(if token == 0 { self.experts } else { self.top_k }, self.experts);
                // The first token has this rank's last expert.
                order.sort_by_key(|&expert| token > 0 || expert != self.own.end - 1);
            }
            let is_padding = self.padding.covers(token, self.tokens);
            ids.extend(order[..self.top_k].iter().map(|&id| if is_padding { -1 } else { id as i64 }));
        }
        call.integers("ids", DType::I32, &[self.tokens, self.top_k], &ids);
        call.draw("x", stored, &[self.tokens, self.hidden], self.row_gap, |_, z| 30.0 * z);
        call.output("out", stored, &[choices, self.hidden], 0);
        if self.fp8 {
            call.draw("x_scales", DType::F32, &[self.tokens, self.hidden.div_ceil(128)], 0, |_, z| z.exp2());
            call.output("out_scales", DType::F32, &[choices, self.hidden.div_ceil(128)], 0);
        }
        call.set("first_expert", self.own.start);
        call.output("offsets", DType::I32, &[self.own.len() + 1], 0);
        call.output("places", DType::I32, &[self.tokens, self.top_k], 0);
    }
}

/// For each element of `ids`, the local index of its expert, if that is on this rank.
fn own_experts(call: &Call) -> Result<Vec<Option<usize>>> {
    let first = call.settings.count("first_expert").unwrap_or(0);
    let [ends] = call.outputs.dims("offsets")?;
    let own = |id: i64| usize::try_from(id).ok()?.checked_sub(first).filter(|expert| expert + 1 < ends);
    Ok(call.inputs.require("ids")?.to_i64().into_iter().map(own).collect())
}

/// The elements of `ids` whose expert is on this rank, and which therefore get a row of the output.
fn placed(call: &Call) -> Result<Vec<usize>> {
    Ok(own_experts(call)?.iter().enumerate().filter_map(|(choice, expert)| expert.map(|_| choice)).collect())
}

impl Op for Dispatch {
    fn name(&self) -> &'static str {
        "moe/dispatch"
    }

    fn domain(&self) -> Domain {
        let tensors = vec![
            strided("x", "tokens hidden"),
            dense("x_scales", "tokens scale_count"),
            dense("ids", "tokens top_k"),
            dense("offsets", "starts").holding(Indices::Starts("choices")),
            dense("places", "tokens top_k").holding(Indices::Into("choices")),
            dense("out", "choices hidden"),
            dense("out_scales", "choices scale_count"),
        ];
        let axes = vec![
            TOKENS,
            Axis::width("hidden", 16, [&[16, 272], &HIDDEN_SIZES], 16_384),
            Axis::width("experts", 1, [&[8, 21, 72], &[32, 64, 160, 256, 384]], 1024).needing("tokens=37"),
            Axis::width("top_k", 1, [&[2, 1, 7], &[6, 8]], 32).needing("experts=64"),
        ];
        let features = vec![
            Feature::flag("fp8"),
            Feature::one_of("rank", &["only", "first", "middle", "idle"]),
            Feature::one_of("load", &["even", "same-experts"]),
            Padding::FEATURE,
        ];
        Domain {
            // The prepended tokens select expert 0, which puts the real tokens' rows at the end.
            far: vec![Far::rows(&["tokens", "choices"], "tokens=3,rank=only")],
            independent: &["hidden"],
            rounded: &[],
            published_cases: &["v3"],
            ..Domain::new(tensors, axes, features)
        }
    }

    fn case_at(&self, at: &Point) -> Option<Case> {
        let own = at.size("experts");
        let top_k = at.size("top_k");
        // No token selects an idle rank's experts.
        let (ranks, first) = at.pick("rank", &[(1, 0), (2, 0), (3, own), (1, own)]);
        let shape = Assignments {
            tokens: at.size("tokens"),
            hidden: at.size("hidden"),
            top_k,
            experts: ranks * own,
            own: first..first + own,
            fp8: at.has("fp8"),
            padding: Padding::at(at),
            same_experts: at.text("load") == "same-experts",
            row_gap: 0,
        };
        (top_k <= shape.experts).then(|| Case::at(at, shape))?
    }

    fn cases(&self) -> Vec<Case> {
        let plain = Assignments { fp8: false, hidden: 24, ..V3 };
        let shapes = [
            ("v3", V3),
            ("v3-wide", Assignments { tokens: 2, hidden: 7168, ..V3 }),
            (
                "one-rank-of-four",
                Assignments { own: 64..128, padding: Padding::EveryThird, row_gap: 8, ..plain.clone() },
            ),
            ("crowded", Assignments { tokens: 90, top_k: 3, experts: 5, own: 0..5, ..plain.clone() }),
            ("many-pairs", Assignments { tokens: 140, top_k: 16, experts: 20, own: 0..20, ..plain.clone() }),
            (
                "1024-experts-top-32",
                Assignments { tokens: 8, top_k: 32, experts: 1024, own: 0..1024, ..plain.clone() },
            ),
            (
                "one-token",
                Assignments { tokens: 1, top_k: 6, experts: 160, own: 1..160, hidden: 5120, ..plain },
            ),
        ];
        Case::table(self.name(), &[DType::BF16], &shapes)
    }

    fn model_cases(&self, model: &ModelSettings) -> Vec<Case> {
        let shapes = model_parts::experts(model).flat_map(|experts| {
            let count = experts.routed;
            let top_k = experts.router.top_k;
            let all =
                Assignments { tokens: 9, hidden: model.hidden, top_k, experts: count, own: 0..count, ..V3 };
            [("upper-half", Assignments { own: count / 2..count, fp8: false, ..all }), ("all-experts", all)]
        });
        Case::of_model(self.name(), &[DType::BF16], shapes)
    }

    fn workloads(&self) -> Workloads {
        let v3 = |tokens| Assignments { tokens, hidden: 7168, ..V3 };
        Workloads::new(self.name(), DType::BF16)
            .gpu_benchmark("v3-32-tokens", v3(32))
            .gpu_benchmark("v3-8192-tokens", v3(8192))
            .memory_bound("v3", v3(32))
    }

    fn reference(&self, call: &Call, _: &'static Fault) -> Result<Computation<'static>> {
        let experts = own_experts(call)?;
        let [ends] = call.outputs.dims("offsets")?;
        let [_, top_k] = call.inputs.dims("ids")?;
        let before = |end: usize| experts.iter().flatten().filter(|&&expert| expert < end).count() as f64;
        let numbers = experts.iter().map(|expert| expert.map_or(0.0, |expert| expert as f64 + 1.0));
        let mut stages =
            vec![("offsets", (0..ends).map(before).collect()), ("expert_at_place", numbers.collect())];
        for (source, copy) in COPIES {
            let Some(source) = call.inputs.get(source) else { continue };
            let rows = placed(call)?.into_iter().flat_map(|choice| row_values(source, choice / top_k));
            stages.push((copy, Vec::from_iter(rows)));
        }
        Ok(Box::new(move |probe| {
            stages.iter().try_for_each(|(name, values)| {
                probe.given(name, tensor(values.clone(), values.len())?).map(drop)
            })
        }))
    }

    /// An expert's rows may come in any order, so they are read back through the permutation indices. `expert_at_place`
    /// counts experts from 1; it is 0 for an index of -1, and NaN for one that is repeated or in no expert's range.
    fn evidence(&self, call: &Call) -> Result<Evidence> {
        let offsets = call.outputs.require("offsets")?.to_i64();
        let permutation = call.outputs.require("places")?;
        let shape = permutation.shape();
        let permutation = permutation.to_i64();
        let mut taken = std::collections::HashSet::new();
        let expert_at = |&row: &i64| match offsets.partition_point(|&start| start <= row) {
            _ if row == -1 => 0.0,
            number if (1..offsets.len()).contains(&number) && taken.insert(row) => number as f64,
            _ => f64::NAN,
        };
        let experts = permutation.iter().map(expert_at).collect();
        let experts = Observation::gathered("expert_at_place", experts, shape, DType::F32);
        let mut evidence = Evidence::from([observed(call, "offsets")?.elementwise(), experts.elementwise()]);
        let rows = Vec::from_iter(
            placed(call)?
                .into_iter()
                .map(|choice| permutation[choice].clamp(0, permutation.len() as i64 - 1) as usize),
        );
        let copies = COPIES.iter().filter_map(|(_, copy)| observed(call, copy).ok());
        evidence.values.extend(copies.map(|copy| copy.of_rows(rows.clone()).exact()));
        Ok(evidence)
    }

    fn written(&self, call: &Call, output: &str) -> Result<Vec<Range<usize>>> {
        match COPIES.iter().any(|&(_, copy)| copy == output) {
            true => whole_rows(call, output, 0..placed(call)?.len()),
            false => all_rows(call, output),
        }
    }

    fn work(&self, call: &Call) -> Result<Work> {
        Ok(streaming_work(call, &[], 0, 0, call.inputs.require("x").map(Tensor::shape)?[0]))
    }
}
