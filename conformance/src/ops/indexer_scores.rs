//! `indexer/scores` and `v41/scores`: the sparse indexer's scores over its paged FP8 or FP4 cache.

use std::collections::BTreeSet;

use dsconform_kernels::cuda::RooflinePeak;
use dsconform_reference::blocks::indexer::index_scores;
use dsconform_reference::math::tensor;
use dsconform_tensor::{Generator, Tensor};

use super::fp8_cache::Layout;
use super::paging::{self, Table};
use super::prelude::*;
use super::scaled_rows::ScaledRows;

const WIDTH: usize = 128;
pub(crate) const PAGE_SIZE: usize = 64;

/// The two operations.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Scores {
    #[default]
    Fp8,
    Fp4,
}

const FP4: ScaledRows = ScaledRows::Indexer;

impl Scores {
    fn keys(self, heads: usize, queries: usize, lengths: &[usize]) -> Keys {
        Keys { op: self, heads, queries, lengths: lengths.to_vec(), step: 1.0, ..Keys::default() }
    }

    fn cache_bytes(self, keys: usize) -> usize {
        if self == Self::Fp4 { keys * FP4.row_bytes() } else { Layout::Indexer.page_bytes(keys) }
    }

    fn draw_key(self, cache: &mut [u8], slot: usize, random: &mut Generator) {
        if self == Self::Fp4 {
            return FP4.write(cache, PAGE_SIZE, slot, &FP4.draw(random, slot));
        }
        let at = Layout::Indexer.offsets(PAGE_SIZE, slot);
        cache[at.codes..][..WIDTH]
            .chunks_mut(1)
            .for_each(|code| DType::F8E4M3.encode(100.0 * random.bell(), code));
        DType::F32.encode(0.01 + 0.002 * random.bell(), &mut cache[at.scales..][..4]);
    }

    fn key(self, cache: &[u8], slot: usize) -> Vec<f64> {
        if self == Self::Fp4 {
            return FP4.read(cache, PAGE_SIZE, slot);
        }
        let at = Layout::Indexer.offsets(PAGE_SIZE, slot);
        let scale = DType::F32.decode(&cache[at.scales..][..4]);
        cache[at.codes..][..WIDTH].chunks(1).map(|code| DType::F8E4M3.decode(code) * scale).collect()
    }
}

#[derive(Clone, Debug, Default)]
struct Keys {
    op: Scores,
    heads: usize,
    queries: usize,
    /// How many keys each sequence's last query sees.
    lengths: Vec<usize>,
    /// Each earlier query sees this many keys fewer.
    step: f64,
    table: Table,
    /// Whether FP8 queries' scales are a separate input, rather than folded into the weights.
    has_q_scales: bool,
    /// A factor common to all scores.
    scale: Option<f64>,
    /// The pages lie beyond 2^32 bytes.
    far: bool,
    sms: usize,
}

fn with_every_option(keys: Keys) -> Keys {
    Keys { has_q_scales: true, scale: Some(0.3), far: true, ..keys }
}

impl Shape for Keys {
    fn build(&self, call: &mut CallBuilder) {
        let heads = [self.lengths.len(), self.queries, self.heads];
        let page_bytes = self.op.cache_bytes(PAGE_SIZE);
        let first_page = if self.far { far_page(page_bytes) } else { 0 };
        let keys_of = call.page_table(&self.lengths, self.table, PAGE_SIZE, first_page);
        call.filled(("cache", DType::U8), &[keys_of.len(), page_bytes], 0, |random| {
            let mut cache = Tensor::poisoned(DType::U8, &[keys_of.len(), page_bytes]);
            let slots = keys_of
                .iter()
                .enumerate()
                .flat_map(|(page, keys)| page * PAGE_SIZE..page * PAGE_SIZE + keys.len());
            slots.for_each(|slot| self.op.draw_key(cache.storage_mut(), slot, random));
            cache
        });
        let seen = |length: usize| {
            (0..self.queries).rev().map(move |back| length.saturating_sub((back as f64 * self.step) as usize))
        };
        call.counts("lengths", &heads[..2], &Vec::from_iter(self.lengths.iter().copied().flat_map(seen)));
        let by_head = |width: usize| [&heads[..], &[width]].concat();
        if self.op == Scores::Fp4 {
            let pairs = by_head(WIDTH / 2);
            call.filled(("q", DType::U8), &pairs, 0, |random| {
                Tensor::from_fn(DType::U8, &pairs, |_| random.below(256) as f64)
            });
            call.draw("q_scales", DType::F8E8M0, &by_head(WIDTH / FP4.quantizer().group), 0, |_, z| {
                z.round().exp2()
            });
        } else {
            call.draw("q", DType::F8E4M3, &by_head(WIDTH), 0, |_, z| 100.0 * z);
        }
        call.draw("weights", call.dtype, &heads, 0, |_, z| 1e-3 * z);
        if self.has_q_scales && self.op == Scores::Fp8 {
            call.draw("q_scales", DType::F32, &heads, 0, |_, z| z.exp2());
        }
        self.scale.into_iter().for_each(|scale| call.set("scale", scale));
        call.limit_sms(self.sms);
        let width = call.call.inputs["page_table"].row_len() * PAGE_SIZE;
        call.output("scores", DType::F32, &[heads[0], heads[1], width], 0);
    }
}

