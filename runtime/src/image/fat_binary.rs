//! nvcc's container, with SASS and PTX for several GPUs.

use std::io::Read;

use super::cubin;
use super::ptx::Ptx;

pub const FAT_MAGIC: [u8; 4] = 0xba55_ed50_u32.to_le_bytes();
const PTX: usize = 1;
const SASS: usize = 2;
const LZ4: usize = 0x2000;
const ZSTD: usize = 0x8000;
/// The code is for exactly its architecture, as that of `sm_90a` is.
const SPECIFIC: usize = 0x10_0000;
/// It is for those of its major version from its own on, as that of `sm_100f` is.
const FAMILY: usize = 0x20_0000;
const MAX_UNPACKED_BYTES: usize = 1 << 30;

/// The little-endian number of `size` bytes at `offset`.
fn field(bytes: &[u8], offset: usize, size: usize) -> Option<usize> {
    Some(bytes.get(offset..offset + size)?.iter().rfold(0, |value, &byte| value << 8 | usize::from(byte)))
}

/// The size of the fat binary that starts with these 16 bytes.
pub fn fat_size(header: &[u8]) -> Option<usize> {
    field(header, 6, 2)?.checked_add(field(header, 8, 8)?)
}

struct Entry<'a> {
    kind: usize,
    architecture: u32,
    flags: usize,
    header: &'a [u8],
    payload: &'a [u8],
}

impl Entry<'_> {
    fn content(&self) -> Option<Vec<u8>> {
        if self.flags & (LZ4 | ZSTD) == 0 {
            return Some(self.payload.to_vec());
        }
        let packed = self.payload.get(..field(self.header, 16, 4)?)?;
        let size = field(self.header, 56, 8).filter(|&size| size <= MAX_UNPACKED_BYTES)?;
        if self.flags & LZ4 != 0 {
            return lz4_flex::block::decompress(packed, size).ok();
        }
        let mut content = Vec::new();
        ruzstd::decoding::StreamingDecoder::new(packed)
            .ok()?
            .take(size as u64)
            .read_to_end(&mut content)
            .ok()?;
        Some(content)
    }

    fn runs_on(&self, architecture: u32) -> bool {
        match self.kind {
            _ if self.flags & SPECIFIC != 0 => self.architecture == architecture,
            PTX if self.flags & FAMILY == 0 => self.architecture <= architecture,
            _ => self.architecture <= architecture && self.architecture / 10 == architecture / 10,
        }
    }

    fn rank(&self) -> (u32, bool, bool) {
        (self.architecture, self.flags & SPECIFIC != 0, self.flags & FAMILY != 0)
    }
}

fn entries(image: &[u8]) -> Option<Vec<Entry<'_>>> {
    let mut rest = image.get(field(image, 6, 2)?..fat_size(image)?)?;
    let mut entries = Vec::new();
    while !rest.is_empty() {
        let (header, after) = rest.split_at_checked(field(rest, 4, 4)?)?;
        let (payload, after) = after.split_at_checked(field(header, 8, 8)?)?;
        let architecture = field(header, 28, 4)? as u32;
        entries.push(Entry {
            kind: field(header, 0, 2)?,
            architecture,
            flags: field(header, 40, 8)?,
            header,
            payload,
        });
        rest = after;
    }
    Some(entries)
}

/// `None` if the image is malformed, and `Some(None)` if it lacks the PTX. A GPU prefers SASS, so where there is some,
/// only the PTX that it was made from will do.
pub fn ptx_of(image: &[u8], architecture: u32) -> Option<Option<Ptx>> {
    let entries = entries(image)?;
    let usable = |kind| entries.iter().filter(move |entry| entry.kind == kind && entry.runs_on(architecture));
    let sass = usable(SASS).max_by_key(|entry| entry.rank());
    let same_source = usable(PTX).filter(|entry| sass.is_none_or(|sass| sass.rank() == entry.rank()));
    let cubin = match sass {
        Some(sass) => sass.content()?,
        None => Vec::new(),
    };
    let text = match same_source.max_by_key(|entry| entry.rank()) {
        Some(ptx) => Some(Ptx::from_text(&ptx.content()?).text),
        None => cubin::ptx_of(&cubin),
    };
    Some(text.map(|text| Ptx::assembled(text, &cubin)))
}
