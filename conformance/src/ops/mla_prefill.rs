//! `mla/prefill`: attention over expanded keys and values, for sequences of any lengths.

use anyhow::Result;
use dsconform_reference::ModelSettings;
use dsconform_reference::blocks::attention::{Context, attend, mask};
use dsconform_tensor::{Call, DType};

use super::attention::{SOFTMAX_SCALE, attention_evidence, attention_precision, show_attention};
use super::builder::CallBuilder;
use super::case::{HALF_DTYPES, Shape};
use super::reading::{exact_input, runs};
use super::{Axis, Case, Draw, Op, Profile, Roof, Work, model_parts, streaming_work};
use crate::Fault;
use crate::judge::{Computation, Evidence, Precision};

const KEY: usize = 192;
const VALUE: usize = 128;

pub(super) struct Prefill;

#[derive(Clone, Debug)]
struct Sequences {
    heads: usize,
    /// Each one's queries and keys. The keys that it has more are a cached prefix.
    lengths: Vec<(usize, usize)>,
    /// The widths of a key and of a value.
    widths: (usize, usize),
    softmax_scale: f64,
    causal: bool,
    /// The deviation of the scaled logits.
    spread: f64,
    /// The logits of eight queries rise by this much with each key, and those of the next eight fall.
    trend: f64,
    /// After each query; keys, values and outputs have two, three and four times that.
    row_gap: usize,
}

fn sequences(heads: usize, lengths: &[(usize, usize)]) -> Sequences {
    Sequences {
        heads,
        lengths: lengths.to_vec(),
        widths: (KEY, VALUE),
        softmax_scale: SOFTMAX_SCALE,
        causal: true,
        spread: 1.5,
        trend: 0.0,
        row_gap: 0,
    }
}

impl Shape for Sequences {
    fn build(&self, call: &mut CallBuilder) {
        let ((queries, keys), dtype): ((Vec<_>, Vec<_>), _) =
            (self.lengths.iter().copied().unzip(), call.dtype);
        let (key_width, value_width) = self.widths;
        call.starts("q_starts", &queries);
        call.starts("k_starts", &keys);
        // Three tokens after the last sequence's belong to nobody.
        let (queries, keys, heads) = (queries.iter().sum::<usize>(), keys.iter().sum::<usize>(), self.heads);
        let carries_trend = |index: usize| self.trend != 0.0 && index % key_width == key_width - 1;
        call.draw("q", dtype, &[queries, heads, key_width], self.row_gap, |index, z| {
            let sign = (-1f64).powi((index / key_width / heads / 8) as i32);
            let logit = if carries_trend(index) {
                16.0 * self.trend * sign
            } else {
                z * self.spread / (key_width as f64).sqrt()
            };
            logit / self.softmax_scale
        });
        call.draw("k", dtype, &[keys + 3, heads, key_width], 2 * self.row_gap, |index, z| {
            match index / key_width / heads {
                key if key >= keys => f64::NAN,
                key if carries_trend(index) => key as f64 / 16.0,
                _ => z,
            }
        });
        call.draw("v", dtype, &[keys + 3, heads, value_width], 3 * self.row_gap, |index, z| {
            if index / value_width / heads < keys { z } else { f64::NAN }
        });
        call.set("causal", self.causal);
        call.set("softmax_scale", self.softmax_scale);
        call.output("out", dtype, &[queries, heads, value_width], 4 * self.row_gap);
        call.output("lse", DType::F32, &[queries, heads], 0);
    }
}

/// The keys that each query of a sequence sees.
fn seen(queries: usize, keys: usize, causal: bool) -> impl Fn(usize) -> usize {
    move |query| if causal { (keys + query + 1).saturating_sub(queries) } else { keys }
}