/// For each sequence, the most keys that any of its queries sees.
fn longest(call: &Call) -> Result<Vec<usize>> {
    let [_, queries] = call.inputs.dims("lengths")?;
    Ok(counts(call, "lengths")?.chunks(queries).map(|own| own.iter().copied().max().unwrap_or(0)).collect())
}

impl Op for Scores {
    fn name(&self) -> &'static str {
        if *self == Self::Fp4 { "v41/scores" } else { "indexer/scores" }
    }

    fn domain(&self) -> Domain {
        let is_fp4 = *self == Self::Fp4;
        let tensors = vec![
            dense("q", if is_fp4 { "batch queries heads pairs" } else { "batch queries heads width" }),
            dense("weights", "batch queries heads"),
            dense("q_scales", if is_fp4 { "batch queries heads groups" } else { "batch queries heads" }),
            dense("cache", "pages page_bytes"),
            dense("page_table", "batch max_pages"),
            dense("lengths", "batch queries"),
            dense("scores", "batch queries keys"),
        ];
        let axes = vec![
            Axis::count("batch", &[1, 3], 2048),
            // V4 has a key for every four tokens.
            Axis::count("length", &[70, 128, 700], LONGEST_CONTEXT / if is_fp4 { 1 } else { 4 }),
            Axis::count("queries", &[1, 2, 5], LONGEST_CONTEXT),
            Axis::width("heads", 1, [&[2, 8, 21], &[64, 32]], 64),
        ];
        let own = [Feature::flag("q_scales"), Feature::setting("scale", &[ABSENT, "0.3", "0.088"])];
        Domain {
            far: vec![Far::rows(&["queries"], "queries=2")],
            independent: &["batch", "queries"],
            reducible: &[&["heads"]],
            main_outputs: &["scores"],
            is_graphed: true,
            published_cases: if is_fp4 { &["v4.1"] } else { &["v3.2"] },
            arithmetic: RooflinePeak::Tensor8,
            ..Domain::new(tensors, axes, [&own[usize::from(is_fp4)..], &paging::FEATURES].concat())
        }
    }

    fn case_at(&self, at: &Point) -> Option<Case> {
        let (lengths, table) = paging::lengths_at(at, 1)?;
        let queries = at.size("queries");
        let shape = Keys {
            table,
            // In a long prefill, the step shrinks so that every query still sees at least one key.
            step: 1.0f64
                .min((lengths.iter().filter(|&&length| length > 0).min()? - 1) as f64 / queries as f64),
            has_q_scales: at.feature("q_scales") == Some("yes"),
            far: at.has("far_pages"),
            ..self.keys(at.size("heads"), queries, &lengths)
        };
        Case::at(at, shape)
    }

    /// Keeps some queries, and some columns of the page table.
    fn excerpt(&self, call: &Call, picker: &RowPicker) -> Result<Call> {
        let mut part = picker.independent_parts(call);
        let [batch, queries, heads, _] = part.inputs.dims("q")?;
        let [_, pages] = part.inputs.dims("page_table")?;
        let picked = picker.among(pages, PAGE_SIZE * batch * (queries * heads + WIDTH / 16), BTreeSet::new());
        let keys = Vec::from_iter(picked.iter().flat_map(|page| page * PAGE_SIZE..(page + 1) * PAGE_SIZE));
        part = picker.take(&picker.take(&part, "max_pages", &picked), "keys", &keys);
        let [lengths] = part.inputs.require_mut(["lengths"])?;
        lengths.rewrite(|_, length| keys.partition_point(|&key| key < length as usize) as f64);
        Ok(part)
    }

    fn cases(&self) -> Vec<Case> {
        let shapes = match self {
            Self::Fp8 => vec![("v3.2", self.keys(64, 3, &[128])), ("glm-5", self.keys(32, 3, &[192]))],
            Self::Fp4 => vec![("v4.1", self.keys(32, 3, &[192]))],
        };
        let edges = [
            ("ragged", Keys { step: 40.0, ..with_every_option(self.keys(64, 2, &[1, 0, 65, 150])) }),
            ("6-queries-21-heads", Keys { step: 23.0, ..with_every_option(self.keys(21, 6, &[100, 140])) }),
            // Each warp and each pipeline stage processes several pages.
            ("long-43-heads", Keys { sms: 1, ..self.keys(43, 1, &[1300, 5, 0, 70]) }),
            ("short-before-long", Keys { sms: 1, ..self.keys(8, 2, &[5, 2100, 1]) }),
            ("5-queries", self.keys(64, 5, &[130])),
            ("long-8-heads", Keys { step: 600.0, ..self.keys(8, 2, &[1500]) }),
        ];
        // The last head falls in each block of eight, as the first and as the second of a lane's two.
        let heads = (1..64).step_by(3).map(|heads| {
            let plain = self.keys(heads, 1, &[70]);
            (format!("{heads}-heads"), if heads % 4 < 2 { with_every_option(plain) } else { plain })
        });
        [
            Case::table(self.name(), &DTYPES, &Vec::from_iter(heads)),
            Case::table(self.name(), &DTYPES, &shapes),
            Case::table(self.name(), &[DType::BF16, DType::F32], &edges),
        ]
        .concat()
    }

    fn model_cases(&self, model: &ModelSettings) -> Vec<Case> {
        let applies = *self == Self::Fp8 || model_parts::shared_attention(model).next().is_some();
        let indexers = model_parts::indexers(model).filter(|(indexer, _)| applies && indexer.width == WIDTH);
        let shapes = indexers.map(|(indexer, _)| ("ragged", self.keys(indexer.heads, 2, &[200, 65])));
        Case::of_model(self.name(), &[DType::F32], shapes)
    }

    fn workloads(&self) -> Workloads {
        let on_one_sm = |heads| Keys { sms: 1, ..self.keys(heads, 1, &[32_768; 4]) };
        let workloads = Workloads::new(self.name(), DType::F32);
        let timed = match self {
            Self::Fp4 => {
                workloads.gpu_benchmark("decode-batch-64-context-32768", self.keys(32, 1, &[32_768; 64]))
            }
            Self::Fp8 => workloads
                .benchmark("v3.2-decode-batch-4-context-16384", self.keys(64, 1, &[16_384; 4]))
                .benchmark("v3.2-prefill-16-queries-context-4096", self.keys(64, 16, &[4096]))
                .gpu_benchmark("v3.2-decode-batch-64-context-32768", self.keys(64, 1, &[32_768; 64])),
        };
        timed.memory_bound("64-heads", on_one_sm(64)).memory_bound("32-heads", on_one_sm(32))
    }

    fn reference(&self, call: &Call, _: &'static Fault) -> Result<Computation<'static>> {
        let bytes = call.inputs.require("cache")?.to_bytes();
        let table = call.inputs.require("page_table")?;
        let keys_of = |(pages, length): (&[i64], usize)| {
            let slot = |key: usize| {
                (pages[key / PAGE_SIZE] as usize - first_page(call)) * PAGE_SIZE + key % PAGE_SIZE
            };
            tensor((0..length).flat_map(|key| self.key(&bytes, slot(key))).collect(), (length, WIDTH))
        };
        let keys = table
            .to_i64()
            .chunks(table.row_len())
            .zip(longest(call)?)
            .map(keys_of)
            .collect::<Result<Vec<_>, _>>()?;
        let mut gamma = (exact_input(call, "weights")? * call.settings.number("scale").unwrap_or(1.0))?;
        let q = if *self == Self::Fp4 {
            let [codes, scales] =
                [call.inputs.require("q")?, call.inputs.require("q_scales")?].map(Tensor::to_bytes);
            tensor(FP4.dequantize(&codes, &scales), [gamma.dims(), &[WIDTH]].concat())?
        } else {
            if let Some(scales) = optional_input(call, "q_scales")? {
                gamma = (gamma * scales)?;
            }
            exact_input(call, "q")?
        };
        let q = q.flatten_to(1)?;
        let gamma = gamma.flatten_to(1)?;
        let lengths = counts(call, "lengths")?;
        let [_, queries, width] = call.outputs.dims("scores")?;
        Ok(Box::new(move |probe| {
            for (query, &length) in lengths.iter().enumerate() {
                if length > 0 {
                    let keys = keys[query / queries].narrow(0, 0, length)?;
                    index_scores(probe, &q.narrow(0, query, 1)?, gamma.narrow(0, query, 1)?, &keys)?;
                }
                probe.given("scores", tensor(vec![f64::NEG_INFINITY; width - length], width - length)?)?;
            }
            Ok(())
        }))
    }

    fn precision(&self, call: &Call) -> Result<Precision> {
        let fused = Precision::fused(call.inputs.require("weights")?.dtype(), &[]);
        Ok(Precision { accumulator: fp8_accumulator(call), ..fused })
    }

    fn work(&self, call: &Call) -> Result<Work> {
        let [batch, queries, heads, _] = call.inputs.dims("q")?;
        let seen = counts(call, "lengths")?.iter().sum::<usize>();
        let cache_bytes = self.cache_bytes(longest(call)?.iter().sum());
        Ok(streaming_work(call, &["cache"], cache_bytes, 2 * (WIDTH + 1) * heads * seen, batch * queries))
    }
}
