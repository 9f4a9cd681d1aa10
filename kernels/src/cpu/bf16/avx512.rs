//! AVX-512's `vdpbf16ps`, which adds the dot products of 16 pairs to 16 sums.

#![allow(unsafe_code, reason = "pulp has neither BF16 nor VBMI")]

use std::arch::asm;
use std::arch::x86_64::*;
use std::sync::LazyLock;

use bytemuck::{cast, cast_slice_mut};
use pulp::x86::V4;

use super::portable::E4M3;
use super::{Bf16Unit, Matrix, Pair, Product, TILE, Upcoming, WIDENED_RUN};

/// The rows of a register tile. Each has two sums, which fills two pipelines of six cycles.
const ROWS: usize = 8;
/// The pairs between two prefetches.
const UNROLL: usize = 4;
pub(super) const LINE_BYTES: usize = 64;

pub(in crate::cpu) struct Avx512Bf16(());

impl Avx512Bf16 {
    pub fn detect() -> Option<&'static Self> {
        (has_byte_permutes() && is_x86_feature_detected!("avx512bf16")).then_some(&Self(()))
    }

    /// On AMD's processors the instruction does twice the work of a float32 FMA in the same time. On Intel's it is the
    /// slower of the two.
    pub fn outruns_float32() -> bool {
        static IS_AMD: LazyLock<bool> = LazyLock::new(|| __cpuid(0).ebx.to_le_bytes() == *b"Auth");
        *IS_AMD
    }
}

pub(super) fn has_byte_permutes() -> bool {
    V4::is_available() && is_x86_feature_detected!("avx512vbmi")
}

impl Bf16Unit for Avx512Bf16 {
    fn name(&self) -> &'static str {
        "AVX-512 BF16"
    }

    fn multiply(&self, mut product: Product, upcoming: &mut Upcoming) {
        product.assert_in_bounds();
        // A strip of B stays in L1 while A's rows pass over it.
        for column in (0..product.columns).step_by(2 * TILE) {
            let tile = if product.columns - column == TILE { tile::<false> } else { tile::<true> };
            for row in (0..product.rows).step_by(ROWS) {
                // SAFETY: `detect` found the features, and the tile lies within a product that is in bounds.
                unsafe { tile(&mut product, row, column, upcoming) };
            }
        }
    }

    fn widen_e4m3(&self, shape: [usize; 2], codes: Matrix<&[u8]>, target: Matrix<&mut [Pair]>) {
        // SAFETY: `detect` found the features.
        unsafe { widen_e4m3(shape, codes, target) }
    }
}

/// Computes [`ROWS`] rows of two vectors of columns if `IS_WIDE`. Otherwise there is one vector, and a row's two sums
/// take the even and the odd pairs.
///
/// # Safety
///
/// The product is in bounds, and has those rows and columns.
#[target_feature(enable = "avx512f,avx512bf16")]
unsafe fn tile<const IS_WIDE: bool>(
    product: &mut Product,
    row: usize,
    column: usize,
    upcoming: &mut Upcoming,
) {
    let (a_stride, b_stride, c_stride) = (product.a.stride, product.b.stride, product.c.stride);
    // A pair travels as the bits of one float32.
    let a = product.a.values[row * a_stride..].as_ptr().cast::<f32>();
    let b = product.b.values[column..].as_ptr().cast::<f32>();
    let c = product.c.values[row * c_stride + column..].as_mut_ptr();
    // How far the second sum is from the first, in pairs and in columns.
    let (pair_gap, column_gap) = if IS_WIDE { (0, TILE) } else { (1, 0) };
    let mut sums = [[_mm512_setzero_ps(); 2]; ROWS];
    // SAFETY: every offset is that of one of the tile's elements.
    unsafe {
        for step in 0..product.pairs / UNROLL {
            prefetch(upcoming.take(2 * LINE_BYTES));
            for index in 0..UNROLL / (1 + pair_gap) {
                let pair = step * UNROLL + index * (1 + pair_gap);
                let b = b.add(pair * b_stride);
                let right = [_mm512_loadu_ps(b), _mm512_loadu_ps(b.add(pair_gap * b_stride + column_gap))];
                for (row, [first, second]) in sums.iter_mut().enumerate() {
                    let a = a.add(row * a_stride + pair);
                    let left = [a.read_unaligned(), a.add(pair_gap).read_unaligned()];
                    add_dot_products(first, _mm512_set1_ps(left[0]), right[0]);
                    add_dot_products(second, _mm512_set1_ps(left[1]), right[1]);
                }
            }
        }
        for (row, [first, second]) in sums.into_iter().enumerate() {
            let store = |offset: usize, sum| {
                let target = c.add(row * c_stride + offset);
                _mm512_storeu_ps(
                    target,
                    if product.adds { _mm512_add_ps(_mm512_loadu_ps(target), sum) } else { sum },
                );
            };
            if IS_WIDE {
                store(0, first);
                store(TILE, second);
            } else {
                store(0, _mm512_add_ps(first, second));
            }
        }
    }
}

