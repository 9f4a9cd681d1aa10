//! `fp8/quantize`: per-token-group quantisation of activations.

use std::f64::consts::LN_2;

use dsconform_reference::math::map;
use dsconform_reference::{Origin, Probe, Tensor};
use dsconform_tensor::{FloatFormat, ScaleRule};

use super::prelude::*;

/// The channels of a group, and the side of a block of weights.
pub(super) const GROUP: usize = 128;

pub(super) struct Quantize;

/// How the values of groups are drawn.
#[derive(Clone, Copy, Debug)]
pub(super) struct Spread {
    /// The magnitudes that successive groups cycle through.
    pub magnitudes: &'static [f64],
    /// The factor on one channel in each group. If it is large, the other channels underflow.
    pub outlier: f64,
}

impl Spread {
    pub const USUAL: Self = Self { magnitudes: &[1.0, 0.3, 7.0], outlier: 1.0 };
    pub const ZERO_AND_TINY: Self = Self { magnitudes: &[1.0, 0.0, 1e-5], outlier: 1.0 };
    pub const OUTLIERS: Self = Self { magnitudes: &[0.02], outlier: 2e5 };
    pub const FEATURE: Feature = Feature::of_values("values", &["usual", "zero-and-tiny", "outliers"]);

    pub fn at(point: &Point) -> Self {
        point.pick("values", &[Self::USUAL, Self::ZERO_AND_TINY, Self::OUTLIERS])
    }

    /// Element `index` of groups of `width`. The outlier's channel moves from group to group.
    pub fn value(self, width: usize, index: usize, z: f64) -> f64 {
        let outlier = if index % width == index / width * 37 % width { self.outlier } else { 1.0 };
        z * outlier * self.magnitudes[index / width % self.magnitudes.len()]
    }
}

#[derive(Clone, Debug)]
struct Groups {
    tokens: usize,
    groups: usize,
    power_of_two: bool,
    spread: Spread,
    /// Whether the call also outputs the dequantised values.
    rounded: bool,
}

const V3: Groups = Groups { tokens: 5, groups: 7, power_of_two: false, spread: Spread::USUAL, rounded: true };

impl Shape for Groups {
    fn build(&self, call: &mut CallBuilder) {
        let shape = [self.tokens, self.groups, GROUP];
        let dtype = call.dtype;
        call.draw("x", dtype, &shape, 0, |index, z| self.spread.value(GROUP, index, z));
        call.set("floor", 1e-4);
        call.set("power_of_two", self.power_of_two);
        call.output("scales", DType::F32, &shape[..2], 0);
        call.output("codes", DType::F8E4M3, &shape, 0);
        if self.rounded {
            call.output("rounded", dtype, &shape, 0);
        }
    }
}

/// A GPU's fast division is within 2 ulp, and so is multiplying by a rounded reciprocal.
const DIVISION_ERROR: f64 = 2.0 * f32::EPSILON as f64;
/// The errors of the division that gave a scale, of the one that inverts it, and of the multiplication by that.
pub(super) const CODE_REACH: f64 = 2.0 * DIVISION_ERROR + f32::EPSILON as f64 / 2.0;
/// The error of `lg2.approx`: relative, or absolute for results within ±1.
const LOGARITHM_ERROR: f64 = 2.0 * f32::EPSILON as f64;

/// Each group's largest magnitude over 448, with a last axis of extent 1.
pub(super) fn unrounded_scales(x: &Tensor, floor: f32) -> Result<Tensor> {
    let amplitudes = x.abs()?.max_keepdim(x.rank() - 1)?.maximum(f64::from(floor))?;
    Ok(map(&amplitudes, |amplitude| amplitude / FloatFormat::E4M3.largest())?)
}

/// The power of two at or above `scale`, and the one that a division and `ceil(log2(scale))` may give in its place.
/// They differ only if `scale` is within their errors of a power of two without being one.
fn powers_of_two(scale: f64) -> [f64; 2] {
    let exponent = scale.log2().round();
    let nearest = exponent.exp2();
    let reach = DIVISION_ERROR + LN_2 * LOGARITHM_ERROR * exponent.abs().max(1.0);
    let [own, other] = if scale > nearest { [2.0 * nearest, nearest] } else { [nearest, 2.0 * nearest] };
    [own, if scale != nearest && (scale / nearest - 1.0).abs() <= reach { other } else { own }]
}

/// Probes the final scales, given the result of [`unrounded_scales`].
pub(super) fn show_scales(
    probe: &Probe,
    unrounded: &Tensor,
    power_of_two: bool,
) -> dsconform_reference::Result<Tensor> {
    if !power_of_two {
        return probe.wide().visit("scales", Origin::Function, unrounded.clone());
    }
    let [own, other] = [0, 1].map(|which| map(unrounded, |scale| powers_of_two(scale)[which]));
    probe.wide().visit("scales", Origin::Either(&other?), own?)
}

