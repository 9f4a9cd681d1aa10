//! The GEMMs: `moe/matmul` is grouped by expert, `fp8/matmul` and `v41/matmul` have one FP8 weight, and `layer/linear`
//! is batched by head.

use std::ops::Range;

use dsconform_judge::Accumulator;
use dsconform_kernels::cuda::RooflinePeak;
use dsconform_reference::Tensor;
use dsconform_reference::blocks::swiglu::gated;
use dsconform_reference::math::tensor;

use super::fp8_quantize::GROUP;
use super::matrices::{Format, MX_GROUP, exact_matrix};
use super::prelude::*;

/// The four operations.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Matmul {
    #[default]
    Grouped,
    Fp8,
    V41,
    Linear,
}

#[derive(Clone, Debug, Default)]
struct Gemm {
    op: Matmul,
    /// M of each group. In `layer/linear` all groups have the same.
    rows: Vec<usize>,
    /// Rows after the last group's, which are not computed.
    spare_rows: usize,
    columns: usize,
    k: usize,
    fp8_activations: bool,
    weights: Format,
    /// The limit of SwiGLU, if it is applied.
    swiglu: Option<f64>,
    /// The standard deviation of the scales' base-2 logarithms.
    spread: f64,
    /// Whether the float32 scales are powers of two, as in ue8m0.
    powers_of_two: bool,
    /// Whether the rows of `x` are alternately above and below the range of fp16.
    leaves_fp16: bool,
    /// Whether the output is float32, whatever the activation type.
    fp32_output: bool,
    row_gap: usize,
    sms: usize,
}

impl Shape for Gemm {
    fn build(&self, call: &mut CallBuilder) {
        let groups = self.rows.len();
        let used = self.rows.iter().sum::<usize>();
        let (rows, weight_groups) = match self.op {
            Matmul::Grouped => (vec![used + self.spare_rows], vec![groups]),
            Matmul::Fp8 | Matmul::V41 => (vec![used], vec![]),
            Matmul::Linear => (vec![self.rows[0], groups], vec![groups]),
        };
        let (stored, size) = if self.fp8_activations { (DType::F8E4M3, 100.0) } else { (call.dtype, 1.0) };
        let shape = |width: usize| [&rows[..], &[width]].concat();
        call.draw("x", stored, &shape(self.k), self.row_gap, |index, z| match index / self.k {
            row if row >= used => f64::NAN,
            row if self.leaves_fp16 => [1e5, 1e-8][row % 2] * z,
            _ => size * z,
        });
        if self.weights == Format::Mx {
            let scale = |_, z: f64| (self.spread * z - size.log2()).round().exp2();
            call.draw("x_scales", DType::F8E8M0, &shape(self.k / MX_GROUP), 0, scale);
        } else if self.fp8_activations {
            call.draw("x_scales", DType::F32, &shape(self.k.div_ceil(GROUP)), 0, |_, z| {
                (self.spread * z).exp2() / size
            });
        }
        let weight_rows = if self.swiglu.is_some() { 2 * self.columns } else { self.columns };
        let weight_shape = [weight_rows, self.k];
        self.weights.draw(call, self.op.weight_names(), &weight_groups, weight_shape, self.spread);
        if self.powers_of_two && !call.is_shape_only {
            let scales = call.call.inputs.iter_mut().filter(|(name, _)| name.ends_with("scales"));
            scales.for_each(|(_, scales)| scales.rewrite(|_, scale| scale.log2().round().exp2()));
        }
        match self.op {
            Matmul::Grouped => call.starts("offsets", &self.rows),
            Matmul::Fp8 => ["block_rows", "block_columns"].into_iter().for_each(|side| call.set(side, GROUP)),
            Matmul::V41 | Matmul::Linear => {}
        }
        if self.op != Matmul::V41 {
            call.set("swiglu", self.swiglu.is_some());
        }
        self.swiglu.filter(|limit| limit.is_finite()).into_iter().for_each(|limit| call.set("limit", limit));
        call.limit_sms(self.sms);
        let out_dtype = if self.fp32_output { DType::F32 } else { call.dtype };
        call.output("out", out_dtype, &shape(self.columns), self.row_gap / 2);
    }
}

