//! A warp's registers: 32 lanes side by side, so that one instruction is one vectorised loop.

use std::array::from_fn;

use crate::simd;
use crate::syntax::Type;

pub(crate) const LANES: usize = 32;

/// A set of lanes, one bit each.
pub(crate) type Mask = u32;

/// The members of a bit set, lowest first.
#[inline(always)]
pub(crate) fn members(mut set: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let member = (set != 0).then(|| set.trailing_zeros() as usize % LANES)?;
        set &= set - 1;
        Some(member)
    })
}

/// A 32-bit register. A 64-bit value takes this slot and the next; a narrower one leaves the high bits
/// arbitrary; a predicate is 0 or 1. Literals and special registers have slots too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Slot(pub u32);

impl Slot {
    #[inline(always)]
    pub fn high(self) -> Self {
        Self(self.0 + 1)
    }
}

/// A slot, with how an instruction reads or writes it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place {
    pub slot: Slot,
    pub element: Type,
    /// Whether the register has 64 bits. Loads and conversions may name one that is wider than their type.
    pub wide: bool,
    /// For a predicate written `!p`.
    pub negated: bool,
}

/// Work on registers alone, for the given lanes.
pub(crate) type Computation = Box<dyn Fn(&mut Registers, Mask) + Send + Sync>;

pub(crate) struct Registers(Vec<[u32; LANES]>);

impl Registers {
    /// What an unwritten register holds: a NaN in every float format.
    pub const POISON: u32 = u32::MAX;

    pub fn new(slots: u32) -> Self {
        Self(vec![[Self::POISON; LANES]; slots as usize])
    }

    #[inline(always)]
    pub fn get(&self, slot: Slot) -> &[u32; LANES] {
        &self.0[slot.0 as usize]
    }

    #[inline(always)]
    pub fn set(&mut self, slot: Slot, values: &[u32; LANES], lanes: Mask) {
        let register = &mut self.0[slot.0 as usize];
        if lanes == Mask::MAX {
            *register = *values;
        } else {
            for (lane, (old, new)) in register.iter_mut().zip(values).enumerate() {
                *old = if lanes & (1 << lane) != 0 { *new } else { *old };
            }
        }
    }

    /// The register's bits, of which only as many as the place's type has are meaningful.
    #[inline(always)]
    pub fn read(&self, place: Place) -> [u64; LANES] {
        let low = self.get(place.slot);
        if place.element.bits == 64 {
            let high = self.get(place.slot.high());
            from_fn(|lane| u64::from(high[lane]) << 32 | u64::from(low[lane]))
        } else {
            from_fn(|lane| (low[lane] ^ u32::from(place.negated)).into())
        }
    }

    /// Writes the bits that the place's type has, extended to the register's width.
    #[inline(always)]
    pub fn write(&mut self, place: Place, values: &[u64; LANES], lanes: Mask) {
        let extended: [u64; LANES] = from_fn(|lane| place.element.wrap(values[lane]) as u64);
        self.set(place.slot, &from_fn(|lane| extended[lane] as u32), lanes);
        if place.wide {
            self.set(place.slot.high(), &from_fn(|lane| (extended[lane] >> 32) as u32), lanes);
        }
    }

    /// The lanes in which a predicate holds.
    #[inline(always)]
    pub fn mask(&self, predicate: Place) -> Mask {
        let bit = |(lane, value): (usize, &u32)| (value & 1).wrapping_neg() & (1 << lane);
        let mask = self.get(predicate.slot).iter().enumerate().map(bit).fold(0, |mask, bit| mask | bit);
        if predicate.negated { !mask } else { mask }
    }
}

/// A host type that lanes are computed in.
pub(crate) trait Word: Copy + Default + 'static {
    const WIDE: bool = size_of::<Self>() == 8;
    fn from_register(bits: u64) -> Self;
    fn to_register(self) -> u64;
}

macro_rules! words {
    ($($word:ty: $from:expr, $to:expr;)*) => {$(
        impl Word for $word {
            #[inline(always)]
            fn from_register(bits: u64) -> Self {
                $from(bits)
            }

            #[inline(always)]
            fn to_register(self) -> u64 {
                $to(self)
            }
        }
    )*};
}

words! {
    bool: |bits| bits & 1 == 1, u64::from;
    u16: |bits| bits as u16, u64::from;
    u32: |bits| bits as u32, u64::from;
    u64: |bits| bits, |word| word;
    i16: |bits| bits as i16, |word| word as u64;
    i32: |bits| bits as i32, |word| word as u64;
    i64: |bits| bits as i64, |word| word as u64;
    f32: |bits| f32::from_bits(bits as u32), |word: f32| if word.is_nan() { 0x7fff_ffff } else { word.to_bits().into() };
    f64: f64::from_bits, |word: f64| if word.is_nan() { u64::MAX >> 1 } else { word.to_bits() };
}

/// The fast way to compute: `function` is compiled into a loop over lanes, for each instruction set.
/// A function of fewer inputs repeats one, and ignores it.
pub(crate) fn vectorized<A: Word, B: Word, C: Word, D: Word>(
    output: Slot,
    [a, b, c]: [Slot; 3],
    function: impl Fn(A, B, C) -> D + Send + Sync + 'static,
) -> Computation {
    #[inline(always)]
    fn halves<T: Word>(registers: &Registers, slot: Slot) -> [&[u32; LANES]; 2] {
        [registers.get(slot), registers.get(if T::WIDE { slot.high() } else { slot })]
    }
    #[inline(always)]
    fn word<T: Word>([low, high]: [&[u32; LANES]; 2], lane: usize) -> T {
        T::from_register(if T::WIDE { u64::from(high[lane]) << 32 } else { 0 } | u64::from(low[lane]))
    }

    Box::new(move |registers, lanes| {
        simd::widest(
            #[inline(always)]
            || {
                let (a, b, c) =
                    (halves::<A>(registers, a), halves::<B>(registers, b), halves::<C>(registers, c));
                let (mut low, mut high) = ([0; LANES], [0; LANES]);
                for lane in 0..LANES {
                    let result = function(word(a, lane), word(b, lane), word(c, lane)).to_register();
                    (low[lane], high[lane]) = (result as u32, (result >> 32) as u32);
                }
                registers.set(output, &low, lanes);
                if D::WIDE {
                    registers.set(output.high(), &high, lanes);
                }
            },
        );
    })
}

/// The most operands that a lane-by-lane computation reads, or writes.
pub(crate) const MAX_OPERANDS: usize = 4;
pub(crate) type Values = [i128; MAX_OPERANDS];

/// The general way to compute: lane by lane, on the integers that the operands' bits stand for.
pub(crate) fn lane_by_lane(
    outputs: Vec<Place>,
    inputs: Vec<Place>,
    function: Box<dyn Fn(&Values) -> Values + Send + Sync>,
) -> Computation {
    Box::new(move |registers, lanes| {
        let mut columns = [[0; LANES]; MAX_OPERANDS];
        for (column, &input) in columns.iter_mut().zip(&inputs) {
            *column = registers.read(input);
        }
        let mut values = [0; MAX_OPERANDS];
        for lane in members(lanes) {
            for ((value, column), input) in values.iter_mut().zip(&columns).zip(&inputs) {
                *value = input.element.wrap(column[lane]);
            }
            for (column, result) in columns.iter_mut().zip(function(&values)) {
                column[lane] = result as u64;
            }
        }
        for (column, &output) in columns.iter().zip(&outputs) {
            registers.write(output, column, lanes);
        }
    })
}
