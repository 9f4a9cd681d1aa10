//! `moe/combine`: the weighted sum of each token's experts.

use anyhow::Result;
use dsconform_reference::ModelSettings;
use dsconform_reference::Origin;
use dsconform_reference::math::tensor;
use dsconform_tensor::{Call, DType};

use super::builder::CallBuilder;
use super::case::{DTYPES, Shape};
use super::reading::{observed, optional_input};
use super::slices::row_values;
use super::{Axis, Case, Draw, Op, Profile, Work, model_parts, streaming_work};
use crate::Fault;
use crate::judge::{Computation, Evidence, Precision};

pub(super) struct Combine;

#[derive(Clone, Debug)]
struct Rows {
    tokens: usize,
    hidden: usize,
    top_k: usize,
    /// The factor of the shared experts' output, if there is one.
    shared: Option<f64>,
    /// Every third choice is another rank's. Its weight, and the row that nobody takes, hold NaN.
    elsewhere: bool,
    /// The choices share this many rows at most.
    distinct_rows: usize,
}

const V3: Rows = Rows {
    tokens: 3,
    hidden: 7168,
    top_k: 8,
    shared: Some(1.0),
    elsewhere: false,
    distinct_rows: usize::MAX,
};

impl Shape for Rows {
    fn build(&self, call: &mut CallBuilder) {
        let (&Self { tokens, hidden, top_k, .. }, dtype) = (self, call.dtype);
        let (is_absent, order) =
            (|choice: usize| self.elsewhere && choice % 3 == 1, call.random.permutation(tokens * top_k));
        let order = Vec::from_iter(order.into_iter().map(|row| row % self.distinct_rows));
        let places = Vec::from_iter(
            order.iter().enumerate().map(|(choice, &row)| if is_absent(choice) { -1 } else { row as i64 }),
        );
        let mut is_taken = vec![false; order.len()];
        order.iter().enumerate().for_each(|(choice, &row)| is_taken[row] = !is_absent(choice));
        call.integers("places", DType::I32, &[tokens, top_k], &places);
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

    fn cases(&self) -> Vec<Case> {
        let shapes = [
            ("v3", Rows { tokens: 2, ..V3 }),
            ("v2-scaled", Rows { hidden: 520, top_k: 6, shared: Some(1.0 / 16.0), ..V3 }),
            ("other-ranks", Rows { tokens: 7, hidden: 136, top_k: 5, shared: None, elsewhere: true, ..V3 }),
            ("top-32", Rows { hidden: 8, top_k: 32, elsewhere: true, ..V3 }),
            ("two-rows-for-all", Rows { tokens: 9, hidden: 8, distinct_rows: 2, ..V3 }),
            ("top-1", Rows { hidden: 2056, top_k: 1, elsewhere: true, ..V3 }),
        ];
        Case::table(self.name(), &DTYPES, &shapes)
    }

    fn tensors(&self) -> &'static [(&'static str, &'static str)] {
        &[
            ("rows", "choices hidden"),
            ("places", "tokens top_k"),
            ("weights", "tokens top_k"),
            ("shared", "tokens hidden"),
            ("out", "tokens hidden"),
        ]
    }

    fn model_cases(&self, model: &ModelSettings) -> Vec<Case> {
        let shapes = model_parts::experts(model).flat_map(|experts| {
            let shared = (experts.shared > 0).then_some(1.0);
            let own = Rows { hidden: model.hidden, top_k: experts.router.top_k, shared, ..V3 };
            [("usual", own.clone()), ("other-ranks", Rows { elsewhere: true, ..own })]
        });
        Case::of_model(self.name(), &DTYPES, shapes)
    }

    fn published(&self) -> &'static [&'static str] {
        &["v3"]
    }

    fn axes(&self) -> &'static [Axis] {
        &[
            &[("places", 0), ("weights", 0), ("shared", 0), ("out", 0)],
            &[("rows", 1), ("shared", 1), ("out", 1)],
        ]
    }

    fn card_benchmarks(&self) -> Vec<Case> {
        Case::table(
            self.name(),
            &[DType::BF16],
            &[32, 4096].map(|tokens| (format!("v3-{tokens}-tokens"), Rows { tokens, ..V3 })),
        )
    }

    fn profiles(&self) -> Vec<Profile> {
        vec![Profile::memory_bound(Case::new(self.name(), "v3", DType::BF16, V3))]
    }

    fn sample(&self, draw: &mut Draw) -> Case {
        let shape = Rows {
            tokens: draw.within(1..=6),
            hidden: 8 * draw.within(1..=32) * draw.one_of(&[1, 9]),
            top_k: draw.within(1..=32),
            shared: draw.one_of(&[None, Some(1.0), Some(0.4)]),
            elsewhere: draw.one_of(&[false, true]),
            ..V3
        };
        Case::new(self.name(), "sample", draw.one_of(&DTYPES), shape)
    }

    fn reference(&self, call: &Call, _: &'static Fault) -> Result<Computation<'static>> {
        let ([tokens, top_k], stored) = (call.inputs.dims("places")?, call.inputs.require("rows")?);
        let (mut weights, mut rows) = (call.inputs.require("weights")?.to_f64(), Vec::new());
        for (place, weight) in call.inputs.require("places")?.to_i64().into_iter().zip(&mut weights) {
            match usize::try_from(place) {
                Ok(place) => rows.extend(row_values(stored, place)),
                Err(_) => {
                    *weight = 0.0;
                    rows.resize(rows.len() + stored.row_len(), 0.0);
                }
            }
        }
        let (weights, rows) =
            (tensor(weights, (tokens, 1, top_k))?, tensor(rows, (tokens, top_k, stored.row_len()))?);
        let (shared, scale) =
            (optional_input(call, "shared")?, call.settings.number("shared_scale").unwrap_or(1.0));
        Ok(Box::new(move |probe| {
            let mut out = probe.product("routed", &weights, &rows)?.squeeze(1)?;
            if let Some(shared) = &shared {
                // The scale is a float32 constant too.
                let shared = probe.value("scaled_shared", (shared * scale)?)?;
                // A sum that starts from the shared term rounds it at each step.
                let shared = probe.visit("shared", Origin::Product(top_k), shared)?;
                out = probe.add("sum", &out, &shared)?;
            }
            probe.given("out", out).map(drop)
        }))
    }

    fn precision(&self, call: &Call) -> Result<Precision> {
        Ok(Precision::fused(call.inputs.require("rows")?.dtype(), &["out"]))
    }

    fn evidence(&self, call: &Call) -> Result<Evidence> {
        Ok([observed(call, "out")?].into())
    }

    fn work(&self, call: &Call) -> Result<Work> {
        let [tokens, _] = call.inputs.dims("places")?;
        Ok(streaming_work(call, &[], 0, 2 * call.inputs.require("rows")?.element_count(), tokens))
    }
}
