//! `mla/decode`: absorbed MLA over a paged KV cache.

use std::collections::HashMap;

use dsconform_kernels::cuda::RooflinePeak;
use dsconform_reference::Tensor as Exact;
use dsconform_reference::blocks::mla::attend_to_cache;
use dsconform_reference::math::{matrix, tensor};
use dsconform_reference::{Origin, Probe};
use dsconform_tensor::Tensor;

use super::attention::{
    CACHE_SCALES, CARRIER, DENSE_CONTEXT, ENTRY, HEADS, LATENT, LOGITS, SOFTMAX_SCALE, SOFTMAX_SCALES,
    attention_evidence, attention_precision, cache_scale, carried, lengths_in_every_run, logits_at,
    many_short_lengths, show_attention,
};
use super::paging::{self, SEGMENT, Sharing, Table};
use super::prelude::*;
use super::slices::take;

/// The value in the channels that mark a key's segment. It fits in e4m3 under each of the cache's scales.
const MARK: f64 = 12.0;
/// Marks repeat every so many channels, which is the number of segments in the longest context.
const MARKED_SEGMENTS: usize = DENSE_CONTEXT / SEGMENT;

pub(super) struct MlaDecode;

#[derive(Clone, Debug, Default)]
struct Decode {
    heads: usize,
    queries: usize,
    lengths: Vec<usize>,
    table: Table,
    /// `kv_lora_rank`, and the width of a whole KV entry.
    widths: (usize, usize),
    softmax_scale: f64,
    page_size: usize,
    splits: usize,
    /// The standard deviation of the scaled logits. At 1 a wrong scale shows; at 8 one key takes nearly all the weight.
    spread: f64,
    /// Added to every logit of even heads and taken from those of odd heads. Without a running maximum, ±100
    /// overflows or underflows.
    offset: f64,
    /// The logits of eight rows rise by this much with each key, and those of the next eight fall. So some running
    /// maxima move in every tile, and others in none.
    trend: f64,
    /// One channel in 61 is this many times larger in the KV cache, and as many times smaller in the queries.
    outliers: f64,
    /// The pages lie beyond 2^32 elements.
    far: bool,
    /// Whether the workspace holds finite stale data.
    dirty: bool,
    /// The scale of an e4m3 cache.
    fp8: Option<f64>,
    sms: usize,
    /// The padding after each query; each output has twice as much.
    row_gap: usize,
}

fn decode(heads: usize, queries: usize, lengths: &[usize]) -> Decode {
    Decode {
        heads,
        queries,
        lengths: lengths.to_vec(),
        widths: (LATENT, ENTRY),
        softmax_scale: SOFTMAX_SCALE,
        page_size: 64,
        spread: 1.5,
        outliers: 1.0,
        ..Decode::default()
    }
}

