//! What an instruction set provides on raw registers, with portable defaults.

use std::iter::StepBy;
use std::ops::Range;

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};
use half::f16;
use half::slice::HalfFloatSliceExt;
use pulp::Simd;

/// The lanes of the widest vector. Every other width divides it.
pub(in crate::cpu) const MAX_LANES: usize = 16;

/// [`Intrinsics::widen_e4m3`] leaves its values too small by this factor, since e4m3 and f16 have different biases.
pub(in crate::cpu) const E4M3_FACTOR: f32 = 256.0;

const CACHE_LINE_BYTES: usize = 64;

/// The bits of an f16 that receive the sign, exponent and mantissa of an e4m3 value.
pub(super) const E4M3_FIELDS: i16 = 0xbf80_u16 as i16;

pub(super) type Floats<S> = <<S as Intrinsics>::Simd as Simd>::f32s;
pub(super) type Words<S> = <<S as Intrinsics>::Simd as Simd>::u32s;
pub(super) type Mask<S> = <<S as Intrinsics>::Simd as Simd>::m32s;

/// Proof that the CPU has an instruction set: pulp's operations, and the few that it lacks.
///
/// The defaults are portable. Slices given to the conversions are one vector long.
pub(in crate::cpu) trait Intrinsics: Copy + Send + Sync {
    type Simd: Simd;
    const LANES: usize = Self::Simd::F32_LANES;
    /// Whether there are 32 vector registers rather than 16, which sets the size of register tiles.
    const MANY_REGISTERS: bool = Self::Simd::REGISTER_COUNT >= 32;
    /// Whether a fused multiply-add is one instruction rather than a library call.
    const HAS_FMA: bool = true;

    fn simd(self) -> Self::Simd;

    /// See `vectorized!`.
    #[inline(never)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    /// Where each vector starts in a row of `len` elements.
    #[inline(always)]
    fn steps(self, len: usize) -> StepBy<Range<usize>> {
        (0..len).step_by(Self::LANES)
    }

    /// Asks for a line to be brought into the L2 cache. Any address will do: it is only a hint.
    #[inline(always)]
    fn prefetch_line(self, _address: *const u8) {}

    /// The same for all of `data`.
    #[inline(always)]
    fn prefetch<T>(self, data: &[T]) {
        for line in data.chunks(CACHE_LINE_BYTES / size_of::<T>()) {
            self.prefetch_line(line.as_ptr().cast());
        }
    }

    #[inline(always)]
    fn extend_halves(self, source: &[u16]) -> Words<Self> {
        let mut words = [Words::<Self>::zeroed()];
        for (word, &half) in cast_slice_mut::<_, u32>(&mut words).iter_mut().zip(source) {
            *word = half.into();
        }
        words[0]
    }

    /// Stores words that are below 2^16.
    #[inline(always)]
    fn truncate_words(self, words: Words<Self>, target: &mut [u16]) {
        for (half, &word) in target.iter_mut().zip(cast_slice::<_, u32>(&[words])) {
            *half = word as u16;
        }
    }

    #[inline(always)]
    fn widen_f16(self, source: &[f16]) -> Floats<Self> {
        let mut lanes = [Floats::<Self>::zeroed()];
        source.convert_to_f32_slice(cast_slice_mut(&mut lanes));
        lanes[0]
    }

    /// Moves the fields of each e4m3 value into those of an f16, whose subnormals convert at full speed.
    #[inline(always)]
    fn widen_e4m3(self, codes: &[u8]) -> Floats<Self> {
        let mut halves = [f16::ZERO; MAX_LANES];
        for (half, &code) in halves.iter_mut().zip(codes) {
            *half = f16::from_bits((i16::from(code as i8) << 7 & E4M3_FIELDS) as u16);
        }
        self.widen_f16(&halves[..Self::LANES])
    }

    #[inline(always)]
    fn narrow_f16(self, lanes: Floats<Self>, target: &mut [f16]) {
        target.convert_from_f32_slice(cast_slice(&[lanes]));
    }

    #[inline(always)]
    fn even_lanes(self, vectors: [Floats<Self>; 2]) -> Floats<Self> {
        let mut lanes = [Floats::<Self>::zeroed()];
        for (lane, pair) in
            cast_slice_mut::<_, f32>(&mut lanes).iter_mut().zip(cast_slice::<_, [f32; 2]>(&vectors))
        {
            *lane = pair[0];
        }
        lanes[0]
    }

    /// Bit `i` says whether lane `i` is set.
    #[inline(always)]
    fn mask_bits(self, mask: Mask<Self>) -> u32 {
        let simd = self.simd();
        let flags = [simd.select_u32s(mask, simd.splat_u32s(1), simd.splat_u32s(0))];
        cast_slice::<_, u32>(&flags).iter().rev().fold(0, |bits, flag| bits << 1 | flag)
    }
}

/// Four lanes in plain Rust.
impl Intrinsics for pulp::Scalar128b {
    type Simd = Self;
    const HAS_FMA: bool = false;

    #[inline(always)]
    fn simd(self) -> Self {
        self
    }
}

/// NEON is part of every AArch64 target, so the portable defaults compile to it.
#[cfg(target_arch = "aarch64")]
impl Intrinsics for pulp::aarch64::Neon {
    type Simd = Self;

    #[inline(always)]
    fn simd(self) -> Self {
        self
    }
}
