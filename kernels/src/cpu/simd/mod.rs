//! Instruction sets, chosen at run time, and vectors of float32 on them.
//!
//! Vector code is compiled for an instruction set by being inlined into [`vectorized!`]. So every function that touches
//! a [`Vector`] is `#[inline(always)]`, and uses plain loops where a closure might not be inlined.

mod element;
mod intrinsics;
mod math;
#[cfg(test)]
mod tests;
mod vector;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::ops::{Deref, DerefMut};

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};

#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
use super::bf16::Amx;
#[cfg(target_arch = "x86_64")]
use super::bf16::Avx512Bf16;
use super::bf16::{Bf16Unit, Pair, Portable};
pub(super) use element::Element;
pub(super) use intrinsics::{E4M3_FACTOR, MAX_LANES};
pub(super) use vector::{Isa, Vector};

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

/// Runs the body with the range of each vector in a row. The body is duplicated, so that whole vectors need no length
/// checks.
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

/// Prefetches a region, one cache line in each iteration of a loop. A burst would occupy the line fill buffers that the
/// loop's own loads need.
#[derive(Clone, Copy)]
pub(super) struct Lookahead {
    next: *const u8,
    step: usize,
}

impl Lookahead {
    pub fn new<T>(data: &[T], iterations: usize) -> Self {
        Self { next: data.as_ptr().cast(), step: size_of_val(data).div_ceil(iterations.max(1)) }
    }

    #[inline(always)]
    pub fn advance(&mut self, isa: impl Isa) {
        isa.prefetch_line(self.next);
        self.next = self.next.wrapping_add(self.step);
    }
}

/// An instruction set that this CPU has.
#[derive(Clone, Copy)]
#[allow(missing_docs, reason = "the variants are named after their instruction sets")]
pub enum InstructionSet {
    #[cfg(target_arch = "x86_64")]
    Avx512(pulp::x86::V4, Option<&'static dyn Bf16Unit>),
    #[cfg(target_arch = "x86_64")]
    Avx2(x86::Avx2),
    #[cfg(target_arch = "aarch64")]
    Neon(pulp::aarch64::Neon),
    Portable(pulp::Scalar128b, Option<&'static dyn Bf16Unit>),
}

impl InstructionSet {
    /// All that this CPU has, the fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        #[cfg(target_arch = "x86_64")]
        let avx512 =
            |unit: Option<&'static dyn Bf16Unit>| Some(Self::Avx512(pulp::x86::V4::try_new()?, unit));
        #[cfg(target_arch = "x86_64")]
        let dot_products = Avx512Bf16::detect().and_then(|unit| avx512(Some(unit)));
        let levels = [
            #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
            Amx::detect().and_then(|unit| avx512(Some(unit))),
            #[cfg(target_arch = "x86_64")]
            dot_products.filter(|_| Avx512Bf16::outruns_float32()),
            #[cfg(target_arch = "x86_64")]
            avx512(None),
            #[cfg(target_arch = "x86_64")]
            dot_products.filter(|_| !Avx512Bf16::outruns_float32()),
            #[cfg(target_arch = "x86_64")]
            x86::Avx2::detect().map(Self::Avx2),
            #[cfg(target_arch = "aarch64")]
            pulp::aarch64::Neon::try_new().map(Self::Neon),
            Some(Self::Portable(pulp::Scalar128b, None)),
            Some(Self::Portable(pulp::Scalar128b, Some(&Portable))),
        ];
        levels.into_iter().flatten()
    }

    pub(super) fn best() -> Self {
        Self::available().next().unwrap_or(Self::Portable(pulp::Scalar128b, None))
    }

    pub(super) fn bf16_unit(self) -> Option<&'static dyn Bf16Unit> {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_, unit) => unit,
            Self::Portable(_, unit) => unit,
            #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
            _ => None,
        }
    }

    /// `AMX`, `AVX-512 BF16`, `AVX-512`, `AVX2`, `NEON`, `portable` or `portable BF16`.
    pub fn name(self) -> &'static str {
        let vectors = match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(..) => "AVX-512",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "AVX2",
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_) => "NEON",
            Self::Portable(..) => "portable",
        };
        self.bf16_unit().map_or(vectors, Bf16Unit::name)
    }
}

/// Evaluates the expression with `$isa` bound to the [`Isa`] of an [`InstructionSet`]. It is compiled once for each.
macro_rules! with_isa {
    ($set:expr, |$isa:ident| $body:expr) => {
        match $set {
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512($isa, _) => $body,
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx2($isa) => $body,
            #[cfg(target_arch = "aarch64")]
            InstructionSet::Neon($isa) => $body,
            InstructionSet::Portable($isa, _) => $body,
        }
    };
}
pub(super) use with_isa;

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

    /// The same memory, with a pair of bf16 values in place of each float32.
    pub fn pairs(&self) -> &[Pair] {
        cast_slice(&self.0)
    }

    pub fn pairs_mut(&mut self) -> &mut [Pair] {
        cast_slice_mut(&mut self.0)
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
