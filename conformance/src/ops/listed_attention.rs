//! `mla/sparse` and `v4/attention`: attention over listed cache slots, with optional sinks.

use anyhow::Result;
use dsconform_reference::blocks::attention::{Context, attend, mask};
use dsconform_reference::math::{split, tensor};
use dsconform_reference::{Attention, ModelSettings};
use dsconform_tensor::{Call, DType, Fp8Cache, Tensor};

use super::attention::{
    ENTRY, LATENT, SOFTMAX_SCALE, attention_evidence, attention_precision, cache_scale, lengths_in_every_run,
    many_short_lengths, show_attention,
};
use super::builder::{CallBuilder, far_page};
use super::case::{DTYPES, HALF_DTYPES, Shape};
use super::fp8_quantize::scale_rule;
use super::reading::{counts, exact_input, first_page, optional_input};
use super::slices::row_values;
use super::{Axis, Case, Draw, Op, Profile, Roof, Work, model_parts, streaming_work};
use crate::Fault;
use crate::judge::{Computation, Evidence, Precision, Storage};

/// The two operations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Listed {
    Sparse,
    V4,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Format {
    Plain,
    E4m3,
    /// The model's own FP8 layout, and whether its scales are powers of two.
    Packed(bool),
}

#[derive(Clone, Debug)]
struct Lists {
    op: Listed,
    heads: usize,
    /// For each cache, its page size and how many of each token's indices count.
    caches: Vec<(usize, Vec<usize>)>,
    format: Format,
    /// `k_scale` and `v_scale`. Checkpoints leave both at 1, or carry them for a cache that is not quantised.
    scales: (f64, f64),
    sinks: bool,
    /// One index in five is -1. No lengths are given: the lists end in -1.
    holes: bool,
    /// The slots lie beyond 2^32 elements, the workspace is dirty, and rows have gaps.
    awkward: bool,
    splits: usize,
    multiprocessors: usize,
}

impl Lists {
    fn add_cache(
        &self,
        call: &mut CallBuilder,
        prefix: &str,
        page_size: usize,
        lengths: &[usize],
        first_page: usize,
    ) {
        let (width, listed) = (self.op.width(), lengths.iter().copied().max().unwrap_or(0).max(1));
        let pages = (2 * listed).div_ceil(page_size) + 1;
        // The first slot is never written, and fills the rest of a list. Beside holes it is a key like any other.
        let (first, mut indices) = ((first_page * page_size) as i64, Vec::new());
        for &length in lengths {
            let slots = call.random.permutation(pages * page_size - 1).into_iter().take(length).enumerate();
            let slots = slots.map(|(key, slot)| match key % 5 {
                2 if self.holes => -1,
                4 if self.holes => first,
                _ => first + 1 + slot as i64,
            });
            indices.extend(slots.chain(std::iter::repeat(if self.holes { -1 } else { first })).take(listed));
        }
        call.integers(&format!("{prefix}indices"), DType::I32, &[lengths.len(), listed], &indices);
        if !self.holes {
            call.counts(&format!("{prefix}lengths"), &[lengths.len()], lengths);
        }
        call.set(&format!("{prefix}page_size"), page_size);

        let name = format!("{prefix}cache");
        let Format::Packed(power_of_two) = self.format else {
            let (stored, scale) =
                if self.format == Format::E4m3 { (DType::F8E4M3, self.scales.0) } else { (call.dtype, 1.0) };
            let shape =
                if self.op == Listed::V4 { vec![pages, page_size, width] } else { vec![pages, width] };
            return call.draw(&name, stored, &shape, 0, |index, z| {
                if index < width && !self.holes { f64::NAN } else { z / scale }
            });
        };
        let layout = self.op.layout(power_of_two);
        let mut cache = Tensor::poisoned(DType::U8, &[pages, layout.page_bytes(page_size)]);
        for slot in usize::from(!self.holes)..pages * page_size {
            // Neighbouring groups, and neighbouring entries, get different scales.
            let size = |channel: usize| [1.3, 0.3, 0.6][(slot + channel / layout.quantizer().group) % 3];
            let entry = Vec::from_iter((0..width).map(|channel| size(channel) * call.random.bell()));
            layout.write(cache.storage_mut(), page_size, slot, &entry);
        }
        call.input(&name, &cache, 0);
        call.set("power_of_two", power_of_two);
    }
}