impl Matmul {
    fn weight_names(self) -> [&'static str; 2] {
        if matches!(self, Self::Fp8 | Self::V41) { ["codes", "scales"] } else { ["w", "w_scales"] }
    }

    fn gemm(self, rows: &[usize], columns: usize, k: usize) -> Gemm {
        Gemm {
            op: self,
            rows: rows.to_vec(),
            columns,
            k,
            fp8_activations: matches!(self, Self::Grouped | Self::V41),
            weights: match self {
                Self::Grouped | Self::Fp8 => Format::Fp8,
                Self::V41 => Format::Mx,
                Self::Linear => Format::Plain,
            },
            // Scales that are rounded to powers of two must still differ from their neighbours.
            spread: if self == Self::V41 { 1.0 } else { 0.5 },
            ..Gemm::default()
        }
    }

    /// Shapes that reach every warp strip, pipeline stage and edge of a tile, with `format` applied.
    fn ragged_experts(self, format: impl Fn(Gemm) -> Gemm) -> [(&'static str, Gemm); 9] {
        let many = Vec::from_iter((0..40).map(|expert| [0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 3][expert % 13]));
        let shapes = [
            ("ragged", Gemm { spare_rows: 5, row_gap: 16, ..self.gemm(&[9, 0, 70, 1], 200, 256) }),
            ("deep-swiglu", Gemm { swiglu: Some(f64::INFINITY), sms: 1, ..self.gemm(&[2, 20], 64, 768) }),
            ("clamped", Gemm { swiglu: Some(0.8), spare_rows: 1, ..self.gemm(&[5, 58], 192, 128) }),
            ("tall-wide-output", Gemm { fp32_output: true, sms: 2, ..self.gemm(&[3, 330], 24, 256) }),
            ("strip-edges", self.gemm(&[16, 17, 33, 48, 49], 144, 128)),
            ("tall-clamped", Gemm { swiglu: Some(0.8), ..self.gemm(&[250], 64, 128) }),
            ("many-row-tiles", self.gemm(&[1100], 8, 128)),
            ("full-tile-wide-output", Gemm { fp32_output: true, ..self.gemm(&[64], 136, 128) }),
            ("40-experts", Gemm { sms: 3, ..self.gemm(&many, 8, 128) }),
        ];
        shapes.map(|(label, shape)| (label, format(shape)))
    }

    /// Each group's rows of `x` and its weight, for the groups that have rows.
    fn operands(self, call: &Call) -> Result<Vec<(Tensor, Tensor)>> {
        let mut x = exact_input(call, "x")?;
        if let Some(scales) = call.inputs.get("x_scales") {
            let (rows, k) = x.dims2()?;
            let group = if self == Self::V41 { MX_GROUP } else { GROUP };
            let spread =
                |row| row_values(scales, row).flat_map(|scale| std::iter::repeat_n(scale, group)).take(k);
            x = (x * tensor((0..rows).flat_map(spread).collect(), (rows, k))?)?;
        }
        let parts = match self {
            Self::Grouped => {
                runs(call, "offsets")?.into_iter().map(|run| x.narrow(0, run.start, run.len())).collect()
            }
            Self::Fp8 | Self::V41 => vec![Ok(x)],
            Self::Linear => (0..x.dim(1)?).map(|group| x.get_on_dim(1, group)).collect(),
        };
        let parts = parts.into_iter().collect::<Result<Vec<_>, _>>()?;
        let parts = parts.into_iter().enumerate().filter(|(_, x)| x.elem_count() > 0);
        parts.map(|(group, x)| Ok((x, exact_matrix(call, self.weight_names(), group)?))).collect()
    }
}

fn used_rows(call: &Call) -> Result<Range<usize>> {
    Ok(0..runs(call, "offsets")?.last().map_or(0, |run| run.end))
}

impl Op for Matmul {
    fn name(&self) -> &'static str {
        match self {
            Self::Grouped => "moe/matmul",
            Self::Fp8 => "fp8/matmul",
            Self::V41 => "v41/matmul",
            Self::Linear => "layer/linear",
        }
    }

