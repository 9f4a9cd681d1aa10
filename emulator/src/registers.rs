//! A warp's registers: 32 lanes side by side, so that one instruction is one vectorised loop.

use std::cell::RefCell;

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

/// One value for each lane. Unlike `array::from_fn`, this is always inlined, and so vectorised.
#[inline(always)]
pub(crate) fn each<T: Copy + Default>(value: impl Fn(usize) -> T) -> [T; LANES] {
    let mut values = [T::default(); LANES];
    for (lane, slot) in values.iter_mut().enumerate() {
        *slot = value(lane);
    }
    values
}

/// The lanes in which `holds`.
#[inline(always)]
pub(crate) fn lanes_where(holds: impl Fn(usize) -> bool) -> Mask {
    let mut lanes = 0;
    for lane in 0..LANES {
        lanes |= Mask::from(holds(lane)).wrapping_neg() & 1 << lane;
    }
    lanes
}

/// `chosen` in `lanes`, and `others` elsewhere. Testing the bits one by one would not vectorise.
#[inline(always)]
pub(crate) fn blend(lanes: Mask, chosen: &[u32; LANES], others: &[u32; LANES]) -> [u32; LANES] {
    /// For each set of eight lanes, all ones in each member.
    static FILLED: [[u32; 8]; 256] = {
        let mut filled = [[0; 8]; 256];
        let mut index = 0;
        while index < 256 * 8 {
            filled[index / 8][index % 8] = (((index / 8) >> (index % 8)) as u32 & 1).wrapping_neg();
            index += 1;
        }
        filled
    };
    let mut masks = [0; LANES];
    for (part, byte) in masks.as_chunks_mut().0.iter_mut().zip(lanes.to_le_bytes()) {
        *part = FILLED[usize::from(byte)];
    }
    each(|lane| chosen[lane] & masks[lane] | others[lane] & !masks[lane])
}

/// `count` neighbouring lanes from `first` on.
#[inline(always)]
pub(crate) fn span(first: usize, count: usize) -> Mask {
    Mask::MAX >> (LANES - count) << first
}

/// Up to eight bytes as a number.
#[inline(always)]
pub(crate) fn little_endian(bytes: &[u8]) -> u64 {
    // Going through a padded array would stall on reading a narrow store back as a wide one.
    match *bytes {
        [a] => a.into(),
        [a, b] => u16::from_le_bytes([a, b]).into(),
        [a, b, c, d] => u32::from_le_bytes([a, b, c, d]).into(),
        [a, b, c, d, e, f, g, h] => u64::from_le_bytes([a, b, c, d, e, f, g, h]),
        _ => bytes.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte)),
    }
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

/// Aligned, so that no vector instruction straddles cache lines.
#[derive(Clone, Copy)]
#[repr(align(64))]
struct Register([u32; LANES]);

pub(crate) struct Registers {
    /// A slot that is not written holds what an earlier warp left there, and reads as poison. A short run of a
    /// large kernel would otherwise spend its time filling slots that it never uses.
    values: Vec<Register>,
    /// The lanes that have been written.
    written: Vec<Mask>,
}

thread_local! {
    /// The memory of finished warps. Fresh pages from the system would cost more than a short kernel does.
    static SPARE: RefCell<Vec<Vec<Register>>> = const { RefCell::new(Vec::new()) };
}

impl Drop for Registers {
    fn drop(&mut self) {
        SPARE.with_borrow_mut(|spare| spare.push(std::mem::take(&mut self.values)));
    }
}

impl Registers {
    /// What an unwritten register holds: a NaN in every float format.
    pub const POISON: u32 = u32::MAX;
    const UNWRITTEN: Register = Register([Self::POISON; LANES]);

    pub fn new(slots: u32) -> Self {
        let mut values = SPARE.with_borrow_mut(Vec::pop).unwrap_or_default();
        values.resize(values.len().max(slots as usize), Self::UNWRITTEN);
        Self { values, written: vec![0; slots as usize] }
    }

    #[inline(always)]
    pub fn written(&self, slot: Slot) -> Mask {
        self.written[slot.0 as usize]
    }

    #[inline(always)]
    pub fn get(&self, slot: Slot) -> &[u32; LANES] {
        if self.written(slot) != 0 { &self.values[slot.0 as usize].0 } else { &Self::UNWRITTEN.0 }
    }

    #[inline(always)]
    pub fn set(&mut self, slot: Slot, values: &[u32; LANES], lanes: Mask) {
        let values = if lanes == Mask::MAX { *values } else { blend(lanes, values, self.get(slot)) };
        self.values[slot.0 as usize].0 = values;
        self.written[slot.0 as usize] |= lanes;
    }

    /// The register's bits, of which only as many as its type has are meaningful.
    #[inline(always)]
    pub fn read(&self, place: Place) -> [u64; LANES] {
        let low = self.get(place.slot);
        if place.element.bits == 64 {
            let high = self.get(place.slot.high());
            each(|lane| u64::from(high[lane]) << 32 | u64::from(low[lane]))
        } else {
            each(|lane| (low[lane] ^ u32::from(place.negated)).into())
        }
    }

    /// Writes the bits that its type has, extended to the register's width.
    #[inline(always)]
    pub fn write(&mut self, place: Place, values: &[u64; LANES], lanes: Mask) {
        let unused = 64 - place.element.bits;
        let is_signed = place.element.is_signed();
        let extended = each(|lane| match values[lane] << unused {
            raised if is_signed => (raised as i64 >> unused) as u64,
            raised => raised >> unused,
        });
        self.set(place.slot, &each(|lane| extended[lane] as u32), lanes);
        if place.wide {
            self.set(place.slot.high(), &each(|lane| (extended[lane] >> 32) as u32), lanes);
        }
    }

    /// The values of `places` one after another, as each lane's `N` words.
    #[inline(always)]
    pub fn pack<const N: usize>(&self, places: &[Place]) -> [[u32; LANES]; N] {
        let mut words = [[0; LANES]; N];
        for (index, place) in places.iter().enumerate() {
            let bits = place.element.bits as usize;
            let low = self.get(place.slot);
            let word = index * bits / 32;
            let shift = index * bits % 32;
            let used = u32::MAX >> (32 - bits.min(32));
            words[word] = each(|lane| words[word][lane] | (low[lane] & used) << shift);
            if bits == 64 {
                words[word + 1] = *self.get(place.slot.high());
            }
        }
        words
    }

    /// The lanes in which a predicate holds.
    #[inline(always)]
    pub fn mask(&self, predicate: Place) -> Mask {
        let values = self.get(predicate.slot);
        let mask = lanes_where(|lane| values[lane] & 1 == 1);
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
        simd::widest!({
            let a = halves::<A>(registers, a);
            let b = halves::<B>(registers, b);
            let c = halves::<C>(registers, c);
            let mut low = [0; LANES];
            let mut high = [0; LANES];
            for lane in 0..LANES {
                let result = function(word(a, lane), word(b, lane), word(c, lane)).to_register();
                (low[lane], high[lane]) = (result as u32, (result >> 32) as u32);
            }
            registers.set(output, &low, lanes);
            if D::WIDE {
                registers.set(output.high(), &high, lanes);
            }
        });
    })
}

/// The most operands that a lane-by-lane computation reads, or writes.
pub(crate) const MAX_OPERANDS: usize = 4;
pub(crate) type Values = [i128; MAX_OPERANDS];

/// The general way to compute: lane by lane, on the operands as integers.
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
