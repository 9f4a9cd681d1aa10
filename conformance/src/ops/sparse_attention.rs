//! `mla/sparse`, `v4/attention` and `v41/attention`: attention over lists of KV cache slots, with optional sinks.

use dsconform_judge::Storage;
use dsconform_kernels::cuda::RooflinePeak;
use dsconform_reference::Attention;
use dsconform_reference::blocks::attention::{Context, attend, mask};
use dsconform_reference::blocks::compressed_attention::CompressedAttention;
use dsconform_reference::math::{split, tensor};

use super::attention::{
    CACHE_SCALES, ENTRY, HEADS, LATENT, LOGITS, SOFTMAX_SCALE, SOFTMAX_SCALES, attention_evidence,
    attention_precision, cache_scale, lengths_in_every_run, logits_at, many_short_lengths, show_attention,
};
use super::prelude::*;
use super::scaled_rows::ScaledRows;
use super::slot_lists::{Format, Holes, Lists, SparseAttention};

impl SparseAttention {
    /// A shape in which each token has `lengths` keys. For V4, up to `window` of them are in the sliding-window cache.
    fn lists(self, heads: usize, lengths: &[usize], window: usize, format: Format) -> Lists {
        let part = |part: &dyn Fn(usize) -> usize| lengths.iter().copied().map(part).collect();
        let caches = match self {
            Self::Sparse => vec![(1, lengths.to_vec())],
            Self::V4 | Self::V41 => vec![
                (64, part(&|length| length.min(window))),
                (2, part(&|length| length.saturating_sub(window))),
            ],
        };
        let scales = if format == Format::E4m3 { (0.037, 0.037) } else { (1.0, 1.0) };
        let sinks = self != Self::Sparse;
        Lists {
            op: self,
            heads,
            caches,
            format,
            scales,
            sinks,
            has_lengths: true,
            spread: 1.5,
            softmax_scale: SOFTMAX_SCALE,
            ..Lists::default()
        }
    }