    fn domain(&self) -> Domain {
        let rows = |most| Axis::count("rows", &[3, 1, 70], most);
        let columns = |published, most| Axis::width("columns", 8, [&[8, 64, 136], published], most);
        let k = |published, most| Axis::width("depth", 16, [&[128, 48, 384], published], most);
        let fp32_output = Feature::flag("fp32_output");
        let spread = Feature::one_of("scales", &["usual", "far-apart", "powers-of-two"]);
        let values = Feature::of_values("values", &["usual", "outside-fp16"]);
        let far = Far::rows(&["rows"], "rows=3");
        match self {
            Self::Grouped => {
                let tensors = vec![
                    strided("x", "rows depth"),
                    dense("x_scales", "rows depth_groups"),
                    dense("w", "experts weight_rows weight_columns"),
                    dense("w_scales", "experts scale_rows scale_columns"),
                    dense("offsets", "starts").holding(Indices::Starts("rows")),
                    strided("out", "rows columns"),
                ];
                // Each token is a row for each of its 8 experts.
                let most = 8 * LONGEST_CONTEXT;
                let axes = vec![
                    rows(most),
                    Axis::width("experts", 1, [&[2, 1, 5], &[8, 32, 256, 384]], 1024).needing("rows=70"),
                    columns(&[256, 1408, 2048, 7168], 7168),
                    k(&[256, 1408, 2048, 7168], 7168),
                ];
                let features = vec![
                    Feature::one_of("operands", &["fp8", "fp4", "fp8-weights", "plain"]),
                    Feature::one_of("swiglu", &["no", "yes", "clamped", "clamped-wider"]),
                    Feature::one_of("load", &["even", "last-expert", "skewed", "idle"]),
                    Feature::flag("spare_rows"),
                    fp32_output,
                    spread,
                    values,
                ];
                let experts = Far::rows(&["experts", "starts"], "experts=2,load=last-expert");
                Domain {
                    far: vec![Far { most, ..far }, Far { most: 1024, is_idle: true, ..experts }],
                    arithmetic: RooflinePeak::Tensor8,
                    ..Domain::new(tensors, axes, features)
                }
            }
            Self::Fp8 => {
                let tensors = vec![
                    strided("x", "rows depth"),
                    dense("codes", "columns depth"),
                    dense("scales", "scale_rows scale_columns"),
                    strided("out", "rows columns"),
                ];
                let axes = vec![
                    rows(LONGEST_CONTEXT),
                    columns(&[576, 1536, 2112, 7168], 36_864),
                    k(&[512, 1536, 2048, 7168], 18_432),
                ];
                Domain {
                    far: vec![far],
                    independent: &["rows"],
                    published_cases: &["whole-blocks", "576-rows"],
                    arithmetic: RooflinePeak::Tensor16,
                    ..Domain::new(tensors, axes, vec![fp32_output, spread, values])
                }
            }
            Self::V41 => {
                let tensors = vec![
                    strided("x", "rows depth"),
                    dense("x_scales", "rows depth_groups"),
                    dense("codes", "columns depth"),
                    dense("scales", "scale_rows depth_groups"),
                    strided("out", "rows columns"),
                ];
                let axes = vec![
                    rows(LONGEST_CONTEXT),
                    columns(&[512, 1280, 2304, 5120], 32_768),
                    // Eight ranks have 288 channels each of the shared expert.
                    Axis::width("depth", MX_GROUP, [&[128, 96, 384], &[288, 1280, 2304, 5120]], 8192),
                ];
                Domain {
                    far: vec![far],
                    independent: &["rows"],
                    published_cases: &["whole-tiles", "288-channels"],
                    arithmetic: RooflinePeak::Tensor8,
                    ..Domain::new(tensors, axes, vec![fp32_output])
                }
            }
            Self::Linear => {
                let tensors = vec![
                    strided("x", "rows heads depth"),
                    dense("w", "heads columns depth"),
                    strided("out", "rows heads columns"),
                ];
                // The widest is the vocabulary of the output head.
                let axes = vec![
                    rows(LONGEST_CONTEXT),
                    Axis::width("heads", 1, [&[1, 3], &[1, 16]], 128),
                    columns(&[256, 512], 129_280),
                    k(&[128, 512, 7168], 7168),
                ];
                Domain {
                    far: vec![far],
                    independent: &["rows", "heads", "columns"],
                    published_cases: &["absorb"],
                    arithmetic: RooflinePeak::Tensor16,
                    ..Domain::new(tensors, axes, vec![fp32_output, values])
                }
            }
        }
    }

