//! `fp8/cache`: writes KV entries into the FP8 KV caches.

use std::ops::Range;

use anyhow::bail;
use dsconform_reference::math::{split, tensor};
use dsconform_tensor::{EntryOffsets, Fp8Cache, Quantizer, ScaleRule};

use super::fp8_quantize::{GROUP, Spread, judged_codes, show_codes, show_scales, unrounded_scales};
use super::prelude::*;

pub(super) struct CacheWrite;

/// The layout of a KV cache.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Layout {
    /// 576 e4m3 values for each entry, with one scale for the whole cache.
    E4m3,
    Packed(Fp8Cache),
    /// A page has all its keys, of 128 e4m3 values each, and then a float32 scale for each key.
    Indexer,
}

/// One part of a KV entry: its scales, its FP8 values or its RoPE channels.
struct Part {
    name: &'static str,
    dtype: DType,
    bytes: Range<usize>,
}

impl Layout {
    const NAMED: [(&str, Self); 4] = [
        ("e4m3", Self::E4m3),
        ("v3.2", Self::Packed(Fp8Cache::V32(ScaleRule::Quotient))),
        ("v4", Self::Packed(Fp8Cache::V4)),
        ("indexer", Self::Indexer),
    ];

    fn of(call: &Call) -> Result<Self> {
        let name = call.settings.text("layout")?;
        let Some(&(_, layout)) = Self::NAMED.iter().find(|(own, _)| *own == name) else {
            bail!("there is no layout `{name}`")
        };
        Ok(layout)
    }

    /// The number of quantised channels, how many of them share a scale, and the number kept in bfloat16.
    fn widths(self) -> [usize; 3] {
        match self {
            Self::E4m3 => [576, 576, 0],
            Self::Packed(cache) => [cache.widths().0, cache.quantizer().group, cache.widths().1],
            Self::Indexer => [GROUP, GROUP, 0],
        }
    }

    pub fn page_bytes(self, page_size: usize) -> usize {
        match self {
            Self::E4m3 => 576 * page_size,
            Self::Packed(cache) => cache.page_bytes(page_size),
            Self::Indexer => (GROUP + 4) * page_size,
        }
    }

    pub fn offsets(self, page_size: usize, slot: usize) -> EntryOffsets {
        let page = slot / page_size * self.page_bytes(page_size);
        let offset = slot % page_size;
        match self {
            Self::E4m3 => EntryOffsets { codes: slot * 576, scales: 0, rotated: 0 },
            Self::Packed(cache) => cache.offsets(page_size, slot),
            Self::Indexer => EntryOffsets {
                codes: page + offset * GROUP,
                scales: page + page_size * GROUP + 4 * offset,
                rotated: 0,
            },
        }
    }

    /// The parts that an entry has, in the order in which they are judged.
    fn parts(self, page_size: usize, slot: usize) -> impl Iterator<Item = Part> {
        let [codes, group, kept] = self.widths();
        let at = self.offsets(page_size, slot);
        let (scale_type, scales) = match self {
            Self::E4m3 => (DType::F32, 0),
            Self::Packed(cache) => (cache.scale_type(), codes / group),
            Self::Indexer => (DType::F32, 1),
        };
        let parts = [
            ("scales", scale_type, at.scales, scales),
            ("codes", DType::F8E4M3, at.codes, codes),
            ("kept", DType::BF16, at.rotated, kept),
        ];
        let part = |(name, dtype, start, count): (_, DType, usize, usize)| Part {
            name,
            dtype,
            bytes: start..start + count * dtype.size(),
        };
        parts.into_iter().map(part).filter(|part| !part.bytes.is_empty())
    }
}

#[derive(Clone, Debug)]
struct Entries {
    layout: usize,
    tokens: usize,
    page_size: usize,
    power_of_two: bool,
    spread: Spread,
    padding: Padding,
    /// Whether the slots lie beyond 2^32 bytes.
    far: bool,
    row_gap: usize,
}

impl Shape for Entries {
    fn build(&self, call: &mut CallBuilder) {
        let (name, layout) = Layout::NAMED[self.layout];
        let [codes, _, kept] = layout.widths();
        let page_bytes = layout.page_bytes(self.page_size);
        let pages = self.tokens.div_ceil(self.page_size) + 2;
        let first_page = if self.far { far_page(page_bytes) } else { 0 };
        call.draw("entries", call.dtype, &[self.tokens, codes + kept], self.row_gap, |index, z| {
            self.spread.value(GROUP / 2, index, z)
        });
        call.slots(self.tokens, first_page * self.page_size, pages * self.page_size, self.padding);
        call.set("layout", name);
        call.set("page_size", self.page_size);
        call.set("first_page", first_page);
        call.set("power_of_two", self.power_of_two || layout == Layout::Packed(Fp8Cache::V4));
        // The largest values saturate.
        call.set("k_scale", if self.power_of_two { 0.031_25 } else { 0.037 });
        call.output("cache", DType::U8, &[pages, page_bytes], 0);
    }
}

fn entries(layout: usize, tokens: usize) -> Entries {
    Entries {
        layout,
        tokens,
        page_size: 64,
        power_of_two: true,
        spread: Spread::USUAL,
        padding: Padding::None,
        far: false,
        row_gap: 0,
    }
}

/// The parts of each entry that `call` writes.
fn written_parts(call: &Call) -> Result<Vec<Vec<Part>>> {
    let layout = Layout::of(call)?;
    let page_size = call.settings.count("page_size")?;
    Ok(held_slots(call, page_size)?
        .into_iter()
        .map(|(_, slot)| layout.parts(page_size, slot).collect())
        .collect())
}

