//! `indexer/scores`: the sparse indexer's scores over its paged FP8 cache.

use anyhow::Result;
use dsconform_reference::ModelSettings;
use dsconform_reference::blocks::indexer::index_scores;
use dsconform_reference::math::{matrix, tensor};
use dsconform_tensor::{Call, DType, Tensor};

use super::builder::{CallBuilder, far_page};
use super::case::{DTYPES, Shape};
use super::fp8_cache::Layout;
use super::reading::{counts, exact_input, first_page, observed, optional_input};
use super::{Axis, Case, Draw, Op, Profile, Roof, Work, model_parts, streaming_work};
use crate::Fault;
use crate::judge::{Computation, Evidence, Precision};

const WIDTH: usize = 128;
const PAGE_SIZE: usize = 64;

pub(super) struct Scores;

#[derive(Clone, Debug)]
struct Keys {
    heads: usize,
    queries: usize,
    /// What each sequence's last query sees.
    lengths: Vec<usize>,
    /// Each earlier query sees this many keys fewer.
    step: usize,
    /// The queries' scales come apart from the weights, the pages lie beyond 2^32 bytes, and there is a common factor.
    awkward: bool,
    multiprocessors: usize,
}

fn keys(heads: usize, queries: usize, lengths: &[usize]) -> Keys {
    Keys { heads, queries, lengths: lengths.to_vec(), step: 1, awkward: false, multiprocessors: 0 }
}

impl Shape for Keys {
    fn build(&self, call: &mut CallBuilder) {
        let (heads, page_bytes) =
            ([self.lengths.len(), self.queries, self.heads], Layout::Indexer.page_bytes(PAGE_SIZE));
        let keys_of =
            call.page_table(&self.lengths, PAGE_SIZE, if self.awkward { far_page(page_bytes) } else { 0 });
        let mut cache = Tensor::poisoned(DType::U8, &[keys_of.len(), page_bytes]);
        for slot in keys_of
            .iter()
            .enumerate()
            .flat_map(|(page, keys)| page * PAGE_SIZE..page * PAGE_SIZE + keys.len())
        {
            let (at, bytes) = (Layout::Indexer.offsets(PAGE_SIZE, slot), cache.storage_mut());
            bytes[at.codes..][..WIDTH]
                .chunks_mut(1)
                .for_each(|code| DType::F8E4M3.encode(100.0 * call.random.bell(), code));
            DType::F32.encode(0.01 + 0.002 * call.random.bell(), &mut bytes[at.scales..][..4]);
        }
        call.input("cache", &cache, 0);
        let seen =
            |length: usize| (0..self.queries).rev().map(move |back| length.saturating_sub(back * self.step));
        call.counts("lengths", &heads[..2], &Vec::from_iter(self.lengths.iter().copied().flat_map(seen)));
        call.draw("q", DType::F8E4M3, &[&heads[..], &[WIDTH]].concat(), 0, |_, z| 100.0 * z);
        call.draw("weights", call.dtype, &heads, 0, |_, z| 1e-3 * z);
        if self.awkward {
            call.draw("q_scales", DType::F32, &heads, 0, |_, z| z.exp2());
            call.set("scale", 0.3);
        }
        call.limit_multiprocessors(self.multiprocessors);
        let width = call.call.inputs["page_table"].row_len() * PAGE_SIZE;
        call.output("scores", DType::F32, &[heads[0], heads[1], width], 0);
    }
}

/// The keys of each sequence that any of its queries sees.
fn longest(call: &Call) -> Result<Vec<usize>> {
    let [_, queries] = call.inputs.dims("lengths")?;
    Ok(counts(call, "lengths")?.chunks(queries).map(|own| own.iter().copied().max().unwrap_or(0)).collect())
}

