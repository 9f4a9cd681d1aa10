//! `engram/hash`: the rows of Engram's table that each token looks up.

use std::collections::BTreeMap;

use dsconform_reference::blocks::ngram_hash::{NgramHash, TOKEN_CLASSES};
use dsconform_reference::math::matrix;
use dsconform_reference::{Chunk, Scope};
use dsconform_tensor::Tensor;

use super::GUARD;
use super::prelude::*;

pub(super) struct Hash;

/// V4.1's count of token classes, and the least of its primes.
const CLASSES: usize = 99_092;
const LEAST_PRIME: usize = 16_000_000;
const VOCABULARY: usize = 500;
const IMAGE_TOKEN: usize = 7;
/// A row is judged as two digits in this base, because float32 does not hold it whole.
const BASE: usize = 1 << 15;

#[derive(Clone, Debug)]
struct Sequences {
    /// Each sequence's tokens before this call, and in it.
    lengths: Vec<(usize, usize)>,
    ngram: usize,
    heads: usize,
    least_prime: usize,
    pad_token: usize,
    has_images: bool,
}

fn sequences(lengths: &[(usize, usize)]) -> Sequences {
    Sequences {
        lengths: lengths.to_vec(),
        ngram: 4,
        heads: 8,
        least_prime: LEAST_PRIME,
        pad_token: 2,
        has_images: false,
    }
}

impl Shape for Sequences {
    fn build(&self, call: &mut CallBuilder) {
        let token = |call: &mut CallBuilder| match call.random.below(6) {
            0 if self.has_images => IMAGE_TOKEN as i64,
            _ => call.random.below(VOCABULARY) as i64,
        };
        let sizes = Vec::from_iter(self.lengths.iter().map(|&(_, new)| new));
        let tokens = sizes.iter().sum();
        let token_ids = Vec::from_iter((0..tokens).map(|_| token(call)));
        call.integers("token_ids", DType::I32, &[tokens], &token_ids);
        call.starts("starts", &sizes);
        let places =
            self.lengths.iter().flat_map(|&(earlier, _)| (1..self.ngram).map(move |back| back <= earlier));
        let history = Vec::from_iter(places.map(|exists| if exists { token(call) } else { -1 }));
        call.integers("history", DType::I32, &[sizes.len(), self.ngram - 1], &history);
        let classes = Vec::from_iter((0..VOCABULARY).map(|_| call.random.below(CLASSES)));
        call.counts("classes", &[VOCABULARY], &classes);
        // Each product with a class takes up to 63 bits, which neither 32-bit integers nor float64 hold.
        let bound = i64::MAX as u64 / CLASSES as u64 / 2;
        let multipliers =
            Vec::from_iter((0..self.ngram).map(|_| (2 * (call.random.word() % bound) + 1) as i64));
        call.integers("multipliers", DType::I64, &[self.ngram], &multipliers);
        let is_prime = |n: &usize| (2..=n.isqrt()).all(|factor| !n.is_multiple_of(factor));
        let primes = (self.least_prime..).filter(is_prime).map(|prime| prime as i64);
        let lookups = (self.ngram - 1) * self.heads;
        call.integers(
            "primes",
            DType::I64,
            &[self.ngram - 1, self.heads],
            &Vec::from_iter(primes.take(lookups)),
        );
        call.set("pad_token", self.pad_token);
        if self.has_images {
            call.set("image_token", IMAGE_TOKEN);
        }
        call.output("rows", DType::I32, &[tokens, lookups], 0);
    }
}

/// For each sequence, the ids that `history` has of its earlier tokens, in order, and those of its tokens in the call.
fn token_ids(call: &Call) -> Result<Vec<[Vec<usize>; 2]>> {
    let (history, new) = (call.inputs.require("history")?, counts(call, "token_ids")?);
    let earlier = |sequence| {
        let mut ids =
            Vec::from_iter(row_values(history, sequence).take_while(|&id| id >= 0.0).map(|id| id as usize));
        ids.reverse();
        ids
    };
    Ok(runs(call, "starts")?
        .into_iter()
        .enumerate()
        .map(|(at, run)| [earlier(at), new[run].to_vec()])
        .collect())
}

