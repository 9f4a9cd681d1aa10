//! A vector of float32 with the usual operators.

use std::ops::{Add, Div, Mul, Neg, Sub};

use bytemuck::{Pod, cast};
use pulp::Simd;

use super::Element;
use super::intrinsics::{Floats, Intrinsics, MAX_LANES, Mask};

/// An instruction set, with the constructors of its vectors.
pub(in crate::cpu) trait Isa: Intrinsics {
    #[inline(always)]
    fn splat(self, value: f32) -> Vector<Self> {
        Vector::new(self, self.simd().splat_f32s(value))
    }

    /// A vector in which the two values alternate.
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

    /// Loads one vector of finite e4m3 values. They come out too small by `E4M3_FACTOR`.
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
}

impl<S: Intrinsics> Isa for S {}

#[cold]
fn zero_padded<T: Pod>(source: &[T]) -> [T; MAX_LANES] {
    let mut padded = [T::zeroed(); MAX_LANES];
    padded[..source.len()].copy_from_slice(source);
    padded
}

/// `S::LANES` float32 values.
#[derive(Clone, Copy)]
pub(in crate::cpu) struct Vector<S: Isa> {
    pub(super) isa: S,
    lanes: Floats<S>,
}

/// The outcome of a comparison in each lane. One with NaN is false.
#[derive(Clone, Copy)]
pub(in crate::cpu) struct Condition<S: Isa> {
    isa: S,
    mask: Mask<S>,
}

impl<S: Isa> Condition<S> {
    #[inline(always)]
    pub fn select(self, if_true: Vector<S>, if_false: Vector<S>) -> Vector<S> {
        if_true.with(self.isa.simd().select_f32s(self.mask, if_true.lanes, if_false.lanes))
    }

    /// Bit `i` is lane `i`.
    #[inline(always)]
    pub fn bits(self) -> u32 {
        self.isa.mask_bits(self.mask)
    }
}

impl<S: Isa> Vector<S> {
    #[inline(always)]
    fn new(isa: S, lanes: Floats<S>) -> Self {
        Self { isa, lanes }
    }

    #[inline(always)]
    fn with(self, lanes: Floats<S>) -> Self {
        Self { lanes, ..self }
    }

    /// Rounds the lanes into the start of `target`: as many as fit.
    #[inline(always)]
    pub fn store<T: Element>(self, target: &mut [T]) {
        if let Some(whole) = target.get_mut(..S::LANES) {
            T::narrow(self.isa, self.lanes, whole);
        } else {
            let mut padded = [T::zeroed(); MAX_LANES];
            T::narrow(self.isa, self.lanes, &mut padded[..S::LANES]);
            copy_start(&padded, target);
        }
    }

    /// Adds the lanes to the start of `target`.
    #[inline(always)]
    pub fn add_to(self, target: &mut [f32]) {
        (self.isa.load(target) + self).store(target);
    }

    /// `self · factor + addend`, fused where the CPU can.
    #[inline(always)]
    pub fn mul_add(self, factor: Self, addend: Self) -> Self {
        if S::HAS_FMA {
            self.with(self.isa.simd().mul_add_f32s(self.lanes, factor.lanes, addend.lanes))
        } else {
            self * factor + addend
        }
    }

    /// With a NaN, either operand may come back.
    #[inline(always)]
    pub fn max(self, other: Self) -> Self {
        self.with(self.isa.simd().max_f32s(self.lanes, other.lanes))
    }

    /// With a NaN, either operand may come back.
    #[inline(always)]
    pub fn min(self, other: Self) -> Self {
        self.with(self.isa.simd().min_f32s(self.lanes, other.lanes))
    }

    #[inline(always)]
    pub fn abs(self) -> Self {
        self.with(self.isa.simd().abs_f32s(self.lanes))
    }

    #[inline(always)]
    pub fn sqrt(self) -> Self {
        self.with(self.isa.simd().sqrt_f32s(self.lanes))
    }

    #[inline(always)]
    pub fn below(self, other: Self) -> Condition<S> {
        Condition { isa: self.isa, mask: self.isa.simd().less_than_f32s(self.lanes, other.lanes) }
    }

    #[inline(always)]
    pub fn at_most(self, other: Self) -> Condition<S> {
        Condition { isa: self.isa, mask: self.isa.simd().less_than_or_equal_f32s(self.lanes, other.lanes) }
    }

    /// Keeps the first `count` lanes, and sets the rest to `fill`.
    #[inline(always)]
    pub fn first(self, count: usize, fill: f32) -> Self {
        if count >= S::LANES { self } else { self.lanes_below(count).select(self, self.isa.splat(fill)) }
    }

    /// Sets the first `count` lanes to `fill`, and keeps the rest.
    #[inline(always)]
    pub fn without_first(self, count: usize, fill: f32) -> Self {
        if count == 0 { self } else { self.lanes_below(count).select(self.isa.splat(fill), self) }
    }

    #[inline(always)]
    fn lanes_below(self, count: usize) -> Condition<S> {
        const LANE: [f32; MAX_LANES] = [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];
        self.isa.load(&LANE).below(self.isa.splat(count as f32))
    }

    /// Exchanges lanes `2i` and `2i + 1`.
    #[inline(always)]
    pub fn swap_pairs(self) -> Self {
        self.with(cast(self.isa.simd().swap_re_im_c32s(cast(self.lanes))))
    }

    /// Lane `i` is the sum of lanes `2i` and `2i + 1`, counted through both vectors.
    #[inline(always)]
    pub fn sums_of_pairs([low, high]: [Self; 2]) -> Self {
        low.with(low.isa.even_lanes([(low + low.swap_pairs()).lanes, (high + high.swap_pairs()).lanes]))
    }

    /// Shifts each lane's bit pattern.
    #[inline(always)]
    pub(super) fn shift_left(self, bits: u32) -> Self {
        let simd = self.isa.simd();
        self.with(cast(simd.wrapping_dyn_shl_u32s(cast(self.lanes), simd.splat_u32s(bits))))
    }

    #[inline(always)]
    pub fn sum(self) -> f32 {
        self.isa.simd().reduce_sum_f32s(self.lanes)
    }

    #[inline(always)]
    pub fn largest(self) -> f32 {
        self.isa.simd().reduce_max_f32s(self.lanes)
    }
}

#[cold]
fn copy_start<T: Copy>(source: &[T; MAX_LANES], target: &mut [T]) {
    target.copy_from_slice(&source[..target.len()]);
}

/// Implements an operator between vectors, and with a scalar on the right.
macro_rules! operator {
    ($trait:ident, $method:ident, $operation:ident) => {
        impl<S: Isa> $trait for Vector<S> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                self.with(self.isa.simd().$operation(self.lanes, other.lanes))
            }
        }

        impl<S: Isa> $trait<f32> for Vector<S> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: f32) -> Self {
                self.$method(self.isa.splat(other))
            }
        }
    };
}

operator!(Add, add, add_f32s);
operator!(Sub, sub, sub_f32s);
operator!(Mul, mul, mul_f32s);
operator!(Div, div, div_f32s);

impl<S: Isa> Neg for Vector<S> {
    type Output = Self;

    #[inline(always)]
    fn neg(self) -> Self {
        self.with(self.isa.simd().neg_f32s(self.lanes))
    }
}