impl Op for Scores {
    fn name(&self) -> &'static str {
        "indexer/scores"
    }

    fn cases(&self) -> Vec<Case> {
        let shapes = [("v3.2", keys(64, 3, &[128])), ("glm-5", keys(32, 3, &[192]))];
        let edges = [
            ("ragged", Keys { awkward: true, step: 40, ..keys(64, 2, &[1, 0, 65, 150]) }),
            ("6-queries-21-heads", Keys { awkward: true, step: 23, ..keys(21, 6, &[100, 140]) }),
            // Each warp and each stage of a ring takes several pages.
            ("long-43-heads", Keys { multiprocessors: 1, ..keys(43, 1, &[1300, 5, 0, 70]) }),
            ("short-before-long", Keys { multiprocessors: 1, ..keys(8, 2, &[5, 2100, 1]) }),
            ("5-queries", keys(64, 5, &[130])),
            ("long-8-heads", Keys { step: 600, ..keys(8, 2, &[1500]) }),
        ];
        // The last head falls in each block of eight, as the first and as the second of a lane's two.
        let heads = (1..64).step_by(3).map(|heads| {
            (format!("{heads}-heads"), Keys { awkward: heads % 4 < 2, ..keys(heads, 1, &[70]) })
        });
        [
            Case::table(self.name(), &DTYPES, &Vec::from_iter(heads)),
            Case::table(self.name(), &DTYPES, &shapes),
            Case::table(self.name(), &[DType::BF16, DType::F32], &edges),
        ]
        .concat()
    }

    fn tensors(&self) -> &'static [(&'static str, &'static str)] {
        &[
            ("q", "batch queries heads width"),
            ("weights", "batch queries heads"),
            ("q_scales", "batch queries heads"),
            ("cache", "pages page_bytes"),
            ("page_table", "batch max_pages"),
            ("lengths", "batch queries"),
            ("scores", "batch queries keys"),
        ]
    }

    fn model_cases(&self, model: &ModelSettings) -> Vec<Case> {
        let indexers = model_parts::indexers(model).filter(|(indexer, _)| indexer.width == WIDTH);
        Case::of_model(
            self.name(),
            &[DType::F32],
            indexers.map(|(indexer, _)| ("ragged", keys(indexer.heads, 2, &[200, 65]))),
        )
    }

    fn published(&self) -> &'static [&'static str] {
        &["v3.2"]
    }

    fn axes(&self) -> &'static [Axis] {
        &[
            &[("q", 0), ("q_scales", 0), ("weights", 0), ("page_table", 0), ("lengths", 0), ("scores", 0)],
            &[("q", 1), ("q_scales", 1), ("weights", 1), ("lengths", 1), ("scores", 1)],
            &[("q", 2), ("q_scales", 2), ("weights", 2)],
        ]
    }

    fn benchmarks(&self) -> Vec<Case> {
        let shapes = [
            ("v3.2-decode-batch-4-context-16384", keys(64, 1, &[16_384; 4])),
            ("v3.2-prefill-16-queries-context-4096", keys(64, 16, &[4096])),
        ];
        Case::table(self.name(), &[DType::F32], &shapes)
    }

    fn card_benchmarks(&self) -> Vec<Case> {
        vec![Case::new(
            self.name(),
            "v3.2-decode-batch-64-context-32768",
            DType::F32,
            keys(64, 1, &[32_768; 64]),
        )]
    }

    fn profiles(&self) -> Vec<Profile> {
        let profile = |heads| {
            let shape = Keys { multiprocessors: 1, ..keys(heads, 1, &[32_768; 4]) };
            Profile::memory_bound(Case::new(self.name(), &format!("{heads}-heads"), DType::F32, shape))
        };
        [64, 32].map(profile).into()
    }

    fn sample(&self, draw: &mut Draw) -> Case {
        let lengths = Vec::from_iter(
            (0..draw.within(1..=3)).map(|sequence| draw.within(if sequence == 0 { 20 } else { 0 }..=400)),
        );
        let shape = Keys {
            step: draw.one_of(&[0, 1, 50]),
            awkward: draw.one_of(&[false, true]),
            multiprocessors: draw.within(0..=1),
            ..keys(draw.within(1..=64), draw.within(1..=6), &lengths)
        };
        Case::new(self.name(), "sample", draw.one_of(&DTYPES), shape)
    }

    fn reference(&self, call: &Call, _: &'static Fault) -> Result<Computation<'static>> {
        let (bytes, table) = (call.inputs.require("cache")?.to_bytes(), call.inputs.require("page_table")?);
        let keys_of = |(pages, length): (&[i64], usize)| {
            matrix(length, WIDTH, |key, channel| {
                let slot = (pages[key / PAGE_SIZE] as usize - first_page(call)) * PAGE_SIZE + key % PAGE_SIZE;
                let at = Layout::Indexer.offsets(PAGE_SIZE, slot);
                DType::F8E4M3.decode(&bytes[at.codes + channel..][..1])
                    * DType::F32.decode(&bytes[at.scales..][..4])
            })
        };
        let keys = table
            .to_i64()
            .chunks(table.row_len())
            .zip(longest(call)?)
            .map(keys_of)
            .collect::<Result<Vec<_>, _>>()?;
        let mut gamma = (exact_input(call, "weights")? * call.settings.number("scale").unwrap_or(1.0))?;
        if let Some(scales) = optional_input(call, "q_scales")? {
            gamma = (gamma * scales)?;
        }
        let (q, gamma, lengths) =
            (exact_input(call, "q")?.flatten_to(1)?, gamma.flatten_to(1)?, counts(call, "lengths")?);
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
        Ok(Precision { accumulator: super::fp8_accumulator(call), ..fused })
    }

    fn evidence(&self, call: &Call) -> Result<Evidence> {
        Ok([observed(call, "scores")?].into())
    }

    fn arithmetic(&self) -> Roof {
        Roof::Tensor8
    }

    fn work(&self, call: &Call) -> Result<Work> {
        let ([batch, queries, heads, _], seen) =
            (call.inputs.dims("q")?, counts(call, "lengths")?.iter().sum::<usize>());
        let cache_bytes = Layout::Indexer.page_bytes(longest(call)?.iter().sum());
        Ok(streaming_work(call, &["cache"], cache_bytes, 2 * (WIDTH + 1) * heads * seen, batch * queries))
    }
}
