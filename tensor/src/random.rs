//! The seeded generator.
//!
//! Goldens store a recipe instead of their weights, so this stream is part of their format, and the capture
//! scripts reproduce it. It uses only integer and correctly rounded arithmetic, and must never change.

use crate::{DType, Tensor};

/// SplitMix64, with one stream for each seed and name.
#[derive(Clone, Debug)]
pub struct Generator {
    state: u64,
}

#[inline]
fn mix(mut word: u64) -> u64 {
    word = (word ^ (word >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    word = (word ^ (word >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ (word >> 31)
}

fn fnv1a(text: &str) -> u64 {
    text.bytes()
        .fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}

impl Generator {
    /// The stream called `name` under `seed`.
    pub fn new(seed: u64, name: &str) -> Self {
        Self { state: mix(seed ^ fnv1a(name)) }
    }

    /// The next 64 bits.
    #[inline]
    pub fn word(&mut self) -> u64 {
        self.state = self.state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        mix(self.state)
    }

    /// Uniform on `[0, 1)`.
    #[inline]
    pub fn uniform(&mut self) -> f64 {
        (self.word() >> 11) as f64 / (1u64 << 53) as f64
    }

    /// Uniform on `0..bound`.
    pub fn below(&mut self, bound: usize) -> usize {
        ((u128::from(self.word()) * bound as u128) >> 64) as usize
    }

    /// Nearly normal, with mean 0 and deviation 1, within ±3.47: the sum of a word's four 16-bit fields.
    #[inline]
    pub fn bell(&mut self) -> f64 {
        let word = self.word();
        let sum: u64 = (0..4).map(|field| (word >> (16 * field)) & 0xffff).sum();
        (sum as f64 - 131_070.0) / 37_837.0
    }

    /// A tensor of `mean + deviation * bell()`.
    pub fn tensor(&mut self, dtype: DType, shape: &[usize], mean: f64, deviation: f64) -> Tensor {
        Tensor::from_fn(dtype, shape, |_| mean + deviation * self.bell())
    }

    /// The numbers `0..len` in a random order.
    pub fn permutation(&mut self, len: usize) -> Vec<usize> {
        let mut order: Vec<usize> = (0..len).collect();
        for last in (1..len).rev() {
            order.swap(last, self.below(last + 1));
        }
        order
    }
}
