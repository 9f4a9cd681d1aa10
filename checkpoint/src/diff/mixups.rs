//! Names the mistake of a converter that has put the right values in the wrong places.

use super::pair::{Pair, Piece};
use crate::arrangement::Arrangement;
use crate::error::Result;
use crate::matrix::Matrix;
use crate::names::split_expert;

/// The elements that test a guess.
const SAMPLES: usize = 256;
/// Unrelated values correlate by about 1/16, and the coarsest format leaves 0.75.
const LEAST_CORRELATION: f64 = 0.7;

/// Where the first matrix has what the second has at a row and a column.
type Guess = Box<dyn Fn(usize, usize) -> (usize, usize)>;

/// A sentence's end that names what the second side of `pair` holds, if it is a known mix-up.
pub(super) fn explain(pair: &Pair) -> Result<Option<String>> {
    let (a, b) = (pair.matrix(0)?, pair.matrix(1)?);
    let (rows, columns) = (a.rows, a.columns);
    // A stride near the golden ratio meets every position within a block.
    let places = (0..SAMPLES)
        .map(|sample| ((sample as f64 * 0.618_033_988_75).fract() * (rows * columns) as f64) as usize);
    let places = Vec::from_iter(places.map(|place| (place / columns, place % columns)));
    let found = Vec::from_iter(places.iter().map(|&(row, column)| b.row(row)[column]));
    let fits = |source: &Matrix, guess: &dyn Fn(usize, usize) -> (usize, usize)| {
        let expected = places
            .iter()
            .map(|&(row, column)| guess(row, column))
            .map(|(row, column)| source.row(row)[column]);
        let [mut product, mut of_found, mut of_expected] = [0.0; 3];
        for (x, y) in expected.zip(&found) {
            // Square roots keep an outlier from deciding.
            let (x, y) = (x.abs().sqrt().copysign(x), y.abs().sqrt().copysign(*y));
            (product, of_found, of_expected) = (product + x * y, of_found + y * y, of_expected + x * x);
        }
        product > LEAST_CORRELATION * (of_found * of_expected).sqrt()
    };
    if fits(&a, &|row, column| (row, column)) {
        return Ok(None);
    }
    if let Some((mistake, _)) = guesses(pair, rows, columns).into_iter().find(|(_, guess)| fits(&a, guess)) {
        return Ok(Some(mistake.to_owned()));
    }
    let Some((experts, _, leaf)) = split_expert(pair.name()) else { return Ok(None) };
    let others =
        (0..).map_while(|index| pair.layouts[0].spec(&format!("{experts}.{index}.{leaf}"))).enumerate();
    for (index, other) in others {
        let matrix = pair.layouts[0].weight(other).and_then(|weight| weight.matrix());
        if matrix.is_ok_and(|matrix| fits(&matrix, &|row, column| (row, column))) {
            return Ok(Some(format!("it holds the values of expert {index}")));
        }
    }
    Ok(None)
}

/// Each mistake of layout, in both directions, since either side may have made it.
fn guesses(pair: &Pair, rows: usize, columns: usize) -> Vec<(&'static str, Guess)> {
    const TRANSPOSED: &str = "it is transposed wrongly";
    const NIBBLES: &str = "its 4-bit codes are in the wrong order: a byte of a GGUF holds elements j and j + 16, and one of safetensors holds neighbours";
    const ROTARY: &str = "its rows are in the wrong order for RoPE: llama.cpp's converter interleaves the two halves of each head";
    let height = if let Piece::Half(heads, _) = pair.piece { rows / heads.count } else { rows };
    let mut guesses: Vec<(_, Guess)> = vec![
        (
            TRANSPOSED,
            Box::new(move |row, column| {
                let place = column * height + row % height;
                (row - row % height + place / columns, place % columns)
            }),
        ),
        (
            TRANSPOSED,
            Box::new(move |row, column| {
                let place = row % height * columns + column;
                (row - row % height + place % height, place / height)
            }),
        ),
    ];
    let paired =
        |index: usize, size: usize| index - index % size + index % (size / 2) * 2 + index % size / (size / 2);
    let halved = |index: usize, size: usize| index - index % size + index % size / 2 + index % 2 * (size / 2);
    for order in [paired, halved] {
        if columns.is_multiple_of(32) {
            guesses.push((NIBBLES, Box::new(move |row, column| (row, order(column, 32)))));
        }
        if let Some(Arrangement::PairedRows(width)) =
            pair.weights.iter().map(|own| own.arrangement).find(|own| *own != Arrangement::AsStored)
        {
            guesses.push((ROTARY, Box::new(move |row, column| (order(row, width), column))));
        }
    }
    if columns.is_multiple_of(2) {
        guesses.push((
            "the two 4-bit codes of each byte have changed places",
            Box::new(|row, column| (row, column ^ 1)),
        ));
    }
    guesses
}
