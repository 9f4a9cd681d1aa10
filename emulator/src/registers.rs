//! A warp's registers: 32 lanes side by side, so that one instruction is one vectorised loop.

use std::cell::RefCell;

use crate::simd::{self, Aligned};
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

/// One value for each lane.
#[inline(always)]
pub(crate) fn each<T: Copy + Default>(value: impl Fn(usize) -> T) -> [T; LANES] {
    simd::tabulate(value)
}

/// The lanes in which `holds`.
#[inline(always)]
pub(crate) fn lanes_where(holds: impl Fn(usize) -> bool) -> Mask {
    simd::top_bits(each(
        #[inline(always)]
        |lane| u8::from(holds(lane)).wrapping_neg(),
    ))
}

/// `chosen` if `lane` is among `lanes`. Shifting them for each lane would not vectorise.
#[inline(always)]
fn pick_lane(lanes: Mask, lane: usize, chosen: u32, other: u32) -> u32 {
    const BITS: [Mask; LANES] = {
        let mut bits = [1; LANES];
        let mut lane = 0;
        while lane < LANES {
            bits[lane] <<= lane;
            lane += 1;
        }
        bits
    };
    let mask = u32::from(lanes & BITS[lane] != 0).wrapping_neg();
    chosen & mask | other & !mask
}

