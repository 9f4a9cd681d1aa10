//! `fp8/quantize` and `fp8/matmul`: activations in groups, and weights in blocks.

use anyhow::Result;
use dsconform_reference::math::{map, matrix, tensor};
use dsconform_tensor::{Call, DType, FloatFormat, Quantizer, ScaleRule};

use super::case::{CallBuilder, DTYPES, Shape, exact_input, observed};
use super::{Case, Op};
use crate::Fault;
use crate::judge::{Accumulator, Computation, Evidence, Precision};

/// The channels of a group, and the side of a block.
const GROUP: usize = 128;

pub(super) struct Quantize;

#[derive(Clone, Debug)]
struct Groups {
    power_of_two: bool,
    /// The size of each group's values in turn.
    magnitudes: &'static [f64],
    /// The factor of one channel in each group. Beside a large one, the others underflow.
    outlier: f64,
}

impl Shape for Groups {
    fn build(&self, call: &mut CallBuilder) {
        let (shape, dtype) = ([5, 8, GROUP], call.dtype);
        call.draw("x", dtype, &shape, 0, |index, z| {
            let outlier = if index % GROUP == 7 { self.outlier } else { 1.0 };
            z * outlier * self.magnitudes[index / GROUP % self.magnitudes.len()]
        });
        call.set("floor", 1e-4);
        call.set("power_of_two", self.power_of_two);
        call.output("scales", DType::F32, &shape[..2], 0);
        call.output("codes", DType::F8E4M3, &shape, 0);
        call.output("rounded", dtype, &shape, 0);
    }
}

impl Op for Quantize {
    fn name(&self) -> &'static str {
        "fp8/quantize"
    }

    fn cases(&self) -> Vec<Case> {
        let v3 = Groups { power_of_two: false, magnitudes: &[1.0, 0.3, 7.0], outlier: 1.0 };
        let shapes = [
            ("ue8m0", Groups { power_of_two: true, ..v3 }),
            ("zero-and-tiny-groups", Groups { magnitudes: &[1.0, 0.0, 1e-5], ..v3 }),
            ("outliers", Groups { magnitudes: &[0.02], outlier: 2e5, ..v3 }),
            ("v3", v3),
        ];
        Case::table(self.name(), &DTYPES, &shapes)
    }

    fn published(&self) -> &'static [&'static str] {
        &["v3", "ue8m0"]
    }

    fn reference(&self, call: &Call, _: &'static Fault) -> Result<Computation<'static>> {
        let rule =
            if call.settings.flag("power_of_two")? { ScaleRule::PowerOfTwo } else { ScaleRule::Quotient };
        let quantizer =
            Quantizer { floor: call.settings.number("floor")? as f32, ..Quantizer::fp8(GROUP, rule) };
        let (x, [tokens, groups, _]) = (exact_input(call, "x")?, call.inputs.dims("x")?);
        let values = call.inputs.require("x")?.to_f64();
        let scales = values.chunks(GROUP).map(|group| quantizer.scale(group.iter().copied()).into());
        let (scales, largest) = (tensor(scales.collect(), (tokens, groups, 1))?, FloatFormat::E4M3.largest());
        Ok(Box::new(move |probe| {
            let scales = probe.given("scales", scales.clone())?;
            let quotients = map(&x.broadcast_div(&scales)?, |q| q.clamp(-largest, largest))?;
            let codes = probe.value("codes", quotients)?;
            probe.given("x", x.clone())?;
            probe.value("rounded", codes.broadcast_mul(&scales)?).map(drop)
        }))
    }

    fn precision(&self, call: &Call) -> Result<Precision> {
        Ok(Precision::fused(call.inputs.require("x")?.dtype(), &["rounded"]))
    }

    /// Each output is judged from the candidate's own earlier ones.
    fn evidence(&self, call: &Call) -> Result<Evidence> {
        let scales = observed(call, "scales")?.elementwise().follow();
        Ok([scales, observed(call, "codes")?.follow(), observed(call, "rounded")?].into())
    }
}

pub(super) struct Matmul;

#[derive(Clone, Debug)]
struct Blocks {
    rows: usize,
    columns: usize,
    /// The deviation of the scales' binary logarithms.
    spread: f64,
}

impl Shape for Blocks {
    fn build(&self, call: &mut CallBuilder) {
        let (Self { rows, columns, spread }, dtype, tokens) = (self.clone(), call.dtype, 3);
        call.draw("x", dtype, &[tokens, columns], 0, |_, z| z);
        call.draw("codes", DType::F8E4M3, &[rows, columns], 0, |_, z| 100.0 * z);
        let grid = [rows.div_ceil(GROUP), columns.div_ceil(GROUP)];
        call.draw("scales", DType::F32, &grid, 0, |_, z| 4e-4 * (spread * z).exp2());
        call.set("block_rows", GROUP);
        call.set("block_columns", GROUP);
        call.output("out", dtype, &[tokens, rows], 0);
    }
}

impl Op for Matmul {
    fn name(&self) -> &'static str {
        "fp8/matmul"
    }

    fn cases(&self) -> Vec<Case> {
        let shapes = [
            ("whole-blocks", Blocks { rows: 256, columns: 384, spread: 0.3 }),
            // The rows of `kv_a_proj_with_mqa`.
            ("576-rows", Blocks { rows: 576, columns: 200, spread: 1.5 }),
        ];
        Case::table(self.name(), &DTYPES, &shapes)
    }

    fn published(&self) -> &'static [&'static str] {
        &["whole-blocks", "576-rows"]
    }

    fn reference(&self, call: &Call, _: &'static Fault) -> Result<Computation<'static>> {
        let ([rows, columns], [_, across]) = (call.inputs.dims("codes")?, call.inputs.dims("scales")?);
        let (codes, scales) =
            (call.inputs.require("codes")?.to_f64(), call.inputs.require("scales")?.to_f64());
        let (height, width) = (call.settings.count("block_rows")?, call.settings.count("block_columns")?);
        let weight =
            matrix(rows, columns, |i, j| codes[i * columns + j] * scales[i / height * across + j / width])?;
        let x = exact_input(call, "x")?;
        Ok(Box::new(move |probe| probe.project("out", &weight, &x).map(drop)))
    }

    fn precision(&self, call: &Call) -> Result<Precision> {
        let fused = Precision::fused(call.inputs.require("x")?.dtype(), &["out"]);
        Ok(Precision { accumulator: Accumulator::TensorCore, ..fused })
    }

    fn evidence(&self, call: &Call) -> Result<Evidence> {
        Ok([observed(call, "out")?].into())
    }
}
