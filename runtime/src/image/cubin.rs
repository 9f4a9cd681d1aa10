//! A cubin that was built with `-lineinfo` keeps the text of its PTX, for debuggers. Triton always builds so.

use object::elf::FileHeader64;
use object::read::elf::ElfFile64;
use object::{LittleEndian, Object, ObjectSection};

use super::source_lines::restore_source_lines;

pub const ELF_MAGIC: [u8; 4] = object::elf::ELFMAG;

/// The size of the cubin that starts with these 64 bytes. Its tables of sections and segments come last.
pub fn elf_size(header: &[u8]) -> Option<usize> {
    let (header, _) = object::pod::from_bytes::<FileHeader64<LittleEndian>>(header).ok()?;
    let tables = [
        (header.e_shoff, header.e_shnum, header.e_shentsize),
        (header.e_phoff, header.e_phnum, header.e_phentsize),
    ];
    let ends = tables.map(|(start, count, size)| {
        let bytes = usize::from(count.get(LittleEndian)) * usize::from(size.get(LittleEndian));
        bytes.saturating_add(start.get(LittleEndian) as usize)
    });
    ends.into_iter().max()
}

pub fn ptx_of(image: &[u8]) -> Option<String> {
    let cubin = ElfFile64::<LittleEndian>::parse(image).ok()?;
    let text = String::from_utf8_lossy(cubin.section_by_name(".nv_debug_ptx_txt")?.data().ok()?);
    let mut lines = Vec::from_iter(text.split('\0').map(str::to_owned));
    // Without them a fault still names its line of PTX.
    _ = restore_source_lines(&cubin, &mut lines);
    Some(lines.join("\n"))
}
