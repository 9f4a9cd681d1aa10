//! `indexer/hadamard`: the transform that spreads outliers before the indexer quantises, and V4's FP4 rounding.

use dsconform_reference::blocks::quantize::hadamard;
use dsconform_reference::math::{tensor, values};
use dsconform_tensor::Quantizer;

use super::prelude::*;

const WIDTH: usize = 128;

pub(super) struct Hadamard;

#[derive(Clone, Debug)]
struct Rows {
    rows: usize,
    fp4: bool,
}

impl Shape for Rows {
    fn build(&self, call: &mut CallBuilder) {
        let shape = [self.rows, WIDTH];
        let dtype = call.dtype;
        call.draw("x", dtype, &shape, 0, |index, z| z * [1.0, 0.0, 0.03, 11.0, 2.7][index / WIDTH % 5]);
        call.output("out", dtype, &shape, 0);
        if self.fp4 {
            call.output("rounded", dtype, &shape, 0);
        }
    }
}

impl Op for Hadamard {
    fn name(&self) -> &'static str {
        "indexer/hadamard"
    }

    fn domain(&self) -> Domain {
        let tensors = ["x", "out", "rounded"].map(|name| dense(name, "rows width")).into();
        // Each of the indexer's 64 heads is a row.
        let most = 64 * LONGEST_CONTEXT;
        let axes = vec![Axis::count("rows", &[1, 3, 37], most)];
        Domain {
            far: vec![Far { most, ..Far::rows(&["rows"], "rows=3") }],
            independent: &["rows"],
            published_cases: &["v3.2", "v4"],
            ..Domain::new(tensors, axes, vec![Feature::flag("rounded")])
        }
    }

    fn case_at(&self, at: &Point) -> Option<Case> {
        Case::at(at, Rows { rows: at.size("rows"), fp4: at.has("rounded") })
    }

    fn cases(&self) -> Vec<Case> {
        let shapes = [("v3.2", Rows { rows: 19, fp4: false }), ("v4", Rows { rows: 129, fp4: true })];
        Case::table(self.name(), &DTYPES, &shapes)
    }

    fn workloads(&self) -> Workloads {
        Workloads::new(self.name(), DType::BF16)
            .gpu_benchmark("v4-4096-tokens", Rows { rows: 4096 * 64, fp4: true })
            .memory_bound("v4", Rows { rows: 64, fp4: true })
    }

    fn reference(&self, call: &Call, _: &'static Fault) -> Result<Computation<'static>> {
        let x = exact_input(call, "x")?;
        Ok(Box::new(move |probe| {
            // The factor `1 / sqrt(128)` is a rounded constant.
            let mut rounded = values(&probe.value("out", hadamard(probe, "transformed", &x)?)?)?;
            Quantizer::fp4().round_row(&mut rounded);
            probe.given("rounded", tensor(rounded, x.shape())?).map(drop)
        }))
    }

    /// The expected FP4 values are computed from the candidate's own `out`.
    fn evidence(&self, call: &Call) -> Result<Evidence> {
        let mut evidence = Evidence::from([observed(call, "out")?.follow()]);
        evidence.values.extend(observed(call, "rounded").ok().map(|rounded| rounded.exact()));
        Ok(evidence)
    }

    fn work(&self, call: &Call) -> Result<Work> {
        let [rows, _] = call.inputs.dims("x")?;
        Ok(streaming_work(call, &[], 0, 8 * rows * WIDTH, rows))
    }
}