impl Op for Hash {
    fn name(&self) -> &'static str {
        "engram/hash"
    }

    fn domain(&self) -> Domain {
        let tensors = vec![
            dense("token_ids", "tokens"),
            dense("starts", "boundaries"),
            dense("history", "batch lookback"),
            dense("classes", "vocabulary"),
            dense("multipliers", "ngram"),
            dense("primes", "lookback heads"),
            dense("rows", "tokens lookups"),
        ];
        let axes = vec![
            TOKENS,
            Axis::count("batch", &[1, 5], 2048),
            Axis::width("ngram", 1, [&[2, 3, 5], &[4]], 5),
            Axis::width("heads", 1, [&[1, 3], &[8]], 8),
        ];
        let features = vec![
            Feature::one_of("phase", &["chunk", "prefill", "second-token"]),
            Feature::flag("images"),
            Feature::setting("pad_token", &["2", "0"]),
        ];
        Domain {
            main_outputs: &["rows"],
            rounded: &[],
            published_cases: &["prefill", "decode"],
            resident: &["starts", "history", "classes", "multipliers", "primes"],
            ..Domain::new(tensors, axes, features)
        }
    }

    /// The last sequence has `tokens` tokens, and some others none. The types of this operation are fixed.
    fn case_at(&self, at: &Point) -> Option<Case> {
        let others = (1..at.size("batch")).map(|sequence| (sequence % 5, sequence % 3));
        let lengths = Vec::from_iter(others.chain([(at.pick("phase", &[9, 0, 1]), at.size("tokens"))]));
        let ngram = Some(at.size("ngram")).filter(|&ngram| ngram >= 2)?;
        Case::at(
            at,
            Sequences { ngram, heads: at.size("heads"), has_images: at.has("images"), ..sequences(&lengths) },
        )
    }

    /// Each picked token becomes a sequence of its own, with the tokens before it as its history.
    fn excerpt(&self, call: &Call, picker: &RowPicker) -> Result<Call> {
        let picked = picker.indices(call, "tokens");
        if picked.len() == call.inputs.dims::<1>("token_ids")?[0] {
            return Ok(call.clone());
        }
        let [_, lookback] = call.inputs.dims("history")?;
        let (starts, sequences) = (counts(call, "starts")?, token_ids(call)?);
        let earlier = |token: usize, back: usize| {
            let sequence = starts.partition_point(|&start| start <= token) - 1;
            let [old, new] = &sequences[sequence];
            old.iter().chain(&new[..token - starts[sequence]]).rev().nth(back).map_or(-1.0, |&id| id as f64)
        };
        let history = Tensor::from_fn(DType::I32, &[picked.len(), lookback], |at| {
            earlier(picked[at / lookback], at % lookback)
        });
        let mut part = picker.take(call, "tokens", &picked);
        part.inputs.set("history", history.padded(0, GUARD));
        part.inputs
            .set("starts", Tensor::from_fn(DType::I32, &[picked.len() + 1], |at| at as f64).padded(0, GUARD));
        Ok(part)
    }

    fn cases(&self) -> Vec<Case> {
        let decode = Vec::from_iter((0..40).map(|earlier| (earlier % 6, 1)));
        let chunks = [(0, 0), (1, 5), (0, 3), (7, 0), (0, 0), (2, 2), (9, 21), (3, 0)];
        let shapes = [
            ("prefill", sequences(&[(0, 19), (0, 2), (0, 1), (0, 11)])),
            ("decode", sequences(&decode)),
            ("chunks-and-empty-sequences", sequences(&chunks)),
            ("images", Sequences { has_images: true, ..sequences(&[&chunks[..], &decode].concat()) }),
            (
                "small-primes",
                Sequences { ngram: 3, heads: 5, least_prime: 100, pad_token: 0, ..sequences(&chunks) },
            ),
            ("32-lookups", Sequences { ngram: 5, ..sequences(&chunks) }),
        ];
        Case::table(self.name(), &[DType::BF16], &shapes)
    }

    fn model_cases(&self, model: &ModelSettings) -> Vec<Case> {
        let shapes = model_parts::engrams(model).map(|engram| {
            let NgramHash { multipliers, primes, image_token, .. } = &engram.hash;
            let (ngram, heads, least_prime) = (multipliers.len(), primes[0].len(), primes[0][0]);
            let lengths = [(0, 9), (1, 1), (9, 7)];
            (
                "chunks",
                Sequences {
                    ngram,
                    heads,
                    least_prime,
                    has_images: image_token.is_some(),
                    ..sequences(&lengths)
                },
            )
        });
        Case::of_model(self.name(), &[DType::BF16], shapes)
    }

    fn workloads(&self) -> Workloads {
        Workloads::new(self.name(), DType::BF16)
            .gpu_benchmark("decode-128-tokens", sequences(&[(9, 1); 128]))
            .gpu_benchmark("prefill-8192-tokens", sequences(&[(0, 8192)]))
            .compute_bound("prefill", sequences(&[(0, 256)]))
    }

    fn reference(&self, call: &Call, _: &'static Fault) -> Result<Computation<'static>> {
        let [_, heads] = call.inputs.dims("primes")?;
        let hash = NgramHash {
            multipliers: call
                .inputs
                .require("multipliers")?
                .to_i64()
                .into_iter()
                .map(|own| own as u64)
                .collect(),
            primes: counts(call, "primes")?.chunks(heads).map(<[_]>::to_vec).collect(),
            classes: CLASSES,
            pad_token: call.settings.count("pad_token")?,
            image_token: call.settings.count("image_token").ok(),
        };
        let weights = BTreeMap::from([(TOKEN_CLASSES.to_owned(), exact_input(call, "classes")?)]);
        let sequences = token_ids(call)?;
        Ok(Box::new(move |probe| {
            sequences.iter().filter(|[_, new]| !new.is_empty()).try_for_each(|[earlier, new]| {
                let rows =
                    hash.rows(&Scope::new(&weights, probe), &Chunk::at(earlier.len(), new), earlier)?;
                let digits =
                    matrix(rows.len(), 2, |at, digit| [rows[at] / BASE, rows[at] % BASE][digit] as f64)?;
                probe.given("digits_of_rows", digits).map(drop)
            })
        }))
    }

    fn precision(&self, _: &Call) -> Result<Precision> {
        Ok(Precision::fused(DType::F32, &[]))
    }

    fn evidence(&self, call: &Call) -> Result<Evidence> {
        let rows = call.outputs.require("rows")?;
        let digits = rows.to_i64().into_iter().flat_map(|row| [row / BASE as i64, row % BASE as i64]);
        let (digits, shape) = (digits.map(|digit| digit as f64).collect(), [rows.shape(), &[2]].concat());
        Ok([Observation::gathered("digits_of_rows", digits, &shape, DType::F32).elementwise()].into())
    }

    /// Counts a product and a remainder for each row.
    fn work(&self, call: &Call) -> Result<Work> {
        let [tokens, lookups] = call.outputs.dims("rows")?;
        Ok(streaming_work(call, &[], 0, 2 * tokens * lookups, tokens))
    }
}
