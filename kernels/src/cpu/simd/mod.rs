//! Instruction sets, chosen at run time, and vectors of float32 on them.
//!
//! Vector code gets its instruction set by being inlined into [`vectorized!`]. So every function that touches a
//! [`Vector`] is `#[inline(always)]`, and uses plain loops where a closure might be left out of line.

mod element;
mod math;
#[cfg(test)]
mod tests;
mod vector;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::iter::StepBy;
use std::ops::{Deref, DerefMut, Range};

use bytemuck::{Pod, Zeroable, cast, cast_slice, cast_slice_mut};
use half::f16;
use half::slice::HalfFloatSliceExt;
use pulp::Simd;

pub(super) use element::Element;
pub(super) use vector::Vector;

/// The lanes of the widest vector. Every other width divides it.
pub(super) const MAX_LANES: usize = 16;

/// How much too small [`Isa::load_e4m3`] leaves its values: the difference of the exponents' biases.
pub(super) const E4M3_FACTOR: f32 = 256.0;

/// Where an f16 takes a code's sign, and its exponent and fraction.
const E4M3_FIELDS: i16 = 0xbf80_u16 as i16;

type Floats<S> = <<S as Isa>::Simd as Simd>::f32s;
type Words<S> = <<S as Isa>::Simd as Simd>::u32s;
type Mask<S> = <<S as Isa>::Simd as Simd>::m32s;

/// Evaluates the expression in a function of its own, compiled for the instruction set.
macro_rules! vectorized {
    ($isa:expr, $body:expr) => {
        $isa.enter(
            #[inline(always)]
            || $body,
        )
    };
}
pub(super) use vectorized;

/// Runs the body with the range of each vector in a row. Whole vectors get a copy of their own, which has no tests
/// of their length.
macro_rules! for_vectors {
    ($lanes:ident in $len:expr, $body:block) => {
        let len = $len;
        for step in 0..len / S::LANES {
            let $lanes = || step * S::LANES..(step + 1) * S::LANES;
            $body
        }
        if !len.is_multiple_of(S::LANES) {
            let $lanes = || len - len % S::LANES..len;
            $body
        }
    };
}
pub(super) use for_vectors;

/// Proof that the processor has an instruction set: pulp's operations, and the few that it lacks.
///
/// The defaults are portable. Slices given to the conversions are one vector long.
pub(super) trait Isa: Copy + Send + Sync {
    type Simd: Simd;
    const LANES: usize = Self::Simd::F32_LANES;
    /// Whether there are 32 vector registers rather than 16, which sets the size of register tiles.
    const MANY_REGISTERS: bool = Self::Simd::REGISTER_COUNT >= 32;
    /// Whether a fused multiply-add is one instruction rather than a library call.
    const HAS_FMA: bool = true;

    fn simd(self) -> Self::Simd;

