//! Reorders a tensor's axes and channels from our layout into a kernel's, and back.

use std::ops::Range;

use dsconform_kernels::KernelError;
use dsconform_tensor::Tensor;

use crate::shape_only::{lengthened, tail_of};

/// Which of `r` channels form the RoPE pair `i`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pairing {
    /// `2i` and `2i + 1`.
    Interleaved,
    /// `i` and `i + r/2`.
    HalfSplit,
}

impl Pairing {
    pub fn named(name: &str) -> Self {
        if name == Self::HalfSplit.name() { Self::HalfSplit } else { Self::Interleaved }
    }

    /// Its value in the setting `layout`.
    pub fn name(self) -> &'static str {
        ["interleaved", "half_split"][self as usize]
    }

    fn channel(self, pairs: usize, pair: usize, member: usize) -> usize {
        if self == Self::Interleaved { 2 * pair + member } else { pair + member * pairs }
    }
}

/// Turns a tensor of ours into a kernel's.
pub(super) struct Rearrangement {
    /// The shape in our layout.
    shape: Vec<usize>,
    /// For each of the kernel's channels, its index in our layout.
    channels: Vec<usize>,
    /// For each of the kernel's axes, its index in our layout.
    axes: Vec<usize>,
}

impl Rearrangement {
    pub fn none(shape: &[usize]) -> Self {
        let channels = (0..shape.last().copied().unwrap_or(1)).collect();
        Self { shape: shape.to_vec(), channels, axes: (0..shape.len()).collect() }
    }

    pub fn is_none(&self) -> bool {
        self.channels.is_sorted() && self.axes.is_sorted()
    }

    pub fn moves_first_axis(&self) -> bool {
        self.axes.first() != Some(&0)
    }

    /// Pairs these `channels` as the kernel does.
    pub fn re_pair(&mut self, channels: Range<usize>, [ours, theirs]: [Pairing; 2]) {
        let pairs = channels.len() / 2;
        let before = self.channels[channels.clone()].to_vec();
        for (pair, member) in (0..pairs).flat_map(|pair| [(pair, 0), (pair, 1)]) {
            self.channels[channels.start + theirs.channel(pairs, pair, member)] =
                before[ours.channel(pairs, pair, member)];
        }
    }

    /// Puts the last `count` channels first.
    pub fn move_to_front(&mut self, count: usize) {
        self.channels.rotate_right(count);
    }

    pub fn permute_axes(&mut self, order: Vec<usize>) {
        self.axes = order;
    }

    /// The kernel's tensor, with guard bands, and with the same gap after each row if its rows are ours.
    pub fn apply(&self, ours: &Tensor) -> Result<Tensor, KernelError> {
        if let Some((axis, _)) = ours.tail() {
            let tail = tail_of(ours);
            let moved = self.axes.iter().position(|&own| own == axis).unwrap_or(axis);
            return lengthened(&self.of_part(&tail).apply(&tail)?, moved, self.shape[axis]);
        }
        let size = ours.dtype().size();
        let bytes = ours.to_bytes();
        let shape = Vec::from_iter(self.axes.iter().map(|&axis| self.shape[axis]));
        let gap = if self.axes.last() == Some(&(shape.len() - 1)) { ours.row_gap() } else { 0 };
        let mut theirs = Tensor::zeros(ours.dtype(), &shape).padded(gap, ours.byte_offset() / size);
        theirs.set_bytes(&Vec::from_iter(self.sources().flat_map(|at| &bytes[at * size..][..size]).copied()));
        Ok(theirs)
    }

    /// The same rearrangement for `part`, which has some rows of the tensor.
    fn of_part(&self, part: &Tensor) -> Self {
        let channels =
            if self.channels.is_sorted() { (0..part.row_len()).collect() } else { self.channels.clone() };
        Self { shape: part.shape().to_vec(), channels, axes: self.axes.clone() }
    }

    /// Writes the elements of the kernel's tensor into ours.
    pub fn undo(&self, theirs: &Tensor, ours: &mut Tensor) -> Result<(), KernelError> {
        if let Some((axis, _)) = ours.tail() {
            let mut tail = tail_of(ours);
            self.of_part(&tail).undo(&tail_of(theirs), &mut tail)?;
            *ours = lengthened(&tail, axis, self.shape[axis])?;
            return Ok(());
        }
        let size = ours.dtype().size();
        let mut bytes = ours.to_bytes();
        for (element, at) in theirs.to_bytes().chunks(size).zip(self.sources()) {
            bytes[at * size..][..size].copy_from_slice(element);
        }
        ours.set_bytes(&bytes);
        Ok(())
    }

    /// For each of the kernel's elements in row-major order, the row-major index of ours.
    fn sources(&self) -> impl Iterator<Item = usize> {
        let strides: Vec<usize> =
            Vec::from_iter((0..self.shape.len()).map(|axis| self.shape[axis + 1..].iter().product()));
        (0..self.shape.iter().product()).map(move |mut rest: usize| {
            let offsets = self.axes.iter().rev().map(|&axis| {
                let index = rest % self.shape[axis];
                rest /= self.shape[axis];
                if axis + 1 == self.shape.len() { self.channels[index] } else { index * strides[axis] }
            });
            offsets.sum()
        })
    }
}
