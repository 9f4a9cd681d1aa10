//! Elementary functions on vectors.

use std::f32::consts::LOG2_E;

use super::{Isa, Vector};

/// Adding 1.5 · 2^23 rounds to an integer, and leaves it in the low bits.
const ROUNDER: f32 = 12_582_912.0;
/// ln 2 in two parts. The first has nine bits, so its product with an exponent is exact.
const LN_2_HIGH: f32 = 355.0 / 512.0;
const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
/// Taylor series of e^r. The first term left out is below 2^-27 for |r| ≤ ln 2 / 2.
const EXP_SERIES: [f32; 8] = [1., 1., 1. / 2., 1. / 6., 1. / 24., 1. / 120., 1. / 720., 1. / 5040.];
/// Series of atanh(s) / s in s². The first term left out is below 2^-29 for s ≤ 1/3.
const ATANH_SERIES: [f32; 8] = [1., 1. / 3., 1. / 5., 1. / 7., 1. / 9., 1. / 11., 1. / 13., 1. / 15.];

impl<S: Isa> Vector<S> {
    /// `Σ coefficients[i] · self^i`.
    #[inline(always)]
    pub fn polynomial<const N: usize>(self, coefficients: [f32; N]) -> Self {
        let mut value = self.isa.splat(coefficients[N - 1]);
        for &coefficient in coefficients[..N - 1].iter().rev() {
            value = value.mul_add(self, self.isa.splat(coefficient));
        }
        value
    }

    /// e^x within 2 ulp, subnormal results included.
    #[inline(always)]
    pub fn exp(self) -> Self {
        // Beyond these the result is 0 or infinity. Comparing, unlike `max`, lets NaN through.
        let low = self.isa.splat(-105.0);
        let high = self.isa.splat(89.0);
        let (exponent, mantissa) =
            self.below(low).select(low, high.below(self).select(high, self)).exp_parts();
        // In two factors, since 2^exponent alone may be out of range.
        let half = (exponent * 0.5 + ROUNDER) - ROUNDER;
        mantissa * half.power_of_two() * (exponent - half).power_of_two()
    }

    /// e^x for x ≤ 0, but 0 below 2^-125: a subnormal weight would slow every multiplication that it enters.
    #[inline(always)]
    pub fn softmax_weight(self) -> Self {
        let zero = self.isa.splat(0.0);
        let vanishes = self.below(self.isa.splat(-86.7));
        let (exponent, mantissa) = vanishes.select(zero, self).exp_parts();
        vanishes.select(zero, mantissa * exponent.power_of_two())
    }

    /// The logistic function, with no overflow on either side.
    #[inline(always)]
    pub fn sigmoid(self) -> Self {
        let small = (-self.abs()).exp();
        self.below(self.isa.splat(0.0)).select(small, self.isa.splat(1.0)) / (small + 1.0)
    }

    /// `sqrt(ln(1 + e^x))`, accurate even where e^x overflows or underflows.
    #[inline(always)]
    pub fn sqrt_softplus(self) -> Self {
        let root = (self.abs() * -0.5).exp();
        let small = root * root;
        // ln(1 + t) = 2 atanh(t / (2 + t)), so `ratio` is ln(1 + small) / small.
        let reciprocal = self.isa.splat(1.0) / (small + 2.0);
        let argument = small * reciprocal;
        let ratio = (argument * argument).polynomial(ATANH_SERIES) * (reciprocal + reciprocal);
        let negative = self.below(self.isa.splat(0.0));
        negative.select(ratio, small.mul_add(ratio, self)).sqrt() * negative.select(root, self.isa.splat(1.0))
    }

    /// An integer `n` and `m` near 1 with `e^x = m · 2^n`.
    #[inline(always)]
    fn exp_parts(self) -> (Self, Self) {
        let exponent = self.mul_add(self.isa.splat(LOG2_E), self.isa.splat(ROUNDER)) - ROUNDER;
        let rest = exponent.mul_add(self.isa.splat(-LN_2_HIGH), self);
        (exponent, exponent.mul_add(self.isa.splat(-LN_2_LOW), rest).polynomial(EXP_SERIES))
    }

    /// 2^n for an integer `n` from -126 to 127.
    #[inline(always)]
    fn power_of_two(self) -> Self {
        (self + (ROUNDER + 127.0)).shift_left(f32::MANTISSA_DIGITS - 1)
    }
}
