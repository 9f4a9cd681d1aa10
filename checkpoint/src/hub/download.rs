//! Resumable downloads into the cache. As in `huggingface_hub`, the data is a blob that is named by its hash, and a
//! snapshot links to it. A shard that a new commit leaves unchanged is therefore not downloaded again.

use std::fs::{self, File};
use std::io::{self, IsTerminal, Read, Seek, Write};
use std::path::Path;

use sha2::{Digest, Sha256};

use super::client::{Client, Failure, announce, retry};
use crate::hexadecimal::hexadecimal;

/// Downloads of this size and more are announced.
const LARGE_BYTES: u64 = 50_000_000;

/// Makes `link`, a path in the folder `repository`, lead to all of the file at `url_path`.
pub(super) fn download(
    client: &Client,
    url_path: &str,
    repository: &Path,
    link: &Path,
) -> Result<(), Failure> {
    let reply = retry(Failure::is_retryable, || client.get(url_path, 0..1))?;
    // The hub states a SHA-256 for a file in LFS, and Git's SHA-1 for any other.
    let is_hash =
        |tag: &&str| [40, 64].contains(&tag.len()) && tag.bytes().all(|byte| byte.is_ascii_hexdigit());
    let hash = reply.header("x-linked-etag").map(|tag| tag.trim_matches('"')).filter(is_hash);
    let name = hash.map_or_else(|| hexadecimal(&Sha256::digest(url_path)), str::to_owned);
    let blob = Path::new("blobs").join(name);
    if !repository.join(&blob).exists() {
        let large_size = reply.file_bytes().filter(|&size| size >= LARGE_BYTES);
        if let Some(size) = large_size {
            announce(format_args!(
                "downloading {:.2} GB to {}\n",
                size as f64 / 1e9,
                repository.join(link).display()
            ));
        }
        let sha256 = hash.filter(|hash| hash.len() == 64);
        let shown_size = large_size.filter(|_| io::stderr().is_terminal());
        fs::create_dir_all(repository.join("blobs"))?;
        fetch_blob(client, url_path, &repository.join(&blob), sha256, shown_size)?;
    }
    Ok(link_to(&blob, repository, link)?)
}

/// Completes the partial file that any earlier run left, checks it, and renames it to `blob`.
fn fetch_blob(
    client: &Client,
    url_path: &str,
    blob: &Path,
    sha256: Option<&str>,
    shown_size: Option<u64>,
) -> Result<(), Failure> {
    let partial = blob.with_extension("partial");
    let mut file = File::options().read(true).write(true).create(true).truncate(false).open(&partial)?;
    // Another process may be fetching the same blob. Some cluster file systems have no locks.
    let _ = file.lock();
    if blob.exists() {
        return Ok(());
    }
    let mut done = file.seek(io::SeekFrom::End(0))?;
    retry(Failure::is_retryable, || {
        loop {
            let start = done;
            let result = client.get(url_path, start..u64::MAX)?.stream(&mut |chunk| {
                file.write_all(chunk)?;
                let percent = |done| shown_size.map(|size| 100 * done / size);
                let before = percent(done);
                done += chunk.len() as u64;
                if let Some(now) = percent(done).filter(|&now| Some(now) != before) {
                    announce(format_args!("\r{now:3}%\r"));
                }
                Ok(())
            });
            // A transfer that made progress before it broke off goes on at once, and uses up no retry.
            if done == start || !result.as_ref().is_err_and(Failure::is_retryable) {
                return result;
            }
        }
    })?;
    if let Some(expected) = sha256
        && expected != hash_of(&mut file)?
    {
        fs::remove_file(partial)?;
        return Err(Failure::Permanent("the data does not have the SHA-256 that the hub states".to_owned()));
    }
    file.sync_all()?;
    Ok(fs::rename(partial, blob)?)
}

fn hash_of(file: &mut File) -> io::Result<String> {
    file.rewind()?;
    let mut hash = Sha256::new();
    let mut chunk = vec![0; 1 << 20];
    while let length @ 1.. = file.read(&mut chunk)? {
        hash.update(&chunk[..length]);
    }
    Ok(hexadecimal(&hash.finalize()))
}

/// Both `blob` and `link` are relative to `repository`.
fn link_to(blob: &Path, repository: &Path, link: &Path) -> io::Result<()> {
    let folder = link.parent().unwrap_or(link);
    fs::create_dir_all(repository.join(folder))?;
    let link = repository.join(link);
    if link.is_symlink() && !link.exists() {
        fs::remove_file(&link)?;
    }
    // The link is relative, so that the cache can be moved.
    #[cfg(unix)]
    let _ = std::os::unix::fs::symlink(Path::new(&"../".repeat(folder.iter().count())).join(blob), &link);
    // Without symbolic links, the snapshot holds the data itself.
    if link.exists() { Ok(()) } else { fs::rename(repository.join(blob), link) }
}
