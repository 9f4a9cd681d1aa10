//! `moe/dispatch`: sorting the tokens' rows by expert.

use std::ops::Range;

use anyhow::Result;
use dsconform_reference::ModelSettings;
use dsconform_reference::math::tensor;
use dsconform_tensor::{Call, DType, Tensor};

use super::builder::CallBuilder;
use super::case::Shape;
use super::reading::observed;
use super::slices::row_values;
use super::{Axis, Case, Draw, Op, Profile, Work, all_rows, model_parts, streaming_work, whole_rows};
use crate::Fault;
use crate::judge::{Computation, Evidence, Observation, Precision};

/// Each input of rows, and its sorted copy.
const COPIES: [(&str, &str); 2] = [("x", "out"), ("x_scales", "out_scales")];

pub(super) struct Dispatch;

#[derive(Clone, Debug)]
struct Choices {
    tokens: usize,
    hidden: usize,
    top_k: usize,
    /// In the whole model.
    experts: usize,
    /// Those of this rank.
    own: Range<usize>,
    /// The rows are e4m3 codes, with a scale for each 128.
    fp8: bool,
    /// Every third token's ids are -1.
    padding: bool,
    row_gap: usize,
}

const V3: Choices = Choices {
    tokens: 37,
    hidden: 256,
    top_k: 8,
    experts: 256,
    own: 0..256,
    fp8: true,
    padding: false,
    row_gap: 0,
};

impl Shape for Choices {
    fn build(&self, call: &mut CallBuilder) {
        let (stored, choices) = (if self.fp8 { DType::F8E4M3 } else { call.dtype }, self.tokens * self.top_k);
        let mut ids = Vec::new();
        for token in 0..self.tokens {
            // The first token has one of this rank's experts at least.
            let mut order = call.random.permutation(self.experts);
            order.sort_by_key(|&expert| token > 0 || expert != self.own.end - 1);
            ids.extend(
                order[..self.top_k]
                    .iter()
                    .map(|&id| if self.padding && token % 3 == 1 { -1 } else { id as i64 }),
            );
        }
        call.integers("ids", DType::I32, &[self.tokens, self.top_k], &ids);
        call.draw("x", stored, &[self.tokens, self.hidden], self.row_gap, |_, z| 30.0 * z);
        call.output("out", stored, &[choices, self.hidden], 0);
        if self.fp8 {
            call.draw("x_scales", DType::F32, &[self.tokens, self.hidden.div_ceil(128)], 0, |_, z| z.exp2());
            call.output("out_scales", DType::F32, &[choices, self.hidden.div_ceil(128)], 0);
        }
        call.set("first_expert", self.own.start);
        call.set("dirty_workspace", true);
        call.output("offsets", DType::I32, &[self.own.len() + 1], 0);
        call.output("places", DType::I32, &[self.tokens, self.top_k], 0);
    }
}

/// For each choice, the expert of this rank that it names, if any.
fn own_experts(call: &Call) -> Result<Vec<Option<usize>>> {
    let (first, [ends]) = (call.settings.count("first_expert").unwrap_or(0), call.outputs.dims("offsets")?);
    let own = |id: i64| usize::try_from(id).ok()?.checked_sub(first).filter(|expert| expert + 1 < ends);
    Ok(call.inputs.require("ids")?.to_i64().into_iter().map(own).collect())
}

/// The choices that get a place.
fn placed(call: &Call) -> Result<Vec<usize>> {
    Ok(own_experts(call)?.iter().enumerate().filter_map(|(choice, expert)| expert.map(|_| choice)).collect())
}

