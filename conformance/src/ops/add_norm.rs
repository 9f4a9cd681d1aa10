//! `fp16/add_norm`: scale, residual add and RMSNorm, fused.

use anyhow::Result;
use dsconform_reference::ModelSettings;
use dsconform_reference::blocks::norm::rms_norm;
use dsconform_tensor::{Call, DType};

use super::builder::CallBuilder;
use super::case::{DTYPES, Shape};
use super::reading::{exact_input, observed};
use super::{Axis, Case, Draw, Op, Profile, Work, model_parts, streaming_work};
use crate::Fault;
use crate::judge::{Computation, Evidence, Observation, Precision};

pub(super) struct AddNorm;

#[derive(Clone, Debug)]
struct Residual {
    tokens: usize,
    hidden: usize,
    x_scale: f64,
    residual_scale: f64,
    epsilon: f64,
    /// The size of ordinary channels in the first row; later rows are up to twice or half that.
    magnitude: f64,
    /// The size of one channel in 500, in both terms and with the same sign. Its square overflows fp16 from 256 on.
    outliers: Option<f64>,
    /// The second row is all zeros.
    zero_row: bool,
    /// After each row of `x`. The other tensors have two, three and four times that.
    row_gap: usize,
}

const PLAIN: Residual = Residual {
    tokens: 5,
    hidden: 7168,
    x_scale: 1.0,
    residual_scale: 1.0,
    epsilon: 1e-6,
    magnitude: 1.0,
    outliers: None,
    zero_row: false,
    row_gap: 0,
};

/// Each term fits in fp16, whose largest value is 65504, and their sum of about 100000 does not.
const OVERFLOWING: Residual = Residual { hidden: 5120, magnitude: 300.0, outliers: Some(50_000.0), ..PLAIN };

impl Shape for Residual {
    fn build(&self, call: &mut CallBuilder) {
        let (shape, dtype) = ([self.tokens, self.hidden], call.dtype);
        for (name, gap) in [("x", self.row_gap), ("residual", 2 * self.row_gap)] {
            call.draw(name, dtype, &shape, gap, |index, z| match (index / self.hidden, self.outliers) {
                (1, _) if self.zero_row => 0.0,
                (row, Some(size)) if index % self.hidden % 500 == 3 => {
                    size * (1.0 + 0.05 * z) * (-1f64).powi(row as i32)
                }
                (row, _) => self.magnitude * (row as f64).sin().exp2() * (z + 0.3),
            });
        }
        call.draw("weight", dtype, &[self.hidden], 0, |_, z| 1.0 + 0.3 * z);
        call.set("x_scale", self.x_scale);
        call.set("residual_scale", self.residual_scale);
        call.set("epsilon", self.epsilon);
        call.output("out", dtype, &shape, 3 * self.row_gap);
        call.output("residual_out", dtype, &shape, 4 * self.row_gap);
    }
}