impl Shape for Lists {
    fn build(&self, call: &mut CallBuilder) {
        let (tokens, dtype, width, gap) =
            (self.caches[0].1.len(), call.dtype, self.op.width(), 8 * usize::from(self.awkward));
        let least_page = self.caches.iter().map(|(page_size, _)| page_size * width).min().unwrap_or(width);
        let first_page = if self.awkward { far_page(least_page) } else { 0 };
        for (prefix, (page_size, lengths)) in self.op.prefixes().iter().zip(&self.caches) {
            self.add_cache(call, prefix, *page_size, lengths, first_page);
        }
        call.draw("q", dtype, &[tokens, self.heads, width], gap, |_, z| {
            1.5 * z / (SOFTMAX_SCALE * (width as f64).sqrt())
        });
        if self.sinks {
            call.draw("sinks", DType::F32, &[self.heads], 0, |_, z| 3.0 + z);
        }
        call.set("softmax_scale", SOFTMAX_SCALE);
        call.set("k_scale", self.scales.0);
        call.set("v_scale", self.scales.1);
        call.set("first_page", first_page);
        call.set("splits", self.splits);
        call.set("dirty_workspace", self.awkward);
        call.limit_multiprocessors(self.multiprocessors);
        call.output("out", dtype, &[tokens, self.heads, LATENT], 2 * gap);
        call.output("lse", DType::F32, &[tokens, self.heads], 0);
    }
}

impl Listed {
    fn width(self) -> usize {
        if self == Self::V4 { LATENT } else { ENTRY }
    }

    fn prefixes(self) -> &'static [&'static str] {
        if self == Self::V4 { &["window_", "compressed_"] } else { &[""] }
    }

    fn layout(self, power_of_two: bool) -> Fp8Cache {
        if self == Self::V4 { Fp8Cache::V4 } else { Fp8Cache::V32(scale_rule(power_of_two)) }
    }

    /// For V4, up to `window` of each token's keys are in the window's cache.
    fn lists(self, heads: usize, lengths: &[usize], window: usize, format: Format) -> Lists {
        let part = |part: &dyn Fn(usize) -> usize| lengths.iter().copied().map(part).collect();
        let caches = match self {
            Self::Sparse => vec![(1, lengths.to_vec())],
            Self::V4 => vec![
                (64, part(&|length| length.min(window))),
                (2, part(&|length| length.saturating_sub(window))),
            ],
        };
        let (scales, sinks) =
            (if format == Format::E4m3 { (0.037, 0.037) } else { (1.0, 1.0) }, self == Self::V4);
        Lists {
            op: self,
            heads,
            caches,
            format,
            scales,
            sinks,
            holes: false,
            awkward: false,
            splits: 0,
            multiprocessors: 0,
        }
    }

    fn formats(self) -> &'static [(&'static str, Format)] {
        let all = &[("plain", Format::Plain), ("packed", Format::Packed(true)), ("e4m3", Format::E4m3)];
        if self == Self::V4 { &all[..2] } else { all }
    }

    /// Each token's keys in list order: an entry, or nothing where the list has -1 or has ended.
    fn gather(self, call: &Call) -> Result<Vec<Vec<Option<Vec<f64>>>>> {
        let (mut keys, scale) = (vec![Vec::new(); call.inputs.dims::<3>("q")?[0]], cache_scale(call)?);
        for prefix in self.prefixes() {
            let input = |name: &str| call.inputs.get(&format!("{prefix}{name}"));
            let Some((cache, indices)) = input("cache").zip(input("indices")) else { continue };
            let page_size =
                if self == Self::V4 { call.settings.count(&format!("{prefix}page_size"))? } else { 1 };
            let entry = |slot: usize| match cache.dtype() {
                DType::U8 => self.layout(true).read(&cache.storage()[cache.byte_offset()..], page_size, slot),
                _ => row_values(cache, slot).map(|value| scale * value).collect(),
            };
            let lengths = counts(call, &format!("{prefix}lengths"))
                .unwrap_or_else(|_| vec![indices.row_len(); keys.len()]);
            for ((keys, list), length) in
                keys.iter_mut().zip(indices.to_i64().chunks(indices.row_len())).zip(lengths)
            {
                let counted = list
                    .iter()
                    .enumerate()
                    .map(|(key, &slot)| usize::try_from(slot).ok().filter(|_| key < length));
                keys.extend(counted.map(|slot| Some(entry(slot? - first_page(call) * page_size))));
            }
        }
        Ok(keys)
    }
}