impl Op for Dispatch {
    fn name(&self) -> &'static str {
        "moe/dispatch"
    }

    fn cases(&self) -> Vec<Case> {
        let plain = Choices { fp8: false, hidden: 24, ..V3 };
        let shapes = [
            ("v3", V3),
            ("v3-wide", Choices { tokens: 2, hidden: 7168, ..V3 }),
            ("one-rank-of-four", Choices { own: 64..128, padding: true, row_gap: 8, ..plain.clone() }),
            ("crowded", Choices { tokens: 90, top_k: 3, experts: 5, own: 0..5, ..plain.clone() }),
            (
                "1024-experts-top-32",
                Choices { tokens: 8, top_k: 32, experts: 1024, own: 0..1024, ..plain.clone() },
            ),
            ("one-token", Choices { tokens: 1, top_k: 6, experts: 160, own: 1..160, hidden: 5120, ..plain }),
        ];
        Case::table(self.name(), &[DType::BF16], &shapes)
    }

    fn tensors(&self) -> &'static [(&'static str, &'static str)] {
        &[
            ("x", "tokens hidden"),
            ("x_scales", "tokens scale_count"),
            ("ids", "tokens top_k"),
            ("offsets", "starts"),
            ("places", "tokens top_k"),
            ("out", "choices hidden"),
            ("out_scales", "choices scale_count"),
        ]
    }

    fn model_cases(&self, model: &ModelSettings) -> Vec<Case> {
        let shapes = model_parts::experts(model).flat_map(|experts| {
            let (count, top_k) = (experts.routed, experts.router.top_k);
            let all = Choices { tokens: 9, hidden: model.hidden, top_k, experts: count, own: 0..count, ..V3 };
            [("upper-half", Choices { own: count / 2..count, fp8: false, ..all }), ("all-experts", all)]
        });
        Case::of_model(self.name(), &[DType::BF16], shapes)
    }

    fn published(&self) -> &'static [&'static str] {
        &["v3"]
    }

    fn axes(&self) -> &'static [Axis] {
        &[&[("x", 1), ("out", 1)]]
    }

    fn card_benchmarks(&self) -> Vec<Case> {
        let shapes =
            [32, 8192].map(|tokens| (format!("v3-{tokens}-tokens"), Choices { tokens, hidden: 7168, ..V3 }));
        Case::table(self.name(), &[DType::BF16], &shapes)
    }

    fn profiles(&self) -> Vec<Profile> {
        vec![Profile::memory_bound(Case::new(
            self.name(),
            "v3",
            DType::BF16,
            Choices { tokens: 32, hidden: 7168, ..V3 },
        ))]
    }

    fn sample(&self, draw: &mut Draw) -> Case {
        let experts = draw.within(1..=400);
        let shape = Choices {
            tokens: draw.within(1..=60),
            hidden: 16 * draw.within(1..=20),
            top_k: draw.within(1..=experts.min(12)),
            experts,
            own: draw.within(0..=experts - 1)..experts,
            fp8: draw.one_of(&[false, true]),
            padding: draw.one_of(&[false, true]),
            row_gap: draw.one_of(&[0, 16]),
        };
        Case::new(self.name(), "sample", draw.one_of(&[DType::BF16, DType::F32]), shape)
    }

    fn reference(&self, call: &Call, _: &'static Fault) -> Result<Computation<'static>> {
        let (experts, [ends], [_, top_k]) =
            (own_experts(call)?, call.outputs.dims("offsets")?, call.inputs.dims("ids")?);
        let before = |end: usize| experts.iter().flatten().filter(|&&expert| expert < end).count() as f64;
        let numbers = experts.iter().map(|expert| expert.map_or(0.0, |expert| expert as f64 + 1.0));
        let mut stages =
            vec![("offsets", (0..ends).map(before).collect()), ("expert_at_place", numbers.collect())];
        for (source, copy) in
            COPIES.into_iter().filter_map(|(source, copy)| Some((call.inputs.get(source)?, copy)))
        {
            stages.push((
                copy,
                Vec::from_iter(
                    placed(call)?.into_iter().flat_map(|choice| row_values(source, choice / top_k)),
                ),
            ));
        }
        Ok(Box::new(move |probe| {
            stages.iter().try_for_each(|(name, values)| {
                probe.given(name, tensor(values.clone(), values.len())?).map(drop)
            })
        }))
    }

    fn precision(&self, call: &Call) -> Result<Precision> {
        Ok(Precision::fused(call.inputs.require("x")?.dtype(), &[]))
    }

    /// An expert's rows may come in any order, so all is read back through `places`. `expert_at_place` counts experts
    /// from 1; it is 0 for a choice without a place, and NaN for a place that is taken twice or is nobody's.
    fn evidence(&self, call: &Call) -> Result<Evidence> {
        let (offsets, places) = (call.outputs.require("offsets")?.to_i64(), call.outputs.require("places")?);
        let (shape, places) = (places.shape(), places.to_i64());
        let mut taken = std::collections::HashSet::new();
        let expert_at = |&place: &i64| match offsets.partition_point(|&start| start <= place) {
            _ if place == -1 => 0.0,
            number if (1..offsets.len()).contains(&number) && taken.insert(place) => number as f64,
            _ => f64::NAN,
        };
        let experts = Observation::gathered(
            "expert_at_place",
            places.iter().map(expert_at).collect(),
            shape,
            DType::F32,
        );
        let mut evidence = Evidence::from([observed(call, "offsets")?.elementwise(), experts.elementwise()]);
        let rows = Vec::from_iter(
            placed(call)?.into_iter().map(|choice| places[choice].clamp(0, places.len() as i64 - 1) as usize),
        );
        evidence.values.extend(
            COPIES
                .iter()
                .filter_map(|(_, copy)| Some(observed(call, copy).ok()?.of_rows(rows.clone()).exact())),
        );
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