/// Probes the FP8 values of `x`. Dividing by a power of two is exact, so then only one result is right, even at a tie.
/// Otherwise a kernel may multiply by a reciprocal, or by 448 / amax, and round a near-tie the other way.
pub(super) fn show_codes(
    probe: &Probe,
    x: &Tensor,
    scales: &Tensor,
    is_exact: bool,
) -> dsconform_reference::Result<Tensor> {
    const CODE: FloatFormat = FloatFormat::E4M3;
    let largest = CODE.largest();
    let quotients =
        probe.given("quotients", map(&x.broadcast_div(scales)?, |q| q.clamp(-largest, largest))?)?;
    if is_exact {
        return probe.given("codes", map(&quotients, |q| CODE.round(q))?);
    }
    let on_side = |side: f64| {
        map(&quotients, |q| {
            let [near, far] = [side, -side].map(|side| CODE.round(q * (1.0 + side * CODE_REACH)));
            if near == far { q } else { near }
        })
    };
    probe.visit("codes", Origin::Either(&on_side(1.0)?), on_side(-1.0)?)
}

/// The evidence for [`show_codes`].
pub(super) fn judged_codes(codes: Observation, is_exact: bool) -> Observation {
    if is_exact { codes.exact().follow() } else { codes.follow() }
}

pub(super) fn scale_rule(power_of_two: bool) -> ScaleRule {
    if power_of_two { ScaleRule::PowerOfTwo } else { ScaleRule::Quotient }
}

impl Op for Quantize {
    fn name(&self) -> &'static str {
        "fp8/quantize"
    }

    fn domain(&self) -> Domain {
        let mut tensors =
            Vec::from(["x", "codes", "rounded"].map(|name| dense(name, "tokens groups group_size")));
        tensors.insert(1, dense("scales", "tokens groups"));
        // The largest call is the experts' input: 8 rows for each of 65,536 tokens, past 2^31 elements and 2^32 bytes.
        let most = 8 * 65_536;
        let axes = vec![
            Axis { most, ..TOKENS },
            Axis::width("groups", 1, [&[1, 3, 7], &[12, 16, 32, 56, 128, 144]], 144),
        ];
        let features = vec![
            Feature::setting("power_of_two", &["false", "true"]),
            Feature::setting("floor", &["1e-4", "1e-10"]),
            Feature::flag("rounded"),
            Spread::FEATURE,
        ];
        Domain {
            far: vec![Far { most, widest: 7168, ..Far::TOKENS }],
            independent: &["tokens", "groups"],
            main_outputs: &["codes", "rounded"],
            rounded: &["rounded"],
            published_cases: &["v3", "ue8m0"],
            ..Domain::new(tensors, axes, features)
        }
    }

    fn case_at(&self, at: &Point) -> Option<Case> {
        let tokens = at.size("tokens");
        let groups = at.size("groups");
        Case::at(at, Groups { tokens, groups, spread: Spread::at(at), rounded: at.has("rounded"), ..V3 })
    }

    fn cases(&self) -> Vec<Case> {
        let ue8m0 = Groups { power_of_two: true, ..V3 };
        let shapes = [
            ("zero-and-tiny-groups", Groups { spread: Spread::ZERO_AND_TINY, ..V3 }),
            ("outliers", Groups { spread: Spread::OUTLIERS, ..V3 }),
            ("ue8m0-outliers", Groups { spread: Spread::OUTLIERS, tokens: 19, ..ue8m0 }),
            ("codes-alone", Groups { tokens: 97, groups: 3, rounded: false, ..V3 }),
            ("ue8m0", ue8m0),
            ("v3", V3),
        ];
        Case::table(self.name(), &DTYPES, &shapes)
    }

    fn model_cases(&self, model: &ModelSettings) -> Vec<Case> {
        let shapes = [("float-scales", false), ("power-of-two", true)].map(|(label, power_of_two)| {
            (label, Groups { groups: model.hidden / GROUP, power_of_two, ..V3 })
        });
        let shapes = shapes.into_iter().filter(|_| model.hidden.is_multiple_of(GROUP));
        Case::of_model(self.name(), &[DType::BF16], shapes)
    }

    fn workloads(&self) -> Workloads {
        let v3 = |tokens| Groups { tokens, groups: 56, rounded: false, ..V3 };
        Workloads::new(self.name(), DType::BF16)
            .gpu_benchmark("v3-decode-32-tokens", v3(32))
            .gpu_benchmark("v3-prefill-8192-tokens", v3(8192))
            .memory_bound("v3", v3(5))
    }

    fn reference(&self, call: &Call, _: &'static Fault) -> Result<Computation<'static>> {
        let x = exact_input(call, "x")?;
        let power_of_two = call.settings.flag("power_of_two")?;
        let unrounded = unrounded_scales(&x, call.settings.number("floor")? as f32)?;
        Ok(Box::new(move |probe| {
            let scales = show_scales(probe, &unrounded, power_of_two)?;
            let codes = show_codes(probe, &x, &scales, power_of_two)?;
            probe.given("x", x.clone())?;
            probe.value("rounded", codes.broadcast_mul(&scales)?).map(drop)
        }))
    }

    /// Each output is judged given the candidate's own earlier outputs.
    fn evidence(&self, call: &Call) -> Result<Evidence> {
        let codes = judged_codes(observed(call, "codes")?, call.settings.flag("power_of_two")?);
        let mut evidence = Evidence::from([observed(call, "scales")?.elementwise().follow(), codes]);
        evidence.values.extend(observed(call, "rounded").ok());
        Ok(evidence)
    }

    fn work(&self, call: &Call) -> Result<Work> {
        let x = call.inputs.require("x")?;
        Ok(streaming_work(call, &[], 0, 2 * x.element_count(), x.shape()[0]))
    }
}
