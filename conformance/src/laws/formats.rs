//! Laws of stored formats: what is read back is exactly what the reference's quantiser computes.
//!
//! `corrupt` edits the stored bytes before they are read, so that a test can inject a fault.

use anyhow::Result;
use dsconform_reference::math::tensor;
use dsconform_tensor::{FloatFormat, Fp8Cache, Generator, QuantizedMatrix, Quantizer, Tensor};

use super::within;
use crate::Outcome;

/// Values whose size changes every few elements, so that no two scales are alike.
fn varied(count: usize, seed: u64) -> Vec<f64> {
    let mut random = Generator::new(seed, "values");
    let mut size = 1.0;
    let draw = |index: usize| {
        if index.is_multiple_of(97) {
            size = (3.0 * random.bell()).exp2();
        }
        size * random.bell()
    };
    (0..count).map(draw).collect()
}

fn identical(stage: &str, columns: usize, expected: Vec<f64>, got: Vec<f64>) -> Result<Outcome> {
    let shape = (expected.len() / columns, columns);
    within(0.0, stage, &tensor(expected, shape)?, &tensor(got, shape)?)
}

/// Each scale block of `height` rows, including the ragged ones at the edges, is quantised independently.
pub fn blocks_are_independent(
    [rows, columns]: [usize; 2],
    quantizer: Quantizer,
    height: usize,
    seed: u64,
    corrupt: fn(&mut [u8]),
) -> Result<Outcome> {
    let mut values = varied(rows * columns, seed);
    let mut matrix = QuantizedMatrix::new(&values, columns, quantizer, height);
    corrupt(&mut matrix.bytes);
    for top in (0..rows).step_by(height) {
        for left in (0..columns).step_by(quantizer.group) {
            let row = |i: usize| i * columns + left..i * columns + columns.min(left + quantizer.group);
            let members = Vec::from_iter((top..rows.min(top + height)).flat_map(row));
            let mut block = Vec::from_iter(members.iter().map(|&index| values[index]));
            Quantizer { group: block.len(), ..quantizer }.round_row(&mut block);
            members.into_iter().zip(block).for_each(|(index, value)| values[index] = value);
        }
    }
    identical("weights", columns, values, matrix.values())
}

/// KV entries written to three pages in any order read back with NoPE channels quantised and RoPE channels in bfloat16.
pub fn cache_round_trips(
    layout: Fp8Cache,
    page_size: usize,
    seed: u64,
    corrupt: fn(&mut [u8]),
) -> Result<Outcome> {
    const PAGES: usize = 3;
    let (plain, rotated) = layout.widths();
    let tokens = PAGES * page_size;
    let width = plain + rotated;
    let mut cache = vec![Tensor::POISON; PAGES * layout.page_bytes(page_size)];
    let mut entries = varied(tokens * width, seed);
    for index in Generator::new(seed, "order").permutation(tokens) {
        let entry = &mut entries[index * width..][..width];
        layout.write(&mut cache, page_size, index, entry);
        layout.quantizer().round_row(&mut entry[..plain]);
        entry[plain..].iter_mut().for_each(|value| *value = FloatFormat::BF16.round(*value));
    }
    corrupt(&mut cache);
    let read_back = (0..tokens).flat_map(|index| layout.read(&cache, page_size, index));
    identical("entries", width, entries, read_back.collect())
}