    /// See [`vectorized!`].
    #[inline(never)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Vector<Self> {
        Vector::new(self, self.simd().splat_f32s(value))
    }

    /// The two values in turn.
    #[inline(always)]
    fn splat_pair(self, values: [f32; 2]) -> Vector<Self> {
        Vector::new(self, cast(self.simd().splat_f64s(cast(values))))
    }

    /// The first elements of `source`; zeros follow if it is shorter than a vector.
    #[inline(always)]
    fn load<T: Element>(self, source: &[T]) -> Vector<Self> {
        let lanes = match source.get(..Self::LANES) {
            Some(whole) => T::widen(self, whole),
            None => T::widen(self, &zero_padded(source)[..Self::LANES]),
        };
        Vector::new(self, lanes)
    }

    /// The first finite e4m3 codes of `codes`, divided by [`E4M3_FACTOR`].
    #[inline(always)]
    fn load_e4m3(self, codes: &[u8]) -> Vector<Self> {
        Vector::new(self, self.widen_e4m3(&codes[..Self::LANES]))
    }

    /// The first `N` vectors of `source`.
    #[inline(always)]
    fn load_several<const N: usize>(self, source: &[f32]) -> [Vector<Self>; N] {
        let mut vectors = [self.splat(0.0); N];
        for (index, vector) in vectors.iter_mut().enumerate() {
            *vector = self.load(&source[index * Self::LANES..][..Self::LANES]);
        }
        vectors
    }

    /// Where each vector starts in a row of `len` elements.
    #[inline(always)]
    fn steps(self, len: usize) -> StepBy<Range<usize>> {
        (0..len).step_by(Self::LANES)
    }

    /// Asks for a line to be brought into the second-level cache. Any address will do: it is only a hint.
    #[inline(always)]
    fn prefetch_line(self, _address: *const u8) {}

    /// The same for all of `data`.
    #[inline(always)]
    fn prefetch<T>(self, data: &[T]) {
        for line in data.chunks(size_of::<CacheLine>() / size_of::<T>()) {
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

    /// Moves each code's fields into those of an f16, whose subnormals cost nothing to widen.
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

    /// Exchanges lanes `2i` and `2i + 1`.
    #[inline(always)]
    fn swap_pairs(self, lanes: Floats<Self>) -> Floats<Self> {
        let mut lanes = [lanes];
        for pair in cast_slice_mut::<_, [f32; 2]>(&mut lanes) {
            pair.swap(0, 1);
        }
        lanes[0]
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

/// Memory that is prefetched a line in each turn of a loop. A burst would fill the buffers that the loop's own loads
/// wait for.
#[derive(Clone, Copy)]
pub(super) struct Lookahead {
    next: *const u8,
    step: usize,
}

impl Lookahead {
    pub fn new<T>(data: &[T], turns: usize) -> Self {
        Self { next: data.as_ptr().cast(), step: size_of_val(data).div_ceil(turns.max(1)) }
    }

    #[inline(always)]
    pub fn advance(&mut self, isa: impl Isa) {
        isa.prefetch_line(self.next);
        self.next = self.next.wrapping_add(self.step);
    }
}

#[cold]
fn zero_padded<T: Pod>(source: &[T]) -> [T; MAX_LANES] {
    let mut padded = [T::zeroed(); MAX_LANES];
    padded[..source.len()].copy_from_slice(source);
    padded
}

/// Four lanes in plain Rust.
impl Isa for pulp::Scalar128b {
    type Simd = Self;
    const HAS_FMA: bool = false;

    #[inline(always)]
    fn simd(self) -> Self {
        self
    }
}

/// NEON is part of every AArch64 target, so the portable defaults compile to it.
#[cfg(target_arch = "aarch64")]
impl Isa for pulp::aarch64::Neon {
    type Simd = Self;

    #[inline(always)]
    fn simd(self) -> Self {
        self
    }
}

/// Work that can run on any instruction set.
pub(super) trait WithIsa {
    type Output;

    fn with<S: Isa>(self, isa: S) -> Self::Output;
}

/// An instruction set that this processor has.
#[derive(Clone, Copy)]
pub(super) enum Level {
    #[cfg(target_arch = "x86_64")]
    Avx512(pulp::x86::V4),
    #[cfg(target_arch = "x86_64")]
    Avx2(x86::Avx2),
    #[cfg(target_arch = "aarch64")]
    Neon(pulp::aarch64::Neon),
    Portable,
}

impl Level {
    /// The fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        let levels = [
            #[cfg(target_arch = "x86_64")]
            pulp::x86::V4::try_new().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            x86::Avx2::detect().map(Self::Avx2),
            #[cfg(target_arch = "aarch64")]
            pulp::aarch64::Neon::try_new().map(Self::Neon),
            Some(Self::Portable),
        ];
        levels.into_iter().flatten()
    }

    pub fn best() -> Self {
        Self::available().next().unwrap_or(Self::Portable)
    }

    pub fn name(self) -> &'static str {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => "AVX-512",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "AVX2",
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_) => "NEON",
            Self::Portable => "portable",
        }
    }

    pub fn dispatch<W: WithIsa>(self, work: W) -> W::Output {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(isa) => work.with(isa),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(isa) => work.with(isa),
            #[cfg(target_arch = "aarch64")]
            Self::Neon(isa) => work.with(isa),
            Self::Portable => work.with(pulp::Scalar128b),
        }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct CacheLine([f32; MAX_LANES]);

/// Zeroed working memory that starts on a cache line, so that no vector straddles two.
pub(super) struct Scratch(Vec<CacheLine>);

impl Scratch {
    /// Room for `len` values, rounded up to a multiple of [`MAX_LANES`].
    pub fn new(len: usize) -> Self {
        Self(vec![CacheLine::zeroed(); len.div_ceil(MAX_LANES)])
    }
}

impl Deref for Scratch {
    type Target = [f32];

    #[inline(always)]
    fn deref(&self) -> &[f32] {
        cast_slice(&self.0)
    }
}

impl DerefMut for Scratch {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [f32] {
        cast_slice_mut(&mut self.0)
    }
}
