//! One query of `indexer/scores` on a bf16 unit, which multiplies a whole page of keys by all heads.

use crate::contract::IndexerScores;
use crate::cpu::bf16::{Bf16Unit, Matrix, Product, TILE, Upcoming, pack_column};
use crate::cpu::simd::{Isa, Scratch, vectorized};

const WIDTH: usize = IndexerScores::WIDTH;
const PAGE_KEYS: usize = IndexerScores::PAGE_KEYS;
const PAIRS: usize = WIDTH / 2;

/// One query's heads, padded with zeros to whole tiles.
pub(super) struct Bf16Query<'a> {
    unit: &'a dyn Bf16Unit,
    /// `[pair, head]`.
    panel: Scratch,
    weights: &'a [f32],
}

impl<'a> Bf16Query<'a> {
    /// `weights` is padded with zeros too.
    pub fn new(unit: &'a dyn Bf16Unit, codes: &[u8], weights: &'a [f32]) -> Self {
        let heads = codes.len() / WIDTH;
        let padded = heads.next_multiple_of(TILE);
        let mut widened = Scratch::new(heads * PAIRS);
        let target = Matrix { values: widened.pairs_mut(), stride: PAIRS };
        unit.widen_e4m3([heads, WIDTH], Matrix { values: codes, stride: WIDTH }, target);
        let mut panel = Scratch::new(PAIRS * padded);
        for (head, pairs) in widened.pairs().chunks_exact(PAIRS).enumerate() {
            pack_column(pairs, &mut panel.pairs_mut()[head..], padded);
        }
        Self { unit, panel, weights: &weights[..padded] }
    }

    /// Room for a page's keys in bf16, and for their dot products with each head.
    pub fn workspace(&self) -> [Scratch; 2] {
        [PAIRS, self.weights.len()].map(|width| Scratch::new(PAGE_KEYS * width))
    }

    /// Scores the keys of the first page, and prefetches the second.
    pub fn score<S: Isa>(
        &self,
        isa: S,
        [keys, dots]: &mut [Scratch; 2],
        [page, next]: [&[u8]; 2],
        scores: &mut [f32; PAGE_KEYS],
    ) {
        let heads = self.weights.len();
        let target = Matrix { values: keys.pairs_mut(), stride: PAIRS };
        self.unit.widen_e4m3([PAGE_KEYS, WIDTH], Matrix { values: page, stride: WIDTH }, target);
        let product = Product {
            rows: PAGE_KEYS,
            columns: heads,
            pairs: PAIRS,
            a: Matrix { values: keys.pairs(), stride: PAIRS },
            b: Matrix { values: self.panel.pairs(), stride: heads },
            c: Matrix { values: dots, stride: heads },
            adds: false,
        };
        self.unit.multiply(product, &mut Upcoming::new(&[next]));
        let key_scales = bytemuck::cast_slice::<_, f32>(&page[PAGE_KEYS * WIDTH..]);
        vectorized!(isa, {
            let zero = isa.splat(0.0);
            for ((score, dots), key_scale) in scores.iter_mut().zip(dots.chunks_exact(heads)).zip(key_scales)
            {
                let mut sum = zero;
                for (dots, weights) in dots.chunks_exact(S::LANES).zip(self.weights.chunks_exact(S::LANES)) {
                    sum = isa.load(dots).max(zero).mul_add(isa.load(weights), sum);
                }
                *score = sum.sum() * key_scale;
            }
        });
    }
}