impl Shape for Decode {
    fn build(&self, call: &mut CallBuilder) {
        let batch = self.lengths.len();
        let dtype = call.dtype;
        let (latent, entry) = self.widths;
        let first_page = if self.far { far_page(self.page_size * entry) } else { 0 };
        let keys_of = call.page_table(&self.lengths, self.table, self.page_size, first_page);
        let (stored, scale) = self.fp8.map_or((dtype, 1.0), |scale| (DType::F8E4M3, scale));
        // The last channel carries the offset: it is constant among the keys.
        let carries_offset = |index: usize| self.offset != 0.0 && index % entry == entry - 1;
        // The one before it carries the trend: it grows with the key.
        let carries_trend = |index: usize| self.trend != 0.0 && index % entry == entry - 2;
        let size = |index: usize| if index % entry % 61 == 7 { self.outliers } else { 1.0 };
        // In a long context, dropping one page changes the output less than rounding does. So each segment marks its
        // own channels, and the first head weighs all keys equally: each of its channels then counts one segment's
        // keys.
        let is_long = self.table.sharing == Sharing::Repeats;
        let is_mark =
            |key: usize, channel: usize| channel < latent && channel % MARKED_SEGMENTS == key / SEGMENT;
        let is_last = Vec::from_iter(keys_of.iter().map(|keys| self.lengths.contains(&keys.end)));
        call.draw("cache", stored, &[keys_of.len(), self.page_size, entry], 0, |index, z| {
            let page = index / entry / self.page_size;
            let value = match keys_of[page].clone().nth(index / entry % self.page_size) {
                None => f64::NAN,
                Some(_) if carries_offset(index) => CARRIER,
                Some(key) if carries_trend(index) => key as f64 / 16.0,
                Some(key) if is_long && is_mark(key, index % entry) => MARK,
                // Larger logits keep the last keys of a long context from drowning in the others.
                Some(key) if is_long && is_last[page] && key >= SEGMENT => 3.0 * z,
                Some(_) => z * size(index),
            };
            value / scale
        });
        let rows = self.queries * self.heads;
        call.draw("q", dtype, &[batch, self.queries, self.heads, entry], self.row_gap, |index, z| {
            let sequence = index / entry / rows;
            let row = index / entry % rows;
            let logit = if carries_offset(index) {
                carried(self.offset, index / entry % self.heads + 1)
            } else if carries_trend(index) {
                16.0 * self.trend * (-1f64).powi((row / 8 + sequence) as i32)
            } else {
                let spread = if is_long && row.is_multiple_of(self.heads) { 0.01 } else { self.spread };
                z / size(index) * spread / (entry as f64).sqrt()
            };
            logit / self.softmax_scale
        });
        call.counts("lengths", &[batch], &self.lengths);
        self.fp8.into_iter().for_each(|scale| call.set("k_scale", scale));
        call.limit_sms(self.sms);
        call.set("softmax_scale", self.softmax_scale);
        call.set("splits", self.splits);
        call.set("dirty_workspace", self.dirty);
        call.output("out", dtype, &[batch, self.queries, self.heads, latent], 2 * self.row_gap);
        call.output("lse", DType::F32, &[batch, self.queries, self.heads], 0);
    }
}

/// The keys of one sequence. A slot that its page table repeats is stored once, and weighted by its count.
struct Sequence {
    /// `[slots, 576]`.
    entries: Exact,
    /// `[queries, slots]`: the logarithm of how often each query sees each slot, which is `-∞` for never.
    mask: Exact,
    length: usize,
}

fn gather(call: &Call) -> Result<Vec<Sequence>> {
    let [_, page_size, width] = call.inputs.dims("cache")?;
    let [_, queries, _, _] = call.inputs.dims("q")?;
    let cache = call.inputs.require("cache")?;
    let table = call.inputs.require("page_table")?;
    let page_lists = table.to_i64();
    let scale = cache_scale(call)?;
    let sequence = |(pages, length): (&[i64], i64)| {
        let length = length as usize;
        let mut places = HashMap::new();
        let mut slots = Vec::<(usize, Vec<f64>)>::new();
        for key in 0..length {
            let slot = (pages[key / page_size] as usize - first_page(call)) * page_size + key % page_size;
            let place = *places.entry(slot).or_insert(slots.len());
            slots.extend((place == slots.len()).then(|| (slot, vec![0.0; queries])));
            slots[place]
                .1
                .iter_mut()
                .skip((key + queries).saturating_sub(length))
                .for_each(|count| *count += 1.0);
        }
        let entries = slots.iter().flat_map(|&(slot, _)| row_values(cache, slot)).map(|value| scale * value);
        Ok(Sequence {
            entries: tensor(entries.collect(), (slots.len(), width))?,
            mask: matrix(queries, slots.len(), |query, place| slots[place].1[query].ln())?,
            length,
        })
    };
    page_lists.chunks(table.row_len()).zip(call.inputs.require("lengths")?.to_i64()).map(sequence).collect()
}

impl Sequence {
    /// A kernel adds every repeat of a key, so both of its accumulators have the rounding error of `length` terms.
    fn with_every_term(
        &self,
        probe: &Probe,
        (out, lse): (Exact, Exact),
    ) -> dsconform_reference::Result<(Exact, Exact)> {
        if self.entries.dim(0)? == self.length {
            return Ok((out, lse));
        }
        let total = probe.wide().visit("repeated_total", Origin::Product(self.length), lse.ones_like()?)?;
        let out = probe.wide().visit("repeated_mix", Origin::Product(self.length), out)?;
        Ok((out.broadcast_div(&total.unsqueeze(2)?)?, (lse + total.log()?)?))
    }
}