impl Op for CacheWrite {
    fn name(&self) -> &'static str {
        "fp8/cache"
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
            Feature::one_of("layout", &["e4m3", "v3.2", "v4", "indexer"]),
            Feature::flag("power_of_two"),
            Padding::FEATURE,
            Feature::flag("far_pages"),
            Spread::FEATURE,
        ];
        Domain {
            independent: &["tokens"],
            main_outputs: &["cache"],
            rounded: &[],
            published_cases: &["v3.2", "v4"],
            ..Domain::new(tensors, axes, features)
        }
    }

    fn case_at(&self, at: &Point) -> Option<Case> {
        let shape = Entries {
            layout: at.pick("layout", &[0, 1, 2, 3]),
            tokens: at.size("tokens"),
            page_size: Some(at.size("page_size")).filter(|size| size.is_power_of_two() && *size >= 4)?,
            power_of_two: at.has("power_of_two"),
            spread: Spread::at(at),
            padding: Padding::at(at),
            far: at.has("far_pages"),
            row_gap: 0,
        };
        Case::at(at, shape)
    }

    fn cases(&self) -> Vec<Case> {
        let shapes = Layout::NAMED.iter().enumerate().flat_map(|(layout, (name, _))| {
            let plain = entries(layout, 37);
            let variants = [
                ("", plain.clone()),
                (
                    "-far-padded",
                    Entries {
                        page_size: 4,
                        power_of_two: false,
                        padding: Padding::EveryThird,
                        far: true,
                        row_gap: 24,
                        tokens: 11,
                        ..plain
                    },
                ),
                ("-outliers", Entries { page_size: 16, spread: Spread::OUTLIERS, tokens: 17, ..plain }),
                (
                    "-tiny",
                    Entries {
                        spread: Spread { magnitudes: &[1e-5, 0.0, 0.0, 1e-5, 1.0], outlier: 1.0 },
                        tokens: 5,
                        ..plain
                    },
                ),
            ];
            variants.map(|(label, shape)| (format!("{name}{label}"), shape))
        });
        Case::table(self.name(), &DTYPES, &Vec::from_iter(shapes))
    }

    fn workloads(&self) -> Workloads {
        let timed = Workloads::new(self.name(), DType::BF16)
            .gpu_benchmark("v3.2-8192-tokens", entries(1, 8192))
            .gpu_benchmark("v4-8192-tokens", entries(2, 8192));
        let layouts = Layout::NAMED.iter().enumerate();
        layouts.fold(timed, |all, (layout, (name, _))| all.memory_bound(name, entries(layout, 64)))
    }

    fn reference(&self, call: &Call, _: &'static Fault) -> Result<Computation<'static>> {
        let layout = Layout::of(call)?;
        let stored = call.inputs.require("entries")?;
        let writes = held_slots(call, call.settings.count("page_size")?)?;
        let [codes, group, _] = layout.widths();
        let written = writes.iter().flat_map(|&(token, _)| row_values(stored, token)).collect();
        let (x, kept) = split(&tensor(written, (writes.len(), stored.row_len()))?, codes)?;
        let x = x.reshape(((), group))?;
        let power_of_two = call.settings.flag("power_of_two")?;
        let scales = match layout {
            Layout::E4m3 => tensor(vec![(call.settings.number("k_scale")? as f32).into()], 1)?,
            _ => unrounded_scales(&x, Quantizer::fp8(group, ScaleRule::Quotient).floor)?,
        };
        Ok(Box::new(move |probe| {
            let scales = match layout {
                Layout::E4m3 => probe.given("scales", scales.clone())?,
                _ => show_scales(probe, &scales, power_of_two)?,
            };
            show_codes(probe, &x, &scales, power_of_two)?;
            probe.given("kept", kept.clone()).map(drop)
        }))
    }

    /// Each part of a KV entry is a stage of shape `[writes, elements]`.
    fn evidence(&self, call: &Call) -> Result<Evidence> {
        let bytes = call.outputs.require("cache")?.to_bytes();
        let entries = written_parts(call)?;
        let power_of_two = call.settings.flag("power_of_two")?;
        let stage = |(index, &Part { name, dtype, .. }): (usize, &Part)| {
            let elements =
                entries.iter().flat_map(|parts| bytes[parts[index].bytes.clone()].chunks(dtype.size()));
            let values = Vec::from_iter(elements.map(|element| dtype.decode(element)));
            let shape = [entries.len(), values.len() / entries.len()];
            match (name, Observation::gathered(name, values, &shape, dtype)) {
                ("scales", scales) => scales.elementwise().follow(),
                ("codes", codes) => judged_codes(codes, power_of_two),
                (_, kept) => kept,
            }
        };
        Ok(entries.first().into_iter().flatten().enumerate().map(stage).collect())
    }

    fn written(&self, call: &Call, _: &str) -> Result<Vec<Range<usize>>> {
        Ok(written_parts(call)?.into_iter().flatten().map(|part| part.bytes).collect())
    }

    /// V4 pads an entry's 7 scales to 8 bytes, and vLLM writes the eighth.
    fn writable(&self, call: &Call, output: &str) -> Result<Vec<Range<usize>>> {
        let mut runs = self.written(call, output)?;
        if Layout::of(call)? == Layout::Packed(Fp8Cache::V4) {
            runs.extend(written_parts(call)?.iter().map(|parts| parts[0].bytes.end..parts[0].bytes.end + 1));
        }
        Ok(runs)
    }

    fn work(&self, call: &Call) -> Result<Work> {
        let entries = call.inputs.require("entries")?;
        let written = written_bytes(self, call, "cache")?;
        Ok(streaming_work(call, &["cache"], written, 2 * entries.element_count(), entries.shape()[0]))
    }
}