impl Op for AddNorm {
    fn name(&self) -> &'static str {
        "fp16/add_norm"
    }

    fn cases(&self) -> Vec<Case> {
        let shapes = [
            ("v2-lite", Residual { hidden: 2048, tokens: 19, zero_row: true, ..PLAIN }),
            ("v2-scaled", Residual { hidden: 5120, x_scale: 1.0 / 16.0, ..PLAIN }),
            ("v3-first-layer", Residual { x_scale: 0.4, residual_scale: 0.4, ..PLAIN }),
            (
                "small-activations",
                Residual { x_scale: 0.4, residual_scale: 1.0 / 16.0, magnitude: 2e-3, ..PLAIN },
            ),
            ("outliers", Residual { hidden: 4096, outliers: Some(2000.0), ..PLAIN }),
            ("narrow", Residual { hidden: 8, tokens: 40, x_scale: 0.4, ..PLAIN }),
            ("strided-odd-width", Residual { hidden: 2056, row_gap: 40, ..PLAIN }),
            ("widest", Residual { hidden: 16_384, tokens: 2, ..PLAIN }),
        ];
        // Unscaled, the residual must turn infinite exactly where it passes fp16's range; scaled, all of it holds.
        let overflow = [
            ("overflow-unscaled", OVERFLOWING),
            ("overflow-scaled", Residual { x_scale: 1.0 / 16.0, residual_scale: 1.0 / 16.0, ..OVERFLOWING }),
        ];
        // The row ends within each of a warp's passes in turn.
        let widths = [136, 264, 392]
            .map(|hidden| (format!("{hidden}-wide"), Residual { hidden, row_gap: 8, x_scale: 0.4, ..PLAIN }));
        [
            Case::table(self.name(), &DTYPES, &shapes),
            Case::table(self.name(), &DTYPES, &widths),
            Case::table(self.name(), &[DType::F16], &overflow),
        ]
        .concat()
    }

    fn tensors(&self) -> &'static [(&'static str, &'static str)] {
        &[
            ("x", "tokens hidden"),
            ("residual", "tokens hidden"),
            ("weight", "hidden"),
            ("out", "tokens hidden"),
            ("residual_out", "tokens hidden"),
        ]
    }

    fn model_cases(&self, model: &ModelSettings) -> Vec<Case> {
        let own = Residual { hidden: model.hidden, epsilon: model.epsilon, ..PLAIN };
        // In fp16, vLLM divides the stream by the routed experts' factor.
        let x_scale = model_parts::experts(model).next().map_or(1.0, |experts| experts.router.scale.recip());
        let shapes = [
            ("scaled", Residual { x_scale, ..own }),
            ("small-activations", Residual { magnitude: 2e-3, ..own }),
            ("outliers", Residual { outliers: Some(2000.0), ..own }),
        ];
        Case::of_model(self.name(), &DTYPES, shapes)
    }

    fn published(&self) -> &'static [&'static str] {
        &["v2-scaled", "v3-first-layer"]
    }

    fn axes(&self) -> &'static [Axis] {
        &[
            &[("x", 0), ("residual", 0), ("out", 0), ("residual_out", 0)],
            &[("x", 1), ("residual", 1), ("weight", 0), ("out", 1), ("residual_out", 1)],
        ]
    }

    fn benchmarks(&self) -> Vec<Case> {
        let shapes = [
            ("v2-lite-decode-32-tokens", Residual { tokens: 32, hidden: 2048, ..PLAIN }),
            ("v3-decode-32-tokens", Residual { tokens: 32, x_scale: 0.4, ..PLAIN }),
            ("v3-prefill-2048-tokens", Residual { tokens: 2048, x_scale: 0.4, ..PLAIN }),
            ("v2-prefill-2048-tokens", Residual { tokens: 2048, hidden: 5120, x_scale: 1.0 / 16.0, ..PLAIN }),
        ];
        Case::table(self.name(), &[DType::F16], &shapes)
    }

    fn profiles(&self) -> Vec<Profile> {
        vec![Profile::memory_bound(Case::new(self.name(), "v3", DType::F16, PLAIN))]
    }

    fn resident(&self) -> &'static [&'static str] {
        &["weight"]
    }

    fn sample(&self, draw: &mut Draw) -> Case {
        let shape = Residual {
            tokens: draw.within(1..=6),
            hidden: 8 * draw.within(1..=32) * draw.one_of(&[1, 7, 64]),
            x_scale: draw.one_of(&[1.0, 0.4, 1.0 / 16.0]),
            residual_scale: draw.one_of(&[1.0, 0.4, 1.0 / 16.0]),
            epsilon: 1e-6,
            magnitude: draw.one_of(&[1.0, 2e-3, 500.0]),
            outliers: draw.one_of(&[None, Some(3000.0)]),
            zero_row: draw.one_of(&[false, true]),
            row_gap: draw.one_of(&[0, 8]),
        };
        Case::new(self.name(), "sample", draw.one_of(&DTYPES), shape)
    }

    fn reference(&self, call: &Call, _: &'static Fault) -> Result<Computation<'static>> {
        let x = (exact_input(call, "x")? * call.settings.number("x_scale")?)?;
        let residual = (exact_input(call, "residual")? * call.settings.number("residual_scale")?)?;
        let (weight, epsilon) = (exact_input(call, "weight")?, call.settings.number("epsilon")?);
        Ok(Box::new(move |probe| {
            let sum = probe.add(
                "sum",
                &probe.value("residual", residual.clone())?,
                &probe.value("x", x.clone())?,
            )?;
            probe.given("residual_out", sum.clone())?;
            probe.given("out", rms_norm(probe, &sum, Some(&weight), epsilon)?).map(drop)
        }))
    }

    fn precision(&self, call: &Call) -> Result<Precision> {
        Ok(Precision::fused(call.inputs.require("x")?.dtype(), &["out", "residual_out"]))
    }

    fn evidence(&self, call: &Call) -> Result<Evidence> {
        let output = |name| observed(call, name);
        Ok([Observation { overflows: true, ..output("residual_out")? }, output("out")?].into())
    }

    fn work(&self, call: &Call) -> Result<Work> {
        let [tokens, hidden] = call.inputs.dims("x")?;
        Ok(streaming_work(call, &[], 0, 7 * tokens * hidden, tokens))
    }
}
