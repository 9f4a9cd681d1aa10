//! The pieces that all of ggml's blocks are made of.

use half::f16;

/// Code `index` of `bytes`. Each run of `LANES` bytes holds `LANES` codes in its lowest `BITS` bits, the next `LANES` in the
/// bits above, and so on. One lane is thus the usual packing of neighbours.
#[inline(always)]
pub(super) fn code<const BITS: usize, const LANES: usize>(bytes: &[u8], index: usize) -> i32 {
    let planes = 8 / BITS;
    let byte = bytes[index / (LANES * planes) * LANES + index % LANES];
    i32::from(byte >> (index / LANES % planes * BITS)) & ((1 << BITS) - 1)
}

#[inline(always)]
pub(super) fn word16(bytes: &[u8], offset: usize) -> usize {
    u16::from_le_bytes([bytes[offset], bytes[offset + 1]]).into()
}

#[inline(always)]
pub(super) fn word32(bytes: &[u8], offset: usize) -> usize {
    word16(bytes, offset) | word16(bytes, offset + 2) << 16
}

#[inline(always)]
pub(super) fn float16(bytes: &[u8], offset: usize) -> f32 {
    f16::from_bits(word16(bytes, offset) as u16).to_f32_const()
}

/// Fills `out` in groups of `SIZE`. `of_group` takes a group's number, and gives the value at each of its indices in `out`.
#[inline(always)]
pub(super) fn fill<const SIZE: usize, Value: Fn(usize) -> f32>(
    out: &mut [f32],
    of_group: impl Fn(usize) -> Value,
) {
    for (group, values) in out.as_chunks_mut::<SIZE>().0.iter_mut().enumerate() {
        let value = of_group(group);
        *values = std::array::from_fn(|lane| value(group * SIZE + lane));
    }
}