impl Op for Listed {
    fn name(&self) -> &'static str {
        if *self == Self::V4 { "v4/attention" } else { "mla/sparse" }
    }

    fn cases(&self) -> Vec<Case> {
        let full = self.lists(16, &[40; 2], 16, Format::Plain);
        let exposing = match self {
            Self::Sparse => vec![
                ("sinks", Lists { sinks: true, ..full.clone() }),
                ("fp8", Lists { format: Format::E4m3, ..full.clone() }),
                ("short-lists", self.lists(16, &[3, 33], 0, Format::Plain)),
                (
                    "fp8-unequal-scales",
                    Lists { format: Format::E4m3, scales: (0.031_25, 0.05), ..full.clone() },
                ),
                ("unused-scales", Lists { scales: (0.75, 0.5), ..full.clone() }),
                ("packed-any-scales", Lists { format: Format::Packed(false), ..full }),
            ],
            Self::V4 => vec![
                ("v4-flash", self.lists(64, &[150], 128, Format::Packed(true))),
                ("window-alone", Lists { caches: vec![(16, vec![1, 40])], sinks: false, ..full }),
            ],
        };
        // A kernel is compiled for each format and for two counts of heads.
        let mut by_kernel = Vec::new();
        for (&(name, format), heads) in self.formats().iter().flat_map(|format| [(format, 13), (format, 21)])
        {
            let lists = |lengths: &[usize]| self.lists(heads, lengths, 21, format);
            // The lists end, and V4's first gives way to its second, all over a tile.
            let mut uneven = Lists { multiprocessors: 3, sinks: false, ..lists(&lengths_in_every_run(32)) };
            if let [(_, window), (_, compressed)] = &mut uneven.caches[..] {
                (*window, *compressed) =
                    (window.iter().map(|length| 2 * length).collect(), vec![3; window.len()]);
            }
            let variants = [
                ("every-length", uneven),
                ("one-block-with-holes", Lists { multiprocessors: 1, holes: true, ..lists(&[135]) }),
                (
                    "one-block",
                    Lists { multiprocessors: 1, sinks: true, awkward: true, ..lists(&[9, 135, 0]) },
                ),
                (
                    "split-with-holes",
                    Lists { splits: 4, holes: true, sinks: heads == 13, ..lists(&[100, 40]) },
                ),
            ];
            by_kernel.extend(variants.map(|(label, shape)| (format!("{name}-{heads}-heads-{label}"), shape)));
        }
        let packed = |heads, lengths: &[usize]| self.lists(heads, lengths, 21, Format::Packed(true));
        by_kernel.push((
            "35-tokens".to_owned(),
            Lists { multiprocessors: 30, ..packed(2, &many_short_lengths()) },
        ));
        by_kernel.push(("75-heads".to_owned(), Lists { splits: 3, sinks: true, ..packed(75, &[70]) }));
        let exposing_types = if *self == Self::Sparse { &DTYPES[..] } else { &HALF_DTYPES };
        [
            Case::table(self.name(), exposing_types, &exposing),
            Case::table(self.name(), &HALF_DTYPES, &by_kernel),
        ]
        .concat()
    }

    fn tensors(&self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Sparse => &[
                ("q", "tokens heads entry"),
                ("cache", "cache_rows cache_width"),
                ("indices", "tokens listed"),
                ("lengths", "tokens"),
                ("sinks", "heads"),
                ("out", "tokens heads latent"),
                ("lse", "tokens heads"),
            ],
            Self::V4 => &[
                ("q", "tokens heads width"),
                ("window_cache", "window_pages window_page_rows width"),
                ("window_cache", "window_pages window_page_bytes"),
                ("window_indices", "tokens window_listed"),
                ("window_lengths", "tokens"),
                ("compressed_cache", "compressed_pages compressed_page_rows width"),
                ("compressed_cache", "compressed_pages compressed_page_bytes"),
                ("compressed_indices", "tokens compressed_listed"),
                ("compressed_lengths", "tokens"),
                ("sinks", "heads"),
                ("out", "tokens heads width"),
                ("lse", "tokens heads"),
            ],
        }
    }

    fn model_cases(&self, model: &ModelSettings) -> Vec<Case> {
        // The heads, the window and the keys that are selected, where an entry has the published width.
        let sizes = match self {
            Self::Sparse => Vec::from_iter(model_parts::indexers(model).filter_map(
                |(indexer, attention)| match attention {
                    Attention::Latent(own)
                        if (own.latent_width, own.rotary.width) == (LATENT, ENTRY - LATENT) =>
                    {
                        Some((own.heads, 0, indexer.top_k))
                    }
                    _ => None,
                },
            )),
            Self::V4 => Vec::from_iter(
                model_parts::compressed_attention(model).filter(|own| own.head_width == LATENT).map(|own| {
                    (own.heads, own.window, own.indexer.as_ref().map_or(0, |indexer| indexer.top_k))
                }),
            ),
        };
        let shapes = sizes.into_iter().flat_map(|(heads, window, selected)| {
            let (heads, lengths) = (model_parts::rank_heads(heads), [window + selected, 5]);
            self.formats()[..2]
                .iter()
                .map(move |&(label, format)| (label, self.lists(heads, &lengths, window, format)))
        });
        Case::of_model(self.name(), &[DType::BF16], shapes)
    }

    fn published(&self) -> &'static [&'static str] {
        &["sinks", "fp8", "v4-flash"]
    }

    fn axes(&self) -> &'static [Axis] {
        &[
            &[
                ("q", 0),
                ("out", 0),
                ("lse", 0),
                ("indices", 0),
                ("lengths", 0),
                ("window_indices", 0),
                ("window_lengths", 0),
                ("compressed_indices", 0),
                ("compressed_lengths", 0),
            ],
            &[("q", 1), ("sinks", 0), ("out", 1), ("lse", 1)],
        ]
    }

    fn card_benchmarks(&self) -> Vec<Case> {
        let (model, keys) = if *self == Self::V4 { ("v4-pro", 128 + 1024) } else { ("v3.2", 2048) };
        let shapes = [("decode", 128), ("prefill", 512)].map(|(phase, tokens)| {
            (
                format!("{model}-{phase}-{tokens}-tokens"),
                self.lists(128, &vec![keys; tokens], 128, Format::Packed(true)),
            )
        });
        Case::table(self.name(), &[DType::BF16], &shapes)
    }

    fn profiles(&self) -> Vec<Profile> {
        let keys = if *self == Self::V4 { 128 + 1024 } else { 2048 };
        let case = |name: &str, heads, format| {
            let shape = Lists { multiprocessors: 1, ..self.lists(heads, &[keys], 128, format) };
            Case::new(self.name(), &format!("{name}-{heads}-heads"), DType::BF16, shape)
        };
        let profiles = |&(name, format)| {
            [Profile::memory_bound(case(name, 16, format)), Profile::compute_bound(case(name, 64, format))]
        };
        self.formats().iter().flat_map(profiles).collect()
    }

    fn sample(&self, draw: &mut Draw) -> Case {
        let lengths =
            Vec::from_iter((0..draw.within(1..=3)).map(|token| draw.within(usize::from(token == 0)..=140)));
        let shape = Lists {
            sinks: draw.one_of(&[false, true]),
            holes: draw.one_of(&[false, true]),
            awkward: draw.one_of(&[false, true]),
            splits: draw.within(0..=4),
            multiprocessors: draw.within(0..=3),
            ..self.lists(draw.within(1..=70), &lengths, draw.within(1..=128), draw.one_of(self.formats()).1)
        };
        Case::new(self.name(), "sample", draw.one_of(&HALF_DTYPES), shape)
    }

    fn reference(&self, call: &Call, _: &'static Fault) -> Result<Computation<'static>> {
        let [_, heads, width] = call.inputs.dims("q")?;
        let context = |keys: Vec<Option<Vec<f64>>>| {
            let entries =
                keys.iter().flat_map(|key| key.clone().unwrap_or_else(|| vec![0.0; width])).collect();
            let visible = mask(1, keys.len(), |_, key| keys[key].is_some())?;
            anyhow::Ok((tensor(entries, (keys.len(), 1, width))?, visible, keys.iter().flatten().count()))
        };
        let tokens = self.gather(call)?.into_iter().map(context).collect::<Result<Vec<_>>>()?;
        let (q, sinks, scale) =
            (exact_input(call, "q")?, optional_input(call, "sinks")?, call.settings.number("softmax_scale")?);
        Ok(Box::new(move |probe| {
            tokens.iter().enumerate().try_for_each(|(token, (keys, mask, count))| {
                show_attention(probe, [heads, *count, LATENT], || {
                    let keys = &probe.given("expanded", keys.clone())?;
                    let context =
                        Context { keys, values: &split(keys, LATENT)?.0, mask, sinks: sinks.as_ref() };
                    attend(probe, &q.narrow(0, token, 1)?, &context, scale)
                })
            })
        }))
    }

    /// A code times a scale fits the activation type only if the scale is a power of two.
    fn precision(&self, call: &Call) -> Result<Precision> {
        let is_packed = call.inputs.get("cache").is_some_and(|cache| cache.dtype() == DType::U8);
        let mut precision = attention_precision(call)?;
        if is_packed && !call.settings.flag("power_of_two").unwrap_or(false) {
            precision.storage =
                Storage::Fused { outputs: &["out"], intermediates: &["probabilities", "expanded"] };
        }
        Ok(precision)
    }

    fn evidence(&self, call: &Call) -> Result<Evidence> {
        attention_evidence(call)
    }

    /// Every list is taken to be full, and to share no entry with another.
    fn arithmetic(&self) -> Roof {
        Roof::Tensor16
    }

    fn work(&self, call: &Call) -> Result<Work> {
        let ([tokens, heads, width], first) = (call.inputs.dims("q")?, self.prefixes()[0]);
        let lists = self.prefixes().iter().filter_map(|prefix| call.inputs.get(&format!("{prefix}indices")));
        let keys: usize = lists.map(Tensor::element_count).sum();
        let entry_bytes = match call.inputs.require(&format!("{first}cache"))?.dtype() {
            // A page this large has no padding.
            DType::U8 => self.layout(true).page_bytes(ENTRY) / ENTRY,
            dtype => width * dtype.size(),
        };
        let caches = ["cache", "window_cache", "compressed_cache"];
        Ok(streaming_work(call, &caches, keys * entry_bytes, 2 * heads * keys * (width + LATENT), tokens))
    }
}
