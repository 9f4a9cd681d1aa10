//! Hashes that tell copies of a checkpoint apart without reading all of it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;

use dsconform_tensor::HeaderEntry;
use sha2::{Digest, Sha256};

use crate::hexadecimal::hexadecimal;

/// The parts of a tensor of `length` bytes that are hashed: all of a norm or a grid of FP8 scales, and the start, middle
/// and end of anything larger.
pub(crate) fn sampled_bytes(length: usize) -> Vec<Range<usize>> {
    const WHOLE: usize = 64 << 10;
    const WINDOW: usize = 1 << 10;
    if length <= WHOLE {
        return Vec::from([0..length; 1]);
    }
    [0, length / 2, length - WINDOW].map(|start| start..start + WINDOW).into()
}

/// Of each tensor's name and that of its shard.
pub(super) fn listing_fingerprint<'a>(listing: impl Iterator<Item = [&'a String; 2]>) -> String {
    let mut hash = Sha256::new();
    listing.for_each(|[tensor, shard]| hash.update(format!("{tensor} {shard}\n")));
    hexadecimal(&hash.finalize()[..8])
}

/// This reads the file and does not map it, since a page fault reads far ahead.
pub(super) fn shard_fingerprint(
    mut file: File,
    header: &BTreeMap<String, HeaderEntry>,
) -> io::Result<String> {
    let mut hash = Sha256::new();
    for (name, entry) in header {
        hash.update(format!("{name} {} {:?}\n", entry.dtype, entry.shape));
        for range in sampled_bytes(entry.byte_count() as usize) {
            let mut bytes = vec![0; range.len()];
            file.seek(SeekFrom::Start(entry.bytes.start + range.start as u64))?;
            file.read_exact(&mut bytes)?;
            hash.update(bytes);
        }
    }
    Ok(hexadecimal(&hash.finalize()[..8]))
}