/// Each lane of `left` and `right` holds a pair. With the intrinsic, LLVM loads all of an unrolled loop's operands first,
/// and spills the sums.
#[inline]
#[target_feature(enable = "avx512f,avx512bf16")]
fn add_dot_products(sums: &mut __m512, left: __m512, right: __m512) {
    // SAFETY: the instruction changes only its first register.
    unsafe {
        asm!(
            "vdpbf16ps {}, {}, {}",
            inout(zmm_reg) *sums,
            in(zmm_reg) left,
            in(zmm_reg) right,
            options(nostack, preserves_flags),
        );
    }
}

#[inline]
#[target_feature(enable = "sse")]
pub(super) fn prefetch(bytes: &[u8]) {
    for line in bytes.chunks(LINE_BYTES) {
        _mm_prefetch::<_MM_HINT_T1>(line.as_ptr().cast());
    }
}

/// Looks up the two bytes of each magnitude, 64 codes at a time.
#[target_feature(enable = "avx512f,avx512bw,avx512vbmi")]
pub(super) fn widen_e4m3([rows, width]: [usize; 2], codes: Matrix<&[u8]>, target: Matrix<&mut [Pair]>) {
    static TABLES: LazyLock<[[u8; 128]; 2]> =
        LazyLock::new(|| [0, 1].map(|byte| std::array::from_fn(|code| E4M3[code].to_le_bytes()[byte])));
    let [low_bytes, high_bytes]: [[__m512i; 2]; 2] = cast(*TABLES);
    // Unpacking takes 8 bytes from each 16, so this order of them gives the values in their own.
    let order = _mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7);
    for row in 0..rows {
        let target: &mut [u8] = cast_slice_mut(&mut target.values[row * target.stride..]);
        let target =
            target[..2 * width.next_multiple_of(WIDENED_RUN)].as_chunks_mut::<{ 2 * WIDENED_RUN }>().0;
        for (run, target) in codes.values[row * codes.stride..][..width].chunks(WIDENED_RUN).zip(target) {
            // SAFETY: the mask has a bit for each byte of the run, and no other is read.
            let run = unsafe {
                _mm512_maskz_loadu_epi8(u64::MAX >> (WIDENED_RUN - run.len()), run.as_ptr().cast())
            };
            let run = _mm512_permutexvar_epi64(order, run);
            let low = _mm512_permutex2var_epi8(low_bytes[0], run, low_bytes[1]);
            let high = _mm512_permutex2var_epi8(high_bytes[0], run, high_bytes[1]);
            let high = _mm512_or_si512(high, _mm512_and_si512(run, _mm512_set1_epi8(i8::MIN)));
            *target = cast([_mm512_unpacklo_epi8(low, high), _mm512_unpackhi_epi8(low, high)]);
        }
    }
}
