//! What the steps cost, for the time estimate and for the limit on a near-tie search.

use std::time::{Duration, Instant};

use dsconform_reference::blocks::compressed_attention::CompressedAttention;
use dsconform_reference::math::matrix;
use dsconform_reference::{Attention, FeedForward, LayerSettings, ModelSettings};

use crate::steps::Step;
use crate::tokens::Tokens;

/// Decoding a weight takes about as long as this many floating-point operations.
const FLOPS_PER_DECODED_WEIGHT: f64 = 16.0;
/// The same for giving one value its noise, and for the copies around that.
const FLOPS_PER_NOISY_VALUE: f64 = 700.0;
/// The same for computing one value of the exact pass, which only one thread does.
const FLOPS_PER_EXACT_VALUE: f64 = 200.0;
/// The same for fetching one element of a KV cache that is too long for the CPU's caches.
const FLOPS_PER_CACHED_ELEMENT: f64 = 40.0;

/// The multiply-adds of one token, and the most weights that any number of tokens touch.
fn attention(layer: &LayerSettings, d: usize, keys: usize) -> (usize, usize) {
    let (weights, per_key) = match &layer.attention {
        Attention::MultiHead(mha) => {
            (2 * d * (mha.heads + mha.key_heads) * mha.head_width, 2 * mha.heads * mha.head_width)
        }
        Attention::Latent(mla) => {
            let queries = mla.query_rank.map_or(d, |rank| rank + d * rank / (mla.heads * mla.query_width()))
                * mla.query_width();
            let per_head =
                queries + mla.kv_lora_rank * (mla.qk_nope_head_dim + mla.v_head_dim) + d * mla.v_head_dim;
            (mla.heads * per_head + d * mla.kv_lora_rank, 2 * mla.heads * mla.kv_lora_rank)
        }
        Attention::Compressed(v4) => {
            let heads = v4.heads * v4.head_width;
            let low_rank = v4.output_groups * v4.output_rank;
            (
                (d + heads) * v4.query_rank + heads * v4.output_rank + d * (low_rank + v4.head_width),
                2 * heads / tokens_per_entry(v4),
            )
        }
    };
    (weights + per_key * keys / 2, weights)
}

/// A layer without compressed KV entries still passes over the keys that its window masks.
fn tokens_per_entry(attention: &CompressedAttention) -> usize {
    if attention.ratio == 0 { 4 } else { attention.ratio }
}

fn feed_forward(layer: &LayerSettings, d: usize) -> (usize, usize) {
    match &layer.feed_forward {
        FeedForward::Dense { width } => (3 * d * width, 3 * d * width),
        FeedForward::Experts(moe) => {
            [moe.router.top_k, moe.routed].map(|routed| 3 * d * moe.width * (routed + moe.shared)).into()
        }
    }
}

fn size(settings: &ModelSettings, tokens: &Tokens, step: &Step) -> (usize, usize) {
    let d = settings.hidden;
    let keys = tokens.longest_sequence();
    let head = (d * settings.vocabulary, d * settings.vocabulary);
    match *step {
        Step::Embed => (d, 0),
        Step::Attention(layer) => attention(&settings.layers[layer], d, keys),
        Step::FeedForward(layer) => feed_forward(&settings.layers[layer], d),
        Step::Head(_) => head,
        Step::Predict(depth) => {
            let parts = [
                attention(&settings.prediction_layers[0], d, keys),
                feed_forward(&settings.prediction_layers[0], d),
                head,
                head,
            ];
            parts
                .into_iter()
                .fold((0, 0), |sum, part| (sum.0 + (depth + 1) * part.0, sum.1 + (depth + 1) * part.1))
        }
    }
}

