//! `v41/cache`: writes KV entries and indexer keys into V4.1's caches.

use std::ops::Range;

use anyhow::Context;
use dsconform_reference::math::{map, tensor};
use dsconform_reference::{Origin, Probe, Tensor};
use dsconform_tensor::{FloatFormat, ScaleRule};

use super::fp8_quantize::{CODE_REACH, Spread, show_scales};
use super::prelude::*;
use super::scaled_rows::ScaledRows;

pub(super) struct CacheWrite;

#[derive(Clone, Debug)]
struct Entries {
    layout: ScaledRows,
    tokens: usize,
    page_size: usize,
    spread: Spread,
    padding: Padding,
    /// Whether the slots lie beyond 2^32 bytes.
    far: bool,
    row_gap: usize,
}

fn entries(layout: ScaledRows, tokens: usize) -> Entries {
    Entries {
        layout,
        tokens,
        page_size: 64,
        spread: Spread::USUAL,
        padding: Padding::None,
        far: false,
        row_gap: 0,
    }
}

impl Shape for Entries {
    fn build(&self, call: &mut CallBuilder) {
        let page_bytes = self.page_size * self.layout.row_bytes();
        let pages = self.tokens.div_ceil(self.page_size) + 2;
        let first_page = if self.far { far_page(page_bytes) } else { 0 };
        let group = self.layout.quantizer().group;
        call.draw("entries", call.dtype, &[self.tokens, self.layout.width()], self.row_gap, |index, z| {
            self.spread.value(group, index, z)
        });
        call.slots(self.tokens, first_page * self.page_size, pages * self.page_size, self.padding);
        call.set("layout", self.layout.name());
        call.set("page_size", self.page_size);
        call.set("first_page", first_page);
        call.output("cache", DType::U8, &[pages, page_bytes], 0);
    }
}

fn layout(call: &Call) -> Result<ScaledRows> {
    let name = call.settings.text("layout")?;
    ScaledRows::ALL
        .into_iter()
        .find(|own| own.name() == name)
        .with_context(|| format!("there is no layout `{name}`"))
}

/// The bytes of the codes and of the scales of each entry that `call` writes.
fn written_parts(call: &Call) -> Result<Vec<[Range<usize>; 2]>> {
    let (layout, page_size) = (layout(call)?, call.settings.count("page_size")?);
    Ok(held_slots(call, page_size)?.into_iter().map(|(_, slot)| layout.parts(page_size, slot)).collect())
}

/// Probes `x` as rounded to `format`. Within the relative `reach` of a tie, either neighbour is right.
fn show_rounded(
    probe: &Probe,
    leaf: &str,
    x: &Tensor,
    format: FloatFormat,
    reach: f64,
) -> dsconform_reference::Result<Tensor> {
    let largest = format.largest();
    let on_side = |side: f64| map(x, |x| format.round((x * (1.0 + side * reach)).clamp(-largest, largest)));
    probe.visit(leaf, Origin::Either(&on_side(1.0)?), on_side(-1.0)?)
}

