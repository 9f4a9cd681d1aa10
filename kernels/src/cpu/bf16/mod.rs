//! Units that multiply bf16 matrices into float32 sums: AMX, and AVX-512's dot products.
//!
//! Both take neighbouring values of K as one 32-bit [`Pair`], so they share one layout, and the kernels are written
//! once for both. A product of two bf16 values is exact in float32, and every e4m3 value is a bf16 value.

#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
mod amx;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod portable;
#[cfg(test)]
mod tests;

use half::bf16;

#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
pub(super) use amx::Amx;
#[cfg(target_arch = "x86_64")]
pub(super) use avx512::Avx512Bf16;
pub(super) use portable::Portable;

/// The values at `k = 2p` and `k = 2p + 1`.
pub type Pair = [bf16; 2];

/// A product's rows, columns and pairs are multiples of this.
pub(super) const TILE: usize = 16;

/// [`Bf16Unit::widen_e4m3`] pads each row with zeros to a multiple of this many values.
pub(super) const WIDENED_RUN: usize = 64;

/// Row `i` starts at `values[i · stride]`.
#[derive(Clone, Copy)]
pub struct Matrix<Slice> {
    pub values: Slice,
    pub stride: usize,
}

/// `c[i, j] = Σ a[i, p] · b[p, j]`, where a product of pairs is their dot product.
pub struct Product<'a> {
    pub rows: usize,
    pub columns: usize,
    pub pairs: usize,
    pub a: Matrix<&'a [Pair]>,
    pub b: Matrix<&'a [Pair]>,
    pub c: Matrix<&'a mut [f32]>,
    /// Whether the sums start from `c` rather than from zero.
    pub adds: bool,
}

impl Product<'_> {
    /// Panics unless whole tiles cover the product, and all of them lie within the slices.
    fn assert_in_bounds(&self) {
        let Self { rows, columns, pairs, ref a, ref b, ref c, .. } = *self;
        assert!([rows, columns, pairs].iter().all(|&size| size > 0 && size.is_multiple_of(TILE)));
        let end = |rows: usize, stride: usize, width| (rows - 1).saturating_mul(stride).saturating_add(width);
        assert!(end(rows, a.stride, pairs) <= a.values.len());
        assert!(end(pairs, b.stride, columns) <= b.values.len());
        assert!(end(rows, c.stride, columns) <= c.values.len());
    }
}

/// The memory that a kernel reads next. A unit prefetches it a few cache lines at a time while it multiplies.
pub struct Upcoming<'a> {
    current: &'a [u8],
    later: &'a [&'a [u8]],
}

impl<'a> Upcoming<'a> {
    pub fn new(pieces: &'a [&'a [u8]]) -> Self {
        Self { current: &[], later: pieces }
    }

    /// Up to `bytes` more.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "only x86 prefetches"))]
    fn take(&mut self, bytes: usize) -> &'a [u8] {
        if self.current.is_empty() {
            self.current = self.later.split_off_first().copied().unwrap_or_default();
        }
        let taken;
        (taken, self.current) = self.current.split_at(bytes.min(self.current.len()));
        taken
    }
}

/// Proof that the CPU has a unit. The hardware's units take subnormal values for zero.
pub trait Bf16Unit: Sync {
    /// The name of the instruction set.
    fn name(&self) -> &'static str;

    fn multiply(&self, product: Product, upcoming: &mut Upcoming);

    /// Converts `[rows, width]` e4m3 codes, and pads each row to a whole [`WIDENED_RUN`].
    fn widen_e4m3(&self, shape: [usize; 2], codes: Matrix<&[u8]>, target: Matrix<&mut [Pair]>);
}

/// Writes a row of pairs into a column of a [`Product::b`], which starts at `column[0]`.
#[inline(always)]
pub(super) fn pack_column(row: &[Pair], column: &mut [Pair], stride: usize) {
    for (&pair, target) in row.iter().zip(column.iter_mut().step_by(stride)) {
        *target = pair;
    }
}