/// The same call with only the pages that its sequences read.
fn without_unused_pages(call: &Call) -> Result<Call> {
    let [_, page_size, _] = call.inputs.dims("cache")?;
    let [_, width] = call.inputs.dims("page_table")?;
    let lengths = call.inputs.require("lengths")?.to_i64();
    let first = first_page(call);
    let mut smaller = call.clone();
    let mut used = Vec::new();
    let [cache, table] = smaller.inputs.require_mut(["cache", "page_table"])?;
    table.rewrite(|index, page| {
        if index % width * page_size >= lengths[index / width] as usize {
            return -1.0;
        }
        used.push(page as usize - first);
        (first + used.len() - 1) as f64
    });
    *cache = take(cache, 0, &used);
    Ok(smaller)
}

impl Op for MlaDecode {
    fn name(&self) -> &'static str {
        "mla/decode"
    }

    fn domain(&self) -> Domain {
        let tensors = vec![
            strided("q", "batch queries heads entry"),
            dense("cache", "pages page_size entry"),
            dense("page_table", "batch max_pages"),
            dense("lengths", "batch"),
            strided("out", "batch queries heads latent"),
            dense("lse", "batch queries heads"),
        ];
        let axes = vec![
            Axis::count("batch", &[1, 3], 2048),
            Axis::count("length", &[40, 131, 600], DENSE_CONTEXT),
            Axis::width("queries", 1, [&[1, 2, 4], &[1, 2]], 16).needing("length=131"),
            HEADS,
            Axis::width("page_size", 1, [&[16, 1, 64], &[64, 32, 128]], 256).needing("length=600"),
            Axis::width("splits", 1, [&[0, 1, 3], &[0, 8, 32]], 256).needing("length=8200"),
        ];
        // Only a call with an FP8 cache has a `k_scale`.
        let scales = Feature { is_setting: false, ..CACHE_SCALES };
        let own = [Feature::one_of("cache", &["plain", "e4m3"]), scales, SOFTMAX_SCALES, LOGITS];
        Domain {
            independent: &["batch", "heads"],
            reducible: &[&["queries"]],
            is_graphed: true,
            published_cases: &["16-heads-ragged", "32-heads-3-queries"],
            arithmetic: RooflinePeak::Tensor16,
            ..Domain::new(tensors, axes, [&own[..], &paging::FEATURES].concat())
        }
    }

    fn case_at(&self, at: &Point) -> Option<Case> {
        let (spread, offset) = logits_at(at);
        let (lengths, table) = paging::lengths_at(at, at.size("queries"))?;
        let shape = Decode {
            table,
            page_size: Some(at.size("page_size")).filter(|size| size.is_power_of_two())?,
            splits: at.size("splits"),
            softmax_scale: at.number("softmax_scale"),
            spread,
            offset,
            far: at.has("far_pages"),
            fp8: (at.text("cache") == "e4m3").then(|| at.number("k_scale")),
            ..decode(at.size("heads"), at.size("queries"), &lengths)
        };
        Case::at(at, shape)
    }

    fn cases(&self) -> Vec<Case> {
        let shapes = [
            ("16-heads-ragged", decode(16, 1, &[1, 63, 64, 65, 200, 333])),
            ("128-heads", Decode { splits: 2, ..decode(128, 1, &[131, 37]) }),
            ("64-heads-2-queries", Decode { page_size: 32, splits: 1, ..decode(64, 2, &[97, 2]) }),
            ("32-heads-3-queries", Decode { page_size: 16, ..decode(32, 3, &[3, 4, 66]) }),
            // The last split is empty, or is seen by the last queries alone.
            ("4-queries-empty-splits", Decode { splits: 5, ..decode(16, 4, &[4, 33, 66, 130]) }),
            ("padding-rows", Decode { page_size: 1, splits: 2, ..decode(16, 2, &[0, 70, 1, 0]) }),
            ("long", Decode { page_size: 128, ..decode(16, 1, &[1500]) }),
            ("long-unsplit", Decode { splits: 1, ..decode(16, 1, &[700]) }),
            ("peaked", Decode { spread: 8.0, splits: 3, ..decode(16, 1, &[290, 17]) }),
            ("flat", Decode { spread: 0.01, splits: 2, ..decode(16, 1, &[150, 37]) }),
            ("logits-near-100", Decode { offset: 100.0, splits: 3, ..decode(16, 1, &[170, 9]) }),
            ("strided-20-heads", Decode { page_size: 8, row_gap: 24, ..decode(20, 2, &[75, 12]) }),
            // A maximum that misses one part overflows.
            ("steep-splits", Decode { trend: 2.0, spread: 0.5, splits: 4, ..decode(16, 1, &[250]) }),
            ("40-splits", Decode { splits: 40, ..decode(1, 1, &[1270]) }),
            ("outlier-channels", Decode { outliers: 60.0, splits: 2, ..decode(16, 1, &[90, 5]) }),
            ("far-pages", Decode { far: true, page_size: 16, ..decode(16, 1, &[70, 21]) }),
            // Empty splits leave their part of the workspace as it was.
            ("dirty-workspace", Decode { dirty: true, splits: 4, ..decode(7, 3, &[0, 33, 65]) }),
        ];
        // Kernels are compiled for several counts of rows, and each must meet a ragged count with and without splits.
        let by_rows =
            [(7, 1), (3, 4), (7, 3), (9, 3), (37, 1), (43, 1)].into_iter().flat_map(|(heads, queries)| {
                let ragged = decode(heads, queries, &[0, 70, 45]);
                let variants = [
                    (
                        "trending",
                        Decode { trend: 0.25, splits: 1, spread: 0.5, ..decode(heads, queries, &[97, 66]) },
                    ),
                    ("flat-unsplit", Decode { spread: 0.01, splits: 1, row_gap: 8, ..ragged.clone() }),
                    ("split", Decode { splits: 3, page_size: 4, ..ragged }),
                ];
                variants.map(|(label, shape)| (format!("{}-rows-{label}", heads * queries), shape))
            });
        let fp8 = |heads, queries, lengths: &[usize]| Decode {
            fp8: Some(0.037),
            ..decode(heads, queries, lengths)
        };
        let by_kernel = [
            ("fp8-8-heads", Decode { page_size: 2, splits: 2, far: true, ..fp8(8, 1, &[150, 0, 33]) }),
            ("fp8-trending", Decode { trend: 0.1, spread: 0.5, sms: 1, ..fp8(5, 3, &[200, 2, 70]) }),
            ("fp8-70-rows", Decode { page_size: 16, splits: 3, row_gap: 8, ..fp8(35, 2, &[131]) }),
            ("fp8-44-rows-trending", Decode { trend: 0.1, sms: 1, ..fp8(11, 4, &[135, 0, 3]) }),
            // One block processes all sequences, and so uses every pipeline stage.
            ("one-block", Decode { sms: 1, page_size: 32, ..decode(6, 3, &[260, 0, 129, 64]) }),
            ("35-sequences", Decode { sms: 30, page_size: 8, ..decode(2, 1, &many_short_lengths()) }),
        ];
        let every_run =
            [(11, None), (27, None), (43, None), (11, Some(0.037)), (43, Some(0.037))].map(|(rows, fp8)| {
                let queries = if rows == 27 { 3 } else { 1 };
                let lengths = [lengths_in_every_run(64), vec![0; 17], vec![130]].concat();
                let shape = Decode { fp8, sms: 29, spread: 0.3, ..decode(rows / queries, queries, &lengths) };
                (format!("{}{rows}-rows-every-length", if fp8.is_some() { "fp8-" } else { "" }), shape)
            });
        [
            Case::table(self.name(), &HALF_DTYPES, &shapes),
            Case::table(self.name(), &HALF_DTYPES, &every_run),
            Case::table(self.name(), &HALF_DTYPES, &Vec::from_iter(by_rows)),
            Case::table(self.name(), &HALF_DTYPES, &by_kernel),
            // Only CPU kernels take float32; tensor cores take the 16-bit types.
            Case::table(self.name(), &[DType::F32], &[shapes[0].clone(), shapes[4].clone()]),
        ]
        .concat()
    }

    fn model_cases(&self, model: &ModelSettings) -> Vec<Case> {
        let shapes = model_parts::latent_attention(model).flat_map(|attention| {
            let own = |heads, queries, lengths: &[usize]| Decode {
                widths: (attention.kv_lora_rank, attention.kv_lora_rank + attention.rotary.width),
                softmax_scale: attention.rotary.softmax_scale(attention.query_width()),
                ..decode(heads, queries, lengths)
            };
            let share = model_parts::rank_heads(attention.heads);
            let queries = 1 + model.prediction_layers.len().clamp(1, 3);
            [
                ("all-heads", own(attention.heads, 1, &[131, 37])),
                ("one-rank", own(share, 1, &[1, 63, 64, 65, 200, 333])),
                ("drafts", Decode { splits: 2, ..own(share, queries, &[97, 4]) }),
                ("peaked", Decode { spread: 8.0, splits: 3, ..own(share, 1, &[290, 17]) }),
                ("far-pages", Decode { far: true, ..own(share, 1, &[70, 21]) }),
            ]
        });
        Case::of_model(self.name(), &HALF_DTYPES, shapes)
    }

    fn workloads(&self) -> Workloads {
        // Two blocks get as many keys each as an H100's 132 SMs do at batch 128 and context 8192, and share a sequence.
        const TWO_SMS_SHARE: [usize; 3] = [2 * 128 * 8192 / 132 / 3; 3];
        let on_two_sms = |heads, lengths: &[usize]| Decode { sms: 2, ..decode(heads, 1, lengths) };
        let fp8 = |shape| Decode { fp8: Some(0.037), ..shape };
        Workloads::new(self.name(), DType::BF16)
            .benchmark("v2-lite-decode-batch-8-context-4096", decode(16, 1, &[4096; 8]))
            .benchmark("v3-decode-batch-1-context-4096", decode(128, 1, &[4096]))
            .benchmark("v3-decode-2-queries-batch-4-context-1024", decode(128, 2, &[1024; 4]))
            .gpu_benchmark("v3-decode-batch-128-context-8192", decode(128, 1, &[8192; 128]))
            .gpu_benchmark("v2-lite-decode-batch-128-context-8192", decode(16, 1, &[8192; 128]))
            .gpu_benchmark("v2-lite-decode-fp8-batch-128-context-8192", fp8(decode(16, 1, &[8192; 128])))
            .memory_bound("16-heads", on_two_sms(16, &TWO_SMS_SHARE))
            .memory_bound("32-heads", on_two_sms(32, &TWO_SMS_SHARE))
            .memory_bound("fp8-16-heads", fp8(on_two_sms(16, &TWO_SMS_SHARE)))
            .compute_bound("128-heads", on_two_sms(128, &[1024]))
            .compute_bound("fp8-128-heads", fp8(on_two_sms(128, &[1024])))
    }

    fn reference(&self, call: &Call, _: &'static Fault) -> Result<Computation<'static>> {
        let q = exact_input(call, "q")?;
        let sequences = gather(call)?;
        let scale = call.settings.number("softmax_scale")?;
        let [_, queries, heads, _] = call.inputs.dims("q")?;
        let latent = call.outputs.require("out")?.row_len();
        let is_quantized = call.inputs.require("cache")?.dtype() == DType::F8E4M3;
        Ok(Box::new(move |probe| {
            for (index, sequence @ Sequence { entries, mask, length }) in sequences.iter().enumerate() {
                show_attention(probe, [queries * heads, *length, latent], || {
                    // A candidate may declare that it rounds the entries once they are scaled.
                    let cache = &if is_quantized {
                        probe.given("expanded", entries.clone())?
                    } else {
                        entries.clone()
                    };
                    let attended = attend_to_cache(probe, &q.get(index)?, cache, latent, mask, scale)?;
                    sequence.with_every_term(probe, attended)
                })?;
            }
            Ok(())
        }))
    }

    fn precision(&self, call: &Call) -> Result<Precision> {
        attention_precision(call)
    }

    fn evidence(&self, call: &Call) -> Result<Evidence> {
        attention_evidence(call)
    }

    fn simpler(&self, call: &Call) -> Result<Vec<Call>> {
        let mut shorter = call.clone();
        let [lengths] = shorter.inputs.require_mut(["lengths"])?;
        lengths.rewrite(|_, length| (length / 2.0).ceil());
        Ok(vec![shorter, without_unused_pages(call)?])
    }

    fn work(&self, call: &Call) -> Result<Work> {
        let [batch, queries, heads, _] = call.inputs.dims("q")?;
        let cache: &Tensor = call.inputs.require("cache")?;
        let keys = call.inputs.require("lengths")?.to_i64().iter().sum::<i64>() as usize;
        let flops = 2 * heads * queries * keys * (ENTRY + LATENT);
        Ok(streaming_work(call, &["cache"], keys * ENTRY * cache.dtype().size(), flops, batch * queries))
    }
}