impl Op for Prefill {
    fn name(&self) -> &'static str {
        "mla/prefill"
    }

    fn cases(&self) -> Vec<Case> {
        let many = Vec::from_iter((0..36).map(|sequence| [(0, 0), (1, 3), (0, 2), (2, 2)][sequence % 4]));
        let shapes = [
            ("ragged", Sequences { row_gap: 8, ..sequences(3, &[(1, 1), (0, 5), (17, 17), (9, 70)]) }),
            ("two-blocks", sequences(1, &[(3, 3), (150, 150)])),
            // Every stage of the ring is used twice.
            ("cached-prefix", Sequences { trend: 0.05, spread: 0.5, ..sequences(1, &[(27, 530)]) }),
            // A warp's first query sees all but the last key of a tile, or just all.
            (
                "diagonal-at-tile-ends",
                Sequences { spread: 0.01, ..sequences(1, &[(18, 144), (17, 144), (2, 129)]) },
            ),
            (
                "diagonal-in-a-later-tile",
                Sequences { spread: 0.3, ..sequences(1, &[(128, 255), (127, 383)]) },
            ),
            ("prefix-chunk", Sequences { causal: false, ..sequences(2, &[(20, 128), (3, 0), (11, 191)]) }),
            ("more-queries-than-keys", Sequences { spread: 8.0, ..sequences(1, &[(128, 20), (5, 0)]) }),
            ("36-sequences", sequences(1, &many)),
        ];
        Case::table(self.name(), &HALF_DTYPES, &shapes)
    }

    fn tensors(&self) -> &'static [(&'static str, &'static str)] {
        &[
            ("q", "queries heads key_width"),
            ("k", "keys heads key_width"),
            ("v", "keys heads value_width"),
            ("q_starts", "starts"),
            ("k_starts", "starts"),
            ("out", "queries heads value_width"),
            ("lse", "queries heads"),
        ]
    }

    fn model_cases(&self, model: &ModelSettings) -> Vec<Case> {
        let shapes = model_parts::latent_attention(model).flat_map(|attention| {
            let own = |lengths: &[(usize, usize)]| Sequences {
                widths: (attention.query_width(), attention.value_width),
                softmax_scale: attention.rotary.softmax_scale(attention.query_width()),
                ..sequences(model_parts::rank_heads(attention.heads), lengths)
            };
            [
                ("ragged", own(&[(1, 1), (17, 17), (9, 140)])),
                ("prefix-chunk", Sequences { causal: false, ..own(&[(11, 70)]) }),
            ]
        });
        Case::of_model(self.name(), &HALF_DTYPES, shapes)
    }

    fn published(&self) -> &'static [&'static str] {
        &["two-blocks"]
    }

    fn axes(&self) -> &'static [Axis] {
        &[&[("q", 1), ("k", 1), ("v", 1), ("out", 1), ("lse", 1)]]
    }

    fn card_benchmarks(&self) -> Vec<Case> {
        let shapes = [("v2-lite", 16), ("v3", 128)].map(|(model, heads)| {
            (format!("{model}-prefill-4-by-2048-tokens"), sequences(heads, &[(2048, 2048); 4]))
        });
        Case::table(self.name(), &[DType::BF16], &shapes)
    }

    fn profiles(&self) -> Vec<Profile> {
        vec![Profile::compute_bound(Case::new(
            self.name(),
            "1024-tokens",
            DType::BF16,
            sequences(1, &[(1024, 1024)]),
        ))]
    }

    fn sample(&self, draw: &mut Draw) -> Case {
        let length = |sequence| {
            let queries = draw.within(usize::from(sequence == 0)..=140);
            (queries, queries + draw.one_of(&[0, 1]) * draw.within(0..=200))
        };
        let lengths = Vec::from_iter((0..2).map(length));
        let shape = Sequences {
            causal: draw.one_of(&[true, false]),
            spread: draw.one_of(&[1.0, 0.1, 6.0]),
            trend: draw.one_of(&[0.0, 0.05]),
            row_gap: draw.one_of(&[0, 8]),
            ..sequences(draw.within(1..=2), &lengths)
        };
        Case::new(self.name(), "sample", draw.one_of(&HALF_DTYPES), shape)
    }

    fn reference(&self, call: &Call, _: &'static Fault) -> Result<Computation<'static>> {
        let [q, k, v] = [exact_input(call, "q")?, exact_input(call, "k")?, exact_input(call, "v")?];
        let sequences = Vec::from_iter(runs(call, "q_starts")?.into_iter().zip(runs(call, "k_starts")?));
        let (causal, scale, (_, heads, width)) =
            (call.settings.flag("causal")?, call.settings.number("softmax_scale")?, v.dims3()?);
        Ok(Box::new(move |probe| {
            sequences.iter().filter(|(queries, _)| !queries.is_empty()).try_for_each(|(queries, keys)| {
                show_attention(probe, [queries.len() * heads, keys.len(), width], || {
                    let seen = seen(queries.len(), keys.len(), causal);
                    let mask = &mask(queries.len(), keys.len(), |query, key| key < seen(query))?;
                    let (keys, values) =
                        (&k.narrow(0, keys.start, keys.len())?, &v.narrow(0, keys.start, keys.len())?);
                    attend(
                        probe,
                        &q.narrow(0, queries.start, queries.len())?,
                        &Context { keys, values, mask, sinks: None },
                        scale,
                    )
                })
            })
        }))
    }

    fn precision(&self, call: &Call) -> Result<Precision> {
        attention_precision(call)
    }

    fn evidence(&self, call: &Call) -> Result<Evidence> {
        attention_evidence(call)
    }

    fn arithmetic(&self) -> Roof {
        Roof::Tensor16
    }

    fn work(&self, call: &Call) -> Result<Work> {
        let ([tokens, heads, _], causal) = (call.inputs.dims("q")?, call.settings.flag("causal")?);
        let sequences = runs(call, "q_starts")?.into_iter().zip(runs(call, "k_starts")?);
        let pairs: usize = sequences
            .flat_map(|(queries, keys)| (0..queries.len()).map(seen(queries.len(), keys.len(), causal)))
            .sum();
        Ok(streaming_work(call, &[], 0, 2 * heads * pairs * (KEY + VALUE), tokens))
    }
}
