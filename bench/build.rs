//! Records the commit that this build is made from. A binary may run far from its sources, or beside other ones.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

/// What `git ARGUMENTS` prints in `root`, if it succeeds.
fn git(root: &Path, arguments: &[&str]) -> Option<String> {
    let output =
        Command::new("git").arg("--no-optional-locks").args(arguments).current_dir(root).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

/// The files and folders of the workspace that go into the binary.
fn sources(root: &Path) -> Vec<String> {
    let entries = fs::read_dir(root).into_iter().flatten().flatten();
    let packages = entries.filter(|entry| entry.path().join("Cargo.toml").is_file());
    let packages =
        packages.map(|entry| entry.file_name().to_string_lossy().into_owned()).chain([".".to_owned()]);
    let parts = ["Cargo.toml", "Cargo.lock", "build.rs", "src", "cuda", "ptx"];
    let paths = packages.flat_map(|package| parts.map(|part| format!("{package}/{part}")));
    paths.filter(|path| root.join(path).exists()).collect()
}

fn revision(root: &Path) -> Option<String> {
    // A packaged copy may lie in someone else's repository.
    git(root, &["ls-files", "--error-unmatch", "bench/Cargo.toml"])?;
    let sources = sources(root);
    let moves =
        ["HEAD", "logs/HEAD"].into_iter().filter_map(|name| git(root, &["rev-parse", "--git-path", name]));
    for path in moves.chain(sources.clone()).map(|path| root.join(path)).filter(|path| path.exists()) {
        println!("cargo::rerun-if-changed={}", path.display());
    }
    let status = ["status", "--porcelain", "--"].into_iter().chain(sources.iter().map(String::as_str));
    let is_dirty = !git(root, &Vec::from_iter(status))?.is_empty();
    Some(git(root, &["rev-parse", "HEAD"])? + if is_dirty { "-dirty" } else { "" })
}

fn main() {
    println!("cargo::rerun-if-env-changed=DSCONFORM_COMMIT");
    let root =
        Path::new(&env::var_os("CARGO_MANIFEST_DIR").expect("cargo names the package's folder")).join("..");
    let revision = env::var("DSCONFORM_COMMIT").ok().or_else(|| revision(&root));
    println!("cargo::rustc-env=DSCONFORM_REVISION={}", revision.unwrap_or_default());
}
