//! `mla/prefill`: variable-length attention over expanded keys and values.

use std::ops::Range;

use dsconform_kernels::cuda::RooflinePeak;
use dsconform_reference::blocks::attention::{Context, attend, mask};
use dsconform_tensor::Tensor;

use super::attention::{
    CARRIER, DENSE_CONTEXT, LOGITS, SOFTMAX_SCALE, SOFTMAX_SCALES, attention_evidence, attention_precision,
    carried, logits_at, show_attention,
};
use super::prelude::*;

const KEY: usize = 192;
const VALUE: usize = 128;

pub(super) struct Prefill;

#[derive(Clone, Debug, Default)]
struct Sequences {
    heads: usize,
    /// Each sequence's query and key counts. The keys in excess of the queries are a cached prefix.
    lengths: Vec<(usize, usize)>,
    /// The widths of a key and of a value.
    widths: (usize, usize),
    softmax_scale: f64,
    causal: bool,
    /// The standard deviation of the scaled logits.
    spread: f64,
    /// The offset of a row's logits from 0.
    offset: f64,
    /// The logits of eight queries rise by this much with each key, and those of the next eight fall.
    trend: f64,
    /// The padding after each query; keys, values and outputs have two, three and four times as much.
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
        ..Sequences::default()
    }
}

impl Shape for Sequences {
    fn build(&self, call: &mut CallBuilder) {
        let (queries, keys): (Vec<_>, Vec<_>) = self.lengths.iter().copied().unzip();
        let dtype = call.dtype;
        let (key_width, v_head_dim) = self.widths;
        call.starts("q_starts", &queries);
        call.starts("k_starts", &keys);
        // `k` and `v` end with three tokens that belong to no sequence.
        let queries = queries.iter().sum::<usize>();
        let keys = keys.iter().sum::<usize>();
        let heads = self.heads;
        let carries_trend = |index: usize| self.trend != 0.0 && index % key_width == key_width - 1;
        let carries_offset = |index: usize| self.offset != 0.0 && index % key_width == key_width - 1;
        call.draw("q", dtype, &[queries, heads, key_width], self.row_gap, |index, z| {
            let sign = (-1f64).powi((index / key_width / heads / 8) as i32);
            let logit = if carries_trend(index) {
                16.0 * self.trend * sign
            } else if carries_offset(index) {
                carried(self.offset, index / key_width)
            } else {
                z * self.spread / (key_width as f64).sqrt()
            };
            logit / self.softmax_scale
        });
        call.draw("k", dtype, &[keys + 3, heads, key_width], 2 * self.row_gap, |index, z| {
            match index / key_width / heads {
                key if key >= keys => f64::NAN,
                key if carries_trend(index) => key as f64 / 16.0,
                _ if carries_offset(index) => CARRIER,
                _ => z,
            }
        });
        call.draw("v", dtype, &[keys + 3, heads, v_head_dim], 3 * self.row_gap, |index, z| {
            if index / v_head_dim / heads < keys { z } else { f64::NAN }
        });
        call.set("causal", self.causal);
        call.set("softmax_scale", self.softmax_scale);
        call.output("out", dtype, &[queries, heads, v_head_dim], 4 * self.row_gap);
        call.output("lse", DType::F32, &[queries, heads], 0);
    }
}

/// How many of its sequence's keys each query sees.
fn keys_seen(call: &Call) -> Result<Vec<usize>> {
    if call.inputs.contains_key("seen") {
        return counts(call, "seen");
    }
    let causal = call.settings.flag("causal")?;
    let sequences = runs(call, "q_starts")?.into_iter().zip(runs(call, "k_starts")?);
    let of_sequence = |(queries, keys): (Range<usize>, Range<usize>)| {
        (1..=queries.len()).map(move |end| {
            if causal { (keys.len() + end).saturating_sub(queries.len()) } else { keys.len() }
        })
    };
    Ok(sequences.flat_map(of_sequence).collect())
}

