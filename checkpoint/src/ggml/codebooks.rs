//! The codebooks of the IQ types. They are ggml's data, and `codebooks.txt` has its licence.

use std::sync::LazyLock;

/// Each entry's values, one entry after another.
type Codebook = LazyLock<Vec<f32>>;

pub(super) static IQ1: Codebook = LazyLock::new(|| read("IQ1_S"));
pub(super) static IQ2_XXS: Codebook = LazyLock::new(|| read("IQ2_XXS"));
pub(super) static IQ2_XS: Codebook = LazyLock::new(|| read("IQ2_XS"));
pub(super) static IQ2_S: Codebook = LazyLock::new(|| read("IQ2_S"));
pub(super) static IQ3_XXS: Codebook = LazyLock::new(|| read("IQ3_XXS"));
pub(super) static IQ3_S: Codebook = LazyLock::new(|| read("IQ3_S"));

pub(super) const IQ4: [f32; 16] =
    [-127., -104., -83., -65., -49., -35., -22., -10., 1., 13., 25., 38., 53., 69., 89., 113.];

/// A paragraph starts with a line of its name and its levels. Each digit after that is the index of a level.
fn read(name: &str) -> Vec<f32> {
    let mut paragraphs = include_str!("codebooks.txt").split("\n\n");
    let own = paragraphs.find_map(|text| text.strip_prefix(name)?.strip_prefix(':')?.split_once('\n'));
    let (levels, entries) = own.expect("the file has every codebook");
    let levels = Vec::from_iter(levels.split_whitespace().flat_map(str::parse::<f32>));
    entries.chars().filter_map(|digit| Some(levels[digit.to_digit(10)? as usize])).collect()
}