/// Roughly how many values a token shows to the probe. In a narrow model they cost more than the GEMMs do.
fn probed_values(settings: &ModelSettings, tokens: &Tokens, step: &Step) -> usize {
    let d = settings.hidden;
    match *step {
        Step::Attention(layer) => {
            let attention = &settings.layers[layer].attention;
            let (_, keys) = cache_size(attention, tokens.longest_sequence());
            8 * d + 3 * attention.heads() * keys
        }
        Step::FeedForward(layer) => match &settings.layers[layer].feed_forward {
            FeedForward::Dense { width } => 8 * d + 6 * width,
            FeedForward::Experts(moe) => 8 * d + (moe.router.top_k + moe.shared) * (4 * d + 6 * moe.width),
        },
        Step::Head(_) | Step::Predict(_) => 4 * settings.vocabulary,
        Step::Embed => d,
    }
}

pub(crate) fn flops_per_token(settings: &ModelSettings, tokens: &Tokens, step: &Step) -> f64 {
    2.0 * size(settings, tokens, step).0 as f64
}

/// Roughly how long `runs` of each step take if they read its weights `reads` times. The disk is not counted.
pub(crate) fn estimate(
    settings: &ModelSettings,
    tokens: &Tokens,
    steps: &[Step],
    runs: usize,
    reads: usize,
) -> Duration {
    let flops = |step: &Step| {
        let (per_token, all_weights) = size(settings, tokens, step);
        let multiply_adds = per_token as f64 * step.rows(tokens).len() as f64;
        let noisy_values =
            (probed_values(settings, tokens, step) * step.rows(tokens).len() * (runs - 1)) as f64;
        2.0 * multiply_adds * runs as f64
            + FLOPS_PER_NOISY_VALUE * noisy_values
            + FLOPS_PER_DECODED_WEIGHT * multiply_adds.min(all_weights as f64) * reads as f64
    };
    duration(steps.iter().map(flops).sum())
}

/// What a sampled trace adds to [`estimate`]. The exact pass is most of its work, and each of the sample's `runs` fills
/// the KV cache from every token.
pub(crate) fn of_long_trace(
    settings: &ModelSettings,
    tokens: &Tokens,
    steps: &[Step],
    runs: usize,
) -> Duration {
    let d = settings.hidden as f64;
    let threads = rayon::current_num_threads() as f64;
    let flops = |step: &Step| {
        let values = FLOPS_PER_EXACT_VALUE * threads * probed_values(settings, tokens, step) as f64;
        let cache = match *step {
            Step::Attention(layer) => {
                let (width, keys) = cache_size(&settings.layers[layer].attention, tokens.longest_sequence());
                // The input of the projection is probed three times. Each query reads half of the cache twice.
                let filling = 2.0 * d * width as f64 + FLOPS_PER_NOISY_VALUE * 3.0 * d;
                runs as f64 * filling + FLOPS_PER_CACHED_ELEMENT * (width * keys) as f64
            }
            _ => 0.0,
        };
        (values + cache) * step.rows(tokens).len() as f64
    };
    duration(steps.iter().map(flops).sum())
}

/// The width of a KV entry, and the entries that the last of `tokens` sees.
fn cache_size(attention: &Attention, tokens: usize) -> (usize, usize) {
    match attention {
        Attention::MultiHead(mha) => (2 * mha.key_heads * mha.head_width, tokens),
        Attention::Latent(mla) => (mla.kv_lora_rank + mla.rotary.width, tokens),
        Attention::Compressed(v4) => (v4.head_width, v4.window + tokens / tokens_per_entry(v4)),
    }
}

fn duration(flops: f64) -> Duration {
    Duration::try_from_secs_f64(flops / flops_per_second()).unwrap_or(Duration::MAX)
}

/// This machine's float64 speed, from the best of a few small GEMMs.
fn flops_per_second() -> f64 {
    const SIDE: usize = 256;
    let seconds = |_| {
        let square = matrix(SIDE, SIDE, |row, column| (row ^ column) as f64).ok()?;
        let start = Instant::now();
        square.matmul(&square).ok().map(|_| start.elapsed().as_secs_f64())
    };
    2.0 * SIDE.pow(3) as f64 / (0..5).filter_map(seconds).fold(1.0, f64::min)
}
