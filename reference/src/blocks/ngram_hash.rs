//! The rows of Engram's table that a token looks up: one for each length `n ≥ 2` of n-gram and each head `h`.
//!
//! ```text
//! c_s = the class of the token s places back; from the start or an image token backwards, that of the pad token
//! z_n = c_0 · μ_0  XOR  …  XOR  c_{n−1} · μ_{n−1}
//! row_{n,h} = (z_n mod p_{n,h}) + the sum of the primes before p_{n,h}
//! ```
//!
//! Tokens whose text differs only in case, accents or white space have one class.

use candle_core::Result;
use serde::Serialize;

use crate::math::{matrix, values};
use crate::{Chunk, Scope};

/// The name, within Engram, under which the weights give the class of each token id. No checkpoint stores it.
pub const TOKEN_CLASSES: &str = "token_classes";

/// The constants of one layer's hash.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct NgramHash {
    /// `μ`: one for each token of the longest n-gram. No product with a class exceeds 63 bits.
    pub multipliers: Vec<u64>,
    /// `p`, by the length of the n-gram and then by head.
    pub primes: Vec<Vec<usize>>,
    /// The number of classes, the config's `engram_compressed_vocab_size`.
    pub classes: usize,
    /// The config's `engram_pad_token_id`.
    pub pad_token: usize,
    /// The id that every token of an image has.
    pub image_token: Option<usize>,
}

impl NgramHash {
    /// The number of rows that a token looks up.
    pub fn lookups(&self) -> usize {
        self.primes.iter().map(Vec::len).sum()
    }

    /// The rows of each token of `chunk` in turn. `cached` holds the ids of the tokens in the KV cache.
    pub fn rows(&self, at: &Scope, chunk: &Chunk, cached: &[usize]) -> Result<Vec<usize>> {
        let class_of = values(&at.weight(TOKEN_CLASSES)?)?;
        let sequence = if chunk.followers.is_some() { cached } else { &[cached, &chunk.tokens].concat() };
        let class = |t: usize, back: usize| {
            let earlier = sequence[..=chunk.index(t, sequence.len())].iter().rev();
            let token = earlier.take_while(|&&token| Some(token) != self.image_token).nth(back);
            class_of[token.copied().unwrap_or(self.pad_token)]
        };
        let classes = at.given("classes", matrix(chunk.tokens.len(), self.multipliers.len(), class)?)?;
        let rows = Vec::from_iter(classes.to_vec2::<f64>()?.iter().map(|classes| self.rows_of(classes)));
        let rows =
            at.given("row_ids", matrix(rows.len(), self.lookups(), |t, slot| rows[t][slot] as f64)?)?;
        Ok(values(&rows)?.into_iter().map(|row| row as usize).collect())
    }

    /// The rows for the classes `c_s` of one token.
    pub fn rows_of(&self, classes: &[f64]) -> Vec<usize> {
        let term = |s: usize| classes[s] as u64 * self.multipliers[s];
        let mut rows = Vec::new();
        let (mut z, mut offset) = (term(0), 0);
        for (s, primes) in (1..).zip(&self.primes) {
            z ^= term(s);
            for &prime in primes {
                rows.push(offset + (z % prime as u64) as usize);
                offset += prime;
            }
        }
        rows
    }
}
