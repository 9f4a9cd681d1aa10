//! Builds the tensors of a call, each between guard bands.

use dsconform_tensor::{Call, DType, Generator, Tensor};

use crate::domain::{Feature, Point};

/// Poisoned elements before and after every tensor. A multiple of 64 keeps the tensor aligned.
pub(crate) const GUARD: usize = 64;

/// In a shape-only call, a tensor with more elements than this is mapped lazily rather than zeroed.
const CLEARED_ELEMENTS: usize = 1 << 14;

/// A call while it is being built.
pub(super) struct CallBuilder {
    pub(super) call: Call,
    pub(super) random: Generator,
    /// The activation type.
    pub(super) dtype: DType,
    /// Whether only index tensors get values.
    pub(super) is_shape_only: bool,
    /// The value of the feature `strided`, and the tensors that it applies to.
    pub(super) strided: (&'static str, Vec<&'static str>),
}

/// Which tokens of a batch are padding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Padding {
    #[default]
    None,
    EveryThird,
    /// All but the last token, or the first 40 if there are more.
    Leading,
    /// All but the first token, or the last 40 if there are more, as when a batch is padded for a CUDA graph.
    Trailing,
}

impl Padding {
    pub(super) const FEATURE: Feature =
        Feature::one_of("padding", &["none", "every-third", "leading", "trailing"]);

    pub(super) fn at(point: &Point) -> Self {
        point.pick("padding", &[Self::None, Self::EveryThird, Self::Leading, Self::Trailing])
    }

    pub(super) fn covers(self, token: usize, tokens: usize) -> bool {
        let run = (tokens - 1).min(40);
        match self {
            Self::None => false,
            Self::EveryThird => token % 3 == 1,
            Self::Leading => token < run,
            Self::Trailing => token >= tokens - run,
        }
    }
}

impl CallBuilder {
    /// The padding after each row: `row_gap`, plus a distinct amount if the feature `strided` applies to the tensor.
    fn gap(&self, (name, role): (&str, &str), dtype: DType, row_gap: usize) -> usize {
        let (which, tensors) = &self.strided;
        let place = tensors.iter().position(|own| *own == name).filter(|_| ["all", role].contains(which));
        row_gap + place.map_or(0, |place| (place + 1) * 16 / dtype.size())
    }

    /// Adds an input, with `row_gap` poisoned elements after each row.
    pub(super) fn input(&mut self, name: &str, tensor: &Tensor, row_gap: usize) {
        let row_gap = self.gap((name, "inputs"), tensor.dtype(), row_gap);
        self.call.inputs.set(name, tensor.padded(row_gap, GUARD));
    }

    /// Adds the input that `fill` makes. A shape-only call gets zeros instead.
    pub(super) fn filled(
        &mut self,
        (name, dtype): (&str, DType),
        shape: &[usize],
        row_gap: usize,
        fill: impl FnOnce(&mut Generator) -> Tensor,
    ) {
        if self.is_shape_only {
            return self
                .call
                .inputs
                .set(name, blank(dtype, shape, self.gap((name, "inputs"), dtype, row_gap)));
        }
        let tensor = fill(&mut self.random);
        self.input(name, &tensor, row_gap);
    }

    /// Draws `count` distinct numbers below `bound`.
    pub(super) fn distinct(&mut self, count: usize, bound: usize) -> Vec<usize> {
        let mut numbers =
            if self.is_shape_only { Vec::from_iter(0..count) } else { self.random.permutation(bound) };
        numbers.truncate(count);
        numbers
    }

    /// Adds an input whose element `i` is `value(i, z)`, where each `z` is a new, roughly normal sample.
    pub(super) fn draw(
        &mut self,
        name: &str,
        dtype: DType,
        shape: &[usize],
        row_gap: usize,
        value: impl Fn(usize, f64) -> f64,
    ) {
        self.filled((name, dtype), shape, row_gap, |random| {
            Tensor::from_fn(dtype, shape, |index| value(index, random.bell()))
        });
    }

    /// Adds an input of integers.
    pub(super) fn integers(&mut self, name: &str, dtype: DType, shape: &[usize], values: &[i64]) {
        self.input(name, &Tensor::from_fn(dtype, shape, |index| values[index] as f64), 0);
    }

    /// Adds an I32 input of counts.
    pub(super) fn counts(&mut self, name: &str, shape: &[usize], counts: &[usize]) {
        self.input(name, &Tensor::from_fn(DType::I32, shape, |index| counts[index] as f64), 0);
    }

    /// Adds an I32 input with the prefix sums of `sizes`, as in `cu_seqlens`.
    pub(super) fn starts(&mut self, name: &str, sizes: &[usize]) {
        self.counts(name, &[sizes.len() + 1], &run_starts(sizes.iter().copied()));
    }

    /// Adds the slot mapping `slots`: distinct slots among the `count` from `first` on, and -1 for padding tokens.
    pub(super) fn slots(&mut self, tokens: usize, first: usize, count: usize, padding: Padding) {
        let slots = self.distinct(tokens, count).into_iter().enumerate();
        let slots =
            slots.map(|(token, slot)| if padding.covers(token, tokens) { -1 } else { (first + slot) as i64 });
        self.integers("slots", DType::I64, &[tokens], &Vec::from_iter(slots));
    }

    /// Tells a kernel to plan for only `count` SMs, unless that is 0. Each of its blocks then takes several tiles.
    pub(super) fn limit_sms(&mut self, count: usize) {
        if count > 0 {
            self.set("multiprocessors", count);
        }
    }

    /// Adds a poisoned output.
    pub(super) fn output(&mut self, name: &str, dtype: DType, shape: &[usize], row_gap: usize) {
        let row_gap = self.gap((name, "outputs"), dtype, row_gap);
        let poisoned = || Tensor::poisoned(dtype, shape).padded(row_gap, GUARD);
        self.call
            .outputs
            .set(name, if self.is_shape_only { blank(dtype, shape, row_gap) } else { poisoned() });
    }

    /// Adds a setting.
    pub(super) fn set(&mut self, name: &str, value: impl Into<dsconform_tensor::Setting>) {
        self.call.settings.set(name, value);
    }
}

/// The prefix sums of `sizes`, starting with 0, as in `cu_seqlens`.
pub(crate) fn run_starts(sizes: impl IntoIterator<Item = usize>) -> Vec<usize> {
    let ends = sizes.into_iter().scan(0, |end, size| {
        *end += size;
        Some(*end)
    });
    [0].into_iter().chain(ends).collect()
}

/// A tensor of zeros for a shape-only call.
fn blank(dtype: DType, shape: &[usize], row_gap: usize) -> Tensor {
    if shape.iter().product::<usize>() <= CLEARED_ELEMENTS {
        return Tensor::zeros(dtype, shape).padded(row_gap, 0);
    }
    let empty = Tensor::zeros(dtype, &[&[0], &shape[1..]].concat()).padded(row_gap, 0);
    empty.behind_hollow(0, shape[0]).expect("the limits of a shape keep it within the address space")
}

/// The last page that starts within 2^32 elements. Later ones overflow every 32-bit offset, of bytes or elements.
pub(super) fn far_page(page_elements: usize) -> usize {
    ((1u64 << 32) / page_elements as u64) as usize
}