    fn case_at(&self, at: &Point) -> Option<Case> {
        let [rows, columns, k] = ["rows", "columns", "depth"].map(|name| at.size(name));
        let groups = if *self == Self::Linear { at.size("heads") } else { 1 };
        let mut shape =
            Gemm { fp32_output: at.has("fp32_output"), ..self.gemm(&vec![rows; groups], columns, k) };
        if *self == Self::V41 {
            return Case::at(at, shape);
        }
        if *self != Self::Linear {
            (shape.spread, shape.powers_of_two) =
                at.pick("scales", &[(0.5, false), (2.0, false), (0.5, true)]);
        }
        if *self == Self::Grouped {
            let experts = at.size("experts");
            // The rows of the experts below `end`.
            let below = |end: usize| match at.text("load") {
                "even" => rows * end / experts,
                "skewed" => rows * (end - end % 2 * usize::from(end < experts)).pow(2) / experts.pow(2),
                "last-expert" if end == experts => rows,
                _ => 0,
            };
            shape.rows = (0..experts).map(|expert| below(expert + 1) - below(expert)).collect();
            shape.spare_rows = rows - below(experts) + if at.has("spare_rows") { 5 } else { 0 };
            shape.swiglu = at.pick("swiglu", &[None, Some(f64::INFINITY), Some(0.8), Some(1.5)]);
            let operands =
                [(true, Format::Fp8), (true, Format::Fp4), (false, Format::Fp8), (false, Format::Plain)];
            (shape.fp8_activations, shape.weights) = at.pick("operands", &operands);
        }
        shape.leaves_fp16 = at.text("values") == "outside-fp16";
        // Two sets of widely spread scales can take the output past the range of fp16.
        let may_overflow = *self == Self::Grouped && at.text("scales") == "far-apart" && !shape.fp32_output;
        let is_fp16 = at.text("dtype") == "fp16";
        if (shape.leaves_fp16 && (shape.fp8_activations || is_fp16)) || (may_overflow && is_fp16) {
            return None;
        }
        let splits_a_block =
            shape.swiglu.is_some() && shape.weights == Format::Fp8 && !columns.is_multiple_of(GROUP / 2);
        (!splits_a_block && (shape.weights != Format::Fp4 || k.is_multiple_of(GROUP)))
            .then(|| Case::at(at, shape))?
    }

    fn excerpt(&self, call: &Call, picker: &RowPicker) -> Result<Call> {
        if *self != Self::Grouped {
            return Ok(picker.independent_parts(call));
        }
        let picked = picker.indices(call, "rows");
        let mut part = picker.take(call, "rows", &picked);
        let [offsets] = part.inputs.require_mut(["offsets"])?;
        offsets.rewrite(|_, start| picked.partition_point(|&row| row < start as usize) as f64);
        Ok(part)
    }

