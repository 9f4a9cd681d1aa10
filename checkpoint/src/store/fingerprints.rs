//! Hashes that tell copies of a checkpoint apart.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::Path;

use sha2::{Digest, Sha256};

use crate::hexadecimal::hexadecimal;

/// Of each tensor's name and that of its shard.
pub(super) fn listing_fingerprint<'a>(listing: impl Iterator<Item = [&'a String; 2]>) -> String {
    let mut hash = Sha256::new();
    listing.for_each(|[tensor, shard]| hash.update(format!("{tensor} {shard}\n")));
    hexadecimal(&hash.finalize()[..8])
}

/// Of every byte of `shard`. It is kept in `cache` until the file changes, so the tasks of a job read a shard once
/// between them.
pub(super) fn shard_fingerprint(shard: &File, cache: &Path) -> io::Result<String> {
    // A cache that cannot be used only costs time.
    let Some(mut entry) = version(shard).and_then(|version| locked_entry(cache, &version).ok()) else {
        return hash_of(shard);
    };
    let mut known = String::new();
    if entry.read_to_string(&mut known).is_ok() && known.ends_with('\n') {
        return Ok(known.trim_end().to_owned());
    }
    let hash = hash_of(shard)?;
    if known.is_empty() {
        _ = entry.write_all(format!("{hash}\n").as_bytes());
    }
    Ok(hash)
}

/// A name that changes with every write to `file`. Unlike the time of modification, no program can set ctime back.
#[cfg(unix)]
fn version(file: &File) -> Option<String> {
    use std::os::unix::fs::MetadataExt;
    /// The coarsest clock of a file system. A second write within one tick would keep the name.
    const TICK_SECONDS: u64 = 2;
    let status = file.metadata().ok()?;
    let now = std::time::UNIX_EPOCH.elapsed().ok()?.as_secs();
    (now > u64::try_from(status.ctime()).ok()? + TICK_SECONDS)
        .then(|| format!("{:x}-{:x}-{}.{}", status.ino(), status.len(), status.ctime(), status.ctime_nsec()))
}

#[cfg(not(unix))]
fn version(_: &File) -> Option<String> {
    None
}

fn locked_entry(cache: &Path, name: &str) -> io::Result<File> {
    std::fs::create_dir_all(cache)?;
    let entry = File::options().read(true).append(true).create(true).open(cache.join(name))?;
    entry.lock()?;
    Ok(entry)
}

fn hash_of(file: &File) -> io::Result<String> {
    let mut reader = BufReader::with_capacity(1 << 20, file);
    let mut hash = Sha256::new();
    while let bytes @ [_, ..] = reader.fill_buf()? {
        hash.update(bytes);
        let count = bytes.len();
        reader.consume(count);
    }
    Ok(hexadecimal(&hash.finalize()[..8]))
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn a_kept_hash_lasts_until_any_byte_changes() {
        let cache = tempfile::tempdir().unwrap();
        let hash = |path: &Path| shard_fingerprint(&File::open(path).unwrap(), cache.path()).unwrap();
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("shard");
        let mut bytes = vec![7; 3 << 20];
        std::fs::write(&path, &bytes).unwrap();
        let first = hash(&path);
        std::thread::sleep(std::time::Duration::from_secs(3));
        assert_eq!(hash(&path), first);
        let entry = cache.path().read_dir().unwrap().next().unwrap().unwrap().path();
        std::fs::write(entry, "kept\n").unwrap();
        assert_eq!(hash(&path), "kept");

        let modified = path.metadata().unwrap().modified().unwrap();
        bytes[1_234_567] = 8;
        std::fs::write(&path, &bytes).unwrap();
        File::options().write(true).open(&path).unwrap().set_modified(modified).unwrap();
        assert!(![first, "kept".to_owned()].contains(&hash(&path)));
    }
}
