//! Binary floating-point formats narrower than `f64`, with one correctly rounded conversion.

/// What the all-ones exponent encodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Specials {
    /// Infinities and NaNs, as in IEEE 754.
    Ieee,
    /// Ordinary numbers, except that the all-ones mantissa is NaN.
    NanOnly,
    /// Ordinary numbers.
    None,
}

/// A signed binary format with subnormals.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FloatFormat {
    exponent_bits: u32,
    mantissa_bits: u32,
    specials: Specials,
}

/// An exponent above those of every format, at which no step of a conversion overflows `f64`.
const BEYOND_RANGE: i32 = 900;

#[inline(always)]
fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

impl FloatFormat {
    /// IEEE single precision.
    pub const F32: Self = Self { exponent_bits: 8, mantissa_bits: 23, specials: Specials::Ieee };
    /// IEEE half precision.
    pub const F16: Self = Self { exponent_bits: 5, mantissa_bits: 10, specials: Specials::Ieee };
    /// bfloat16.
    pub const BF16: Self = Self { exponent_bits: 8, mantissa_bits: 7, specials: Specials::Ieee };
    /// FP8 with infinities; the largest value is 57344.
    pub const E5M2: Self = Self { exponent_bits: 5, mantissa_bits: 2, specials: Specials::Ieee };
    /// FP8 `e4m3fn`; the largest value is 448.
    pub const E4M3: Self = Self { exponent_bits: 4, mantissa_bits: 3, specials: Specials::NanOnly };
    /// FP4; the largest value is 6.
    pub const E2M1: Self = Self { exponent_bits: 2, mantissa_bits: 1, specials: Specials::None };
    /// FP6 with the range of FP4. It has no infinity or NaN.
    pub const E2M3: Self = Self { exponent_bits: 2, mantissa_bits: 3, specials: Specials::None };
    /// FP6 with a wider range. It has no infinity or NaN.
    pub const E3M2: Self = Self { exponent_bits: 3, mantissa_bits: 2, specials: Specials::None };

    #[inline(always)]
    fn least_exponent(self) -> i32 {
        2 - (1 << (self.exponent_bits - 1))
    }

    #[inline(always)]
    fn sign_bit(self) -> u32 {
        1 << (self.exponent_bits + self.mantissa_bits)
    }

    #[inline(always)]
    fn largest_code(self) -> u32 {
        match self.specials {
            Specials::Ieee => self.sign_bit() - (1 << self.mantissa_bits) - 1,
            Specials::NanOnly => self.sign_bit() - 2,
            Specials::None => self.sign_bit() - 1,
        }
    }

    /// The largest power of two that is at most `|value|`, clamped below to the least normal number and above to
    /// `2^BEYOND_RANGE`.
    #[inline(always)]
    fn binade(self, value: f64) -> f64 {
        let own = f64::from_bits(value.to_bits() & f64::INFINITY.to_bits());
        let least = power_of_two(self.least_exponent());
        let most = power_of_two(BEYOND_RANGE);
        // Unlike `clamp`, these are one instruction each.
        let own = if own > least { own } else { least };
        if own < most { own } else { most }
    }

    /// A magic number whose float64 ulp is this format's ulp at `value`. Adding it rounds a magnitude.
    #[inline(always)]
    fn magic_number(self, value: f64) -> f64 {
        self.binade(value) * power_of_two(52 - self.mantissa_bits as i32)
    }

    /// The largest finite value.
    #[inline(always)]
    pub fn largest(self) -> f64 {
        self.decode(self.largest_code())
    }

    /// The distance from 1 to the next value.
    #[inline(always)]
    pub fn epsilon(self) -> f64 {
        power_of_two(-(self.mantissa_bits as i32))
    }

    /// The spacing of this format's values around `value`.
    #[inline(always)]
    pub fn ulp(self, value: f64) -> f64 {
        self.binade(value) * self.epsilon()
    }

    /// The value of `code`.
    #[inline(always)]
    pub fn decode(self, code: u32) -> f64 {
        let unsigned = code & (self.sign_bit() - 1);
        let magnitude = if unsigned <= self.largest_code() {
            // Subnormals and the first normal binade share one spacing.
            let binade = (unsigned >> self.mantissa_bits).saturating_sub(1);
            let steps = unsigned - (binade << self.mantissa_bits);
            f64::from(steps) * power_of_two(binade as i32 + self.least_exponent() - self.mantissa_bits as i32)
        } else if self.specials == Specials::Ieee && unsigned == self.largest_code() + 1 {
            f64::INFINITY
        } else {
            f64::NAN
        };
        if code & self.sign_bit() == 0 { magnitude } else { -magnitude }
    }

    /// The nearest code, ties to even. Overflow gives infinity, or else NaN, or else the largest value.
    #[inline(always)]
    pub fn encode(self, value: f64) -> u32 {
        let sign = if value.is_sign_negative() { self.sign_bit() } else { 0 };
        let all_ones = self.sign_bit() - 1;
        if value.is_nan() {
            return sign | all_ones;
        }
        let binade = (self.binade(value).to_bits() - power_of_two(self.least_exponent()).to_bits()) >> 52;
        let magic = self.magic_number(value);
        let steps = (value.abs() + magic).to_bits() - magic.to_bits();
        let overflow = (self.largest_code() + 1).min(all_ones);
        sign | ((binade << self.mantissa_bits) + steps).min(overflow.into()) as u32
    }

    /// The nearest value of this format.
    #[inline(always)]
    pub fn round(self, value: f64) -> f64 {
        let magic = self.magic_number(value);
        let magnitude = value.abs() + magic - magic;
        if magnitude <= self.largest() { magnitude.copysign(value) } else { self.decode(self.encode(value)) }
    }
}