impl Op for CacheWrite {
    fn name(&self) -> &'static str {
        "v41/cache"
    }

    fn domain(&self) -> Domain {
        let tensors = vec![
            strided("entries", "tokens width"),
            dense("slots", "tokens").holding(Indices::Slots),
            dense("cache", "pages page_bytes"),
        ];
        let axes =
            vec![TOKENS, Axis::width("page_size", 1, [&[4, 16, 64], &[32, 128]], 256).needing("tokens=37")];
        let features = vec![
            Feature::one_of("layout", ScaledRows::NAMES),
            Padding::FEATURE,
            Feature::flag("far_pages"),
            Spread::FEATURE,
        ];
        Domain {
            independent: &["tokens"],
            main_outputs: &["cache"],
            rounded: &[],
            published_cases: ScaledRows::NAMES,
            ..Domain::new(tensors, axes, features)
        }
    }

    fn case_at(&self, at: &Point) -> Option<Case> {
        let shape = Entries {
            page_size: Some(at.size("page_size")).filter(|size| size.is_power_of_two() && *size >= 4)?,
            spread: Spread::at(at),
            padding: Padding::at(at),
            far: at.has("far_pages"),
            ..entries(at.pick("layout", &ScaledRows::ALL), at.size("tokens"))
        };
        Case::at(at, shape)
    }

    fn cases(&self) -> Vec<Case> {
        let shapes = ScaledRows::ALL.into_iter().flat_map(|layout| {
            let padded = Entries { page_size: 4, padding: Padding::EveryThird, ..entries(layout, 11) };
            let variants = [
                ("", entries(layout, 37)),
                ("-far-padded", Entries { far: true, row_gap: 24, ..padded }),
                ("-outliers", Entries { page_size: 16, spread: Spread::OUTLIERS, ..entries(layout, 17) }),
                ("-zero-and-tiny", Entries { spread: Spread::ZERO_AND_TINY, ..entries(layout, 5) }),
            ];
            variants.map(|(label, shape)| (format!("{}{label}", layout.name()), shape))
        });
        Case::table(self.name(), &DTYPES, &Vec::from_iter(shapes))
    }

    fn model_cases(&self, model: &ModelSettings) -> Vec<Case> {
        let layouts = model_parts::shared_attention(model).flat_map(|own| {
            let keys = own.indexer.as_ref().map(|indexer| (ScaledRows::Indexer, indexer.width));
            [(ScaledRows::Fp8, own.head_width), (ScaledRows::Fp4, own.head_width)].into_iter().chain(keys)
        });
        let layouts = layouts.filter(|(layout, width)| layout.width() == *width);
        Case::of_model(self.name(), &[DType::BF16], layouts.map(|(own, _)| (own.name(), entries(own, 37))))
    }

    fn workloads(&self) -> Workloads {
        ScaledRows::ALL.into_iter().fold(Workloads::new(self.name(), DType::BF16), |all, layout| {
            all.gpu_benchmark(&format!("{}-8192-tokens", layout.name()), entries(layout, 8192))
                .memory_bound(layout.name(), entries(layout, 64))
        })
    }

    fn reference(&self, call: &Call, _: &'static Fault) -> Result<Computation<'static>> {
        let quantizer = layout(call)?.quantizer();
        let stored = call.inputs.require("entries")?;
        let writes = held_slots(call, call.settings.count("page_size")?)?;
        let written = Vec::from_iter(writes.iter().flat_map(|&(token, _)| row_values(stored, token)));
        let groups = written.len() / quantizer.group;
        let x = tensor(written, (groups, quantizer.group))?;
        let amax = x.abs()?.max_keepdim(1)?.maximum(f64::from(quantizer.floor))?;
        let unrounded = map(&amax, |amax| amax / quantizer.format.largest())?;
        Ok(Box::new(move |probe| {
            // Only a division by a power of two is exact on every kernel.
            let (scales, reach) = match quantizer.scale_rule {
                ScaleRule::PowerOfTwo => (show_scales(probe, &unrounded, true)?, 0.0),
                _ => (show_rounded(probe, "scales", &unrounded, FloatFormat::E4M3, CODE_REACH)?, CODE_REACH),
            };
            show_rounded(probe, "codes", &x.broadcast_div(&scales)?, quantizer.format, reach).map(drop)
        }))
    }

    /// The codes are judged given the candidate's own scales.
    fn evidence(&self, call: &Call) -> Result<Evidence> {
        let (layout, entries) = (layout(call)?, written_parts(call)?);
        let bytes = call.outputs.require("cache")?.to_bytes();
        let stage = |name, part: usize, decode: fn(ScaledRows, &[u8]) -> Vec<f64>| {
            let values =
                Vec::from_iter(entries.iter().flat_map(|parts| decode(layout, &bytes[parts[part].clone()])));
            let shape = [entries.len(), values.len() / entries.len().max(1)];
            Observation::gathered(name, values, &shape, DType::F32)
        };
        let scales = stage("scales", 1, ScaledRows::scales).elementwise().follow();
        Ok([scales, stage("codes", 0, ScaledRows::codes)].into())
    }

    fn written(&self, call: &Call, _: &str) -> Result<Vec<Range<usize>>> {
        Ok(written_parts(call)?.concat())
    }

    fn work(&self, call: &Call) -> Result<Work> {
        let entries = call.inputs.require("entries")?;
        let written = written_bytes(self, call, "cache")?;
        Ok(streaming_work(call, &["cache"], written, 2 * entries.element_count(), entries.shape()[0]))
    }
}
