//! AVX2 and AVX-512.

use std::arch::x86_64::{_MM_FROUND_TO_NEAREST_INT, _MM_HINT_T1, _mm256_cvtph_ps, _mm256_cvtps_ph};

use bytemuck::{Pod, bytes_of, cast, cast_slice, cast_slice_mut, pod_read_unaligned};
use half::f16;
use pulp::x86::{V3, V4};

use super::intrinsics::{E4M3_FIELDS, Floats, Intrinsics, Mask, Words};

#[inline(always)]
fn read<R: Pod, T: Pod>(source: &[T]) -> R {
    pod_read_unaligned(cast_slice(source))
}

#[inline(always)]
fn write<R: Pod, T: Pod>(register: R, target: &mut [T]) {
    cast_slice_mut(target).copy_from_slice(bytes_of(&register));
}

/// pulp's AVX2 and FMA, with F16C as well.
#[derive(Clone, Copy)]
pub struct Avx2(V3);

impl Avx2 {
    pub fn detect() -> Option<Self> {
        V3::try_new().filter(|_| is_x86_feature_detected!("f16c")).map(Self)
    }
}

#[allow(unsafe_code, reason = "pulp has no F16C")]
impl Intrinsics for Avx2 {
    type Simd = V3;

    #[inline(always)]
    fn simd(self) -> V3 {
        self.0
    }

    #[inline(always)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,bmi1,bmi2,f16c,fma,lzcnt,popcnt")]
        fn with_features<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `detect` found F16C, and `V3` proves the rest.
        unsafe { with_features(body) }
    }

    #[inline(always)]
    fn prefetch_line(self, address: *const u8) {
        self.0.sse._mm_prefetch::<_MM_HINT_T1>(address.cast());
    }

    #[inline(always)]
    fn extend_halves(self, source: &[u16]) -> Words<Self> {
        cast(self.0.avx2._mm256_cvtepu16_epi32(read(source)))
    }

    #[inline(always)]
    fn truncate_words(self, words: Words<Self>, target: &mut [u16]) {
        let low = self.0.avx._mm256_castsi256_si128(cast(words));
        let high = self.0.avx2._mm256_extracti128_si256::<1>(cast(words));
        write(self.0.sse4_1._mm_packus_epi32(low, high), target);
    }

    #[inline(always)]
    fn widen_f16(self, source: &[f16]) -> Floats<Self> {
        // SAFETY: `detect` found F16C.
        cast(unsafe { _mm256_cvtph_ps(read(source)) })
    }

    #[inline(always)]
    fn widen_e4m3(self, codes: &[u8]) -> Floats<Self> {
        let sse2 = self.0.sse2;
        let extended = self.0.sse4_1._mm_cvtepi8_epi16(cast([read::<u64, _>(codes), 0]));
        let halves = sse2._mm_and_si128(sse2._mm_slli_epi16::<7>(extended), sse2._mm_set1_epi16(E4M3_FIELDS));
        self.widen_f16(cast_slice(&[halves]))
    }

    #[inline(always)]
    fn narrow_f16(self, lanes: Floats<Self>, target: &mut [f16]) {
        // SAFETY: `detect` found F16C.
        write(unsafe { _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(lanes)) }, target);
    }

    #[inline(always)]
    fn mask_bits(self, mask: Mask<Self>) -> u32 {
        self.0.avx._mm256_movemask_ps(cast(mask)) as u32
    }
}

impl Intrinsics for V4 {
    type Simd = Self;

    #[inline(always)]
    fn simd(self) -> Self {
        self
    }

    #[inline(always)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        self.vectorize(body)
    }

    #[inline(always)]
    fn prefetch_line(self, address: *const u8) {
        self.sse._mm_prefetch::<_MM_HINT_T1>(address.cast());
    }

    #[inline(always)]
    fn extend_halves(self, source: &[u16]) -> Words<Self> {
        cast(self.avx512f._mm512_cvtepu16_epi32(read(source)))
    }

    #[inline(always)]
    fn truncate_words(self, words: Words<Self>, target: &mut [u16]) {
        write(self.avx512f._mm512_cvtepi32_epi16(cast(words)), target);
    }

    #[inline(always)]
    fn widen_f16(self, source: &[f16]) -> Floats<Self> {
        cast(self.avx512f._mm512_cvtph_ps(read(source)))
    }

    #[inline(always)]
    fn widen_e4m3(self, codes: &[u8]) -> Floats<Self> {
        let moved = self.avx2._mm256_slli_epi16::<7>(self.avx2._mm256_cvtepi8_epi16(read(codes)));
        cast(
            self.avx512f
                ._mm512_cvtph_ps(self.avx2._mm256_and_si256(moved, self.avx._mm256_set1_epi16(E4M3_FIELDS))),
        )
    }

    #[inline(always)]
    fn narrow_f16(self, lanes: Floats<Self>, target: &mut [f16]) {
        write(self.avx512f._mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(lanes)), target);
    }

    #[inline(always)]
    fn even_lanes(self, [low, high]: [Floats<Self>; 2]) -> Floats<Self> {
        const EVEN: [u32; 16] = [0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30];
        cast(self.avx512f._mm512_permutex2var_ps(cast(low), cast(EVEN), cast(high)))
    }

    #[inline(always)]
    fn mask_bits(self, mask: Mask<Self>) -> u32 {
        mask.0.into()
    }
}
