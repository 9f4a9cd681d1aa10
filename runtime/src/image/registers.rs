//! The registers that ptxas gave each kernel, from the attributes in a cubin's `.nv.info`.

use std::collections::HashMap;

use object::read::elf::ElfFile64;
use object::{LittleEndian, Object, ObjectSection, ObjectSymbol, SymbolIndex};

/// The format of an attribute whose 16 bits are the size of a value that follows.
const SIZED: u8 = 4;
/// `EIATTR_REGCOUNT`: a kernel's symbol, and its count.
const REGISTER_COUNT: u8 = 0x2f;

/// The symbol and the count of each such attribute, as far as `attributes` are well formed.
fn counts(mut attributes: &[u8]) -> Vec<(usize, u32)> {
    let mut counts = Vec::new();
    while let Some((&[format, name, low, high], rest)) = attributes.split_first_chunk() {
        let size = if format == SIZED { u16::from_le_bytes([low, high]).into() } else { 0 };
        let Some((value, rest)) = rest.split_at_checked(size) else { break };
        if let (REGISTER_COUNT, &[symbol, count]) = (name, value.as_chunks().0) {
            counts.push((u32::from_le_bytes(symbol) as usize, u32::from_le_bytes(count)));
        }
        attributes = rest;
    }
    counts
}

/// By the name of the kernel.
pub fn registers_of(image: &[u8]) -> Option<HashMap<String, u32>> {
    let cubin = ElfFile64::<LittleEndian>::parse(image).ok()?;
    let named = |(symbol, count)| {
        Some((cubin.symbol_by_index(SymbolIndex(symbol)).ok()?.name().ok()?.to_owned(), count))
    };
    Some(counts(cubin.section_by_name(".nv.info")?.data().ok()?).into_iter().filter_map(named).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_are_found_among_other_attributes_and_before_a_truncated_one() {
        let attributes = [
            &[3, 0x1b, 0xff, 0][..],
            &[4, 0x2f, 8, 0, 7, 0, 0, 0, 168, 0, 0, 0],
            &[4, 0x11, 8, 0, 7, 0, 0, 0, 16, 0, 0, 0],
            &[4, 0x2f, 8, 0, 9],
        ];
        assert_eq!(counts(&attributes.concat()), [(7, 168)]);
    }
}
