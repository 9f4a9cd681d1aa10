//! Where programs keep a user's cached files.

use std::env;
use std::path::PathBuf;

/// `$XDG_CACHE_HOME`, or else `~/.cache`. `None` if the user has neither that variable nor a home folder.
pub fn user_cache_folder() -> Option<PathBuf> {
    let chosen = env::var_os("XDG_CACHE_HOME").filter(|folder| !folder.is_empty());
    chosen.map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cache")))
}
