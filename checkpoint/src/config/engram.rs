//! The settings of V4.1's Engram, with the primes and multipliers that its config only implies.

use dsconform_reference::blocks::engram::Engram;
use dsconform_reference::blocks::ngram_hash::NgramHash;

use super::attention::epsilon;
use super::keys::{Keys, Layer, VOCABULARY, WIDTH};
use super::numpy_random::DefaultRng;
use super::{Result, require};

const MOST_TABLES: usize = 16;
/// A layer's number times this seeds its multipliers.
const SEED_FACTOR: usize = 10_007;

/// The Engram ahead of `layer`, if it has one.
pub(super) fn engram(keys: Keys, layer: Layer) -> Result<Option<Engram>> {
    let layers = keys.layers("engram_layer_ids", layer)?;
    require!(layers.len() <= MOST_TABLES, "`engram_layer_ids` has more than {MOST_TABLES} layers");
    let Some(table) = layers.iter().position(|&own| own == layer.index) else { return Ok(None) };

    let longest = keys.need("engram_max_ngram_size", 2..=8usize)?;
    let heads = keys.need("engram_n_heads", 1..=64usize)?;
    // No two heads of the model have the same prime.
    let least = keys.need("engram_vocab_size", 2..=1usize << 26)?;
    let mut all = (least..).filter(|&number| is_prime(number)).skip(table * (longest - 1) * heads);
    let primes = Vec::from_iter((1..longest).map(|_| Vec::from_iter(all.by_ref().take(heads))));

    let sizes = keys.list("engram_num_embeddings", 1..=1usize << 36)?;
    require!(
        sizes.len() == layers.len(),
        "`engram_num_embeddings` must have a size for each of `engram_layer_ids`"
    );
    let (rows, needed) = (sizes[table], primes.iter().flatten().sum::<usize>());
    require!(
        rows >= needed,
        "`engram_num_embeddings` gives layer {} {rows} rows, but its hash reaches {needed}",
        layer.index
    );

    let vocabulary = keys.need("vocab_size", VOCABULARY)?;
    let classes = keys.need("engram_compressed_vocab_size", 1..=vocabulary)?;
    let mut generator = DefaultRng::new((SEED_FACTOR * layer.index) as u32);
    let bound = i64::MAX as u64 / classes as u64 / 2;
    let hash = NgramHash {
        multipliers: (0..longest).map(|_| 2 * generator.below(bound) + 1).collect(),
        primes,
        classes,
        pad_token: keys.assume("engram_pad_token_id", 0..=vocabulary - 1, 2.min(vocabulary - 1))?,
        image_token: keys.image_token()?,
    };
    Ok(Some(Engram { hash, rows, row_width: keys.need("engram_head_dim", WIDTH)?, epsilon: epsilon(keys)? }))
}

fn is_prime(number: usize) -> bool {
    (2..=number.isqrt()).all(|divisor| !number.is_multiple_of(divisor))
}