    fn cases(&self) -> Vec<Case> {
        let table = |dtypes: &[DType], shapes: &[(&str, Gemm)]| Case::table(self.name(), dtypes, shapes);
        match self {
            Self::Grouped => {
                let family = |name: &str, dtypes: &[DType], fp8_activations, weights| {
                    let shapes = self.ragged_experts(|shape| Gemm { fp8_activations, weights, ..shape });
                    let shapes = shapes.map(|(label, shape)| (format!("{name}-{label}"), shape));
                    Case::table(self.name(), dtypes, &shapes)
                };
                // A kernel unrolls its epilogue for each type, so these end a tile after each group of eight columns.
                let widths = (1..=16)
                    .map(|runs| (format!("fp8-{}-columns", 8 * runs), self.gemm(&[250], 8 * runs, 16)));
                let short_last_slab = Gemm { spread: 2.0, ..self.gemm(&[4, 13, 7], 72, 176) };
                [
                    Case::table(self.name(), &DTYPES, &Vec::from_iter(widths)),
                    family("fp8", &HALF_DTYPES, true, Format::Fp8),
                    table(&[DType::F32], &[("fp8-short-last-slab", short_last_slab)]),
                    // A full tile of rows, and more K blocks than a pipeline has stages.
                    table(&[DType::BF16], &[("fp8-tall-and-deep", self.gemm(&[250], 136, 768))]),
                    family("fp4", &HALF_DTYPES, true, Format::Fp4),
                    family("fp8-weights", &HALF_DTYPES, false, Format::Fp8),
                    family("plain", &HALF_DTYPES, false, Format::Plain),
                ]
                .concat()
            }
            Self::Fp8 => {
                let shapes = [
                    ("whole-blocks", Gemm { spread: 0.3, ..self.gemm(&[3], 256, 384) }),
                    // The rows of `kv_a_proj_with_mqa`.
                    ("576-rows", Gemm { spread: 1.5, ..self.gemm(&[3], 576, 208) }),
                ];
                let two_tiles = Gemm { row_gap: 16, ..self.gemm(&[77], 40, 48) };
                // Few tiles and 17 K blocks, which a split-K kernel divides unevenly.
                let halves = [("two-tiles", two_tiles), ("long-k", self.gemm(&[2], 1040, 2064))];
                [table(&DTYPES, &shapes), table(&HALF_DTYPES, &halves)].concat()
            }
            Self::V41 => {
                let shapes = [
                    ("whole-tiles", self.gemm(&[3], 256, 384)),
                    ("288-channels", self.gemm(&[5], 168, 288)),
                    ("two-tiles", Gemm { row_gap: 16, ..self.gemm(&[77], 40, 96) }),
                    ("full-tile-wide-output", Gemm { fp32_output: true, ..self.gemm(&[64], 136, 640) }),
                    // Few tiles and 17 K blocks, which a split-K kernel divides unevenly.
                    ("long-k", self.gemm(&[2], 72, 2080)),
                ];
                table(&DTYPES, &shapes)
            }
            Self::Linear => {
                let shapes = [
                    ("absorb", self.gemm(&[3; 4], 512, 128)),
                    ("router", Gemm { fp32_output: true, ..self.gemm(&[5], 40, 1024) }),
                    ("two-tiles", Gemm { row_gap: 16, ..self.gemm(&[70; 2], 136, 80) }),
                    ("long-k", Gemm { row_gap: 16, fp32_output: true, ..self.gemm(&[2; 2], 40, 2064) }),
                ];
                table(&HALF_DTYPES, &shapes)
            }
        }
    }

    fn model_cases(&self, model: &ModelSettings) -> Vec<Case> {
        // K decides the error, while a larger N only repeats a tile.
        if *self == Self::V41 {
            let depths = model_parts::shared_attention(model)
                .flat_map(|own| [model.hidden, own.query_rank, own.output_groups * own.output_rank]);
            let shapes =
                depths.filter(|k| k.is_multiple_of(MX_GROUP)).map(|k| ("dense", self.gemm(&[3], GROUP, k)));
            return Case::of_model(self.name(), &[DType::BF16], shapes);
        }
        let shapes = model_parts::experts(model).filter(|_| *self == Self::Grouped).flat_map(|experts| {
            let gate_up = self.gemm(&[3, 0, 18], experts.width.min(GROUP), model.hidden);
            [
                ("gate-up", Gemm { swiglu: Some(experts.limit.unwrap_or(f64::INFINITY)), ..gate_up }),
                ("down", self.gemm(&[3, 0, 18], model.hidden.min(GROUP), experts.width)),
            ]
        });
        Case::of_model(self.name(), &[DType::BF16], shapes)
    }