/// `chosen` in `lanes`, and `others` elsewhere.
#[inline(always)]
pub(crate) fn blend(lanes: Mask, chosen: &[u32; LANES], others: &[u32; LANES]) -> [u32; LANES] {
    each(|lane| pick_lane(lanes, lane, chosen[lane], others[lane]))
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
pub(crate) type Computation = simd::Boxed<Registers, Mask>;

type Register = Aligned<[u32; LANES]>;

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
    const UNWRITTEN: Register = Aligned([Self::POISON; LANES]);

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

    /// Comes before a step reads a slot that may be unwritten, since [`vectorized`] does not check that.
    pub fn prepare_to_read(&mut self, slot: Slot) {
        // The next slot may be its high half.
        for (own, &written) in self.values.iter_mut().zip(&self.written).skip(slot.0 as usize).take(2) {
            if written == 0 {
                *own = Self::UNWRITTEN;
            }
        }
    }

    #[inline(always)]
    pub fn set(&mut self, slot: Slot, values: &[u32; LANES], lanes: Mask) {
        let blended;
        let values = if lanes == Mask::MAX {
            values
        } else {
            blended = Aligned(blend(lanes, values, self.get(slot)));
            &blended.0
        };
        self.values[slot.0 as usize].0 = *values;
        self.written[slot.0 as usize] |= lanes;
    }

    /// Replaces the word of one lane, and returns the old one. `None` stands for unwritten.
    pub fn replace(&mut self, slot: Slot, lane: usize, word: Option<u32>) -> Option<u32> {
        let (Aligned(values), written) =
            (&mut self.values[slot.0 as usize], &mut self.written[slot.0 as usize]);
        let old = (*written >> lane & 1 == 1).then_some(values[lane]);
        if *written == 0 {
            *values = Self::UNWRITTEN.0;
        }
        values[lane] = word.unwrap_or(Self::POISON);
        *written = *written & !(1 << lane) | Mask::from(word.is_some()) << lane;
        old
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
            words[word] =
                if bits >= 32 { *low } else { each(|lane| words[word][lane] | (low[lane] & used) << shift) };
            if bits == 64 {
                words[word + 1] = *self.get(place.slot.high());
            }
        }
        words
    }

    /// The inverse of [`Self::pack`], with each value extended to its register's width.
    #[inline(always)]
    pub fn unpack<const N: usize>(&mut self, places: &[Place], words: &[[u32; LANES]; N], lanes: Mask) {
        for (index, &Place { slot, element, wide, .. }) in places.iter().enumerate() {
            let start = index as u32 * element.bits;
            let word = &words[start as usize / 32 % N];
            if element.bits == 32 && !wide {
                self.set(slot, word, lanes);
                continue;
            }
            let unused = 32u32.saturating_sub(element.bits);
            let raised = each(|lane| word[lane] << (unused - start % 32));
            let (low, high) = match element.is_signed() {
                true => (
                    each(|lane| (raised[lane] as i32 >> unused) as u32),
                    each(|lane| (raised[lane] as i32 >> 31) as u32),
                ),
                false => (each(|lane| raised[lane] >> unused), [0; LANES]),
            };
            self.set(slot, &low, lanes);
            if wide {
                self.set(
                    slot.high(),
                    if element.bits == 64 { &words[(2 * index + 1) % N] } else { &high },
                    lanes,
                );
            }
        }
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

/// The low and the high half of 64 bits. Joining and splitting them would cost more than a sum does.
pub(crate) type Halves = (u32, u32);

words! {
    (): |_| (), |()| 0;
    Halves: |bits: u64| (bits as u32, (bits >> 32) as u32), |(low, high): Halves| u64::from(high) << 32 | u64::from(low);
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
/// A function of fewer inputs takes `()` for the rest.
pub(crate) fn vectorized<A: Word, B: Word, C: Word, D: Word>(
    output: Slot,
    [a, b, c]: [Slot; 3],
    function: impl Fn(A, B, C) -> D + Send + Sync + 'static,
) -> Computation {
    #[inline(always)]
    fn halves<T: Word>(values: &[Register], slot: Slot) -> [&[u32; LANES]; 2] {
        match size_of::<T>() {
            0 => [&Registers::UNWRITTEN.0; 2],
            _ => [&values[slot.0 as usize].0, &values[slot.0 as usize + usize::from(T::WIDE)].0],
        }
    }
    #[inline(always)]
    fn word<T: Word>([low, high]: [&[u32; LANES]; 2], lane: usize) -> T {
        T::from_register(if T::WIDE { u64::from(high[lane]) << 32 } else { 0 } | u64::from(low[lane]))
    }

    simd::boxed(
        #[inline(always)]
        move |simd, Registers { values, written }: &mut Registers, lanes| {
            // Every branch comes first. The compiler does not vectorise across one.
            let values = &mut values[..];
            let outputs = output.0 as usize..output.0 as usize + 1 + usize::from(D::WIDE);
            for (own, written) in values[outputs.clone()].iter_mut().zip(&mut written[outputs.clone()]) {
                if *written == 0 && lanes != Mask::MAX {
                    *own = Registers::UNWRITTEN;
                }
                *written |= lanes;
            }
            let (a, b, c) = (halves::<A>(values, a), halves::<B>(values, b), halves::<C>(values, c));
            let Aligned([low, high]) = &mut Aligned([[0; LANES]; 2]);
            for (lane, (low, high)) in low.iter_mut().zip(&mut *high).enumerate() {
                let result = function(word(a, lane), word(b, lane), word(c, lane)).to_register();
                (*low, *high) = (result as u32, (result >> 32) as u32);
            }
            for (Aligned(own), results) in values[outputs].iter_mut().zip([low, high]) {
                *own = simd.words(*results).or_else(lanes, simd.words(*own)).to_array();
            }
        },
    )
}

/// The same for a `function` that takes operands of 64 `bits` half by half. Its third operand is `()` or a predicate.
pub(crate) fn word_wise<C: Word>(
    output: Slot,
    inputs: [Slot; 3],
    bits: u32,
    function: impl Fn(u32, u32, C) -> u32 + Send + Sync + 'static,
) -> Computation {
    match bits {
        64 => vectorized(
            output,
            inputs,
            #[inline(always)]
            move |a: Halves, b: Halves, c| (function(a.0, b.0, c), function(a.1, b.1, c)),
        ),
        _ => vectorized(output, inputs, function),
    }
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