    fn formats(self) -> &'static [(&'static str, Format)] {
        let all = &[("plain", Format::Plain), ("packed", Format::Packed(true)), ("e4m3", Format::E4m3)];
        match self {
            Self::Sparse => all,
            Self::V4 => &all[..2],
            Self::V41 => {
                &[("fp4", Format::Scaled(ScaledRows::Fp4)), ("fp8", Format::Scaled(ScaledRows::Fp8))]
            }
        }
    }

    /// The format that its model is served with.
    fn published_format(self) -> Format {
        if self == Self::V41 { Format::Scaled(ScaledRows::Fp4) } else { Format::Packed(true) }
    }

    /// The features and the labels of the published cases of an operation with a sliding window.
    fn windowed_features(self) -> (Vec<Feature>, &'static [&'static str]) {
        let pages = [
            Feature::one_of("window_page_size", &["64", "16", "256"]),
            Feature::one_of("compressed_page_size", &["2", "64"]),
        ];
        if self == Self::V41 {
            return ([&[Feature::one_of("cache", &["fp4", "fp8"])], &pages[..]].concat(), &["v4.1"]);
        }
        // No KV cache of V4 uses this scale, so a kernel must ignore it.
        let scale = Feature::setting("k_scale", &["1.0", "0.75"]);
        ([&[Feature::one_of("cache", &["plain", "packed"])], &pages[..], &[scale]].concat(), &["v4-flash"])
    }

    /// Gathers each token's KV entries in list order, with `None` where its list has -1 or has ended.
    fn gather(self, call: &Call) -> Result<Vec<Vec<Option<Vec<f64>>>>> {
        let mut keys = vec![Vec::new(); call.inputs.dims::<3>("q")?[0]];
        let scale = cache_scale(call)?;
        for prefix in self.prefixes() {
            let input = |name: &str| call.inputs.get(&format!("{prefix}{name}"));
            let Some((cache, indices)) = input("cache").zip(input("indices")) else { continue };
            let page_size =
                if self == Self::Sparse { 1 } else { call.settings.count(&format!("{prefix}page_size"))? };
            let bytes = &cache.storage()[cache.byte_offset()..];
            let entry = |slot: usize| match cache.dtype() {
                DType::U8 if self == Self::V41 => {
                    ScaledRows::of_entry(cache.row_len()).read(bytes, page_size, slot)
                }
                DType::U8 => self.layout(true).read(bytes, page_size, slot),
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

impl Op for SparseAttention {
    fn name(&self) -> &'static str {
        ["mla/sparse", "v4/attention", "v41/attention"][*self as usize]
    }

    fn domain(&self) -> Domain {
        let (tensors, lists, own, published_cases): (_, _, _, &[_]) = match self {
            Self::Sparse => (
                vec![
                    strided("q", "tokens heads entry"),
                    dense("cache", "cache_rows cache_width"),
                    dense("indices", "tokens listed"),
                    dense("lengths", "tokens"),
                    dense("sinks", "heads"),
                    strided("out", "tokens heads latent"),
                ],
                vec![Axis::width("listed", 1, [&[40, 64, 135], &[2048, 512, 1024]], 2048)],
                vec![
                    Feature::one_of("cache", &["plain", "packed", "e4m3", "packed-any-scales"]),
                    CACHE_SCALES,
                ],
                &["sinks", "fp8"],
            ),
            Self::V4 | Self::V41 => {
                let caches: [&[_]; 2] = match self {
                    Self::V41 => [
                        &["window_pages window_page_rows window_bytes"],
                        &["compressed_pages compressed_page_rows compressed_bytes"],
                    ],
                    _ => [
                        &["window_pages window_page_rows width", "window_pages window_page_bytes"],
                        &[
                            "compressed_pages compressed_page_rows width",
                            "compressed_pages compressed_page_bytes",
                        ],
                    ],
                };
                let mut tensors = vec![strided("q", "tokens heads width")];
                tensors.extend(caches[0].iter().map(|&axes| dense("window_cache", axes)));
                tensors.extend([
                    dense("window_indices", "tokens window_listed"),
                    dense("window_lengths", "tokens"),
                ]);
                tensors.extend(caches[1].iter().map(|&axes| dense("compressed_cache", axes)));
                tensors.extend([
                    dense("compressed_indices", "tokens compressed_listed"),
                    dense("compressed_lengths", "tokens"),
                    dense("sinks", "heads"),
                    strided("out", "tokens heads width"),
                ]);
                // At V4's ratio of 128 a token lists every compressed KV entry of the longest context.
                let most = if *self == Self::V4 { 8192 } else { 2048 };
                let lists = vec![
                    Axis::width("window_listed", 1, [&[21, 64], &[128]], 128),
                    Axis::width("compressed_listed", 1, [&[3, 0, 70], &[512, 1024]], most),
                ];
                let (features, published_cases) = self.windowed_features();
                (tensors, lists, features, published_cases)
            }
        };
        let common = [
            Feature::flag("sinks"),
            Feature::one_of("lengths", &["yes", "no"]),
            Feature::one_of("holes", &["none", "scattered", "leading", "whole-tiles", "whole-rows"]),
            Feature::flag("far_pages"),
            SOFTMAX_SCALES,
            LOGITS,
        ];
        let splits = Axis::width("splits", 1, [&[0, 1, 3], &[0, 8]], 64);
        let axes = [&[Axis { small: &[1, 3], ..TOKENS }, HEADS], &lists[..], &[splits]].concat();
        let tensors = [tensors, vec![dense("lse", "tokens heads")]].concat();
        Domain {
            far: vec![Far::TOKENS],
            independent: &["tokens", "heads"],
            is_graphed: true,
            published_cases,
            arithmetic: RooflinePeak::Tensor16,
            ..Domain::new(tensors, axes, [&own[..], &common].concat())
        }
    }

    /// The last token's lists are full.
    fn case_at(&self, at: &Point) -> Option<Case> {
        let (spread, offset) = logits_at(at);
        let tokens = at.size("tokens");
        let counts = |name| {
            let sevenths = |token: usize| if token + 1 == tokens { 7 } else { [2, 7, 1, 5, 7][token % 5] };
            Vec::from_iter((0..tokens).map(|token| (at.size(name) * sevenths(token)).div_ceil(7)))
        };
        let mut caches = match self {
            Self::Sparse => vec![(1, counts("listed"))],
            Self::V4 | Self::V41 => vec![
                (at.number("window_page_size") as usize, counts("window_listed")),
                (at.number("compressed_page_size") as usize, counts("compressed_listed")),
            ],
        };
        caches.retain(|(_, counts)| counts[tokens - 1] > 0);
        let (format, scale) = match self {
            Self::V41 => (at.pick("cache", self.formats()).1, 1.0),
            _ => {
                let formats = [Format::Plain, Format::Packed(true), Format::E4m3, Format::Packed(false)];
                (at.pick("cache", &formats), at.number("k_scale"))
            }
        };
        let holes = [Holes::None, Holes::Scattered, Holes::Leading, Holes::WholeTiles, Holes::WholeRows];
        let shape = Lists {
            caches,
            scales: (scale, scale),
            sinks: at.has("sinks"),
            holes: at.pick("holes", &holes),
            has_lengths: at.has("lengths"),
            far: at.has("far_pages"),
            spread,
            offset,
            softmax_scale: at.number("softmax_scale"),
            splits: at.size("splits"),
            ..self.lists(at.size("heads"), &[], 0, format)
        };
        // With a sink, an error common to all logits does not cancel, so a large offset would let any output pass.
        let is_vacuous = shape.sinks && offset > if format == Format::Plain { 100.0 } else { 0.0 };
        (!is_vacuous && (tokens > 1 || shape.holes != Holes::WholeRows)).then(|| Case::at(at, shape))?
    }

    fn cases(&self) -> Vec<Case> {
        let full = self.lists(16, &[40; 2], 16, self.formats()[0].1);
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
            Self::V4 | Self::V41 => vec![
                (self.windowed_features().1[0], self.lists(64, &[150], 128, self.published_format())),
                ("window-alone", Lists { caches: vec![(16, vec![1, 40])], sinks: false, ..full }),
            ],
        };
        // A kernel is compiled for each format and for two counts of heads.
        let mut by_kernel = Vec::new();
        for (&(name, format), heads) in self.formats().iter().flat_map(|format| [(format, 13), (format, 21)])
        {
            let lists = |lengths: &[usize]| self.lists(heads, lengths, 21, format);
            // Lists end at every position in a tile, and so does V4's switch from the window to the compressed entries.
            let mut uneven = Lists { sms: 3, sinks: false, ..lists(&lengths_in_every_run(32)) };
            if let [(_, window), (_, compressed)] = &mut uneven.caches[..] {
                (*window, *compressed) =
                    (window.iter().map(|length| 2 * length).collect(), vec![3; window.len()]);
            }
            let holed = |lengths| Lists { holes: Holes::Scattered, has_lengths: false, ..lists(lengths) };
            let one_block = Lists { sms: 1, sinks: true, far: true, row_gap: 8, ..lists(&[9, 135, 0]) };
            let variants = [
                ("every-length", uneven),
                ("one-block-with-holes", Lists { sms: 1, ..holed(&[135]) }),
                ("one-block", one_block),
                ("split-with-holes", Lists { splits: 4, sinks: heads == 13, ..holed(&[100, 40]) }),
            ];
            by_kernel.extend(variants.map(|(label, shape)| (format!("{name}-{heads}-heads-{label}"), shape)));
        }
        let packed = |heads, lengths: &[usize]| self.lists(heads, lengths, 21, self.published_format());
        by_kernel.push(("35-tokens".to_owned(), Lists { sms: 30, ..packed(2, &many_short_lengths()) }));
        by_kernel.push(("75-heads".to_owned(), Lists { splits: 3, sinks: true, ..packed(75, &[70]) }));
        let exposing_types = if *self == Self::Sparse { &DTYPES[..] } else { &HALF_DTYPES };
        [
            Case::table(self.name(), exposing_types, &exposing),
            Case::table(self.name(), &HALF_DTYPES, &by_kernel),
        ]
        .concat()
    }

    fn model_cases(&self, model: &ModelSettings) -> Vec<Case> {
        // The head count, window and top-k of each layer whose KV entries have the published width.
        let windowed = |layers: &mut dyn Iterator<Item = &CompressedAttention>| {
            let layers = layers.filter(|own| own.head_width == LATENT);
            layers
                .map(|own| (own.heads, own.window, own.indexer.as_ref().map_or(0, |indexer| indexer.top_k)))
                .collect()
        };
        let sizes = match self {
            Self::Sparse => Vec::from_iter(model_parts::indexers(model).filter_map(
                |(indexer, attention)| match attention {
                    Attention::Latent(own)
                        if (own.kv_lora_rank, own.rotary.width) == (LATENT, ENTRY - LATENT) =>
                    {
                        Some((own.heads, 0, indexer.top_k))
                    }
                    _ => None,
                },
            )),
            Self::V4 => windowed(&mut model_parts::compressed_attention(model)),
            Self::V41 => windowed(&mut model_parts::shared_attention(model)),
        };
        let shapes = sizes.into_iter().flat_map(|(heads, window, selected)| {
            let heads = model_parts::rank_heads(heads);
            let lengths = [window + selected, 5];
            self.formats()[..2]
                .iter()
                .map(move |&(label, format)| (label, self.lists(heads, &lengths, window, format)))
        });
        Case::of_model(self.name(), &[DType::BF16], shapes)
    }

    fn workloads(&self) -> Workloads {
        let (model, heads, keys) =
            [("v3.2", 128, 2048), ("v4-pro", 128, 128 + 1024), ("v4.1", 64, 128 + 512)][*self as usize];
        let batch = |tokens| self.lists(heads, &vec![keys; tokens], 128, self.published_format());
        let on_one_sm = |heads, format| Lists { sms: 1, ..self.lists(heads, &[keys], 128, format) };
        let timed = Workloads::new(self.name(), DType::BF16)
            .gpu_benchmark(&format!("{model}-decode-128-tokens"), batch(128))
            .gpu_benchmark(&format!("{model}-prefill-512-tokens"), batch(512));
        self.formats().iter().fold(timed, |all, &(name, format)| {
            all.memory_bound(&format!("{name}-16-heads"), on_one_sm(16, format))
                .compute_bound(&format!("{name}-64-heads"), on_one_sm(64, format))
        })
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
        let q = exact_input(call, "q")?;
        let sinks = optional_input(call, "sinks")?;
        let scale = call.settings.number("softmax_scale")?;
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

    /// A dequantised value is exact in the activation type only if its scale is a power of two.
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

    /// Assumes that every list is full, and that no two lists share a KV entry.
    fn work(&self, call: &Call) -> Result<Work> {
        let [tokens, heads, width] = call.inputs.dims("q")?;
        let (mut keys, mut bytes) = (0, 0);
        for prefix in self.prefixes() {
            let input = |name: &str| call.inputs.get(&format!("{prefix}{name}"));
            let Some((cache, indices)) = input("cache").zip(input("indices")) else { continue };
            let entry_bytes = match cache.dtype() {
                DType::U8 if *self == Self::V41 => cache.row_len(),
                // A page this large has no padding.
                DType::U8 => self.layout(true).page_bytes(ENTRY) / ENTRY,
                dtype => width * dtype.size(),
            };
            keys += indices.element_count();
            bytes += indices.element_count() * entry_bytes;
        }
        let caches = ["cache", "window_cache", "compressed_cache"];
        Ok(streaming_work(call, &caches, bytes, 2 * heads * keys * (width + LATENT), tokens))
    }
}