    fn workloads(&self) -> Workloads {
        let workloads = Workloads::new(self.name(), DType::BF16);
        let gate_up = |rows: &[usize], columns, weights, limit| Gemm {
            weights,
            swiglu: Some(limit),
            ..self.gemm(rows, columns, 7168)
        };
        match self {
            Self::Grouped => workloads
                .benchmark("v3-gate-up-4-experts-2-rows", gate_up(&[2; 4], 2048, Format::Fp8, f64::INFINITY))
                .benchmark("v3-down-2-experts-64-rows", self.gemm(&[64; 2], 7168, 2048))
                .gpu_benchmark("v3-8-experts-4096-rows", self.gemm(&[4096; 8], 4096, 7168))
                .gpu_benchmark("v4-fp4-32-experts-4-rows", gate_up(&[4; 32], 3072, Format::Fp4, 10.0))
                .memory_bound("fp8-2-rows", gate_up(&[2; 2], 128, Format::Fp8, 10.0))
                .memory_bound("fp4-2-rows", gate_up(&[2; 2], 128, Format::Fp4, 10.0))
                .compute_bound("fp8-256-rows", self.gemm(&[256], 256, 2048)),
            Self::Fp8 => workloads
                .gpu_benchmark("v3-output-32-tokens", self.gemm(&[32], 7168, 16_384))
                .memory_bound("2-rows", self.gemm(&[2], 256, 7168)),
            Self::V41 => workloads
                .gpu_benchmark("output-32-tokens", self.gemm(&[32], 5120, 8192))
                .gpu_benchmark("queries-4096-tokens", self.gemm(&[4096], 32_768, 1280))
                .memory_bound("2-rows", self.gemm(&[2], 256, 5120)),
            Self::Linear => workloads
                .gpu_benchmark("v3-absorb-128-tokens", self.gemm(&[128; 128], 512, 128))
                .memory_bound("2-rows", self.gemm(&[2], 256, 7168)),
        }
    }

    fn reference(&self, call: &Call, _: &'static Fault) -> Result<Computation<'static>> {
        let operands = self.operands(call)?;
        let is_by_row = *self == Self::Linear;
        let is_gated = call.settings.flag("swiglu").unwrap_or(false);
        let limit = call.settings.number("limit").ok();
        Ok(Box::new(move |probe| {
            let gemm = |(x, w): &(Tensor, Tensor)| match is_gated {
                true => w.chunk(2, 0).and_then(|halves| gated(probe, [&halves[0], &halves[1]], x, limit)),
                false => probe.project("product", w, x),
            };
            let outputs = operands.iter().map(gemm).collect::<Result<Vec<_>, _>>()?;
            let out = if is_by_row { Tensor::stack(&outputs, 1)? } else { Tensor::cat(&outputs, 0)? };
            probe.given("out", out).map(drop)
        }))
    }

    fn precision(&self, call: &Call) -> Result<Precision> {
        let is_fp8 = |name| call.inputs.get(name).is_some_and(|operand| operand.dtype() == DType::F8E4M3);
        let accumulator = if is_fp8("x") && is_fp8(self.weight_names()[0]) {
            fp8_accumulator(call)
        } else {
            Accumulator::TensorCore
        };
        Ok(Precision { accumulator, ..Precision::fused(call.outputs.require("out")?.dtype(), &["out"]) })
    }

    fn evidence(&self, call: &Call) -> Result<Evidence> {
        let out = observed(call, "out")?;
        Ok([if *self == Self::Grouped { out.of_rows(used_rows(call)?) } else { out }].into())
    }

    fn written(&self, call: &Call, output: &str) -> Result<Vec<Range<usize>>> {
        if *self == Self::Grouped {
            whole_rows(call, output, used_rows(call)?)
        } else {
            all_rows(call, output)
        }
    }

    /// Assumes that every group has rows.
    fn work(&self, call: &Call) -> Result<Work> {
        let x = call.inputs.require("x")?;
        let w = call.inputs.require(self.weight_names()[0])?.shape();
        Ok(streaming_work(call, &[], 0, 2 * x.element_count() * w[w.len() - 2], x.shape()[0]))
    }
}
