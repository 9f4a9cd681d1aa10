//! File writes that leave either the old content or the new, never a part.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use crate::Cleanup;

/// Replaces the file at `path` by `bytes`.
pub fn write_atomically(path: &Path, bytes: &[u8]) -> io::Result<()> {
    replace_atomically(path, |file| file.write_all(bytes))
}

/// Lets `write` fill a temporary file beside `path`, syncs it, and renames it over `path`.
pub fn replace_atomically(path: &Path, write: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<()> {
    let folder = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let mut builder = tempfile::Builder::new();
    // Temporary files are private by default; a result should follow the umask like any other file.
    #[cfg(unix)]
    builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
    let (mut file, _cleanup) = Cleanup::after(
        || builder.tempfile_in(folder),
        |file| {
            let partial = file.path().to_owned();
            move || drop(std::fs::remove_file(partial))
        },
    )?;
    write(file.as_file_mut())?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    Ok(())
}
