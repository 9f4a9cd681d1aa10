//! Drawing the tensors of a call, each between guard bands.

use std::ops::Range;

use dsconform_tensor::{Call, DType, Generator, Tensor};

/// Poisoned elements before and after every tensor. A multiple of 64 keeps the tensor aligned.
pub(crate) const GUARD: usize = 64;

/// A call in the making.
pub(super) struct CallBuilder {
    pub(super) call: Call,
    pub(super) random: Generator,
    /// The activation type.
    pub(super) dtype: DType,
}

impl CallBuilder {
    /// Adds an input, with `row_gap` poisoned elements after each row.
    pub(super) fn input(&mut self, name: &str, tensor: &Tensor, row_gap: usize) {
        self.call.inputs.set(name, tensor.padded(row_gap, GUARD));
    }

    /// Adds an input whose element `i` is `value(i, z)`, for a fresh bell-shaped `z`.
    pub(super) fn draw(
        &mut self,
        name: &str,
        dtype: DType,
        shape: &[usize],
        row_gap: usize,
        value: impl Fn(usize, f64) -> f64,
    ) {
        let tensor = Tensor::from_fn(dtype, shape, |index| value(index, self.random.bell()));
        self.input(name, &tensor, row_gap);
    }

    /// Adds an input of integers.
    pub(super) fn integers(&mut self, name: &str, dtype: DType, shape: &[usize], values: &[i64]) {
        self.input(name, &Tensor::from_fn(dtype, shape, |index| values[index] as f64), 0);
    }

    /// Adds an I32 input of counts.
    pub(super) fn counts(&mut self, name: &str, shape: &[usize], counts: &[usize]) {
        self.input(name, &Tensor::from_fn(DType::I32, shape, |index| counts[index] as f64), 0);
    }

    /// Adds an I32 input that says where each run of these `sizes` starts, and where the last one ends.
    pub(super) fn starts(&mut self, name: &str, sizes: &[usize]) {
        let starts = Vec::from_iter((0..=sizes.len()).map(|run| sizes[..run].iter().sum()));
        self.counts(name, &[starts.len()], &starts);
    }

    /// Adds a `page_table` for sequences of these `lengths`, with a column to spare. Pages are scattered, and two
    /// belong to nobody. Gives the keys that each page holds.
    pub(super) fn page_table(
        &mut self,
        lengths: &[usize],
        page_size: usize,
        first_page: usize,
    ) -> Vec<Range<usize>> {
        let counts = Vec::from_iter(lengths.iter().map(|length| length.div_ceil(page_size)));
        let (width, pages) = (counts.iter().max().unwrap_or(&0) + 1, counts.iter().sum::<usize>() + 2);
        let mut free_pages = self.random.permutation(pages).into_iter();
        let (mut table, mut keys_of) = (vec![-1; lengths.len() * width], vec![0..0; pages]);
        for (sequence, &length) in lengths.iter().enumerate() {
            for (index, page) in free_pages.by_ref().take(counts[sequence]).enumerate() {
                table[sequence * width + index] = (first_page + page) as i64;
                keys_of[page] = index * page_size..length.min((index + 1) * page_size);
            }
        }
        self.integers("page_table", DType::I32, &[lengths.len(), width], &table);
        self.set("first_page", first_page);
        keys_of
    }

    /// Adds `slots`: distinct ones among `count` from `first` on, or with `padding` -1 for every third token.
    pub(super) fn slots(&mut self, tokens: usize, first: usize, count: usize, padding: bool) {
        let slots = self.random.permutation(count).into_iter().take(tokens).enumerate();
        let slots =
            slots.map(|(token, slot)| if padding && token % 3 == 1 { -1 } else { (first + slot) as i64 });
        self.integers("slots", DType::I64, &[tokens], &Vec::from_iter(slots));
    }

    /// Lets a kernel plan for only `count` multiprocessors, unless that is 0. Its blocks then take several tiles each.
    pub(super) fn limit_multiprocessors(&mut self, count: usize) {
        if count > 0 {
            self.set("multiprocessors", count);
        }
    }

    /// Adds a poisoned output.
    pub(super) fn output(&mut self, name: &str, dtype: DType, shape: &[usize], row_gap: usize) {
        self.call.outputs.set(name, Tensor::poisoned(dtype, shape).padded(row_gap, GUARD));
    }

    /// Adds a setting.
    pub(super) fn set(&mut self, name: &str, value: impl Into<dsconform_tensor::Setting>) {
        self.call.settings.set(name, value);
    }
}

/// The last page that starts within 2^32 elements. Later ones overflow every 32-bit offset, of bytes or elements.
pub(super) fn far_page(page_elements: usize) -> usize {
    ((1u64 << 32) / page_elements as u64) as usize
}
