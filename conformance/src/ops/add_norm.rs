//! `fp16/add_norm`: scale, residual add and RMSNorm, fused.

use dsconform_reference::blocks::norm::rms_norm;

use super::prelude::*;

pub(super) struct AddNorm;

#[derive(Clone, Debug)]
struct Residual {
    tokens: usize,
    hidden: usize,
    x_scale: f64,
    residual_scale: f64,
    epsilon: f64,
    /// The magnitude of ordinary channels in the first row; later rows have from half to twice that.
    magnitude: f64,
    /// The magnitude of one channel in 500, with the same sign in both terms. From 256 on, its square overflows fp16.
    outliers: Option<f64>,
    /// The second row is all zeros.
    zero_row: bool,
    /// The padding after each row of `x`. The other tensors have two, three and four times as much.
    row_gap: usize,
}

/// The rows' magnitudes repeat with this period.
const SIZE_PERIOD: usize = 61;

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

const V2_SCALED: Residual = Residual { hidden: 5120, x_scale: 1.0 / 16.0, ..PLAIN };

/// Each term fits in fp16, whose largest value is 65504, and their sum of about 100000 does not.
const OVERFLOWING: Residual = Residual { hidden: 5120, magnitude: 300.0, outliers: Some(50_000.0), ..PLAIN };

impl Shape for Residual {
    fn build(&self, call: &mut CallBuilder) {
        let shape = [self.tokens, self.hidden];
        let dtype = call.dtype;
        let sizes = Vec::from_iter((0..SIZE_PERIOD).map(|row| self.magnitude * (row as f64).sin().exp2()));
        for (name, gap) in [("x", self.row_gap), ("residual", 2 * self.row_gap)] {
            call.draw(name, dtype, &shape, gap, |index, z| match (index / self.hidden, self.outliers) {
                (1, _) if self.zero_row => 0.0,
                (row, Some(size)) if index % self.hidden % 500 == 3 => {
                    size * (1.0 + 0.05 * z) * (-1f64).powi(row as i32)
                }
                (row, _) => sizes[row % SIZE_PERIOD] * (z + 0.3),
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

    fn domain(&self) -> Domain {
        let rows = |name| strided(name, "tokens hidden");
        let tensors =
            vec![rows("x"), rows("residual"), dense("weight", "hidden"), rows("out"), rows("residual_out")];
        let axes = vec![TOKENS, Axis::width("hidden", 8, [&[8, 264, 2056], &HIDDEN_SIZES], 16_384)];
        let features = vec![
            Feature::setting("x_scale", &["1.0", "0.4", "0.0625"]),
            Feature::setting("residual_scale", &["1.0", "0.4"]),
            EPSILON,
            Feature::of_values("values", &["usual", "small", "outliers", "zero-row"]),
        ];
        Domain {
            far: vec![Far::TOKENS],
            independent: &["tokens"],
            reducible: &[&["hidden"]],
            rounded: &["out", "residual_out"],
            published_cases: &["v2-scaled", "v3-first-layer"],
            resident: &["weight"],
            ..Domain::new(tensors, axes, features)
        }
    }

    fn case_at(&self, at: &Point) -> Option<Case> {
        let shape = Residual {
            tokens: at.size("tokens"),
            hidden: at.size("hidden"),
            magnitude: if at.text("values") == "small" { 2e-3 } else { 1.0 },
            outliers: (at.text("values") == "outliers").then_some(2000.0),
            zero_row: at.text("values") == "zero-row",
            ..PLAIN
        };
        Case::at(at, shape)
    }

    fn cases(&self) -> Vec<Case> {
        let shapes = [
            ("v2-lite", Residual { hidden: 2048, tokens: 19, zero_row: true, ..PLAIN }),
            ("v2-scaled", V2_SCALED),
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
        // Unscaled, the residual must become infinite exactly where it leaves fp16's range; scaled, it stays finite.
        let overflow = [
            ("overflow-unscaled", OVERFLOWING),
            ("overflow-scaled", Residual { x_scale: 1.0 / 16.0, residual_scale: 1.0 / 16.0, ..OVERFLOWING }),
        ];
        // These rows end in each of a warp's loop iterations in turn.
        let widths = [136, 264, 392]
            .map(|hidden| (format!("{hidden}-wide"), Residual { hidden, row_gap: 8, x_scale: 0.4, ..PLAIN }));
        [
            Case::table(self.name(), &DTYPES, &shapes),
            Case::table(self.name(), &DTYPES, &widths),
            Case::table(self.name(), &[DType::F16], &overflow),
        ]
        .concat()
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

    fn workloads(&self) -> Workloads {
        Workloads::new(self.name(), DType::F16)
            .benchmark("v2-lite-decode-32-tokens", Residual { tokens: 32, hidden: 2048, ..PLAIN })
            .benchmark("v3-decode-32-tokens", Residual { tokens: 32, x_scale: 0.4, ..PLAIN })
            .benchmark("v3-prefill-2048-tokens", Residual { tokens: 2048, x_scale: 0.4, ..PLAIN })
            .benchmark("v2-prefill-2048-tokens", Residual { tokens: 2048, ..V2_SCALED })
            .memory_bound("v3", PLAIN)
    }

    fn reference(&self, call: &Call, _: &'static Fault) -> Result<Computation<'static>> {
        let x = (exact_input(call, "x")? * call.settings.number("x_scale")?)?;
        let residual = (exact_input(call, "residual")? * call.settings.number("residual_scale")?)?;
        let weight = exact_input(call, "weight")?;
        let epsilon = call.settings.number("epsilon")?;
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

    fn evidence(&self, call: &Call) -> Result<Evidence> {
        let output = |name| observed(call, name);
        Ok([Observation { overflows: true, ..output("residual_out")? }, output("out")?].into())
    }

    fn work(&self, call: &Call) -> Result<Work> {
        let [tokens, hidden] = call.inputs.dims("x")?;
        Ok(streaming_work(call, &[], 0, 7 * tokens * hidden, tokens))
    }
}