impl Op for Prefill {
    fn name(&self) -> &'static str {
        "mla/prefill"
    }

    fn domain(&self) -> Domain {
        let tensors = vec![
            strided("q", "queries heads key_width"),
            strided("k", "keys heads key_width"),
            strided("v", "keys heads value_width"),
            dense("q_starts", "starts").holding(Indices::Starts("queries")),
            dense("k_starts", "starts").holding(Indices::Starts("keys")),
            strided("out", "queries heads value_width"),
            dense("lse", "queries heads"),
        ];
        // `length` is the query count of the longest sequence, and `prefix` is its count of cached keys.
        let axes = vec![
            Axis::count("length", &[5, 1, 33, 150], DENSE_CONTEXT),
            Axis::count("prefix", &[0, 70], DENSE_CONTEXT),
            Axis::count("batch", &[1, 3], 2048).needing("length=60"),
            Axis::width("heads", 1, [&[1, 3], &HEAD_COUNTS], 128),
        ];
        let features = vec![
            Feature::setting("causal", &["true", "false"]),
            SOFTMAX_SCALES,
            LOGITS,
            Feature::flag("empty_sequences"),
        ];
        Domain {
            far: vec![
                Far::rows(&["queries"], "length=5"),
                // The prepended keys go to the first sequence, which has no queries.
                Far { is_idle: true, ..Far::rows(&["keys"], "length=5,empty_sequences=yes") },
            ],
            independent: &["heads"],
            published_cases: &["two-blocks"],
            arithmetic: RooflinePeak::Tensor16,
            ..Domain::new(tensors, axes, features)
        }
    }

    fn case_at(&self, at: &Point) -> Option<Case> {
        let (spread, offset) = logits_at(at);
        let [length, prefix, batch] = ["length", "prefix", "batch"].map(|name| at.size(name));
        let sequence = |index: usize| {
            let sevenths =
                if index + 1 == batch { [7, 7] } else { [[2, 6, 1, 4, 7, 3, 5][index % 7], index % 3 * 3] };
            let queries = (length * sevenths[0]).div_ceil(7);
            (queries, queries + prefix * sevenths[1] / 7)
        };
        let empty = |keys| at.has("empty_sequences").then_some((0, keys));
        let lengths = Vec::from_iter(empty(3).into_iter().chain((0..batch).map(sequence)).chain(empty(0)));
        let shape = Sequences {
            softmax_scale: at.number("softmax_scale"),
            spread,
            offset,
            ..sequences(at.size("heads"), &lengths)
        };
        Case::at(at, shape)
    }

    /// Keeps some of the queries, and adds the input `seen` with the number of keys that each one sees.
    fn excerpt(&self, call: &Call, picker: &RowPicker) -> Result<Call> {
        let picked = picker.indices(call, "queries");
        let queries = runs(call, "q_starts")?;
        let mut part = picker.take(call, "queries", &picked);
        if picked.len() < call.inputs.dims::<3>("q")?[0] {
            let keys = runs(call, "k_starts")?;
            let seen = keys_seen(call)?;
            let is_picked = |own: &Range<usize>| picked.iter().any(|query| own.contains(query));
            let kept = Vec::from_iter(
                queries.iter().zip(keys).map(|(own, keys)| if is_picked(own) { keys } else { 0..0 }),
            );
            part = picker.take(&part, "keys", &Vec::from_iter(kept.iter().cloned().flatten()));
            let [q_starts, k_starts] = part.inputs.require_mut(["q_starts", "k_starts"])?;
            q_starts.rewrite(|_, start| picked.partition_point(|&query| query < start as usize) as f64);
            k_starts.rewrite(|sequence, _| kept[..sequence].iter().map(Range::len).sum::<usize>() as f64);
            part.inputs
                .set("seen", Tensor::from_fn(DType::I32, &[picked.len()], |at| seen[picked[at]] as f64));
        }
        Ok(picker.independent_parts(&part))
    }

    fn cases(&self) -> Vec<Case> {
        let many = Vec::from_iter((0..36).map(|sequence| [(0, 0), (1, 3), (0, 2), (2, 2)][sequence % 4]));
        let shapes = [
            ("ragged", Sequences { row_gap: 8, ..sequences(3, &[(1, 1), (0, 5), (17, 17), (9, 70)]) }),
            ("two-blocks", sequences(1, &[(3, 3), (150, 150)])),
            // Every pipeline stage is used twice.
            ("cached-prefix", Sequences { trend: 0.05, spread: 0.5, ..sequences(1, &[(27, 530)]) }),
            // A warp's first query sees all but the last key of a tile, or exactly all of them.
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

    fn model_cases(&self, model: &ModelSettings) -> Vec<Case> {
        let shapes = model_parts::latent_attention(model).flat_map(|attention| {
            let own = |lengths: &[(usize, usize)]| Sequences {
                widths: (attention.query_width(), attention.v_head_dim),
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

    fn workloads(&self) -> Workloads {
        Workloads::new(self.name(), DType::BF16)
            .gpu_benchmark("v2-lite-prefill-4-by-2048-tokens", sequences(16, &[(2048, 2048); 4]))
            .gpu_benchmark("v3-prefill-4-by-2048-tokens", sequences(128, &[(2048, 2048); 4]))
            .compute_bound("1024-tokens", sequences(1, &[(1024, 1024)]))
    }

    fn reference(&self, call: &Call, _: &'static Fault) -> Result<Computation<'static>> {
        let [q, k, v] = [exact_input(call, "q")?, exact_input(call, "k")?, exact_input(call, "v")?];
        let sequences = Vec::from_iter(runs(call, "q_starts")?.into_iter().zip(runs(call, "k_starts")?));
        let seen = keys_seen(call)?;
        let scale = call.settings.number("softmax_scale")?;
        let (_, heads, width) = v.dims3()?;
        Ok(Box::new(move |probe| {
            sequences.iter().filter(|(queries, _)| !queries.is_empty()).try_for_each(|(queries, keys)| {
                show_attention(probe, [queries.len() * heads, keys.len(), width], || {
                    let mask =
                        &mask(queries.len(), keys.len(), |query, key| key < seen[queries.start + query])?;
                    let q = q.narrow(0, queries.start, queries.len())?;
                    let values = &v.narrow(0, keys.start, keys.len())?;
                    let keys = &k.narrow(0, keys.start, keys.len())?;
                    attend(probe, &q, &Context { keys, values, mask, sinks: None }, scale)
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

    fn work(&self, call: &Call) -> Result<Work> {
        let [tokens, heads, _] = call.inputs.dims("q")?;
        let pairs = keys_seen(call)?.iter().sum::<usize>();
        Ok(streaming_work(call, &[], 0, 2 * heads * pairs * (KEY + VALUE), tokens))
    }
}
